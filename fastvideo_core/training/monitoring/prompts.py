"""Preparing the validation videos of a training run: their prompts, embeddings, references and sampling settings."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.reader import Dataset, open_dataset
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import join
from fastvideo_core.inputs.prompts.options import PromptOptions
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow, read_listed_prompts, read_validation_file
from fastvideo_core.inputs.samples.settings import WindowSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.media.pixels import crop_and_resize, to_bytes
from fastvideo_core.media.probe import Window
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.devices import release_memory
from fastvideo_core.models.families import DEFAULT_FAMILY
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.lora.files import LoraFile
from fastvideo_core.models.lora.weights import read_loras
from fastvideo_core.models.model import Model
from fastvideo_core.sampling import row_checks
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.cases import Case, check_blocks
from fastvideo_core.sampling.controls import with_control_of
from fastvideo_core.sampling.inputs import ConditionEncoder, noise_for, with_audio_noise
from fastvideo_core.sampling.prompts import prompt_cases, with_seeds
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.source_dataset import SourceDataset
from fastvideo_core.sampling.video_settings import PromptSettings, SamplingSettings, ValidationSettings
from fastvideo_core.training.common_settings import video_shape
from fastvideo_core.training.data.datasets import TrainingData, check_encoders
from fastvideo_core.training.run_folder import VALIDATION, RunFolder
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

# The settings that have the same name in training and in `fvflow validate`.
_SHARED_SETTINGS = {"model_path", "cache_dir", "seed", "validation_dataset_file", "charset", "num_frames", "vae_tiling"}

_Size = tuple[int | None, int | None, int | None]  # the frames, height and width that a prompt gives


@dataclass(frozen=True)
class EncodedCase:
    """One validation video, ready to be sampled."""

    case: Case
    conditions: Conditions
    noise: Tensor


def validation_settings(settings: TrainSettings, data: TrainingData) -> ValidationSettings:
    """Return the settings with which `fvflow validate` would make the run's videos."""
    first = data.sources[0]
    stored = first.dataset.manifest and first.dataset.manifest.request
    negative_prompt = stored.settings["negative_prompt"] if stored else None
    if negative_prompt in (None, ENGLISH_NEGATIVE_PROMPT):  # the English prompt may be a stored default
        is_wan = data.objective.model.family.name == DEFAULT_FAMILY.name
        negative_prompt = ENGLISH_NEGATIVE_PROMPT if is_wan and legacy_sampling_steps(settings) else None
    values = settings.model_dump(include=_SHARED_SETTINGS) | {
        "output_dir": join(settings.output_dir, VALIDATION),
        "negative_prompt": negative_prompt,
        "height": settings.num_height,
        "width": settings.num_width,
        "guidance_scale": settings.validation_guidance_scale,
    }
    if stored:
        values["data_path"] = first.dataset.root
    return ValidationSettings.parse(values | sampling_settings(settings, is_student=bool(data.objective.student)))


