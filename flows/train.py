"""The flow of `fvflow train`: it checks the settings, and then runs the training under torchrun."""

import logging

from prefect.utilities.annotations import quote

from fastvideo_core.errors import TrainingMemoryError
from fastvideo_core.models.families import open_model
from fastvideo_core.training.checks import check_request
from fastvideo_core.training.experts import combine_runs, split_into_runs
from fastvideo_core.training.settings import TrainSettings, with_dataset_defaults
from fastvideo_core.training.summaries import Forecast, TrainSummary
from flows.flow import flow
from flows.settings import TrainFlowSettings
from tasks.executor import ray_executor
from tasks.runtime.cluster import Cluster
from tasks.training import launch_training, report_checkpoint_on_signal

log = logging.getLogger("fastvideo_core.training")


@flow(name="train")
def train(settings: TrainFlowSettings) -> TrainSummary | Forecast:
    """Fine-tune a video transformer under torchrun, and export it in diffusers format. It resumes by itself."""
    settings = with_dataset_defaults(settings)
    with ray_executor(settings) as executor:
        model = executor.step("download model", lambda: open_model(settings.model_path, settings.cache))
        executor.step("check training", lambda: check_request(settings, model))
        # The model's name has the resolved revision, so that every rank and every retry loads the same weights.
        resolved = TrainSettings.extract_from(settings.model_copy(update={"model_path": model.name}))
        if settings.dry_run:
            from fastvideo_core.training.forecast import forecast_training  # it imports torch

            return executor.step("forecast training", lambda: forecast_training(resolved))
        summaries = [_launch_run(run, executor.cluster, settings.retries) for run in split_into_runs(resolved, model)]
    return combine_runs(resolved, summaries)


def _launch_run(settings: TrainSettings, cluster: Cluster, retries: int) -> TrainSummary:
    """Launch one run. If it runs out of GPU memory, resume it with a smaller memory plan, while there is one."""
    with report_checkpoint_on_signal(settings):
        while True:
            try:
                summary: TrainSummary = launch_training.with_options(retries=retries)(settings, quote(cluster))
                return summary
            except TrainingMemoryError as error:
                smaller = error.smaller_gpu_memory
                if not smaller:
                    raise
                log.warning("Training ran out of memory, so it goes on as with --gpu-memory %s.", smaller)
                settings = settings.model_copy(update={"gpu_memory": smaller})
