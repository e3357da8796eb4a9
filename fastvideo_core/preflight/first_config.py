"""`fvflow init`: writes a commented YAML config for a LoRA that suits a folder's clips and fits the machine's GPUs."""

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
    candidate_sizes,
    extra_aspect_buckets,
    find_small_clips,
    short_frame_buckets,
    survey_clips,
)
from fastvideo_core.summary import Block, ShellCommand, Summary, format_count
from fastvideo_core.training.common_settings import LORA_LEARNING_RATE
from fastvideo_core.training.forecast import forecast_for
from fastvideo_core.training.settings import TrainSettings

_DEFAULT_GIB = 24
_RAW_FOOTAGE_SECONDS = 30  # longer videos are taken for raw footage, since most of them have cuts
_LORA_RANK = 32
_SNAPSHOTS = 8
_MAX_CROP = 1.1  # the largest factor between a clip's shape and its bucket's
_FROM_FILE = "from the dataset file"

Section = dict[str, tuple[Any, str]]  # a section of the config: each key's value, and the comment to write beside it


class InitSummary(Summary):
    """What `init` saw, and where it wrote its config."""

    config: str
    clips: int
    without_captions: int
    too_small: int  # how many of the probed clips are left out for their size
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
class _ModelChoice:
    """A model, and the size and buckets of its videos, with which training fits the GPUs."""

    model_path: str
    geometry: Geometry
    size: ClipSize
    framing: Section
    trainer: TrainerSettings
    uses_fp8: bool


def write_first_config(folder: str, settings: InitSettings) -> InitSummary:
    """Survey the clips in `folder`, choose a model and a size, and write the config. No file is overwritten."""
    target = Storage(parent(settings.output_file))
    file_name = name_of(settings.output_file)
    exists_error = RequestError(f"{settings.output_file} exists, and is never overwritten. Give another --output-file.")
    if target.size(file_name) is not None:
        raise exists_error

    cache = Cache()
    survey = survey_clips(folder, cache, settings.ignore_columns)
    gpus = torch.cuda.device_count()
    gib = settings.gpu_memory or (None if gpus else _DEFAULT_GIB)
    choice = _choose_model(settings, cache, survey, gib)
    for entry, file, probe in survey.probed:
        choice.trainer.check_upscaling(file, entry.file_name, probe)

    hardware = f"GPUs of {gib:g} GiB" if gib else f"{gpus} x {torch.cuda.get_device_name()}"
    if not gpus and not settings.gpu_memory:
        hardware += ", since this machine has none"
    name = name_of(parent(folder) if suffix_of(folder) == ".toml" else folder)
    lines = [
        f"# A LoRA from {len(survey.clips):,} clips, fitted to {hardware}.",
        "# `fvflow run` takes it: first with --dry-run to check it, and with --max-samples 4 for a trial.",
        *_yaml_lines({"model_path": (choice.model_path, ""), "output_dir": (join(target.root, "runs", name), "")}, ""),
        *_data_sections(survey, choice, settings.trigger_word, name),
        "",
        "train:",
        *_yaml_lines(_train_section(survey, choice, settings)),
        "",
        "compare: true  # a page of the snapshots, which names the best",
    ]
    if not target.create(file_name, "".join(f"{line}\n" for line in lines).encode()):
        raise exists_error
    return InitSummary(
        config=settings.output_file,
        clips=len(survey.clips),
        without_captions=sum(not clip.captions for clip in survey.clips),
        too_small=len(find_small_clips(survey.probes, choice.size)[0]) if "min_resolution" in choice.framing else 0,
        gpus=gpus,
        model_path=choice.model_path,
        size=f"{choice.size.width}x{choice.size.height}x{choice.size.frames}",
    )


def _data_sections(survey: Survey, choice: _ModelChoice, trigger_word: str | None, name: str) -> list[str]:
    """Return the lines of the `preprocess` section, after those of `curate` if the footage is not cut yet."""
    (location,) = survey.reading.input
    seconds = median([probe.duration for probe in survey.probes if not probe.is_image] or [0])
    is_cut = survey.configs or any(clip.details.span for clip in survey.clips)
    reading: Section = {"input": (location, "")}
    if survey.reading.ignore_columns:
        reading["ignore_columns"] = (survey.reading.ignore_columns, "")
    lines = []
    preprocess: Section = {}
    if seconds > _RAW_FOOTAGE_SECONDS and not is_cut:
        reading["input"] = (location, f"most last {seconds:.0f} s, so they are cut first")
        lines += ["", "curate:", *_yaml_lines(reading)]
    else:
        preprocess |= reading

    without_captions = sum(not clip.captions for clip in survey.clips)
    if without_captions and not trigger_word:
        trigger_word = re.sub(r"\W+", "", name) or "subject"
    if trigger_word:
        preprocess["trigger_word"] = (trigger_word, "goes before each caption; changing it encodes only text")
    if without_captions:
        preprocess["default_caption"] = ("[trigger]", f"for the {without_captions:,} without a caption")
    if choice.geometry.conditions.required:
        preprocess["preprocess_task"] = (choice.geometry.task, "")
    return [*lines, "", "preprocess:", *_yaml_lines(preprocess | choice.framing)]