def prepare_prompts(
    settings: TrainSettings,
    data: TrainingData,
    model: Model,
    device: torch.device,
    extra_loras: Sequence[LoraFile] = (),
) -> list[EncodedCase]:
    """Encode the validation prompts. The text encoder is loaded only for texts that no validation parquet holds."""
    validation = validation_settings(settings, data)
    student = data.objective.student
    inherited = model.metadata.replace(
        data_version=None, held_out=[], first_frame_rate=None, has_keyframes=False, control=None
    )
    model = replace(model, metadata=inherited.replace(**data.origin.model_dump(exclude_defaults=True)))
    with_extras = replace(model, loras=tuple(extra_loras))
    changed = {component for component, loras in read_loras(with_extras).items() if loras}  # refuses an unfit LoRA
    model = with_control_of(model, with_extras)
    encoder = ConditionEncoder(with_extras, device, settings.cache)
    negative_prompt = validation.negative_prompt_for(model)
    texts = dict[int, Tensor]()  # by the case's number. Someone else's parquet may not record its captions
    embeddings = dict[str, Tensor]()
    cases = list[Case]()
    first_frames = list[tuple[Tensor | None, Tensor | None]]()
    parquet = None if settings.lists_all_prompts else _open_validation_parquet(settings, data, model)
    if parquet:
        negative, *rows = parquet
        cases = _cases_from_parquet(rows, parquet, validation, model, student)
        is_english = negative["caption"] == ENGLISH_NEGATIVE_PROMPT  # the model's negative prompt may be another
        embeddings[ENGLISH_NEGATIVE_PROMPT if is_english else negative_prompt] = negative["text_embedding"]
        for case, row in zip(cases, rows, strict=True):
            if case.caption == row["caption"]:  # otherwise it had a [trigger] to fill
                texts[case.number] = row["text_embedding"]
        first_frames = [_first_frame(row, case, model, student) for row, case in zip(rows, cases, strict=True)]
    elif not settings.lists_all_prompts:
        cases = plan_cases(validation, model, student)
    cases += _listed_cases(settings, validation, model, student, first_number=len(cases))
    first_frames += [(None, None)] * (len(cases) - len(first_frames))
    # Stored embeddings lack the audio's features, and the effect of an extra LoRA that changes how text is encoded.
    if model.uses_audio or changed - set(model.transformers):
        texts.clear()
        embeddings.clear()
    negatives = [case.options.given().get("negative_prompt", negative_prompt) for case in cases]
    captions = {case.number: case.caption for case in cases if case.number not in texts}
    if missing := {*negatives, *captions.values()} - embeddings.keys():
        embeddings |= encoder.texts(missing, validation.text_encoder_precision)
    texts |= {number: embeddings[caption] for number, caption in captions.items()}

    prompts = []
    earlier_steps = {} if validation.sigmas else legacy_sampling_steps(settings)
    for case, negative_text, (picture, features) in zip(cases, negatives, first_frames, strict=True):
        guided = not student and validation.with_options(case.options).guidance_for(model).scale > 1
        negative_embedding = embeddings[negative_text] if guided else None
        conditions = encoder.conditions(case, texts[case.number], negative_embedding, picture, features)
        conditions = with_audio_noise(conditions, case, model, settings.seed)
        default_steps = earlier_steps.get(case.caption, case.steps)
        counts = (case.steps,) if student else settings.validation_sampling_steps or (default_steps,)
        for steps in counts:
            noise = noise_for(case, model.geometry, settings.seed)
            prompts.append(EncodedCase(replace(case, steps=steps), conditions, noise))
    del encoder
    release_memory()
    return prompts


def largest_sample_tokens(settings: TrainSettings, model: Model, data: TrainingData | None, largest: Shape) -> int:
    """Return the tokens of the largest video, for the memory plan. `largest` is the largest training sample's shape."""
    geometry = model.geometry
    dataset = SourceDataset.find(None, data.origin, None) if data and data.sources[0].dataset.manifest else None
    default = largest
    if data and not data.origin.size:  # a prompt gets the size that the dataset asks for, even if it has only photos
        framing = Framing(dataset.settings if dataset else WindowSettings(), geometry, seed=0)
        default = geometry.latent_shape(framing.frames, framing.height, framing.width)

    sizes = [(row.num_frames, row.height, row.width) for row in read_listed_prompts(settings.validation_prompts)]
    shapes = []
    if not settings.lists_all_prompts:
        shapes.append(video_shape(settings, geometry, largest))
        with suppress(RequestError):  # `prepare_prompts` reports a faulty file. A finished run needs none
            sizes += _sizes_in_file(settings, model, data, dataset)
    for frames, height, width in sizes:
        size = {
            "num_frames": settings.num_frames or frames,
            "num_height": settings.num_height or height,
            "num_width": settings.num_width or width,
        }
        with suppress(RequestError):  # a size that the model cannot take is reported with its row
            shapes.append(video_shape(settings.model_copy(update=size), geometry, default))
    return max(map(geometry.tokens, shapes or [video_shape(settings, geometry, default)]))


