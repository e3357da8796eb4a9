"""curate -> preprocess -> train -> validate -> compare."""

from fastvideo_core.curation.summary import CurationSummary
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.listing import ListingRecord
from flows.checks import check_prompt_files, check_stages
from flows.compare import compare
from flows.curate import curate
from flows.flow import Summary, flow
from flows.preprocess import preprocess
from flows.settings import PipelineSettings
from flows.train import train
from flows.up_to_date import pipeline_key, remember_pipeline
from flows.validate import validate
from tasks.download import download_model
from tasks.runtime.cluster import ray_cluster
from tasks.task import task
from tasks.ui.pipeline_page import show_pipeline

_check_stages = task(name="check training")(check_stages)
_check_prompt_files = task(name="check validation file")(check_prompt_files)


@flow(name="pipeline", shows_stages=True)
def pipeline(settings: PipelineSettings) -> Summary:
    """From videos and captions to a fine-tuned and validated model."""
    # Better now than after hours of the stages before.
    _check_stages(settings, model := download_model(settings.train))
    _check_prompt_files(settings)

    summary: Summary = {}
    key, seen = pipeline_key(settings, model), ListingRecord(settings.output_dir)
    with ray_cluster(settings):
        try:
            if settings.curate:
                summary["curate"] = curate(settings.curate)
                CurationSummary.model_validate(summary["curate"]).check_any_kept()
            summary["preprocess"] = preprocess(settings.preprocess)
            summary["warnings"] = [warning for stage in list(summary.values()) for warning in stage["warnings"]]
            summary["train"] = train(settings.train)
            with seen.recording():
                summary |= validate(settings.validation_beside_base)
                if settings.compare:
                    summary["compare"] = compare(settings.compare)
                    summary["warnings"] += summary["compare"]["warnings"]
        except FvflowError as error:
            error.summary = summary = summary | error.summary
            show_pipeline(summary, settings.output_dir)
            raise
    show_pipeline(summary, settings.output_dir)
    remember_pipeline(settings, key, seen, summary)
    return summary
