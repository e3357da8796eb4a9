"""`fvflow init`: a LoRA's config that fits a folder's clips and the machine's GPUs."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.entry import suffix_of
from fastvideo_core.inputs.samples.settings import WindowSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.inputs.trainer_settings import TrainerSettings
from fastvideo_core.models.families import DEFAULT_FAMILY, open_model
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.preflight.settings import InitSettings
from fastvideo_core.preflight.survey import (
    ClipSize,
    Survey,
    further_shapes,
    shorter_lengths,
    sizes_for,
    survey,
    too_small,
)
from fastvideo_core.summary import Block, ShellCommand, Summary, format_count
from fastvideo_core.training.common_settings import LORA_LEARNING_RATE
from fastvideo_core.training.forecast import forecast_for
from fastvideo_core.training.settings import TrainSettings

_USUAL_GIB = 24
_RAW_SECONDS = 30  # most videos that are longer have cuts
_RANK = 32
_SNAPSHOTS = 8
_MOST_CROP = 1.1  # the factor between a clip's shape and its bucket's
_FROM_FILE = "from the dataset file"

Lines = dict[str, tuple[Any, str]]  # each key's value and comment


class InitSummary(Summary):
    """What `init` saw, and where it wrote its config."""

    config: str
    clips: int
    without_captions: int
    too_small: int  # of the clips that were looked at
    gpus: int
    model_path: str
    size: str  # width x height x frames

    def describe(self) -> Iterator[Block]:
        uncaptioned = f", {self.without_captions:,} without a caption" if self.without_captions else ""
        yield f"Found {format_count(self.clips, 'clip')}{uncaptioned}, and {format_count(self.gpus, 'GPU')}."
        if self.too_small:
            yield f"Left out by min_resolution, as far smaller than the rest: {format_count(self.too_small, 'clip')}."
        yield f"Wrote {self.config}, for a LoRA of {self.model_path} at {self.size}."
        yield ShellCommand("Next", f"fvflow run {shlex.quote(self.config)} --dry-run")


@dataclass(frozen=True)
class _Choice:
    """A model and a framing that fit the GPUs."""

    model_path: str
    geometry: Geometry
    size: ClipSize
    framing: Lines
    trainer: TrainerSettings
    uses_fp8: bool


def write_first_config(folder: str, settings: InitSettings) -> InitSummary:
    target = Storage(parent(settings.output_file))
    file_name = name_of(settings.output_file)
    exists = RequestError(f"{settings.output_file} exists, and is never overwritten. Give another --output-file.")
    if target.size(file_name) is not None:
        raise exists

    cache = Cache()
    found = survey(folder, cache, settings.ignore_columns)
    gpus = torch.cuda.device_count()
    gib = settings.gpu_memory or (None if gpus else _USUAL_GIB)
    choice = _fitting(settings, cache, found, gib)
    for entry, file, probe in found.probed:
        choice.trainer.check_upscaling(file, entry.file_name, probe)

    cards = f"GPUs of {gib:g} GiB" if gib else f"{gpus} x {torch.cuda.get_device_name()}"
    if not gpus and not settings.gpu_memory:
        cards += ", since this machine has none"
    name = name_of(parent(folder) if suffix_of(folder) == ".toml" else folder)
    lines = [
        f"# A LoRA from {len(found.clips):,} clips, fitted to {cards}.",
        "# `fvflow run` takes it: first with --dry-run to check it, and with --max-samples 4 for a trial.",
        *_yaml({"model_path": (choice.model_path, ""), "output_dir": (join(target.root, "runs", name), "")}, ""),
        *_data_sections(found, choice, settings.trigger_word, name),
        *["", "train:", *_yaml(_training(found, choice, settings))],
        *["", "compare: true  # a page of the snapshots, which names the best"],
    ]
    if not target.create(file_name, "".join(f"{line}\n" for line in lines).encode()):
        raise exists
    return InitSummary(
        config=settings.output_file,
        clips=len(found.clips),
        without_captions=sum(not each.captions for each in found.clips),
        too_small=len(too_small(found.probes, choice.size)[0]) if "min_resolution" in choice.framing else 0,
        gpus=gpus,
        model_path=choice.model_path,
        size=f"{choice.size.width}x{choice.size.height}x{choice.size.frames}",
    )


def _data_sections(found: Survey, choice: _Choice, trigger_word: str | None, name: str) -> list[str]:
    """Write `preprocess`, and before it `curate` for footage that is not cut yet."""
    (location,) = found.reading.input
    seconds = median([each.duration for each in found.probes if not each.is_image] or [0])
    is_cut = found.configs or any(each.details.span for each in found.clips)
    reading: Lines = {"input": (location, "")}
    if found.reading.ignore_columns:
        reading["ignore_columns"] = (found.reading.ignore_columns, "")
    lines = []
    preprocess: Lines = {}
    if seconds > _RAW_SECONDS and not is_cut:
        reading["input"] = (location, f"most last {seconds:.0f} s, so they are cut first")
        lines += ["", "curate:", *_yaml(reading)]
    else:
        preprocess |= reading

    without_captions = sum(not each.captions for each in found.clips)
    if without_captions and not trigger_word:
        trigger_word = re.sub(r"\W+", "", name) or "subject"
    if trigger_word:
        preprocess["trigger_word"] = (trigger_word, "goes before each caption; changing it encodes only text")
    if without_captions:
        preprocess["default_caption"] = ("[trigger]", f"for the {without_captions:,} without a caption")
    if choice.geometry.conditions.required:
        preprocess["preprocess_task"] = (choice.geometry.task, "")
    return [*lines, "", "preprocess:", *_yaml(preprocess | choice.framing)]


def _training(found: Survey, choice: _Choice, settings: InitSettings) -> Lines:
    clips = len(found.clips)
    steps = min(4000, max(1000, _SNAPSHOTS * 5 * clips // 200 * 200))
    lines: Lines = {
        "lora_rank": (_RANK, ""),
        "learning_rate": (LORA_LEARNING_RATE, ""),
        "max_train_steps": (steps, "or max_train_epochs"),
        "checkpointing_steps": (steps // _SNAPSHOTS, "each also leaves a snapshot of the LoRA"),
        "held_out_samples": (min(8, (clips + 6) // 10), "their loss tells the best step"),
        "export_adapter_only": (True, "false also writes the merged model"),
    }
    lines |= {key: (value, _FROM_FILE) for key, value in choice.trainer.train.items()}
    if choice.uses_fp8:
        lines["base_precision"] = ("fp8", "so that the model fits")
    if settings.gpu_memory:
        lines["gpu_memory"] = (settings.gpu_memory, "GiB")
    return lines


def _fitting(settings: InitSettings, cache: Cache, found: Survey, gib: float | None) -> _Choice:
    """Take the first model that fits as it is. The last may give up precision, frames and pixels for that."""
    models = _candidate_models(settings, cache)
    for number, (name, model) in enumerate(models.items(), 1):
        is_last = number == len(models)
        trainer = TrainerSettings.of(found.configs, found.reading, model.geometry)
        sizes = list(dict.fromkeys(_as_in_file(size, trainer) for size in sizes_for(found.probes, model.geometry)))
        for size in sizes if is_last else sizes[:1]:
            framing = _framing(found, size, model.geometry, trainer)
            shape = _largest_shape(framing, model.geometry)
            for uses_fp8 in (False, True) if is_last else (False,):
                train = trainer.train | {
                    "model_path": name,
                    "data_path": "data",
                    "output_dir": f"{settings.output_file}.run",
                    "lora_rank": _RANK,
                    "gpu_memory": gib,
                    "base_precision": "fp8" if uses_fp8 else None,
                }
                forecast = forecast_for(TrainSettings.parse(train), model, {shape: 1})
                is_quick = not (forecast.plan.cpu_offload or forecast.plan.inputs_on_host)
                if forecast.fits and (is_last or is_quick):
                    return _Choice(name, model.geometry, size, framing, trainer, uses_fp8)
    problem = f"No LoRA of {name} fits these GPUs."
    if found.configs:
        problem += f" Lower the resolution, the frames or the batch_size in {found.configs[0].file_name}."
    raise RequestError(f"{problem} To plan for another machine, give its --gpu-memory.")


def _candidate_models(settings: InitSettings, cache: Cache) -> dict[str, Model]:
    if settings.model_path:
        return {settings.model_path: open_model(settings.model_path, cache)}
    tiny = open_model(next(iter(DEFAULT_FAMILY.tiny_models)), cache)
    return {
        name: replace(tiny, configs={part: {**tiny.configs[part], **changes[part]} for part in tiny.configs})
        for name, changes in DEFAULT_FAMILY.suggested_models.items()
    }


def _as_in_file(size: ClipSize, trainer: TrainerSettings) -> ClipSize:
    given = trainer.preprocess
    return ClipSize(
        given.get("num_frames", size.frames), given.get("max_height", size.height), given.get("max_width", size.width)
    )


def _framing(found: Survey, size: ClipSize, geometry: Geometry, trainer: TrainerSettings) -> Lines:
    """Write the dataset file's settings, and choose those that it leaves open."""
    given = trainer.preprocess
    probes = found.probes
    lines: Lines = {"max_height": (size.height, ""), "max_width": (size.width, ""), "num_frames": (size.frames, "")}
    lines |= {key: (value, _FROM_FILE) for key, value in given.items()}

    if "max_height" not in given:
        small, min_resolution = too_small(probes, size)
        if small:
            lines["min_resolution"] = (min_resolution, "smaller clips would be upscaled much; remove this to keep them")
            probes = [each for each in probes if min(each.height, each.width) >= min_resolution]

    if not given.keys() & {"aspect_buckets", "aspect_tolerance"}:
        # A file's resolution is kept for every clip that would not be rejected for its shape.
        tolerance = found.reading.aspect_tolerance if "max_height" in given else _MOST_CROP
        if shapes := further_shapes(probes, size, tolerance):
            own = "auto" if not found.is_complete else _in_lowest_terms(size.width, size.height)
            lines["aspect_buckets"] = ([own, *shapes], "the clips have several shapes")
        elif not found.is_complete and "max_height" not in given:
            lines["aspect_buckets"] = ("auto", "for any other shapes among the clips that were not looked at")

    if "drop_short_ratio" not in given:
        lengths = given.get("frame_buckets", ())
        if shorter := shorter_lengths(probes, min(lengths, default=size.frames), geometry):
            lines["frame_buckets"] = ([*shorter, *lengths], "for the shorter clips")
    return lines


def _in_lowest_terms(width: int, height: int) -> str:
    factor = math.gcd(width, height)
    return f"{width // factor}:{height // factor}"


def _largest_shape(lines: Lines, geometry: Geometry) -> tuple[int, ...]:
    """Rounding leaves some buckets a little larger than others."""
    values = {key: value for key, (value, _) in lines.items() if key in WindowSettings.model_fields}
    framing = Framing(WindowSettings.parse(values), geometry, seed=0)
    height, width = max(framing.sizes or [(framing.height, framing.width)], key=math.prod)
    return geometry.latent_shape(framing.frames, height, width)


def _yaml(lines: Lines, indent: str = "  ") -> Sequence[str]:
    """JSON's values are YAML's, and keep a user's text from being read as anything else."""
    written = []
    for key, (value, comment) in lines.items():
        text = json.dumps(value, ensure_ascii=False)
        text = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
        written.append(f"{indent}{key}: {text}  # {comment}" if comment else f"{indent}{key}: {text}")
    return written
