"""`fvflow init`: writes a commented YAML config for a LoRA that suits a folder's clips and fits the machine's GPUs.

It reads the clips' headers, derives a size, a length and buckets from them, and shrinks those until training fits.
"""

import json
import logging
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.entry import is_image, suffix_of
from fastvideo_core.inputs.layouts.trainer_configs import DATASET_FILE_SUFFIXES
from fastvideo_core.inputs.samples.controls import dataset_control_format
from fastvideo_core.inputs.trainers.settings import TrainerSettings
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.families import DEFAULT_FAMILY, open_model
from fastvideo_core.models.geometry import Geometry, Shape
from fastvideo_core.models.location import ModelLocation
from fastvideo_core.models.model import Model
from fastvideo_core.preflight.init.folders import as_items, largest_shape, photo_folder
from fastvideo_core.preflight.init.machine import Machine
from fastvideo_core.preflight.init.sample_prompts import SamplePrompts, few_step_hint
from fastvideo_core.preflight.init.sizes import (
    PRACTICE_SIZE,
    ClipSize,
    candidate_sizes,
    extra_aspect_buckets,
    find_small_clips,
    short_frame_buckets,
    short_side,
)
from fastvideo_core.preflight.init.survey import Survey, survey_clips
from fastvideo_core.preflight.settings import InitSettings
from fastvideo_core.summary import Block, ShellCommand, Summary, format_count
from fastvideo_core.training.common_settings import LORA_LEARNING_RATE

log = logging.getLogger(__name__)

_LORA_RANK = 32
_SNAPSHOTS = 8
_STUDENT_STEPS = 4000  # as FastVideo distils Wan
_FIRST_FRAME_RATE = 0.5  # as in Lightricks' recipe
_MAX_CROP = 1.1  # the largest factor between the aspect ratios of a clip and of its bucket
_FROM_FILE = "from the dataset file"  # such a key is written as a comment, so that later edits to that file count
_OVER_FILE = "overrides the dataset file, so change it here"
_SIZE_KEYS = {"frames": "num_frames", "height": "max_height", "width": "max_width"}  # a dataset file may fix these

Section = dict[str, tuple[Any, str]]  # a section of the config: each key's value, and the comment to write beside it
_MIN_FRAMES_OF_LARGER_MODEL = 33  # a smaller model is chosen, rather than shortening videos below this


class InitSummary(Summary):
    """What `init` saw, and where it wrote its config."""

    config: str
    clips: int  # with the photos
    photos: int
    without_captions: int
    too_small: int  # how many of the probed clips are left out for their size
    gpus: int
    model_path: str
    size: str  # width x height x frames
    command: str = "run"  # the one that takes the config

    def describe(self) -> Iterator[Block]:
        uncaptioned = f", {self.without_captions:,} without a caption" if self.without_captions else ""
        gpus = format_count(self.gpus, "GPU") if self.gpus else "no GPU"
        yield f"Found {_clips_and_photos(self.clips, self.photos)}{uncaptioned}, and {gpus}."
        if self.too_small:
            yield f"Left out by min_resolution, as far smaller than the rest: {format_count(self.too_small, 'file')}."
        yield f"Wrote {self.config}, for a LoRA of {self.model_path} at {self.size}."
        yield ShellCommand("Next", f"fvflow {self.command} {shlex.quote(self.config)} --dry-run")


def _clips_and_photos(total: int, photos: int) -> str:
    counts = {"clip": total - photos, "photo": photos}
    return " and ".join(format_count(count, noun) for noun, count in counts.items() if count)


@dataclass(frozen=True)
class _ModelChoice:
    """A model, and the size and buckets of its videos, with which training fits the GPUs."""

    model_path: str
    geometry: Geometry
    size: ClipSize
    framing: Section
    trainer: TrainerSettings
    savings: dict[str, str]  # the settings of train that make it fit
    model: Model
    planned: dict[str, Any]  # the settings of train that were planned for, before the savings
    shape: Shape  # of the largest latents
    control: ControlFormat | None  # if the LoRA is an in-context one


