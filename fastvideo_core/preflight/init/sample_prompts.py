"""Chooses the samples that `fvflow init` turns on: another trainer's sample prompts, or else a few of the captions."""

import logging
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fastvideo_core.config.file import read_config
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.text import decode_text
from fastvideo_core.inputs.entry import Entry, is_image
from fastvideo_core.inputs.prompts.listed import ListedPrompt
from fastvideo_core.inputs.prompts.options import FIELD_BY_NAME, split_options
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow, read_listed_prompts, read_validation_file
from fastvideo_core.inputs.samples.selection import has_placeholder, has_word
from fastvideo_core.models.conditions import FIRST_FRAME, SOURCES
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model

log = logging.getLogger(__name__)

_CAPTIONS = 2  # to use as prompts
_CANDIDATES = 50  # clips among which they are chosen
_SAMPLING_STEPS = 20  # as musubi-tuner samples. The published 40 or 50 would add a quarter to a short run
_PROMPT_FILE = re.compile(r"sample[_-]?prompts?.*\.(txt|toml|json)", re.IGNORECASE)
# A prompt's options that the config gives once, if all prompts agree. A prompt's own would outrank a 4-step LoRA's.
_SHARED_OPTIONS = {
    "num_inference_steps": "validation_sampling_steps",
    "guidance_scale": "validation_guidance_scale",
    "flow_shift": "validation_flow_shift",
}


@dataclass(frozen=True)
class SamplePrompts:
    """The prompts of another trainer's config, and the clips whose captions serve if there are none."""

    rows: Sequence[ValidationRow]
    clips: Sequence[Entry]

    @classmethod
    def find(cls, location: str, clips: Sequence[Entry], cache: Cache) -> Self:
        """Look at `location`, which is what `init` was given: a folder, or another trainer's file."""
        rows = []
        try:
            rows = _other_trainers_rows(Path(location), cache) if is_local(location) else []
        except RequestError as error:
            log.warning("The other trainer's sample prompts are not carried over. %s", error)
        return cls(rows, evenly_spaced(clips, _CANDIDATES))

    def for_training(self, *, has_controls: bool) -> Self:
        """Keep the prompts that the LoRA can sample. Without any, an in-context LoRA samples the dataset's clips."""
        rows = [row for row in self.rows if bool(row.control_path) == has_controls]
        if len(rows) < len(self.rows):
            kind = "without" if has_controls else "with"
            log.warning("The other trainer's sample prompts %s a control are not carried over.", kind)
        return replace(self, rows=rows, clips=() if has_controls else self.clips)

    def without_sizes(self) -> Self:
        return replace(self, rows=[replace(row, width=None, height=None, num_frames=None) for row in self.rows])

    def students_train_keys(self, model: Model, trigger_word: str | None) -> dict[str, Any]:
        """Sample only captions: a student cannot take the steps and the guidance of another trainer's prompts."""
        prompts = _caption_prompts(self.clips, model.geometry, trigger_word)
        return {"validation_prompts": prompts} if prompts else {}

    def train_keys(self, model: Model, trigger_word: str | None) -> dict[str, Any]:
        """Return the keys of the `train` section that say what to sample. Without prompts, a few clips serve."""
        geometry = model.geometry
        keys: dict[str, Any] = {"validation_sampling_steps": min(_SAMPLING_STEPS, model.defaults.steps)}
        rows = [row for row in self.rows if row.image_path or not geometry.conditions.requires(FIRST_FRAME)]
        for option, key in _SHARED_OPTIONS.items():
            values = {getattr(row.options, option) for row in rows}
            if len(values) == 1 and None not in values:
                keys[key] = values.pop()
            if len(values) <= 1 or option == "num_inference_steps":  # the config's steps outrank a prompt's
                rows = [replace(row, options=replace(row.options, **{option: None})) for row in rows]
        prompts = [_as_listed(row, geometry) for row in rows] or _caption_prompts(self.clips, geometry, trigger_word)
        if model.metadata.student:  # it has steps of its own
            keys = {}
        return keys | ({"validation_prompts": prompts} if prompts else {})


def few_step_hint(keys: dict[str, Any]) -> list[str]:
    """Return comment lines with the keys for a 4-step LoRA, to follow `keys` in the `train` section."""
    values = {"validation_sampling_steps": 4, "validation_guidance_scale": 1, "validation_flow_shift": 5}
    present = " and ".join(f"{key} to {value}" for key, value in values.items() if key in keys)
    return [
        f"  # To judge with a 4-step LoRA, {f'set {present}, and ' if present else ''}add:",
        "  # validation_lora: [FILE_OR_FOLDER]",
        *(f"  # {key}: {value}" for key, value in values.items() if key not in keys),
        "  # validation_solver: euler",
    ]


