"""The training loop, the same for every objective."""

import json
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.models.model import Model, open_model
from fastvideo_core.models.modules import load_module
from fastvideo_core.training.data import Batch, open_training_data, steps_of
from fastvideo_core.training.export import export
from fastvideo_core.training.objectives import FlowMatching, Objective
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings


def train(settings: TrainSettings, world: World) -> None:
    model = open_model(settings.model_path, settings.cache)
    if len(model.transformers) > 1:
        raise RequestError(f"{model.name} has two experts, and only models with one transformer can be trained.")
    objective = FlowMatching(settings, model.geometry)
    dataset = open_training_data(settings, model, objective.schema)
    trainer = Trainer(settings, model, objective, world)
    folder = RunFolder(Path(settings.output_dir))

    began = finished = time.perf_counter()
    for step, batches in enumerate(steps_of(dataset, settings, world), 1):
        metrics = {"step": step, **trainer.step(batches)}
        started, finished = finished, time.perf_counter()
        metrics |= {"step_time": finished - started, "avg_step_time": (finished - began) / step}
        if world.rank == 0:
            with folder.metrics.open("w" if step == 1 else "a") as stream:
                stream.write(json.dumps(metrics) + "\n")
    export(trainer.transformer, model, settings, folder, world)


def learning_rate_factor(settings: TrainSettings, done: int) -> float:
    """For the step after `done` finished ones."""
    if done < settings.lr_warmup_steps:
        return (done + 1) / settings.lr_warmup_steps
    progress = (done - settings.lr_warmup_steps) / max(1, settings.max_train_steps - settings.lr_warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        settings.lr_scheduler
    ]


class Trainer:
    def __init__(self, settings: TrainSettings, model: Model, objective: Objective, world: World) -> None:
        self._settings, self._objective, self._world = settings, objective, world
        self.transformer = load_module(model, "transformer", "fp32", torch.device("cpu")).train().requires_grad_(True)
        if settings.gradient_checkpointing:
            self.transformer.enable_gradient_checkpointing()
        world.shard(self.transformer)
        self._optimiser = torch.optim.AdamW(
            self.transformer.parameters(), lr=settings.learning_rate, weight_decay=settings.weight_decay, foreach=True
        )
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimiser, partial(learning_rate_factor, settings))
        self._bf16 = settings.mixed_precision == "bf16" or (
            settings.mixed_precision == "auto" and world.device.type == "cuda"
        )

    def step(self, batches: list[Batch]) -> dict[str, Any]:
        samples = sum(len(batch["id"]) for batch in batches)
        losses: list[tuple[str, float]] = []
        # Sharded ranks must make equally many passes, so one whose rows needed fewer repeats a batch at no weight.
        for number in range(max(self._world.gather(len(batches)))):
            batch, counts = batches[min(number, len(batches) - 1)], number < len(batches)
            with torch.autocast(self._world.device.type, torch.bfloat16, enabled=self._bf16):
                each = self._objective.losses(self.transformer, batch, self._world.device)
            torch.autograd.backward(each.sum() * (counts / samples))
            if counts:
                losses += zip(batch["file_name"], each.tolist(), strict=True)
        losses = [pair for share in self._world.gather(losses) for pair in share]

        norm = torch.nn.utils.clip_grad_norm_(self.transformer.parameters(), self._settings.max_grad_norm)
        grad_norm = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if not math.isfinite(grad_norm):
            culprits = [name for name, loss in losses if not math.isfinite(loss)] or [name for name, _ in losses]
            raise WorkError(
                f"The loss or its gradient is not finite at step {self._schedule.last_epoch + 1}, on "
                f"{', '.join(sorted(set(culprits)))}. Lower --learning-rate, or check the data with `fvflow verify`."
            )
        learning_rate = self._schedule.get_last_lr()[0]
        self._optimiser.step()
        self._optimiser.zero_grad()
        self._schedule.step()
        loss = sum(value for _, value in losses) / len(losses)
        return {"train_loss": loss, "learning_rate": learning_rate, "grad_norm": grad_norm}
