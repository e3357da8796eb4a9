"""The work of `fvflow demo`: the whole pipeline on the tiny model and four generated clips.

It also computes control scores, such as the untrained model's SSIM, which show whether the model has learned.
"""

from collections.abc import Iterator
from typing import Any

from fastvideo_core.errors import WorkError
from fastvideo_core.evaluation.validation import finish_validation, plan_validation, score_videos
from fastvideo_core.executor import Executor
from fastvideo_core.files.locations import join
from fastvideo_core.models.families import open_model
from fastvideo_core.models.tiny import demo as tiny
from fastvideo_core.sampling.video_jobs import video_workers
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.summary import Block, Summary
from flows.settings import DemoSettings, PipelineSettings
from flows.work.dispatch import run_subflow
from tasks.executor import ray_executor

_WORKER = "fastvideo_core.evaluation.demo_worker:DemoWorker"


class DemoSummary(Summary):
    """The pipeline's summary, and the scores of the controls. `--json` has the fields of both at its top level."""

    pipeline: Summary
    controls: dict[str, float]
    passed: bool

    def describe(self) -> Iterator[Block]:
        yield from self.pipeline.describe()
        yield (
            "For comparison, the SSIM of the untrained model is {ssim_untrained:.3f}, of the wrong clip "
            "{ssim_wrong_clip:.3f}, of a flat image {ssim_flat:.3f}, and of the VAE's own reconstruction "
            "{ssim_reconstruction:.3f}."
        ).format(**self.controls)

    def all_warnings(self) -> list[str]:
        return self.pipeline.all_warnings()

    def as_dict(self) -> dict[str, Any]:
        return self.pipeline.as_dict() | self.controls | {"passed": self.passed}


def demo(settings: DemoSettings) -> DemoSummary:
    with ray_executor(settings) as executor:
        clips = executor.step("generate clips", lambda: tiny.write_clips(join(settings.output_dir, "clips")))
        executor.expect_jobs()
        stages = PipelineSettings.parse(tiny.config(clips) | settings.model_dump())
        pipeline = run_subflow("pipeline", stages)
        result = pipeline.as_dict()
        changes = {"model_path": "tiny", "output_dir": join(settings.output_dir, "untrained"), "min_ssim": None}
        untrained = ValidationSettings.extract_from(stages.validation).model_copy(update=changes)
        controls = _score_controls(untrained, [video["video"] for video in result["videos"]], executor)

    passed = tiny.has_learned(result["ssim_mean"], controls)
    summary = DemoSummary(pipeline=pipeline, controls=controls, passed=passed)
    if not passed:
        scored = f"with a mean SSIM of {result['ssim_mean']:.3f}"
        raise WorkError(f"The gate did not pass, {scored}. The videos are in {result['output_dir']}.", summary)
    return summary


def _score_controls(untrained: ValidationSettings, videos: list[str], executor: Executor) -> dict[str, float]:
    """Return the untrained model's SSIM, and that of the other controls for the trained model's `videos`."""
    model = open_model(untrained.model_path, untrained.cache)
    plan = executor.step("plan validation", lambda: plan_validation(untrained, model))
    with executor.pool(video_workers(plan.store, plan.requests, class_name=_WORKER)) as pool:
        ssim = finish_validation(untrained, *score_videos(plan, pool)).ssim_mean
        controls = pool.run("score controls", lambda worker: worker.controls(plan.requests, videos))
    return {**controls, "ssim_untrained": ssim}
