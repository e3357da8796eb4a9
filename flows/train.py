"""download -> train."""

import logging

from prefect.utilities.annotations import quote

from fastvideo_core.errors import WorkError
from fastvideo_core.training.defaults import with_dataset_defaults
from fastvideo_core.training.experts import joined, runs_of
from fastvideo_core.training.memory.planner import smaller_gpu_memory
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import TrainSummary
from flows.flow import Summary, flow
from flows.settings import TrainFlowSettings
from tasks.download import download_model
from tasks.runtime.cluster import Cluster, ray_cluster
from tasks.training import check_training, forecast_training, launch_training, reporting_signals

log = logging.getLogger("fastvideo_core.training")


@flow(name="train")
def train(settings: TrainFlowSettings) -> Summary:
    """Fine-tune a video transformer under torchrun, and export it in diffusers format. It resumes by itself."""
    settings = with_dataset_defaults(settings)
    model = download_model(settings)
    check_training(settings, model)
    pinned = TrainSettings.part_of(settings.model_copy(update={"model_path": model.name}))
    if settings.dry_run:
        return dict(forecast_training(pinned).model_dump())
    with ray_cluster(settings) as cluster:
        summaries = [_trained(each, cluster, settings.retries) for each in runs_of(pinned, model)]
    return dict(joined(pinned, summaries).model_dump())


def _trained(settings: TrainSettings, cluster: Cluster, retries: int) -> TrainSummary:
    with reporting_signals(settings):
        while True:
            try:
                summary: TrainSummary = launch_training.with_options(retries=retries)(settings, quote(cluster))
                return summary
            except WorkError as error:
                if not (smaller := smaller_gpu_memory(str(error))):
                    raise
                log.warning("Training ran out of memory, so it goes on as with --gpu-memory %s.", smaller)
                settings = settings.model_copy(update={"gpu_memory": smaller})
