"""How much memory a rank needs under a memory plan, counted from the model's configs without torch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from fastvideo_core.models.model import Model
from fastvideo_core.models.sizes import FILE_BYTES, TransformerSize
from fastvideo_core.training.checks import mesh_shape, trained_component
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.methods.dmd.starts import CRITIC, TEACHER, shared_bases
from fastvideo_core.training.settings import Checkpointing, TrainSettings

GIB = 1 << 30
_CONTEXT_BYTES = 3 * GIB // 2  # CUDA's context, and the workspaces of cuBLAS, cuDNN and NCCL
_FRAGMENTATION = 0.08
_PINNED = 1.55  # torch rounds each block of pinned memory up to a power of two
_PROCESS_BYTES = 3 * GIB  # of host memory: a rank's libraries, and the samples that it reads ahead


@dataclass(frozen=True)
class MemoryPlan:
    """What a run trades for memory. None of it changes the result, beyond rounding."""

    checkpointing: Checkpointing | None = None
    kept_blocks: int = 0  # the last so many are not recomputed
    cpu_offload: bool = False
    inputs_on_host: bool = False  # those of recomputed blocks
    whole_gradients: bool = False  # sharded ranks add up a step's passes by themselves, and exchange only the sum

    @classmethod
    def from_flags(cls, settings: TrainSettings) -> "MemoryPlan":
        return cls(settings.checkpointing, cpu_offload=bool(settings.cpu_offload))

    def recomputed(self, layers: int) -> range:
        last = layers - self.kept_blocks if self.checkpointing else 0
        return range(0, last, 2 if self.checkpointing == "block_skip" else 1)

    def __str__(self) -> str:
        blocks = f"all blocks but {self.kept_blocks}" if self.kept_blocks else "every block"
        recomputation = {
            None: "no recomputation",
            "attention": f"recomputing {blocks}, except for self-attention",
            "ops": f"recomputing {blocks}, except for matrix products",
            "block_skip": "recomputing every second block",
            "full": f"recomputing {blocks}",
        }
        parts = [recomputation[self.checkpointing]]
        parts += ["weights and optimiser in host memory"] * self.cpu_offload
        parts += ["the blocks' inputs in host memory"] * self.inputs_on_host
        parts += ["one exchange of gradients a step"] * self.whole_gradients
        return "; ".join(parts)


@dataclass(frozen=True)
class DescribedPlan(MemoryPlan):
    """A plan as a run's summary gives it."""

    description: str = ""


@dataclass(frozen=True)
class ExplainedPlan(DescribedPlan):
    """A plan as a forecast gives it."""

    reason: str = ""


@dataclass(frozen=True)
class Workload:
    """The largest forward pass of a run, and the ranks that there are for it."""

    tokens: int
    longest: int  # the tokens of one sample
    latent_frames: int  # of that sample
    videos: int = 1
    ranks: int = 1
    bf16: bool = True
    validation_tokens: int = 0  # of the largest video that is generated during training
    encodes_text: bool = False  # whether the text encoder is loaded first
    starts: Mapping[str, Model] = field(default_factory=dict)  # of the networks that do not start as the model


