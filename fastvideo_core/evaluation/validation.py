"""A whole validation: plan, generate each case, and gate. The validate flow spreads the same steps over actors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.validation_folder import claim_folder, write_scores
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case, plan_cases
from fastvideo_core.sampling.origins import Origins
from fastvideo_core.sampling.results import ValidationSummary, VideoResult, judge_videos
from fastvideo_core.sampling.row_checks import check_student_settings
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.trained import open_trained
from fastvideo_core.sampling.trigger_words import trigger_word_of
from fastvideo_core.sampling.video_settings import ValidationSettings


class Generation(NamedTuple):
    """The videos that one model is to generate."""

    settings: ValidationSettings
    model: Model
    cases: list[Case]


def generate_videos(
    settings: ValidationSettings | Mapping[str, Any], *, on_progress: Callable[[str, int, int], None] | None = None
) -> ValidationSummary:
    """Generate videos in this process, score them against their references, and write them beside ssim.json.

    `settings` has the keys of `fvflow validate`. `on_progress` is given the stage, which
    is "validate", the videos that are done and their total. A wrong request raises a `ValueError`. A mean SSIM below
    `min_ssim` raises a `RuntimeError`, whose `summary` is what ssim.json holds.
    """
    from fastvideo_core.evaluation.generator import VideoGenerator  # a flow's driver imports this file without torch
    from fastvideo_core.models.devices import release_memory

    settings = ValidationSettings.coerce(settings)
    model = open_trained(settings.model_path, settings.cache)
    report, scored = on_progress or (lambda *_: None), list[list[VideoResult]]()
    generations = begin_validation(settings, model)
    total = sum(len(each.cases) for each in generations)
    report("validate", 0, total)
    for generation in generations:
        generator = VideoGenerator(*generation)
        scored.append([])
        for case in generation.cases:
            scored[-1].append(generator.run(case))
            report("validate", sum(map(len, scored)), total)
        del generator
        release_memory()
    return finish_validation(settings, *scored).checked()


def begin_validation(settings: ValidationSettings, model: Model) -> list[Generation]:
    """Plan the model's videos, and then any of its base's, and claim their folders."""
    student = Student.of(model)
    if student and not settings.compare_with_base:
        check_student_settings(settings, model, student)
    generations = [Generation(settings, model, plan_cases(settings, model))]
    if settings.compare_with_base:
        generations += _of_the_base(generations[0])
    claim_folder(settings.output_dir, *(each.cases for each in generations))
    return generations


def _of_the_base(own: Generation) -> list[Generation]:
    if not own.model.metadata.base_model:
        raise RequestError(
            f"{own.model.name} is no export of `fvflow train`, so it has no base. Leave out --compare-with-base."
        )
    if not (referenced := {case.number for case in own.cases if case.reference}):
        return []
    remedy = "repeat its `fvflow train` command with that --model-path. Or leave out --compare-with-base"
    model = Origins.of(own.model, own.settings.cache).base(remedy)
    dataset = own.settings.data_path or own.model.metadata.data_path
    if dataset and read_manifest(Storage(paths.root_of(dataset))).request is None:
        dataset = None
    changes = {
        "model_path": model.name,
        "data_path": dataset,
        "output_dir": join(own.settings.output_dir, "base"),
        "min_ssim": None,
    }
    settings = own.settings.model_copy(update=changes)
    trained = own.model.metadata
    metadata = model.metadata.replace(
        first_frame_rate=trained.first_frame_rate, trigger_word=trigger_word_of(own.model)
    )
    if dataset and trained.data_path:
        metadata = metadata.replace(**trained.model_dump(include={"data_path", "data_version", "held_out"}))
    cases = plan_cases(settings, replace(model, metadata=metadata))
    return [Generation(settings, model, [case for case in cases if case.number in referenced])]


def finish_validation(
    settings: ValidationSettings, videos: Sequence[VideoResult], of_the_base: Sequence[VideoResult] = ()
) -> ValidationSummary:
    """Judge the videos and write ssim.json, whether or not the gate passes."""
    base = judge_videos(of_the_base, None)
    if of_the_base:
        write_scores(join(settings.output_dir, "base"), base.model_dump())
    scores = {name_of(each.video): {"base_ssim_mean": each.ssim_mean} for each in of_the_base}
    judged = judge_videos(
        [each.model_copy(update=scores.get(name_of(each.video))) for each in videos], settings.min_ssim
    )
    summary = ValidationSummary(**dict(judged), output_dir=settings.output_dir, base_ssim_mean=base.ssim_mean)
    write_scores(settings.output_dir, summary.model_dump())
    return summary
