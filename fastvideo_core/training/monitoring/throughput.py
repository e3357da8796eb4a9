"""How fast a step was, in tokens and against what the cards could do, and how much memory it took."""

import resource
from collections.abc import Iterable

import torch

from fastvideo_core.models.model import Model
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.network.sharding import uses_bf16
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

# Dense bf16 with float32 sums, from NVIDIA's data sheets. The first name that a card's contains counts.
_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_flops(card: str) -> float:
    """Return 0 for a card that is not known."""
    return 1e12 * next((rate for name, rate in _TERAFLOPS.items() if name in card), 0)


class Throughput:
    """Measures steps. Its `mfu` counts one forward and backward pass, so methods with further networks have none."""

    def __init__(self, settings: TrainSettings, model: Model, world: World) -> None:
        self._settings, self._geometry, self._world = settings, model.geometry, world
        self._size, self._peak = model.family.transformer_size(model), 0.0
        if world.device.type == "cuda" and uses_bf16(settings, world.device) and not settings.method.networks:
            self._peak = peak_flops(torch.cuda.get_device_name(world.device))

    def of(self, batches: Iterable[Batch], seconds: float) -> dict[str, float]:
        """Return a step's metrics. Every rank calls this with its own batches, and gets its own peak memory."""
        world, shapes = self._world, [each.target.shape for batch in batches for each in batch.examples]
        ours = torch.tensor(
            [sum(map(self._geometry.tokens, shapes)), sum(map(self.flops, shapes))], dtype=torch.float64
        )
        tokens, flops = (world.total(ours) / world.sequence_size / seconds).tolist()
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if world.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(world.device)
        utilisation = {"mfu": flops / world.size / self._peak} if self._peak else {}
        return {"tokens_per_second": tokens, **utilisation, "peak_memory_bytes": peak}

    def flops(self, shape: torch.Size) -> float:
        """Count a forward and a backward pass, without any recomputation. Frozen weights need no gradients."""
        settings = self._settings
        products, attention = self._size.forward_flops(self._geometry.tokens(shape))
        if settings.causal_frames:  # each block of frames sees only itself and those before it
            attention *= (1 + settings.causal_frames / shape[1]) / 2
        return (2 if settings.lora_training else 3) * products + 3 * attention