@dataclass(frozen=True)
class Memory:
    """Bytes on each GPU at the peak, and in host memory for each rank."""

    weights: int
    gradients: int
    optimiser: int  # with the moving average
    gathered: int  # the blocks that are unsharded at one time, with their gradients
    activations: int
    validation: int  # what it needs beyond a step
    offloaded: int  # in host memory

    @property
    def allocated(self) -> int:
        return sum(asdict(self).values()) - self.offloaded

    @property
    def parts(self) -> dict[str, int]:
        on_gpu = {name: size for name, size in asdict(self).items() if name != "offloaded"}
        return on_gpu | {"reserve": _CONTEXT_BYTES + int(_FRAGMENTATION * self.allocated)}

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def estimate_memory(settings: TrainSettings, model: Model, work: Workload, plan: MemoryPlan) -> Memory:
    """Count a rank's peak, for a method that holds one network's activations at a time."""
    component, method = trained_component(settings, model), settings.method
    starts = {name: work.starts.get(name, model) for name in (EXPORTED, *method.networks)}
    sizes = {name: each.family.transformer_size(each, component) for name, each in starts.items()}
    shards, computing, size = mesh_shape(settings, work.ranks)[1], 2 if work.bf16 else 4, sizes[EXPORTED]
    adapters = {name: each.lora_block(settings.lora_rank) * settings.lora_training for name, each in sizes.items()}
    learners = {
        name: 4 * (sizes[name].layers * adapters[name] or sizes[name].total)
        for name in (EXPORTED, *method.named("trained"))
    }

    def frozen(size: TransformerSize) -> int:
        return computing * size.total - (computing - 1) * size.layers * size.block * bool(settings.base_precision)

    firsts = [names[0] for _, names in shared_bases(settings, starts)]
    weights = sum(learners.values())
    weights += sum(frozen(sizes[name]) for name in firsts if settings.lora_training or name not in learners)
    optimiser = 2 * sum(learners.values()) + learners[EXPORTED] * bool(settings.ema_decay)
    gradients = (max if method.distils else sum)(learners.values())  # a student and its critic take turns
    share = 0 if plan.cpu_offload else 1 / shards

    gathered = 0
    if is_sharded := work.ranks > 1 or plan.cpu_offload:
        for name, own in sizes.items():
            # The next block arrives while one works, and the last one's gradients are exchanged in float32.
            needed = 2 * computing * (own.block + adapters[name])
            needed += (computing + 4) * (adapters[name] or own.block) * (name in learners)
            needed += own.outside_blocks * (4 if name in learners and not settings.lora_training else computing)
            gathered = max(gathered, needed)
        gathered += int((1 - share) * gradients) * plan.whole_gradients

    def activations(network: str) -> tuple[int, int]:
        if network == EXPORTED and method.distils and method.causal:
            return _of_a_causal_student(settings, model, size, work, plan, is_sharded)
        kept, working, away = _activations(settings, model, sizes[network], work, plan, is_sharded)
        if settings.gradient_accumulation_steps == 1:  # the gradients then grow as the activations are freed
            kept = max(0, kept - int(share * learners[network]))
        return kept + working, away

    active, away = max(map(activations, learners))
    if method.distils:
        tokens = work.tokens / settings.sp_size
        scoring = max(sizes[name].sampling_bytes(tokens, computing) for name in (CRITIC, TEACHER))
        active = max(active, scoring + _cache_bytes(size, tokens, computing) * method.causal)
    resting, step = share * (weights + optimiser), share * gradients + gathered + active

    validating = 0.0
    if work.validation_tokens:
        other_expert = share * frozen(size) * bool(settings.expert)
        sampling = other_expert + gathered + size.sampling_bytes(work.validation_tokens / settings.sp_size, computing)
        validating = max(sampling, model.family.decoding_bytes(model, work.validation_tokens))
    if work.encodes_text:  # before the weights are loaded
        validating = max(validating, computing * model.family.text_encoder_weights(model) - resting)
    return Memory(
        weights=int(share * weights),
        gradients=int(share * gradients),
        optimiser=int(share * optimiser),
        gathered=gathered,
        activations=active,
        validation=int(max(0, validating - step)),
        offloaded=int(_PINNED * away + (_PINNED * (weights + gradients) + optimiser) / shards * plan.cpu_offload),
    )


def host_bytes(settings: TrainSettings, model: Model, work: Workload, memory: Memory) -> int:
    """Count each node's host memory. The first rank also holds a file of the export, and then its bytes."""
    transformer = 4 * model.family.transformer_size(model).total
    passing = 2 * min(FILE_BYTES, transformer)
    return work.ranks // (settings.nnodes or 1) * (_PROCESS_BYTES + memory.offloaded) + passing


def _activations(
    settings: TrainSettings, model: Model, size: TransformerSize, work: Workload, plan: MemoryPlan, is_sharded: bool
) -> tuple[int, int, int]:
    """Count what is kept for the backward pass, what one block works with besides, and what is on the host."""
    tokens, computing = math.ceil(work.tokens / settings.sp_size), 2 if work.bf16 else 4
    context, is_lora = work.videos * (model.geometry.text_length + model.geometry.image_tokens), settings.lora_training
    block = size.block_activations(tokens, context, computing, is_lora=is_lora)
    hidden, whole, working = block.hidden, block.whole, block.working
    if settings.base_precision or (work.bf16 and not is_sharded and not is_lora):  # copies of the weights
        whole += computing * size.block
    each = hidden + {"attention": hidden, "ops": block.products}.get(plan.checkpointing or "", 0)
    recomputed = len(plan.recomputed(size.layers))
    away = max(0, recomputed - 2) * hidden * plan.inputs_on_host  # one is in use, and one on its way
    kept = recomputed * each - away + (size.layers - recomputed) * whole
    if recomputed == size.layers:  # or else it is recomputed in the room that a later block has left
        working += whole + hidden - each
    return kept, working, away


def _of_a_causal_student(
    settings: TrainSettings, model: Model, size: TransformerSize, work: Workload, plan: MemoryPlan, is_sharded: bool
) -> tuple[int, int]:
    """Count the cache and the last block's pass, in which each layer has its own copy of the keys and values."""
    block = replace(work, tokens=work.tokens * settings.block_frames // work.latent_frames)
    kept, working, away = _activations(settings, model, size, block, plan, is_sharded)
    cache = _cache_bytes(size, work.tokens / settings.sp_size, 2 if work.bf16 else 4)
    copies = size.layers - len(plan.recomputed(size.layers)) + 2
    return cache * (work.tokens - block.tokens) // work.tokens + cache * copies // size.layers + kept + working, away


def _cache_bytes(size: TransformerSize, tokens: float, computing: int) -> int:
    return int(2 * size.layers * tokens * size.width * computing)