def _sizes_in_file(
    settings: TrainSettings, model: Model, data: TrainingData | None, dataset: SourceDataset | None
) -> list[_Size]:
    """Read the sizes in the validation parquet, or else in the file of prompts.

    With a dataset of fvflow's, a row that has a reference video is left out, since it gets a training sample's size.
    """
    keeps_all = bool(data and not dataset)
    parquet = _open_validation_parquet(settings, data, model) if data else None
    if parquet:
        columns = zip(*map(parquet.column, ("media_type", "num_frames", "height", "width")), strict=True)
        _, *stored = columns  # the first row is the negative prompt
        return [(frames, height, width) for kind, frames, height, width in stored if keeps_all or kind != "video"]
    file = settings.validation_dataset_file
    charset = settings.charset or (dataset.settings.charset if dataset else None)
    rows = read_validation_file(file, settings.cache, charset) if file else []
    return [(row.num_frames, row.height, row.width) for row in rows if keeps_all or not row.video_path]


def _listed_cases(
    settings: TrainSettings, validation: ValidationSettings, model: Model, student: Student | None, first_number: int
) -> list[Case]:
    """Build the cases of --validation-prompts, with the sizes and seeds that `fvflow compare` gives them."""
    if not settings.validation_prompts:
        return []
    sampling = PromptSettings.model_construct(**dict(SamplingSettings.extract_from(validation)))
    if student:  # in training, a student ignores guidance
        sampling = sampling.model_copy(update={"guidance_scale": None, "negative_prompt": None})
    cases = prompt_cases(sampling, model, read_listed_prompts(settings.validation_prompts), student=student)
    return [replace(case, number=first_number + case.number) for case in with_seeds(cases, settings.seed)]


def _open_validation_parquet(settings: TrainSettings, data: TrainingData, model: Model) -> Dataset | None:
    location = settings.validation_preprocessed_path
    first = data.sources[0].dataset
    has_validation_rows = first.manifest and first.manifest.counts.validation_rows
    if not location and not settings.validation_dataset_file and has_validation_rows:
        location = join(first.root, paths.VALIDATION)
    if not location:
        return None
    version = data.sources[0].version if paths.root_of(location) == first.root else None
    parquet = open_dataset(location, version=version)
    if parquet.manifest and parquet.manifest.counts.validation_rows:  # the dataset's own folder may have been given
        parquet = open_dataset(join(parquet.root, paths.VALIDATION), version=version)
    if not parquet.schema.name.endswith("_validation") or len(parquet) < 2:
        raise RequestError(f"{location} holds no validation prompts. Preprocess with --validation-dataset-file.")
    check_encoders(location, parquet, model)
    return parquet


def _cases_from_parquet(
    rows: list[Row], parquet: Dataset, validation: ValidationSettings, model: Model, student: Student | None
) -> list[Case]:
    """Build one case for each row. References come from the parquet's input file, if its prompts still match."""
    cases = [_case_from_row(number, row, validation, model, student) for number, row in enumerate(rows)]
    has_images = any(row["media_type"] == "image" for row in rows)
    needs_file = model.geometry.conditions.requires(LAST_FRAME) or (has_images and rows[0].get("pil_image") is None)
    needs_file |= bool(model.metadata.control)
    has_references = any(row["media_type"] == "video" for row in rows)
    if not (needs_file or has_references):
        return cases
    problem = "The parquet does not say which validation file it was made from."
    if parquet.manifest or validation.validation_dataset_file:
        parquet_settings = validation.model_copy(update={"data_path": parquet.root}) if parquet.manifest else validation
        try:
            planned = plan_cases(parquet_settings, model, student)
        except RequestError as error:
            problem = str(error)
        else:
            if [case.caption for case in planned] == [case.caption for case in cases]:
                return planned
            problem = "The validation file no longer matches its parquet."
    if needs_file:
        raise RequestError(f"The validation prompts' files cannot be read. {problem} Give --validation-dataset-file.")
    log.warning("The validation videos are not scored. %s", problem)
    return cases


