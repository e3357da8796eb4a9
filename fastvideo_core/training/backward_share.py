"""Choosing the share of rows that attention's backward pass visits, from the variance that each share adds.

A smaller share makes a step cheaper and its gradient noisier. The steps that a run needs to reach a given loss grow in
proportion to the gradient's mean square (McCandlish and others, arXiv 1812.06162). So the best share has the lowest
cost of a step, times one plus its added variance relative to that mean square.

That cost is counted in FLOPs. It never depends on a timer or on the memory plan, or a resumed run would differ.
"""

import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastvideo_core.keys import seed_of
from fastvideo_core.models.model import Model
from fastvideo_core.models.sampled_attention import RowSampling, checked_kernel
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.network.sharding import compute_dtype
from fastvideo_core.training.parallel import World, local_tensor
from fastvideo_core.training.saving.history import VarianceMeasurement, VarianceRecord
from fastvideo_core.training.settings import TrainSettings

Result = TypeVar("Result")

EXACT = 1.0
SHARES = (1 / 2, 1 / 4, 1 / 8)
_MIN_SAVING = 0.15  # of a step's arithmetic. Sequences that are too short to save this much stay exact
_MIN_GAIN = 1.05  # by which a share must beat the larger ones, since the measurements are themselves noisy
_SMALL_VARIANCE = 0.5  # if the smallest share adds no more, the other shares need no passes of their own
_FIRST_MEASURED_STEPS = (1, 4, 16, 64)
_STEPS_BETWEEN_MEASUREMENTS = 256
_KEPT_MEASUREMENTS = 4
_COMPARED_VALUES = 4096  # of each weight's gradient, so that a measurement needs no copy of the gradients
_BACKWARD_COST = 2.5  # of attention, in forward passes
_MAX_TOKENS = 2**24
_UNUSABLE = 1e30  # stands for a variance that is not finite, which JSON cannot hold


