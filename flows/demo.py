"""The pipeline on the tiny model and four generated clips, with the scores that put its result in proportion."""

from statistics import fmean

from fastvideo_core.files.locations import join
from fastvideo_core.models.tiny import demo as tiny
from fastvideo_core.sampling.results import ValidationSummary
from flows.flow import Summary, flow
from flows.pipeline import pipeline
from flows.settings import DemoSettings, PipelineSettings
from tasks.download import download_model
from tasks.runtime.cluster import ray_cluster
from tasks.task import task
from tasks.validation import generators, plan_validation, run_cases, score_controls

write_clips = task(name="generate clips")(tiny.write_clips)


class _DemoSummary(ValidationSummary, extra="allow"):
    """A validation's summary, with those of the stages before it and the scores of the controls."""


@flow(name="demo")
def demo(settings: DemoSettings) -> Summary:
    """The whole DAG, offline."""
    with ray_cluster(settings) as cluster:
        cluster.start()
        clips = write_clips(join(settings.output_dir, "clips"))
        stages = PipelineSettings.parse(tiny.config(clips) | settings.model_dump())
        summary = pipeline(stages)

        trained = stages.validation
        before = trained.model_copy(update={"model_path": "tiny", "output_dir": join(settings.output_dir, "untrained")})
        model = download_model(before)
        cases = plan_validation(before, model)[0].cases
        with generators(cluster, settings, before, model, cases) as pool:
            untrained = run_cases(pool, cases)
            scores = score_controls(pool, [video["video"] for video in summary["videos"]])

    scores["ssim_untrained"] = fmean(video.ssim_mean for video in untrained if video.ssim_mean is not None)
    scores["passed"] = tiny.has_learned(summary["ssim_mean"], scores)
    return _DemoSummary(**summary | scores).checked().model_dump()
