"""preprocess -> train -> validate."""

from fastvideo_core.errors import FvflowError
from flows.flow import Summary, flow
from flows.preprocess import preprocess
from flows.settings import PipelineSettings
from flows.train import train
from flows.validate import validate
from tasks.download import download_model
from tasks.runtime.cluster import ray_cluster
from tasks.training import check_training
from tasks.validation import check_validation_file


@flow(name="pipeline")
def pipeline(settings: PipelineSettings) -> Summary:
    """From videos and captions to a fine-tuned and validated model."""
    # Better now than after hours of the stages before.
    check_training(settings.train, download_model(settings.train), settings.preprocess)
    check_validation_file(settings.validation)

    summary: Summary = {}
    with ray_cluster(settings):
        try:
            summary["preprocess"] = preprocess(settings.preprocess)
            summary["train"] = train(settings.train)
            return summary | dict(validate(settings.validation))
        except FvflowError as error:
            error.summary = summary | error.summary
            raise