def write_first_config(folder: str, settings: InitSettings) -> InitSummary:
    """Survey the clips in `folder`, choose a model and a size, and write the config. No file is overwritten."""
    target = Storage(parent(settings.output_file))
    file_name = name_of(settings.output_file)
    exists_error = RequestError(f"{settings.output_file} exists, and is never overwritten. Give another --output-file.")
    if target.size(file_name) is not None:
        raise exists_error

    cache = Cache()
    survey = survey_clips(folder, cache, settings)
    is_student = settings.objective == "dmd"
    if is_student and survey.is_raw_footage:
        raise RequestError(f"{folder} holds uncut footage. Run `fvflow curate` first, and give init its clips.csv.")
    if settings.model_path:
        open_model(settings.model_path, cache)  # refuses a wrong path before the slow imports
    machine = Machine.of(settings)
    choice = _choose_model(settings, cache, survey, machine)

    name = _name_of_run(folder, survey)
    trigger_word = settings.trigger_word
    if not all(clip.captions for clip in survey.clips) and not trigger_word:
        trigger_word = re.sub(r"\W+", "", name) or "subject"
    samples = SamplePrompts.find(survey.reading.input[0], survey.subject_clips, cache)
    samples = samples.for_training(has_controls=bool(choice.control))
    sampling = _sampling_keys(samples, choice, machine, choice.trainer.preprocess.get("trigger_word", trigger_word))
    places = ModelLocation.parse(choice.model_path).as_settings() | {"output_dir": join(target.root, "runs", name)}
    if is_student:
        usage = "# It samples in 4 steps. `fvflow distill` takes this file: first with --dry-run to check it."
        ending = []
    else:
        usage = "# `fvflow run` takes it: first with --dry-run to check it, and with --max-samples 4 for a trial."
        compare = "compare: true  # a page of the snapshots, sampled as in train, which names the best"
        validation = [
            "validation:  # one clip's caption, with and without the LoRA",
            *_yaml_lines(_validation_section(sampling)),
        ]
        ending = [*few_step_hint(sampling), "", *validation, "", compare]
    photos = sum(is_image(clip.file_name) for clip in survey.clips)
    lines = [
        f"# A LoRA from {_clips_and_photos(len(survey.clips), photos)}, fitted to {machine.description}.",
        usage,
        *_yaml_lines({key: (path, "") for key, path in places.items()}, ""),
        *_data_sections(survey, choice, trigger_word),
        "",
        "train:",
        *_yaml_lines(_train_section(survey, choice, settings)),
        *_yaml_lines({key: (value, "") for key, value in sampling.items()}),
        *ending,
    ]
    if not target.create(file_name, "".join(f"{line}\n" for line in lines).encode()):
        raise exists_error
    small_clips, _ = find_small_clips(survey.probes, choice.size)
    return InitSummary(
        config=settings.output_file,
        clips=len(survey.clips),
        photos=photos,
        without_captions=sum(not clip.captions for clip in survey.clips),
        too_small=len(small_clips) if "min_resolution" in choice.framing else 0,
        gpus=machine.gpus,
        model_path=choice.model_path,
        size=f"{choice.size.width}x{choice.size.height}x{choice.size.frames}",
        command="distill" if is_student else "run",
    )


def _name_of_run(folder: str, survey: Survey) -> str:
    """Name the run after its input. Shared files take this name, so it is never that of the user's home folder."""
    name = name_of(parent(folder) if suffix_of(folder) == ".toml" else folder)
    if survey.configs and suffix_of(name) in (*DATASET_FILE_SUFFIXES, ".json"):  # a job, which is named for its LoRA
        name = name.rpartition(".")[0]
    return "subject" if name == Path.home().name else name


