"""One optimiser step, the same for every objective and layout."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from fastvideo_core.errors import WorkError
from fastvideo_core.families.wan.denoiser import Denoiser
from fastvideo_core.training.loader import Batch
from fastvideo_core.training.memory import MemoryPlan
from fastvideo_core.training.objectives import Objective
from fastvideo_core.training.optimiser import Optimiser, learning_rate
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.sharding import autocast, named_weights


class Trainer:
    def __init__(
        self,
        settings: TrainSettings,
        denoiser: Denoiser,
        objective: Objective,
        world: World,
        plan: MemoryPlan | None = None,
    ) -> None:
        self.plan = plan or MemoryPlan.from_flags(settings)
        self._settings, self._objective, self._world = settings, objective, world
        self.denoiser, self.optimiser = denoiser, Optimiser(named_weights(denoiser), settings)

    def autocast(self) -> AbstractContextManager[None]:
        return autocast(self._settings, self._world.device)

    def step(self, step: int, batches: Iterable[Batch]) -> dict[str, float]:
        names, losses, total = [], [], torch.zeros((), device=self._world.device)
        for number, batch in enumerate(batches, 1):
            each, weighted = self.accumulate(number, batch)
            names += [example.name for example in batch.examples]
            losses.append(each)
            total += weighted
        unclipped = self.optimiser.clip()
        self.optimiser.step(step)
        loss, norm = self._mean(total), float(unclipped)  # the step's one wait for the device, when all is queued
        if not math.isfinite(loss + norm):
            found = [
                pair
                for ours in self._world.gather(list(zip(names, torch.cat(losses).tolist(), strict=True)))
                for pair in ours
            ]
            culprits = {name for name, value in found if not math.isfinite(value)} or {name for name, _ in found}
            raise WorkError(
                f"The loss or its gradient is not finite at step {step}, on {', '.join(sorted(culprits))}. The "
                "checkpoints are kept. Lower --learning-rate, or check the data with `fvflow verify`."
            )
        return {"train_loss": loss, "learning_rate": learning_rate(self._settings, step), "grad_norm": norm}

    def accumulate(self, number: int, batch: Batch) -> tuple[Tensor, Tensor]:
        """Add the gradients of a step's pass `number`, from 1. Returns the losses, as `_losses` does."""
        self._exchange_gradients(number >= self._settings.gradient_accumulation_steps)
        each, weighted = self._losses(batch)
        torch.autograd.backward(weighted * self._world.size)  # FSDP averages over all ranks, and we need the sum
        return each.detach(), weighted.detach()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        return self._mean(torch.stack([self._losses(batch)[1] for batch in batches]).sum())

    def _exchange_gradients(self, is_last_pass: bool) -> None:
        if not isinstance(self.denoiser, FSDPModule) or self.plan.cpu_offload:  # what waits would stay on the GPU
            return
        if self.plan.whole_gradients:
            self.denoiser.set_requires_gradient_sync(is_last_pass)
        else:
            self.denoiser.set_requires_all_reduce(is_last_pass)  # between the copies of the model

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each example's, and this batch's part of the step's."""
        batch = batch.to(self._world.device)
        with self.autocast():
            velocities = self.denoiser([example.video for example in batch.examples])
        each = torch.stack(list(map(self._objective.loss, velocities, batch.examples)))
        return each, (each * batch.shares).sum()

    def _mean(self, ours: Tensor) -> float:
        return float(self._world.total(ours)) / self._world.sequence_size
