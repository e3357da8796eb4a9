"""A whole validation: plan, generate each case, and gate. The validate flow spreads the same steps over actors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastvideo_core.evaluation.cases import Case, plan_cases
from fastvideo_core.evaluation.folder import claim, write_scores
from fastvideo_core.evaluation.gate import judge_videos
from fastvideo_core.evaluation.results import ValidationSummary, VideoResult
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.families import open_model
from fastvideo_core.models.model import Model


def generate_videos(
    settings: ValidationSettings | Mapping[str, Any], *, on_progress: Callable[[str, int, int], None] | None = None
) -> ValidationSummary:
    """Generate videos in this process, score them against their references, and write them beside ssim.json.

    `settings` has the keys of `fvflow validate`. `on_progress` is given the stage, which
    is "validate", the videos that are done and their total. A wrong request raises a `ValueError`. A mean SSIM below
    `min_ssim` raises a `RuntimeError`, whose `summary` is what ssim.json holds.
    """
    from fastvideo_core.evaluation.generator import VideoGenerator  # a flow's driver imports this file without torch

    settings = ValidationSettings.coerce(settings)
    model = open_model(settings.model_path, settings.cache)
    cases, report = begin_validation(settings, model), on_progress or (lambda *_: None)
    generator, videos = VideoGenerator(settings, model, cases), []
    report("validate", 0, len(cases))
    for case in cases:
        videos.append(generator.run(case))
        report("validate", len(videos), len(cases))
    return finish_validation(videos, settings.min_ssim, settings.output_dir).checked()


def begin_validation(settings: ValidationSettings, model: Model) -> list[Case]:
    """Plan the cases, and claim the output folder."""
    cases = plan_cases(settings, model)
    claim(settings.output_dir)
    return cases


def finish_validation(videos: Sequence[VideoResult], min_ssim: float | None, output_dir: str) -> ValidationSummary:
    """Judge the videos and write ssim.json, whether or not the gate passes."""
    summary = ValidationSummary(**dict(judge_videos(videos, min_ssim)), output_dir=output_dir)
    write_scores(output_dir, summary.model_dump())
    return summary