class SampledBackward:
    """Runs each step's passes at the best share, and measures the shares on some steps."""

    def __init__(self, settings: TrainSettings, model: Model, weights: Iterable[Tensor], world: World) -> None:
        self._settings = settings
        self._geometry = model.geometry
        self._size = model.family.transformer_size(model)
        self._weights = list(weights)
        self._world = world
        self.records: dict[int, VarianceRecord] = {}  # by the power of two above a step's longest sequence
        self.check_for_stop: Callable[[], None] = lambda: None  # a stop must not wait for all passes of a measurement

    def run(self, step: int, batches: Iterable[Batch], passes: Callable[[], Result]) -> tuple[Result, dict[str, float]]:
        """Call `passes`, which adds a step's gradients to the weights. Return its result, and metrics."""
        if self._settings.exact_backward:
            return passes(), {}
        own_tokens = [self._geometry.tokens(example.sequence_shape) for batch in batches for example in batch.examples]
        tokens = [count for rank_tokens in self._world.gather(own_tokens) for count in rank_tokens]
        if max(tokens) < self.min_tokens or not self._kernel:
            return passes(), {}

        length = 2 ** max(tokens).bit_length()
        record = self.records.get(length, VarianceRecord())
        steps = record.steps + 1
        passes_at = partial(self._passes_at, step, passes)
        if steps in _FIRST_MEASURED_STEPS or steps % _STEPS_BETWEEN_MEASUREMENTS == 0:
            result, measurement = self._measure(passes_at, tokens)
            newest = [*record.measurements, measurement][-_KEPT_MEASUREMENTS:]
            self.records[length] = VarianceRecord(steps=steps, measurements=newest)
            return result, {"backward_share": EXACT, "added_variance": 0.0}
        self.records[length] = VarianceRecord(steps=steps, measurements=record.measurements)
        choice = _choice(record)
        return passes_at(choice["backward_share"]), choice

    def choice_for_longest(self) -> dict[str, Any]:
        """Return the share and its added variance for the run's longest sequences, or nothing if all are exact."""
        if self._settings.exact_backward or not self.records:
            return {}
        return _choice(self.records[max(self.records)])

    def flops(self, tokens: int, share: float) -> float:
        """Count a sample's passes, with all but self-attention recomputed. A run's memory plan must not matter here."""
        return self._flops_if_sampled(tokens, share if tokens >= self.min_tokens else EXACT)

    def _flops_if_sampled(self, tokens: int, share: float) -> float:
        products, attention = self._size.forward_flops(tokens)
        self_attention = self._size.self_attention_flops(tokens)
        other_attention = attention - self_attention
        if self._settings.causal_frames:  # on average, a token sees about half of the others
            self_attention //= 2
        product_passes = 3 if self._settings.lora_training else 4  # frozen weights need no gradients
        exact_part = product_passes * products + (2 + _BACKWARD_COST) * other_attention
        return exact_part + (1 + _BACKWARD_COST * share) * self_attention

    @cached_property
    def min_tokens(self) -> int:
        """The length of the shortest sequence that is worth sampling. It exceeds that of the text and the image."""

        def is_worth_sampling(tokens: int) -> bool:
            is_longer_than_context = tokens > max(self._geometry.text_length, self._geometry.image_tokens)
            saving = 1 - self._flops_if_sampled(tokens, min(SHARES)) / self._flops_if_sampled(tokens, EXACT)
            return is_longer_than_context and saving >= _MIN_SAVING

        return bisect.bisect_left(range(_MAX_TOKENS), True, key=is_worth_sampling)

    @cached_property
    def _kernel(self) -> str | None:
        """The kernel for the sampled pass, or None unless it works on every rank."""
        device = self._world.device
        dtype = compute_dtype(self._settings, device)
        kernel = checked_kernel(self._size.head_width, dtype, device)
        return kernel if all(self._world.gather(kernel)) else None

    def _passes_at(self, step: int, passes: Callable[[], Result], share: float) -> Result:
        assert self._kernel
        seed = seed_of(self._settings.seed, str(step), f"attention rows {self._world.rank}")
        random = torch.Generator(self._world.device).manual_seed(seed)
        with RowSampling(self._kernel, self.min_tokens, share, random).applied():
            return passes()

    def _measure(
        self, passes_at: Callable[[float], Result], tokens: Sequence[int]
    ) -> tuple[Result, VarianceMeasurement]:
        """Compare the step's gradients at each share with the exact ones, which then stay on the weights."""

        def gradients_at(share: float) -> tuple[Result, list[Tensor]]:
            self.check_for_stop()
            for weight in self._weights:
                weight.grad = None
            return passes_at(share), self._gradient_values()

        *larger_shares, smallest = SHARES
        _, sampled = gradients_at(smallest)
        result, exact = gradients_at(EXACT)
        variances = {EXACT: 0.0, smallest: self._relative_variance(sampled, exact)}
        if variances[smallest] <= _SMALL_VARIANCE:
            # The variance follows 1 / share - 1 while it is too small to compound from block to block.
            for share in larger_shares:
                variances[share] = variances[smallest] * (1 / share - 1) / (1 / smallest - 1)
        else:
            for share in larger_shares:
                variances[share] = self._relative_variance(gradients_at(share)[1], exact)
            result, _ = gradients_at(EXACT)

        assert self._settings.max_grad_norm
        squared_norm = min(float(self._squared_norms(exact).sum()), self._settings.max_grad_norm**2)
        flops = {share: sum(self.flops(count, share) for count in tokens) for share in variances}
        return result, VarianceMeasurement(squared_norm=squared_norm, added_variance=variances, flops=flops)

    def _relative_variance(self, sampled: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
        """Return the mean over the weights of a gradient's squared error, relative to its squared norm.

        Adam moves every value by about as much. So a weight counts by its number of values, and not by its norm.
        """
        exact_squares = self._squared_norms(exact)
        ratios = self._squared_norms(map(torch.sub, sampled, exact)) / exact_squares.clamp(min=1e-60)
        sizes = torch.tensor([weight.numel() for weight in self._weights]) * (exact_squares > 0)
        mean = (sizes * ratios).sum() / sizes.sum().clamp(min=1)
        return float(mean.nan_to_num(nan=_UNUSABLE, posinf=_UNUSABLE))

    def _squared_norms(self, gradients: Iterable[Tensor]) -> Tensor:
        """Return each weight's sum of squares over all of its parts."""
        own = torch.stack([values.double().square().sum() for values in gradients]).cpu()
        return self._world.total(own) / self._world.replicas

    def _gradient_values(self) -> list[Tensor]:
        """Return evenly spaced values of this rank's part of each gradient, scaled to have about that part's norm."""
        gradients = []
        for weight in self._weights:
            values = local_tensor(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
            spacing = (len(values) // _COMPARED_VALUES) | 1  # an odd spacing does not keep to a few columns
            gradients.append(values[::spacing] * spacing**0.5)
        return gradients


def _choice(record: VarianceRecord) -> dict[str, float]:
    share = best_share(record.measurements)
    return {"backward_share": share, "added_variance": added_variance(record.measurements, share)}


def added_variance(measurements: Sequence[VarianceMeasurement], share: float) -> float:
    """Return the variance that a share adds, relative to the exact gradient's mean square."""
    variance = sum(measured.squared_norm * measured.added_variance[share] for measured in measurements)
    return variance / max(sum(measured.squared_norm for measured in measurements), 1e-60)


def best_share(measurements: Sequence[VarianceMeasurement]) -> float:
    """Return the share that reaches a given loss with the least arithmetic."""

    def cost(share: float) -> float:
        flops = sum(measurement.flops[share] for measurement in measurements)
        return flops * (1 + added_variance(measurements, share))

    best = EXACT
    for share in SHARES:
        if _MIN_GAIN * cost(share) < cost(best):
            best = share
    return best
