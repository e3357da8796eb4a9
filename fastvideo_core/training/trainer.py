"""The base trainer, which holds a method's networks and optimisers, and takes a step on any layout of ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from fastvideo_core.dataset.paths import root_of
from fastvideo_core.errors import WorkError
from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.models.vsa.sparsity import with_stored_gates
from fastvideo_core.summary import format_command, format_list
from fastvideo_core.training.backward_share import SampledBackward
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.network import lora
from fastvideo_core.training.network.sharding import autocast, named_weights
from fastvideo_core.training.network.sparsity import sparsity_at
from fastvideo_core.training.objective import Example, Objective
from fastvideo_core.training.optimiser import Optimiser
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

LossTerm = Callable[[], Tensor]  # a part of each example's loss, backpropagated before the next part is computed
Losses = Callable[[Sequence[Example]], Tensor | Sequence[LossTerm]]  # gives one loss for each example


class _StepLosses(NamedTuple):
    """This rank's losses in all passes of a step."""

    names: list[str]  # of the examples
    by_example: Tensor
    weighted_sum: Tensor


class Trainer:
    """Trains the exported network on its objective's loss. A method with further networks overrides `step`.

    Build that step from `velocities` and `update`, and make the same calls on every rank. Each trained network's
    optimiser counts its own updates, so a network may skip steps. Checkpoints hold the trained networks and their
    optimisers, and no other state of the trainer, so derive any other state from the step's number.
    """

    def __init__(
        self,
        settings: TrainSettings,
        denoiser: Denoiser,
        objective: Objective,
        world: World,
        plan: MemoryPlan | None = None,
        others: Mapping[str, Denoiser] | None = None,
    ) -> None:
        """`others` are the method's additional networks. Several may share one denoiser, each with its own LoRA."""
        self.settings = settings.with_method_defaults()  # for callers that build a trainer outside a run
        self.objective = objective
        self.world = world
        self.plan = plan or MemoryPlan.from_flags(settings)
        self.denoiser = denoiser
        self.networks = {**(others or {}), EXPORTED: denoiser}
        self.optimisers = {
            name: Optimiser(named_weights(self.networks[name], name), self.optimiser_settings(name))
            for name in (EXPORTED, *settings.method.named("trained"))
        }
        self.optimiser = self.optimisers[EXPORTED]
        # VSA's kernels have no sampled backward pass. Measuring one repeats `losses`, which a subclass may not expect.
        if denoiser.sparsity is not None or type(self).losses is not Trainer.losses:
            self.settings = self.settings.model_copy(update={"exact_backward": True})
        self.sampled_backward = SampledBackward(self.settings, objective.model, self.optimiser.weights.values(), world)
        self._sparsities = {name: network.sparsity for name, network in self.networks.items()}  # VSA's
        for name, network in (others or {}).items():
            if network is denoiser:  # it shares the exported network's base, but not its sparsity
                self._sparsities[name] = with_stored_gates(objective.model, may_download=False).sparsity

    def optimiser_settings(self, network: str) -> TrainSettings:
        """Return the settings of a network's optimiser. Only the exported network has a moving average."""
        return self.settings if network == EXPORTED else self.settings.model_copy(update={"ema_decay": 0})

    def schedule_sparsity(self, step: int) -> None:
        """Give the exported network the VSA sparsity of a step."""
        if self.settings.VSA_sparsity:
            self.denoiser.sparsity = self._sparsities[EXPORTED] = sparsity_at(self.settings, step)

    @contextmanager
    def acting_as(self, network: str) -> Iterator[None]:
        """Temporarily activate this network's LoRA adapter and sparsity, for a denoiser that several networks share."""
        denoiser = self.networks[network]
        previous = denoiser.sparsity
        denoiser.sparsity = self._sparsities[network]
        try:
            with lora.use_adapter(denoiser, network if network in self.optimisers else None):
                yield
        finally:
            denoiser.sparsity = previous

    def step(self, step: int, batches: Iterable[Batch]) -> dict[str, float]:
        """Take step `step` (from 1), and return metrics that include `train_loss`. `batches` may be iterated again."""
        passes = partial(self._accumulate_all, batches, self.losses, EXPORTED)
        losses, metrics = self.sampled_backward.run(step, batches, passes)
        return self._apply_gradients(step, losses, EXPORTED) | metrics

    def losses(self, examples: Sequence[Example]) -> Tensor:
        """Return the exported network's loss on each example."""
        return torch.stack(list(map(self.objective.loss, self.velocities(examples), examples)))

    def velocities(self, examples: Sequence[Example], network: str = EXPORTED) -> list[Tensor]:
        """Return a network's [C, t, h, w] prediction for each example, in float32."""
        with self.acting_as(network), autocast(self.settings, self.world.device):
            predictions: list[Tensor] = self.networks[network]([example.video for example in examples])
        return predictions

    def update(self, step: int, batches: Iterable[Batch], losses: Losses, network: str = EXPORTED) -> dict[str, float]:
        """Take one optimiser step of one network, on the mean of `losses` over all passes and ranks."""
        return self._apply_gradients(step, self._accumulate_all(batches, losses, network), network)

    def _accumulate_all(self, batches: Iterable[Batch], losses: Losses, network: str) -> _StepLosses:
        names = []
        all_losses = []
        total = torch.zeros((), device=self.world.device)
        for number, batch in enumerate(batches, 1):
            example_losses, weighted = self.accumulate(number, batch, losses, network)
            names += [example.name for example in batch.examples]
            all_losses.append(example_losses)
            total += weighted
        return _StepLosses(names, torch.cat(all_losses), total)

    def _apply_gradients(self, step: int, losses: _StepLosses, network: str) -> dict[str, float]:
        grad_norm = self.optimisers[network].clip()
        rate = self.optimisers[network].step(step)
        loss = self._sum_over_data_ranks(losses.weighted_sum)
        norm = float(grad_norm)  # waits for the device, so it comes after all work has been queued
        if not math.isfinite(loss + norm):
            gathered = self.world.gather(list(zip(losses.names, losses.by_example.tolist(), strict=True)))
            named = [name_and_loss for rank_losses in gathered for name_and_loss in rank_losses]
            culprits = {name for name, value in named if not math.isfinite(value)} or {name for name, _ in named}
            checks = [format_command("verify", root_of(location)) for location, _ in self.settings.datasets]
            raise WorkError(
                f"The loss or its gradient is not finite at step {step}, on {', '.join(sorted(culprits))}. The "
                f"checkpoints are kept. Lower --learning-rate, or check the data with {format_list(checks)}."
            )
        return {"train_loss": loss, "learning_rate": rate, "grad_norm": norm}

    def accumulate(
        self, number: int, batch: Batch, losses: Losses | None = None, network: str = EXPORTED
    ) -> tuple[Tensor, Tensor]:
        """Add the gradients of a step's pass `number` (from 1). Return each example's loss, and their weighted sum."""
        batch = batch.to(self.world.device)
        is_last_pass = number >= self.settings.gradient_accumulation_steps
        with self.acting_as(network):  # the adapter must stay active while the backward pass recomputes blocks
            result = (losses or self.losses)(batch.examples)
            terms = [lambda: result] if isinstance(result, Tensor) else result
            example_losses = torch.zeros_like(batch.shares)
            for count, term in enumerate(terms, 1):
                self._set_gradient_sync(self.networks[network], is_last_pass and count == len(terms))
                term_losses = term()
                # FSDP averages over all ranks, and we need the sum.
                torch.autograd.backward((term_losses * batch.shares).sum() * self.world.size)
                example_losses += term_losses.detach()
        return example_losses, (example_losses * batch.shares).sum()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean of `losses` over the held-out batches of all ranks."""
        on_device = (batch.to(self.world.device) for batch in batches)
        weighted = [(self.losses(batch.examples) * batch.shares).sum() for batch in on_device]
        return self._sum_over_data_ranks(torch.stack(weighted).sum())

    def tensors(self, *, with_average: bool | None = None) -> dict[str, Tensor]:
        """Return every tensor of a checkpoint. The tensors of additional networks are prefixed with their names."""
        tensors = self.optimiser.tensors(with_average=with_average)
        for network in sorted(self.optimisers.keys() - {EXPORTED}):
            tensors |= {f"{network}.{name}": tensor for name, tensor in self.optimisers[network].tensors().items()}
        return tensors

    def _set_gradient_sync(self, network: Denoiser, is_last_pass: bool) -> None:
        """Have FSDP put off as much of the gradient exchange as the plan allows, until the step's last pass."""
        if not isinstance(network, FSDPModule) or self.plan.cpu_offload:  # unsent gradients would stay on the GPU
            return
        if self.plan.whole_gradients:
            network.set_requires_gradient_sync(is_last_pass)
        else:
            network.set_requires_all_reduce(is_last_pass)  # only the exchange between replicas is put off

    def _sum_over_data_ranks(self, rank_total: Tensor) -> float:
        return float(self.world.total(rank_total)) / self.world.sequence_size
