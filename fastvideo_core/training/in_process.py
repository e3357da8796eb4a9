"""Training in the caller's own process."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from fastvideo_core.errors import RequestError
from fastvideo_core.training.parallel import joined_world, launched_ranks
from fastvideo_core.training.run import train
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import TrainSummary

_VARIABLES = ("GLOO_SOCKET_IFNAME", "WANDB_ERROR_REPORTING")  # to which a run gives defaults


def train_model(
    settings: TrainSettings | Mapping[str, Any], *, on_progress: Callable[[str, int, int], None] | None = None
) -> TrainSummary:
    """Train in this process, as the only rank or as one rank of the caller's torchrun, and export the model.

    It resumes as `fvflow train` does. `on_progress` is called after each step with "train", the step and the last step.
    """
    settings = TrainSettings.coerce(settings)
    if settings.dry_run:
        raise RequestError("A dry run trains no model. Leave out dry_run, or call forecast_training.")
    ranks, nodes = launched_ranks()[1], settings.nnodes or 1
    if (asked := (settings.ranks_per_node or 0) * nodes or max(nodes, ranks)) != ranks:
        raise RequestError(
            f"The settings ask for {asked} ranks, and this program runs as {ranks}. Start it under a torchrun with "
            "that many, or leave out nproc_per_node, num_gpus and nnodes, or use `fvflow train`, which starts them."
        )
    if dist.is_initialized():
        raise RequestError(
            "Training forms a process group of its own, and this process has one. Call "
            "torch.distributed.destroy_process_group() first."
        )
    with _restoring_process(), joined_world(settings) as world:
        return train(
            settings, world, on_progress and (lambda metrics, last: on_progress("train", metrics["step"], last))
        )


@contextmanager
def _restoring_process() -> Iterator[None]:
    with ExitStack() as undo:
        for name in set(_VARIABLES) - os.environ.keys():
            undo.callback(os.environ.pop, name, None)
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # which torch wraps for each process group
        products = torch.backends.cuda.matmul  # which --allow-tf32 sets
        undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
        with suppress(RuntimeError):  # torch refuses to tell once the caller has set the above
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield
