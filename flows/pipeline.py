"""preprocess -> train -> validate."""

from fastvideo_core.errors import FvflowError
from flows.flow import Summary, flow
from flows.preprocess import preprocess
from flows.settings import PipelineSettings
from flows.train import train
from flows.validate import validate
from tasks.cluster import ray_cluster


@flow(name="pipeline")
def pipeline(settings: PipelineSettings) -> Summary:
    """From videos and captions to a fine-tuned and validated model."""
    summary: Summary = {}
    with ray_cluster(settings):
        try:
            summary["preprocess"] = preprocess(settings.preprocess)
            summary["train"] = train(settings.train)
            return summary | dict(validate(settings.validation))
        except FvflowError as error:
            error.summary = summary | error.summary
            raise
