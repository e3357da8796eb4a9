"""The work of `fvflow train`: it checks the settings, and then runs the training under torchrun."""

import logging

from fastvideo_core.errors import TrainingMemoryError
from fastvideo_core.models.families import open_model
from fastvideo_core.training.checks import check_datasets, check_request
from fastvideo_core.training.experts import combine_runs, split_into_runs
from fastvideo_core.training.settings import TrainSettings, with_dataset_defaults
from fastvideo_core.training.summaries import Forecast, TrainSummary
from flows.settings import TrainFlowSettings
from tasks.executor import RayExecutor, ray_executor
from tasks.training import launch_training, report_checkpoint_on_signal

log = logging.getLogger("fastvideo_core.training")


def train(settings: TrainFlowSettings) -> TrainSummary | Forecast:
    settings = with_dataset_defaults(settings)
    with ray_executor(settings) as executor:
        model = executor.step("download model", lambda: open_model(settings.model_path, settings.cache))
        executor.step("check training", lambda: check_request(settings, model))
        # The model's name has the resolved revision, so that every rank and every retry loads the same weights.
        resolved = TrainSettings.extract_from(settings.model_copy(update={"model_path": model.name}))
        if settings.dry_run:
            from fastvideo_core.api import forecast_training

            return executor.step("forecast training", lambda: forecast_training(resolved))
        executor.step("find datasets", lambda: check_datasets(settings, model))
        summaries = [_launch_run(run, executor, settings.retries) for run in split_into_runs(resolved, model)]
    return combine_runs(resolved, summaries)


def _launch_run(settings: TrainSettings, executor: RayExecutor, retries: int) -> TrainSummary:
    """Launch one run. If it runs out of GPU memory, resume it with a smaller memory plan, while there is one."""
    with report_checkpoint_on_signal(settings):
        while True:
            try:
                return launch_training(settings, executor, retries)
            except TrainingMemoryError as error:
                smaller = error.smaller_gpu_memory
                if not smaller:
                    raise
                log.warning("Training ran out of memory, so it goes on as with --gpu-memory %s.", smaller)
                settings = settings.model_copy(update={"gpu_memory": smaller})