def _case_from_row(
    number: int, stored: Row, validation: ValidationSettings, model: Model, student: Student | None
) -> Case:
    """Build a case from a row of the validation parquet alone, so without a reference video."""
    where = f"Row {number + 1} of the validation parquet"
    unusable = [name for name in ("control_image_path", "control_video_path") if stored[name]]
    if model.metadata.control:  # the caller reads the controls from the validation file
        unusable = []
    takes_image = model.accepts(FIRST_FRAME, is_student=bool(student))
    if stored["media_type"] == "image" and not takes_image:
        unusable.append("image_path")
    if unusable:
        raise RequestError(
            f"{where} has a value in {unusable[0]}, which {model.name} does not take. Give a "
            "--validation-dataset-file without it."
        )
    options = json.loads(stored["sampling_options"] or "{}")
    seed = options.pop("seed", None)
    row = ValidationRow(where, stored["caption"], options=PromptOptions(**options))
    row_checks.check_row(row, model, is_student=bool(student))
    row_checks.check_unshifted(row, validation)
    if student:
        row_checks.check_unguided(row)
    row = row_checks.fill_trigger_word(row, model, validation.negative_prompt)

    geometry = model.geometry
    height, width, frames, fps = geometry.native
    size = validation.height or stored["height"] or height, validation.width or stored["width"] or width
    window = Window(0, validation.num_frames or stored["num_frames"] or frames, *size, stored["fps"] or fps)
    geometry.check_frames("The length of a validation video", window.frames)
    for side in size:
        geometry.check_side("A side of a validation video", side)
    row_checks.check_video_size(where, window, geometry)
    check_blocks(window, geometry, student)
    default_steps = len(student.timesteps) if student else stored["num_inference_steps"]
    steps = validation.given_steps or default_steps or model.defaults.steps
    return Case(number, row.caption, steps, window, seed=seed, options=row.options)


def _first_frame(row: Row, case: Case, model: Model, student: Student | None) -> tuple[Tensor | None, Tensor | None]:
    """Return the row's first frame and its CLIP features. Each is None if it is unused, or must be made afresh."""
    if row.get("pil_image") is None or not model.accepts(FIRST_FRAME, is_student=bool(student)):
        if model.geometry.conditions.requires(FIRST_FRAME) and not case.first_frame:
            raise RequestError("The validation parquet has no first frames. Give --validation-dataset-file.")
        return None, None
    picture = to_bytes(row["pil_image"])
    size = (case.window.height, case.window.width)
    if len(case.sources) > 1:  # the parquet holds only the first frame, so all are read from their files
        return None, None
    if picture.shape[2:] == size:
        return picture, row["clip_feature"]
    if case.first_frame:  # its file can be read at the right size
        return None, None
    return crop_and_resize(picture[0], *size, from_top=False)[None], None


def sampling_settings(settings: TrainSettings, *, is_student: bool) -> dict[str, Any]:
    """Return the validation solver, shift and sigmas under `fvflow validate`'s names. Refuse conflicting flags."""
    solver = settings.validation_solver
    sigmas = settings.validation_sigmas
    if is_student and solver:
        raise RequestError("A few-step student has no solver. Leave out --validation-solver.")
    if is_student and settings.validation_draft:
        raise RequestError("A few-step student has no steps to skip. Leave out --validation-draft.")
    if sigmas and settings.validation_sampling_steps:
        raise RequestError("--validation-sigmas has one level for each step. Leave out --validation-sampling-steps.")
    if sigmas and settings.validation_flow_shift:
        raise RequestError("--validation-sigmas are used as they are. Leave out --validation-flow-shift.")
    if sigmas and solver == "scheduler":
        raise RequestError("--validation-solver scheduler has noise levels of its own. Leave out --validation-sigmas.")
    if not (is_student or solver or sigmas) and legacy_sampling_steps(settings):
        solver = "scheduler"
    return {"flow_shift": settings.validation_flow_shift, "solver": solver, "sigmas": sigmas}


def legacy_sampling_steps(settings: TrainSettings) -> dict[str, int]:
    """Return each caption's sampling steps if the run's first scores predate the `solver` field, or else {}.

    Such a run goes on with the model's scheduler file and those steps, so that its scores stay comparable.
    """
    folder = RunFolder(settings.output_dir)
    steps = folder.validated_steps()
    if not steps:
        return {}
    scores = json.loads(folder.storage.read(f"{VALIDATION}/step_{steps[0]}.json"))
    if "solver" in scores:
        return {}
    return {video["caption"]: video["inference_steps"] for video in scores["videos"]}
