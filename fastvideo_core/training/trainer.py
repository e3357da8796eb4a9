"""A method's networks and optimisers, and the step that updates them under any layout of ranks."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from fastvideo_core.errors import WorkError
from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.network import lora
from fastvideo_core.training.network.sharding import autocast, named_weights
from fastvideo_core.training.objective import Example, Objective
from fastvideo_core.training.optimiser import Optimiser
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

LossTerm = Callable[[], Tensor]  # a part of each example's loss, backpropagated before the next part is computed
Losses = Callable[[Sequence[Example]], Tensor | Sequence[LossTerm]]  # one for each example


class Trainer:
    """Trains the exported network on its objective's loss. A method with further networks overrides `step`."""

    def __init__(
        self,
        settings: TrainSettings,
        denoiser: Denoiser,
        objective: Objective,
        world: World,
        plan: MemoryPlan | None = None,
        others: Mapping[str, Denoiser] | None = None,
    ) -> None:
        """`others` are the networks that the method declares. Several may be one denoiser, with an adapter each."""
        self.settings = settings.with_method_defaults()
        self.objective = objective
        self.world = world
        self.plan = plan or MemoryPlan.from_flags(settings)
        self.denoiser, self.networks = denoiser, {**(others or {}), EXPORTED: denoiser}
        self.optimisers = {
            name: Optimiser(named_weights(self.networks[name], name), self.optimiser_settings(name))
            for name in (EXPORTED, *settings.method.named("trained"))
        }
        self.optimiser = self.optimisers[EXPORTED]

    def optimiser_settings(self, network: str) -> TrainSettings:
        """Return what a network's optimiser goes by. Only the exported one has a moving average."""
        return self.settings if network == EXPORTED else self.settings.model_copy(update={"ema_decay": 0})

    def acting_as(self, network: str) -> AbstractContextManager[None]:
        """Within this, a denoiser that several networks share computes as this one."""
        return lora.adapter_of(self.networks[network], network if network in self.optimisers else None)

    def step(self, step: int, batches: Iterable[Batch]) -> dict[str, float]:
        """Take step `step` (from 1) and return its metrics, `train_loss` among them. `batches` can be reread."""
        return self.update(step, batches, self.losses)

    def losses(self, examples: Sequence[Example]) -> Tensor:
        """Return the exported network's loss on each example."""
        return torch.stack(list(map(self.objective.loss, self.velocities(examples), examples)))

    def velocities(self, examples: Sequence[Example], network: str = EXPORTED) -> list[Tensor]:
        """Return a network's [C, t, h, w] answer to each example, in float32."""
        with self.acting_as(network), autocast(self.settings, self.world.device):
            answers: list[Tensor] = self.networks[network]([example.video for example in examples])
        return answers

    def update(self, step: int, batches: Iterable[Batch], losses: Losses, network: str = EXPORTED) -> dict[str, float]:
        """Take one optimiser step of one network, on the mean of `losses` over all passes and ranks."""
        names, found, total = [], [], torch.zeros((), device=self.world.device)
        for number, batch in enumerate(batches, 1):
            each, weighted = self.accumulate(number, batch, losses, network)
            names += [example.name for example in batch.examples]
            found.append(each)
            total += weighted
        unclipped, rate = self.optimisers[network].clip(), self.optimisers[network].step(step)
        loss, norm = self._mean(total), float(unclipped)  # the step's one wait for the device, when all is queued
        if not math.isfinite(loss + norm):
            gathered = self.world.gather(list(zip(names, torch.cat(found).tolist(), strict=True)))
            pairs = [pair for ours in gathered for pair in ours]
            culprits = {name for name, value in pairs if not math.isfinite(value)} or {name for name, _ in pairs}
            raise WorkError(
                f"The loss or its gradient is not finite at step {step}, on {', '.join(sorted(culprits))}. The "
                "checkpoints are kept. Lower --learning-rate, or check the data with `fvflow verify`."
            )
        return {"train_loss": loss, "learning_rate": rate, "grad_norm": norm}

    def accumulate(
        self, number: int, batch: Batch, losses: Losses | None = None, network: str = EXPORTED
    ) -> tuple[Tensor, Tensor]:
        """Add the gradients of a step's pass `number`, from 1. Return each loss, and the pass's part of the step's."""
        batch, is_last_pass = batch.to(self.world.device), number >= self.settings.gradient_accumulation_steps
        with self.acting_as(network):  # also while its blocks are recomputed
            found = (losses or self.losses)(batch.examples)
            terms, each = [lambda: found] if isinstance(found, Tensor) else found, torch.zeros_like(batch.shares)
            for count, term in enumerate(terms, 1):
                self._exchange_gradients(self.networks[network], is_last_pass and count == len(terms))
                part = term()
                # FSDP averages over all ranks, and we need the sum.
                torch.autograd.backward((part * batch.shares).sum() * self.world.size)
                each += part.detach()
        return each, (each * batch.shares).sum()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean of `losses` over the held-out batches of all ranks."""
        on_device = (batch.to(self.world.device) for batch in batches)
        return self._mean(torch.stack([(self.losses(each.examples) * each.shares).sum() for each in on_device]).sum())

    def tensors(self, *, with_average: bool | None = None) -> dict[str, Tensor]:
        """Return all that a checkpoint holds, as `Optimiser.tensors` does. Other networks' get a prefix."""
        tensors = self.optimiser.tensors(with_average=with_average)
        for network in sorted(self.optimisers.keys() - {EXPORTED}):
            tensors |= {f"{network}.{name}": tensor for name, tensor in self.optimisers[network].tensors().items()}
        return tensors

    def _exchange_gradients(self, network: Denoiser, is_last_pass: bool) -> None:
        if not isinstance(network, FSDPModule) or self.plan.cpu_offload:  # what waits would stay on the GPU
            return
        if self.plan.whole_gradients:
            network.set_requires_gradient_sync(is_last_pass)
        else:
            network.set_requires_all_reduce(is_last_pass)  # between the copies of the model

    def _mean(self, ours: Tensor) -> float:
        return float(self.world.total(ours)) / self.world.sequence_size