def _train_section(survey: Survey, choice: _ModelChoice, settings: InitSettings) -> Section:
    clips = len(survey.clips)
    steps = min(4000, max(1000, _SNAPSHOTS * 5 * clips // 200 * 200))
    lines: Section = {
        "lora_rank": (_LORA_RANK, ""),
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


def _choose_model(settings: InitSettings, cache: Cache, survey: Survey, gib: float | None) -> _ModelChoice:
    """Choose the first model that fits without offloading. The last one may give up precision, frames and pixels."""
    models = _candidate_models(settings, cache)
    for number, (name, model) in enumerate(models.items(), 1):
        is_last = number == len(models)
        trainer = TrainerSettings.of(survey.configs, survey.reading, model.geometry)
        sizes = [_override_size(size, trainer) for size in candidate_sizes(survey.probes, model.geometry)]
        for size in dict.fromkeys(sizes) if is_last else sizes[:1]:
            framing = _framing_keys(survey, size, model.geometry, trainer)
            shape = _largest_shape(framing, model.geometry)
            for uses_fp8 in (False, True) if is_last else (False,):
                train = trainer.train | {
                    "model_path": name,
                    "data_path": "data",
                    "output_dir": f"{settings.output_file}.run",
                    "lora_rank": _LORA_RANK,
                    "gpu_memory": gib,
                    "base_precision": "fp8" if uses_fp8 else None,
                }
                forecast = forecast_for(TrainSettings.parse(train), model, {shape: 1})
                is_quick = not (forecast.plan.cpu_offload or forecast.plan.inputs_on_host)
                if forecast.fits and (is_last or is_quick):
                    return _ModelChoice(name, model.geometry, size, framing, trainer, uses_fp8)
    problem = f"No LoRA of {name} fits these GPUs."
    if survey.configs:
        problem += f" Lower the resolution, the frames or the batch_size in {survey.configs[0].file_name}."
    raise RequestError(f"{problem} To plan for another machine, give its --gpu-memory.")


def _candidate_models(settings: InitSettings, cache: Cache) -> dict[str, Model]:
    """Return the user's model, or the suggested ones, largest first. Their configs are built without downloads."""
    if settings.model_path:
        return {settings.model_path: open_model(settings.model_path, cache)}
    tiny = open_model(next(iter(DEFAULT_FAMILY.tiny_models)), cache)
    return {
        name: replace(tiny, configs={part: {**tiny.configs[part], **changes[part]} for part in tiny.configs})
        for name, changes in DEFAULT_FAMILY.suggested_models.items()
    }


def _override_size(size: ClipSize, trainer: TrainerSettings) -> ClipSize:
    """Override a size with the values that the other trainer's dataset file gives."""
    get = trainer.preprocess.get
    return ClipSize(get("num_frames", size.frames), get("max_height", size.height), get("max_width", size.width))


def _framing_keys(survey: Survey, size: ClipSize, geometry: Geometry, trainer: TrainerSettings) -> Section:
    """Return the keys for the videos' size and buckets: those of the dataset file, and our choice for the others."""
    from_file = trainer.preprocess
    probes = survey.probes
    lines: Section = {"max_height": (size.height, ""), "max_width": (size.width, ""), "num_frames": (size.frames, "")}
    lines |= {key: (value, _FROM_FILE) for key, value in from_file.items()}

    if "max_height" not in from_file:
        small, min_resolution = find_small_clips(probes, size)
        if small:
            lines["min_resolution"] = (min_resolution, "smaller clips would be upscaled much; remove this to keep them")
            probes = [probe for probe in probes if min(probe.height, probe.width) >= min_resolution]

    if not from_file.keys() & {"aspect_buckets", "aspect_tolerance"}:
        # A file's resolution is kept for every clip that would not be rejected for its shape.
        tolerance = survey.reading.aspect_tolerance if "max_height" in from_file else _MAX_CROP
        if shapes := extra_aspect_buckets(probes, size, tolerance):
            factor = math.gcd(size.width, size.height)
            main_shape = f"{size.width // factor}:{size.height // factor}" if survey.is_complete else "auto"
            lines["aspect_buckets"] = ([main_shape, *shapes], "the clips have several shapes")
        elif not survey.is_complete and "max_height" not in from_file:
            lines["aspect_buckets"] = ("auto", "for any other shapes among the clips that were not looked at")

    if "drop_short_ratio" not in from_file:
        lengths = from_file.get("frame_buckets", ())
        if shorter := short_frame_buckets(probes, min(lengths, default=size.frames), geometry):
            lines["frame_buckets"] = ([*shorter, *lengths], "for the shorter clips")
    return lines


def _largest_shape(lines: Section, geometry: Geometry) -> tuple[int, ...]:
    """Return the latents' shape in the largest bucket. Rounding leaves some buckets a little larger than others."""
    values = {key: value for key, (value, _) in lines.items() if key in WindowSettings.model_fields}
    framing = Framing(WindowSettings.parse(values), geometry, seed=0)
    height, width = max(framing.sizes or [(framing.height, framing.width)], key=math.prod)
    return geometry.latent_shape(framing.frames, height, width)


def _yaml_lines(lines: Section, indent: str = "  ") -> Sequence[str]:
    """Format keys as YAML. Values are written as JSON, which is valid YAML and keeps a user's text from being parsed."""
    written = []
    for key, (value, comment) in lines.items():
        text = json.dumps(value, ensure_ascii=False)
        text = "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)
        written.append(f"{indent}{key}: {text}  # {comment}" if comment else f"{indent}{key}: {text}")
    return written
