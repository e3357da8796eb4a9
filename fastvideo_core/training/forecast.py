"""What a run would do and need, found without loading any weights."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from fastvideo_core.models.geometry import TEXT_LENGTH
from fastvideo_core.models.model import Model, open_model
from fastvideo_core.training import sharding
from fastvideo_core.training.checks import mesh_shape, trained_component
from fastvideo_core.training.corpus import Corpus
from fastvideo_core.training.disk import forecast_disk
from fastvideo_core.training.order import order_for
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

_MOST_PLANNED = 200_000  # samples, for the fill


@dataclass(frozen=True)
class Memory:
    """Bytes on each GPU."""

    weights: int
    gradients: int
    optimiser: int  # with the moving average
    gathered: int  # the blocks that are unsharded at one time, with their gradients
    activations: int

    @property
    def total(self) -> int:
        return sum(asdict(self).values())


def forecast(settings: TrainSettings) -> dict[str, Any]:
    model = open_model(settings.model_path, settings.cache)
    component = trained_component(settings, model)
    ranks = (settings.ranks_per_node or torch.cuda.device_count() or 1) * (settings.nnodes or 1)
    _, shards = mesh_shape(settings, ranks)
    corpus = Corpus(settings, model)
    longest = max(int(source.tokens.max()) for source in corpus.sources)
    tokens, videos, fill = longest * settings.train_batch_size, settings.train_batch_size, None
    if settings.pack_tokens:
        (fill, videos), tokens = _packing(corpus, settings), settings.pack_tokens
    memory = estimate_memory(settings, model, component, shards, tokens, videos)

    passes = settings.gradient_accumulation_steps * ranks // settings.sp_size
    return {
        "samples": corpus.samples,
        "held_out": len(corpus.held_out),
        "dropped": sum(len(each.dataset) - len(each.training) for each in corpus.sources) - len(corpus.held_out),
        **({"fill": fill, "packs": passes} if fill else {"global_batch": passes * settings.train_batch_size}),
        "ranks": ranks,
        "longest_tokens": longest,
        "memory_bytes": memory.total,
        "memory": asdict(memory),
        **forecast_disk(settings, model, component),
    }


def estimate_memory(
    settings: TrainSettings, model: Model, component: str, shards: int, tokens: int, videos: int = 1
) -> Memory:
    """For a forward pass of `videos` with `tokens` in all. CUDA's own context and fragmentation come on top."""
    gpu = torch.device("cuda")
    denoiser, config = sharding.build(settings, model, component, World(0, 1, gpu)), model.configs[component]
    size = 2 if sharding.uses_bf16(settings, gpu) else 4
    resident = 0 if settings.cpu_offload else 1 / shards
    trainable = sum(weight.nbytes for weight in denoiser.parameters() if weight.requires_grad)
    block = list(denoiser.blocks[0].parameters())
    block_weights = size * sum(weight.numel() for weight in block)
    outside = sum(weight.nbytes for name, weight in denoiser.named_parameters() if not name.startswith("blocks."))
    gathered = 2 * outside + 2 * block_weights + 2 * sum(weight.nbytes for weight in block if weight.requires_grad)

    # What a block keeps of each token for its backward pass: twice the feed-forward width and 14 times the model's in
    # the computing precision, and 8 times in float32, of which half serve only the modulation's own gradients.
    width, ours = config["num_attention_heads"] * config["attention_head_dim"], math.ceil(tokens / settings.sp_size)
    context = videos * (TEXT_LENGTH + model.geometry.image_tokens) * width * size
    kept = (
        ours * (size * (2 * config["ffn_dim"] + 14 * width) + 4 * (4 if settings.lora_training else 8) * width)
        + 4 * context
    )
    products = ours * size * (config["ffn_dim"] + 9 * width) + 2 * context
    layers, recomputed = len(denoiser.blocks), len(sharding.checkpointed_layers(settings, len(denoiser.blocks)))
    boundary = ours * size * width + (products if settings.checkpointing == "ops" else 0)
    activations = (layers - recomputed + bool(recomputed)) * kept + recomputed * boundary
    is_sharded = shards > 1 or settings.cpu_offload
    return Memory(
        weights=int(resident * sum(weight.nbytes for weight in denoiser.parameters())),
        gradients=int(resident * trainable),
        optimiser=int(resident * trainable * (3 if settings.ema_decay else 2)),
        gathered=gathered if is_sharded else 0,
        # Unsharded under autocast, a block also keeps the bf16 copies of its trainable weights.
        activations=activations
        + (0 if is_sharded or size == 4 or settings.lora_training else (layers - recomputed) * block_weights),
    )


def _packing(corpus: Corpus, settings: TrainSettings) -> tuple[float, int]:
    """The fill of the run's first packs, and the most samples in one."""
    assert settings.pack_tokens
    order, packs, samples = order_for(corpus, settings, 1), list[list[int]](), 0
    while samples < min(_MOST_PLANNED, corpus.samples) or len(packs) < 100:
        for pack in next(order):
            packs.append([order.weight(sample) for sample in pack])
            samples += len(pack)
    return sum(map(sum, packs)) / len(packs) / settings.pack_tokens, max(map(len, packs))