def _sampling_keys(
    samples: SamplePrompts, choice: _ModelChoice, machine: Machine, trigger_word: str | None
) -> dict[str, Any]:
    """Return the keys that say what to sample. Another trainer's prompts keep their sizes only if those fit."""
    if choice.planned["objective"] == "dmd":
        return samples.students_train_keys(choice.model, trigger_word)
    keys = samples.train_keys(choice.model, trigger_word)
    train = choice.planned | choice.savings | keys
    if not samples.rows or machine.forecast(train, choice.model, choice.shape, choice.control).fits:
        return keys
    log.warning("The sample prompts are too large for %s, so they get the dataset's size.", machine.description)
    return samples.without_sizes().train_keys(choice.model, trigger_word)


def _data_sections(survey: Survey, choice: _ModelChoice, trigger_word: str | None) -> list[str]:
    """Return the lines of the `preprocess` section, after those of `curate` if the footage is not cut yet."""
    (location,) = survey.reading.input
    reading: Section = {"input": (location, "")}
    if survey.reading.ignore_columns:
        reading["ignore_columns"] = (survey.reading.ignore_columns, "")
    lines = []
    preprocess: Section = {}
    if survey.is_raw_footage:
        reading["input"] = (location, f"most last {survey.median_seconds:.0f} s, so they are cut first")
        lines += ["", "curate:", *_yaml_lines(reading)]
    else:
        preprocess |= reading

    without_captions = sum(not clip.captions for clip in survey.clips)
    if trigger_word:
        preprocess["trigger_word"] = (trigger_word, "goes before each caption; changing it encodes only text")
    if without_captions:
        preprocess["default_caption"] = ("[trigger]", f"for the {without_captions:,} without a caption")
    if survey.reading.mask_path:
        preprocess["mask_path"] = (survey.reading.mask_path, "the loss counts where these are white")
    if survey.reading.compute_control:
        preprocess["compute_control"] = (survey.reading.compute_control, "the LoRA learns to follow this control")
    if choice.geometry.conditions.required:
        preprocess["preprocess_task"] = (choice.geometry.task, "")
    lines += ["", "preprocess:", *_yaml_lines(preprocess | _with_needed_overrides(survey, choice))]
    if choice.planned["with_audio"] and "with_audio" not in choice.framing:
        lines.append("  # The clips' sound is trained too. with_audio: false leaves it out, and takes less memory.")
    return lines


def _with_needed_overrides(survey: Survey, choice: _ModelChoice) -> Section:
    """Return the framing's keys. Mark those of the dataset file that the config must hold, and cannot leave to it.

    A key of ours may hide related keys of the file. And `distill` takes its student's size from the config alone.
    """
    ours = {key: value for key, (value, comment) in choice.framing.items() if comment != _FROM_FILE}
    left_to_file = TrainerSettings.of(survey.configs, survey.reading.model_copy(update=ours), choice.geometry)
    framing = dict(choice.framing)
    for key in framing.keys() - ours.keys():
        is_hidden = left_to_file.preprocess.get(key) != choice.trainer.preprocess[key]
        if is_hidden or (choice.planned["objective"] == "dmd" and key in _SIZE_KEYS.values()):
            framing[key] = (framing[key][0], _OVER_FILE)
    return framing


