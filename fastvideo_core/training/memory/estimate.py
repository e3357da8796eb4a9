"""How much memory a rank needs under a memory plan, counted from the model's configs without torch."""

from dataclasses import asdict, dataclass

from fastvideo_core.models.geometry import FILE_BYTES, TransformerSize
from fastvideo_core.models.model import Model
from fastvideo_core.training.memory.settings import mesh_shape
from fastvideo_core.training.memory.step import MemoryPlan, StepCounter, Workload
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.settings import TrainSettings

GIB = 1 << 30
_CONTEXT_BYTES = 3 * GIB // 2  # CUDA's context, and the workspaces of cuBLAS, cuDNN and NCCL
_FRAGMENTATION = 0.08
_PINNED = 1.55  # torch rounds each block of pinned memory up to a power of two
_PROCESS_BYTES = 3 * GIB  # of host memory: a rank's libraries, and the samples that it reads ahead


@dataclass(frozen=True)
class DescribedPlan(MemoryPlan):
    """A plan as a run's summary gives it."""

    description: str = ""


@dataclass(frozen=True)
class ExplainedPlan(DescribedPlan):
    """A plan as a forecast gives it."""

    reason: str = ""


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
    """Count a rank's peak."""
    component, method = settings.transformer_of(model), settings.method
    starts = {name: work.starts.get(name, model) for name in (EXPORTED, *method.networks)}
    sizes = {name: each.family.transformer_size(each, component) for name, each in starts.items()}
    shards, computing, size = mesh_shape(settings, work.ranks)[1], work.value_bytes, sizes[EXPORTED]
    adapters = {name: each.lora_block(settings.lora_rank) * settings.lora_training for name, each in sizes.items()}
    learners = {
        name: 4 * (sizes[name].layers * adapters[name] or sizes[name].total)
        for name in (EXPORTED, *method.named("trained"))
    }

    def frozen(size: TransformerSize) -> int:
        return computing * size.total - (computing - 1) * size.layers * size.block * bool(settings.base_precision)

    firsts = [names[0] for _, names in method.shared_bases(settings, starts)]
    weights = sum(learners.values())
    weights += sum(frozen(sizes[name]) for name in firsts if settings.lora_training or name not in learners)
    optimiser = 2 * sum(learners.values()) + learners[EXPORTED] * bool(settings.ema_decay)
    share = 0 if plan.cpu_offload else 1 / shards
    counter = StepCounter(settings, model, work, plan, sizes, learners, share)
    gradients, active, away = method.step_memory(settings, counter)

    gathered = 0
    if counter.is_sharded:
        for name, own in sizes.items():
            # The next block arrives while one works, and the last one's gradients are exchanged in float32.
            needed = 2 * computing * (own.block + adapters[name])
            needed += (computing + 4) * (adapters[name] or own.block) * (name in learners)
            needed += own.outside_blocks * (4 if name in learners and not settings.lora_training else computing)
            gathered = max(gathered, needed)
        gathered += int((1 - share) * gradients) * plan.whole_gradients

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
