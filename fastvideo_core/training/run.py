"""The entry to training for one rank. It makes an `Attempt` at each run that the settings ask for."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.models.devices import is_out_of_memory, release_memory
from fastvideo_core.models.families import open_model
from fastvideo_core.training.attempt import Attempt, OnStep
from fastvideo_core.training.checks import check_ineffective_settings
from fastvideo_core.training.experts import combine_runs, split_into_runs
from fastvideo_core.training.parallel import World, join_world, launched_ranks
from fastvideo_core.training.run_folder import full_disk_errors
from fastvideo_core.training.settings import TrainSettings, with_dataset_defaults
from fastvideo_core.training.stopping import Watchdog
from fastvideo_core.training.summaries import TrainSummary

_ENVIRONMENT_DEFAULTS = ("GLOO_SOCKET_IFNAME", "WANDB_ERROR_REPORTING")  # variables that a run sets if they are unset


def train_model(
    settings: TrainSettings | Mapping[str, Any], *, on_progress: Callable[[str, int, int], None] | None = None
) -> TrainSummary:
    """Train in this process, as the only rank or as one rank of the caller's torchrun, and export the model.

    It resumes as `fvflow train` does. `on_progress` is called after each step with "train", the step and the last step.
    """
    settings = TrainSettings.coerce(settings)
    if settings.dry_run:
        raise RequestError("A dry run trains no model. Leave out dry_run, or call forecast_training.")
    _, ranks, _ = launched_ranks()
    nodes = settings.nnodes or 1
    asked = settings.ranks_per_node * nodes if settings.ranks_per_node else max(nodes, ranks)
    if asked != ranks:
        raise RequestError(
            f"The settings ask for {asked} ranks, and this program runs as {ranks}. Start it under a torchrun with "
            "that many, or leave out nproc_per_node, num_gpus and nnodes, or use `fvflow train`, which starts them."
        )
    if dist.is_initialized():
        raise RequestError(
            "Training forms a process group of its own, and this process has one. Call "
            "torch.distributed.destroy_process_group() first."
        )

    def on_step(metrics: Mapping[str, Any], last_step: int) -> None:
        if on_progress:
            on_progress("train", metrics["step"], last_step)

    with _restore_process_state(), join_world(settings) as world:
        return train(settings, world, on_step)


@contextmanager
def _restore_process_state() -> Iterator[None]:
    """Undo the changes that training makes to the caller's environment, exception hook and torch settings."""
    with ExitStack() as undo:
        for name in set(_ENVIRONMENT_DEFAULTS) - os.environ.keys():
            undo.callback(os.environ.pop, name, None)
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch wraps the hook for each process group
        matmul = torch.backends.cuda.matmul  # --allow-tf32 changes its precision
        undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        with suppress(RuntimeError):  # torch's getter raises if the caller has set `fp32_precision`
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield


def train(settings: TrainSettings, world: World, on_step: OnStep | None = None) -> TrainSummary:
    """Train to the last step, resuming if possible. `on_step` gets each step's metrics and the last step's number."""
    with_defaults = world.once(lambda: with_dataset_defaults(settings))
    runs = world.once(lambda: split_into_runs(with_defaults, open_model(settings.model_path, settings.cache)))
    world.once(lambda: check_ineffective_settings(runs[0]))
    summaries = []
    for number, run_settings in enumerate(runs):
        summaries.append(_train_one(run_settings, runs[number + 1 :], world, on_step))
        release_memory()
    return world.once(lambda: combine_runs(settings, summaries))


def _train_one(
    settings: TrainSettings, later_runs: list[TrainSettings], world: World, on_step: OnStep | None
) -> TrainSummary:
    torch.backends.cuda.matmul.allow_tf32 = settings.allow_tf32
    with (
        Watchdog(settings.stall_seconds, world.rank) as watchdog,
        full_disk_errors(settings.output_dir),
        ExitStack() as cleanup,
    ):
        signals = cleanup.enter_context(ExitStack())  # closed last, so that signals are handled during the cleanup
        attempt = Attempt(settings, later_runs, world, cleanup)
        if attempt.start.is_done:
            return world.once(attempt.report_done)
        try:
            attempt.load(cleanup)
            signals.enter_context(attempt.stop.listening(watchdog.shorten_limit))
            return attempt.train_until_done(watchdog, on_step)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, FvflowError) or not is_out_of_memory(error):
                raise
            raise attempt.planner.out_of_memory_error() from error
