"""What is generated during training: the validation parquet's rows, with the references that go with them."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.cases import Case, check_blocks, plan_cases
from fastvideo_core.evaluation.inputs import ConditionEncoder, noise_for
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.files.locations import join
from fastvideo_core.loading.dataset import Dataset, open_dataset
from fastvideo_core.media.pixels import fit, to_bytes
from fastvideo_core.media.probe import Window
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import release_memory
from fastvideo_core.records.schemas import Row
from fastvideo_core.rollout.schedule import Student
from fastvideo_core.store import paths
from fastvideo_core.training.data.datasets import TrainingData, check_encoders
from fastvideo_core.training.run_folder import VALIDATION
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    """One validation video, ready to be sampled."""

    case: Case
    conditions: Conditions
    noise: Tensor


def validation_settings(settings: TrainSettings, data: TrainingData) -> ValidationSettings:
    """Return the settings with which `fvflow validate` would make the run's videos."""
    first = data.sources[0]
    stored = first.dataset.manifest and first.dataset.manifest.request
    return ValidationSettings.parse(
        settings.model_dump(
            include={"model_path", "cache_dir", "seed", "validation_dataset_file", "charset", "num_frames"}
        )
        | ({"negative_prompt": stored.settings["negative_prompt"], "data_path": first.dataset.root} if stored else {})
        | {
            "output_dir": join(settings.output_dir, VALIDATION),
            "height": settings.num_height,
            "width": settings.num_width,
            "guidance_scale": settings.validation_guidance_scale,
            "vae_tiling": settings.vae_tiling,
        }
    )


def prepare_prompts(settings: TrainSettings, data: TrainingData, model: Model, device: torch.device) -> list[Prompt]:
    """Encode the validation prompts. The text encoder is loaded only if there is no validation parquet."""
    wanted, student = validation_settings(settings, data), data.objective.student
    not_inherited = {"data_version": None, "held_out": (), "first_frame_rate": None}  # from an export that it starts as
    model = replace(model, note=model.note | not_inherited | data.origin)
    encoder = ConditionEncoder(model, device, settings.cache)
    if parquet := _parquet(settings, data, model):
        negative, *rows = parquet
        cases = _cases_of(rows, parquet, wanted, model, student)
        given = [
            (row["text_embedding"], negative["text_embedding"], *_first_frame(row, case, model, student))
            for row, case in zip(rows, cases, strict=True)
        ]
    else:
        cases = plan_cases(wanted, model, student)
        unwanted = wanted.negative_for(model.family)
        texts = encoder.texts([unwanted, *(case.caption for case in cases)], wanted.text_encoder_precision)
        given = [(texts[case.caption], texts[unwanted], None, None) for case in cases]

    prompts = []
    for case, (text, against, picture, features) in zip(cases, given, strict=True):
        guided = not student and wanted.guidance_for(model).scale > 1
        conditions = encoder.conditions(case, text, against if guided else None, picture, features)
        counts = (case.steps,) if student else settings.validation_sampling_steps or (case.steps,)
        prompts += [
            Prompt(replace(case, steps=steps), conditions, noise_for(case, model.geometry, settings.seed))
            for steps in counts
        ]
    del encoder
    release_memory()
    return prompts


def _parquet(settings: TrainSettings, data: TrainingData, model: Model) -> Dataset | None:
    location, first = settings.validation_preprocessed_path, data.sources[0].dataset
    if (
        not location
        and not settings.validation_dataset_file
        and first.manifest
        and first.manifest.counts.validation_rows
    ):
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


def _cases_of(
    rows: list[Row], parquet: Dataset, wanted: ValidationSettings, model: Model, student: Student | None
) -> list[Case]:
    """Make cases of the rows. Their references come from the parquet's own input file, while that still agrees."""
    kinds = {"video", "image"} if _takes_pictures(model, student) and rows[0].get("pil_image") is None else {"video"}
    if any(row["media_type"] in kinds for row in rows) and (parquet.manifest or wanted.validation_dataset_file):
        try:
            cases = plan_cases(
                wanted.model_copy(update={"data_path": parquet.root} if parquet.manifest else {}), model, student
            )
            if [case.caption for case in cases] == [row["caption"] for row in rows]:
                return cases
            log.warning("The validation file no longer matches its parquet, so the videos are not scored.")
        except RequestError as error:
            log.warning("The validation videos are not scored: %s", error)

    cases, geometry = [], model.geometry
    height, width, frames, fps = geometry.native
    for number, row in enumerate(rows):
        size = wanted.height or row["height"] or height, wanted.width or row["width"] or width
        window = Window(0, wanted.num_frames or row["num_frames"] or frames, *size, row["fps"] or fps)
        geometry.check_frames("The length of a validation video", window.frames)
        for side in size:
            geometry.check_side("A side of a validation video", side)
        steps = len(student.timesteps) if student else row["num_inference_steps"] or model.defaults.steps
        cases.append(Case(number, row["caption"], steps, window))
        check_blocks(window, geometry, student)
    return cases


def _first_frame(row: Row, case: Case, model: Model, student: Student | None) -> tuple[Tensor | None, Tensor | None]:
    """Return the row's picture and its features, as far as they suit the case."""
    if row.get("pil_image") is None or not _takes_pictures(model, student):
        if model.geometry.takes_first_frame and not case.first_frame:
            raise RequestError("The validation parquet has no first frames. Give --validation-dataset-file.")
        return None, None
    picture, size = to_bytes(row["pil_image"]), (case.window.height, case.window.width)
    if picture.shape[2:] == size:
        return picture, row["clip_feature"]
    return None if case.first_frame else fit(picture[0], *size, from_top=False)[None], None


def _takes_pictures(model: Model, student: Student | None) -> bool:
    """Tell whether videos may start from a picture. A student of TI2V learns from text alone."""
    return model.geometry.takes_first_frame or (model.geometry.can_keep_first_frame and not student)