def _train_section(survey: Survey, choice: _ModelChoice, settings: InitSettings) -> Section:
    clips = len(survey.subject_clips)
    steps = min(4000, max(1000, _SNAPSHOTS * 5 * clips // 200 * 200))  # 5 a clip for each snapshot, rounded down
    lines: Section = {}
    held_out_use = "their loss tells the best step"
    if settings.objective == "dmd":
        lines["objective"] = (settings.objective, "")
        steps = _STUDENT_STEPS
        held_out_use = "the student is judged on them"
    lines |= {
        "lora_rank": (_LORA_RANK, ""),
        "learning_rate": (LORA_LEARNING_RATE, ""),
        "max_train_steps": (steps, "or max_train_epochs"),
        "checkpointing_steps": (steps // _SNAPSHOTS, "each also leaves a snapshot of the LoRA"),
        "held_out_samples": (min(8, (clips + 6) // 10), held_out_use),
        "export_adapter_only": (True, "false also writes the merged model"),
        "validation_steps": (2 * steps // _SNAPSHOTS, "steps between samples; log_validation: false turns them off"),
    }
    if rate := choice.planned.get("first_frame_rate"):
        lines["first_frame_rate"] = (rate, "so it also works from a picture. For keyframes, preprocess as flf2v")
    lines |= {key: (value, _FROM_FILE) for key, value in choice.trainer.train.items()}
    lines |= {key: (value, "so that it suits the machine's memory") for key, value in choice.savings.items()}
    limits = settings.model_dump(include={"gpu_memory", "host_memory"}, exclude_none=True)
    lines |= {key: (gib, "GiB") for key, gib in limits.items()}
    return lines


def _validation_section(sampling: Mapping[str, Any]) -> Section:
    """Keep the validation short. Its default of eight videos at the published steps takes hours on a home machine."""
    lines: Section = {"max_samples": (1, "")}
    if steps := sampling.get("validation_sampling_steps"):
        lines["num_inference_steps"] = (steps, "")
    return lines


def _choose_model(settings: InitSettings, cache: Cache, survey: Survey, machine: Machine) -> _ModelChoice:
    """Choose the first model that fits, with shorter videos if need be. For the last model, also try smaller ones."""
    models = _candidate_models(settings, cache)
    lora = {"data_path": "data", "output_dir": f"{settings.output_file}.run", "lora_rank": _LORA_RANK}
    lora |= {"export_adapter_only": True, "log_validation": True, "objective": settings.objective}
    has_videos = not all(probe.is_image for probe in survey.probes)
    for number, (name, model) in enumerate(models.items(), 1):
        is_last = number == len(models)
        control = dataset_control_format(survey.clips, survey.reading, model.geometry)
        trainer = TrainerSettings.of(survey.configs, survey.reading, model.geometry)
        if settings.objective == "dmd":  # a student always has its caption
            trainer.train.pop("training_cfg_rate", None)
        given = {field: trainer.preprocess[key] for field, key in _SIZE_KEYS.items() if key in trainer.preprocess}
        has_sound = survey.has_sound and model.geometry.audio is not None
        own = {"model_path": name, "with_audio": trainer.preprocess.get("with_audio", has_sound)}
        is_for_practice = name in DEFAULT_FAMILY.tiny_models and not settings.gpu_memory
        candidates = candidate_sizes(survey.probes, model.geometry, PRACTICE_SIZE if is_for_practice else None)
        sizes = [replace(size, **given) for size in candidates]
        for size in dict.fromkeys(sizes):
            if not is_last and size != sizes[0] and size.frames < _MIN_FRAMES_OF_LARGER_MODEL:
                break
            framing = _framing_keys(survey, size, model.geometry, trainer)
            if settings.objective == "dmd" and not model.geometry.conditions.declared:  # only captions are read
                framing = {key: framing[key] for key in _SIZE_KEYS.values()}
            values = {key: value for key, (value, _) in framing.items()}
            shape = largest_shape(values, survey.reading, survey.clips, model.geometry)
            train = trainer.train | lora | own
            if model.geometry.conditions.takes_keyframes and size.frames > 1 and has_videos and not control:
                train["first_frame_rate"] = _FIRST_FRAME_RATE
            savings = machine.savings_for(train, model, shape, control)
            if savings is not None:
                return _ModelChoice(name, model.geometry, size, framing, trainer, savings, model, train, shape, control)
    problem = f"No LoRA of {name} fits {machine.description}."
    if survey.configs:
        problem += f" Lower the resolution, the frames or the batch_size in {survey.configs[0].file_name}."
    raise RequestError(f"{problem} To plan for another machine, give its --gpu-memory and --host-memory.")


def _candidate_models(settings: InitSettings, cache: Cache) -> dict[str, Model]:
    """Return the user's model, or the suggested ones, largest first. Their configs are built without downloads."""
    if settings.model_path:
        return {settings.model_path: open_model(settings.model_path, cache)}
    tiny = open_model(next(iter(DEFAULT_FAMILY.tiny_models)), cache)
    return {name: _enlarged(tiny, changes) for name, changes in DEFAULT_FAMILY.suggested_models.items()}


def _enlarged(tiny: Model, changes: Mapping[str, Mapping[str, Any]]) -> Model:
    """Apply a suggested model's configs to the tiny model. A second expert starts as a copy of the first."""
    like = {part: part.removesuffix("_2") for part in changes if part != "model_index"}
    return replace(
        tiny,
        configs={part: {**tiny.configs[original], **changes[part]} for part, original in like.items()},
        files=tiny.files | {part: tiny.files[original] for part, original in like.items()},
        index={**tiny.index, **{part: tiny.index[like[part]] for part in like}, **changes.get("model_index", {})},
    )


def _framing_keys(survey: Survey, size: ClipSize, geometry: Geometry, trainer: TrainerSettings) -> Section:
    """Return the keys for the videos' size and buckets: those of the dataset file, and our choice for the others."""
    from_file = trainer.preprocess
    probes = survey.probes
    lines: Section = {"max_height": (size.height, ""), "max_width": (size.width, ""), "num_frames": (size.frames, "")}
    lines |= {key: (value, _FROM_FILE) for key, value in from_file.items() if key != "folders"}
    folders: Section = {"folders": (as_items(from_file["folders"]), _FROM_FILE)} if "folders" in from_file else {}
    if not (survey.configs or survey.is_raw_footage or geometry.conditions.required):
        photos = photo_folder(probes, geometry.latent_shape(size.frames, size.height, size.width), geometry)
        if photos:
            folders["folders"] = (as_items([photos]), "photos take little memory, so they keep more of their detail")
            probes = [probe for probe in probes if not probe.is_image]

    if "max_height" not in from_file:
        small, min_resolution = find_small_clips(probes, size)
        if small:
            lines["min_resolution"] = (min_resolution, "smaller clips would be upscaled much; remove this to keep them")
            probes = [probe for probe in probes if short_side(probe) >= min_resolution]

    if not from_file.keys() & {"aspect_buckets", "aspect_tolerance"}:
        # If the dataset file gives the resolution, add buckets only for clips whose aspect ratio would be rejected.
        tolerance = survey.reading.aspect_tolerance if "max_height" in from_file else _MAX_CROP
        if shapes := extra_aspect_buckets(probes, size, tolerance):
            factor = math.gcd(size.width, size.height)
            main_shape = f"{size.width // factor}:{size.height // factor}" if survey.is_complete else "auto"
            lines["aspect_buckets"] = ([main_shape, *shapes], "the clips have several shapes")
        elif not survey.is_complete and "max_height" not in from_file:
            lines["aspect_buckets"] = ("auto", "for any other shapes among the clips that were not looked at")

    if not from_file.keys() & {"drop_short_ratio", "all_frame_buckets"}:
        shorter = short_frame_buckets(probes, min(from_file.get("frame_buckets", [size.frames])), geometry)
        if shorter and "num_frames" in from_file:  # our frame_buckets would override the file's lengths
            lines["drop_short_ratio"] = (0, "the shorter clips are kept, each at its own length")
        elif shorter:
            lines["frame_buckets"] = (shorter, "for the shorter clips")
    return lines | folders


def _yaml_lines(lines: Section, indent: str = "  ") -> Sequence[str]:
    """Format keys as YAML. Values are written as JSON, so that YAML cannot misread a user's text."""
    written = []
    for key, (value, comment) in lines.items():
        start = f"{indent}# " if comment == _FROM_FILE else indent
        is_table = isinstance(value, list) and value and (isinstance(value[0], dict) or key.endswith("prompts"))
        line = f"{start}{key}:" if is_table else f"{start}{key}: {_as_json(value)}"
        written.append(f"{line}  # {comment}" if comment else line)
        for item in value if is_table else ():
            if isinstance(item, str):
                written.append(f"{start}  - {_as_json(item)}")
                continue
            first, *others = _yaml_lines({name: (cell, "") for name, cell in item.items()}, "")
            written += [f"{start}  - {first}", *(f"{start}    {other}" for other in others)]
    return written


def _as_json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)