def _caption_prompts(clips: Sequence[Entry], geometry: Geometry, trigger_word: str | None) -> list[ListedPrompt]:
    """Take a few different captions, as they are trained on. A model that needs a first frame gets the clip's."""
    by_text = dict[str, ListedPrompt]()
    for clip in clips:
        text = clip.captions[0].strip() if clip.captions else "[trigger]"
        if trigger_word and not (has_placeholder(text) or has_word(text, trigger_word)):
            text = f"[trigger], {text}"
        prompt: ListedPrompt = text
        if geometry.conditions.requires(FIRST_FRAME):
            if not clip.file or clip.file.archive or clip.details.span or is_image(clip.file_name):
                continue
            prompt = {"prompt": text, "video": clip.file.url}
        if _is_read_as_written(prompt, text):
            by_text.setdefault(text, prompt)
    return evenly_spaced(list(by_text.values()), _CAPTIONS)


def _is_read_as_written(prompt: ListedPrompt, text: str) -> bool:
    with suppress(RequestError):
        return not split_options(text)[1] and [row.caption for row in read_listed_prompts([prompt])] == [text]
    return False


def _as_listed(row: ValidationRow, geometry: Geometry) -> ListedPrompt:
    """Write a row for the config. Its size is rounded down to one that the model takes, as the other trainers do."""

    def side(pixels: int | None) -> int | None:
        return pixels and geometry.side_within(pixels)

    fields = {
        "prompt": row.caption,
        "width": side(row.width),
        "height": side(row.height),
        "num_frames": row.num_frames and geometry.max_valid_frames(row.num_frames),
        "seed": row.seed,
        "control_path": row.control_path and row.control_path.file and row.control_path.file.url,
        **{name: value for name, value in row.options.given().items() if value != ""},
    }
    for source in SOURCES:
        image = getattr(row, source.row_field)
        if image and geometry.conditions.accepts(source):
            fields[source.row_field] = image.file.url
    if geometry.conditions.takes_keyframes:
        fields |= {f"keyframe_{frame}": image.file.url for frame, image in row.keyframes.items() if image.file}
    fields = {name: value for name, value in fields.items() if value is not None}
    return row.caption if len(fields) == 1 and not split_options(row.caption)[1] else fields


def _other_trainers_rows(location: Path, cache: Cache) -> list[ValidationRow]:
    """Read the `sample` section of ai-toolkit's job, or the prompt file that lies beside a dataset file."""
    if location.is_file() and location.suffix.lower() in (".yaml", ".yml", ".json"):
        return _ai_toolkit_rows(location)
    folder = location.parent if location.suffix.lower() == ".toml" else location
    file = next(_prompt_files(folder), None) if folder.is_dir() else None
    return read_validation_file(str(file.absolute()), cache) if file else []


def _prompt_files(folder: Path) -> Iterator[Path]:
    """Yield the files that a training config of musubi-tuner or kohya names, and then those with the usual name."""
    for config in sorted(folder.glob("*.toml")):
        if config.is_file() and config.stat().st_size <= limits.MAX_CONFIG_BYTES:
            with suppress(tomllib.TOMLDecodeError, RequestError):
                top = tomllib.loads(decode_text(config.read_bytes(), config.name))
                for table in (top, *top.values()):
                    named = table.get("sample_prompts") if isinstance(table, dict) else None
                    if isinstance(named, str) and (folder / named).is_file():
                        yield folder / named
    yield from (file for file in sorted(folder.iterdir()) if _PROMPT_FILE.fullmatch(file.name))


def _ai_toolkit_rows(file: Path) -> list[ValidationRow]:
    try:
        section = read_config(file)["config"]["process"][0]["sample"]
        prompts = section.get("samples") or section.get("prompts") or []
    except (RequestError, LookupError, TypeError, AttributeError):  # it is another kind of file, such as a table
        return []
    shared = {name: value for name, value in section.items() if name in FIELD_BY_NAME}
    rows = read_listed_prompts(prompts if isinstance(prompts, list) else [prompts], file.name, **shared)
    first_seed = shared.get("seed")
    if section.get("walk_seed"):
        for number, row in enumerate(rows):
            if row.seed is not None and row.seed == first_seed:
                rows[number] = replace(row, seed=row.seed + number)
    return rows
