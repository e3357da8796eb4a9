"""Estimates a rank's memory under one memory plan, from the model's configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fastvideo_core.models.geometry import TransformerSize
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.sizes import HELD_BLOCKS, MatrixSize
from fastvideo_core.training.common_settings import mesh_shape
from fastvideo_core.training.memory.step import OTHER_EXPERT, MemoryPlan, StepCounter, Workload
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.settings import TrainSettings

GIB = 1 << 30
_CONTEXT_BYTES = 3 * GIB // 2  # CUDA's context, and the workspaces of cuBLAS, cuDNN and NCCL
_FRAGMENTATION = 0.08
_PINNED_OVERHEAD = 1.55  # torch rounds each block of pinned memory up to a power of two
_STREAMED_TEXT_ENCODER = 0.3  # the share of a streamed text encoder that is on the GPU: its embedding and two blocks


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on each GPU at the peak, and in host memory for each rank."""

    weights: int
    gradients: int
    optimiser: int  # with the moving average
    gathered: int  # the blocks that are unsharded at one time, with their gradients
    activations: int
    validation: int  # what validation needs beyond a training step's memory
    offloaded: int  # in host memory
    mapped: int = 0  # in files, which the host keeps in memory only while it has room

    @property
    def allocated(self) -> int:
        return sum(self._on_gpu.values())

    @property
    def parts(self) -> dict[str, int]:
        return self._on_gpu | {"reserve": _CONTEXT_BYTES + int(_FRAGMENTATION * self.allocated)}

    @property
    def _on_gpu(self) -> dict[str, int]:
        return {name: size for name, size in vars(self).items() if name not in ("offloaded", "mapped")}

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class _FrozenBytes(NamedTuple):
    """Where a frozen transformer's weights are."""

    sharded: int  # ordinary weights, which the ranks divide among them
    whole: int  # on each GPU: quantised matrices, and the streamed ones that are in use
    mapped: int
    pinned: int  # the host memory through which a streamed block passes


def _frozen_bytes(size: TransformerSize, matrix: MatrixSize, streamed: int, value_bytes: int) -> _FrozenBytes:
    streamed = min(streamed, size.layers)
    quantised = size.layers - streamed if matrix.is_quantised else 0
    block_bytes = size.block * matrix.on_device
    return _FrozenBytes(
        sharded=value_bytes * (size.total - (streamed + quantised) * size.block),
        whole=int((quantised + min(streamed, HELD_BLOCKS)) * block_bytes),
        mapped=int(streamed * size.block * matrix.mapped),
        pinned=int(_PINNED_OVERHEAD * block_bytes) if streamed else 0,
    )


def estimate_memory(settings: TrainSettings, model: Model, work: Workload, plan: MemoryPlan) -> MemoryEstimate:
    component = settings.transformer_of(model)
    method = settings.method
    starts = {name: work.starts.get(name, model) for name in (EXPORTED, *method.networks)}
    sizes = {name: start.family.transformer_size(start, component) for name, start in starts.items()}
    _, shards = mesh_shape(settings, work.ranks)
    value_bytes = work.value_bytes
    size = sizes[EXPORTED]
    adapters = {name: sizes[name].lora_block(settings.lora_rank) if settings.lora_training else 0 for name in sizes}
    trained_bytes = {
        name: 4 * (sizes[name].layers * adapters[name] or sizes[name].total)
        for name in (EXPORTED, *method.named("trained"))
    }

    base_owners = [base.networks[0] for base in method.shared_bases(settings, starts)]  # count a shared base once
    frozen = [
        _frozen_bytes(sizes[name], work.matrix_size(settings, name), plan.streamed_blocks, value_bytes)
        for name in base_owners
        if settings.lora_training or name not in trained_bytes
    ]
    streamed = plan.for_other_expert(size.layers).streamed_blocks
    other = _frozen_bytes(size, work.matrix_size(settings, OTHER_EXPERT), streamed, value_bytes)  # of two experts
    other = other._replace(sharded=other.sharded + 4 * size.layers * adapters[EXPORTED])  # it may have a LoRA too
    if settings.follows_high_student:
        frozen.append(other)
    weights = sum(trained_bytes.values()) + sum(base.sharded for base in frozen)
    whole_weights = sum(base.whole for base in frozen)
    optimiser, whole_optimiser = _optimiser_bytes(settings, trained_bytes)
    share = 0 if plan.cpu_offload else 1 / shards  # the fraction of the weights that each GPU holds
    counter = StepCounter(settings, model, work, plan, sizes, trained_bytes, share)
    gradients, activations, activations_on_host = method.step_memory(settings, counter)
    gathered = _gathered_bytes(counter, adapters, gradients) if counter.is_sharded else 0

    weights_on_gpu = share * weights + whole_weights
    optimiser_on_gpu = 0 if plan.cpu_offload else share * optimiser + whole_optimiser
    step_bytes = share * gradients + gathered + activations

    validating = 0.0
    if work.validation_tokens:
        other_expert = 0.0
        if settings.expert and not settings.follows_high_student:  # it is loaded only to validate
            other_expert = share * other.sharded + other.whole
        sampling = other_expert + gathered + size.sampling_bytes(work.validation_tokens / settings.sp_size, value_bytes)
        validating = max(sampling, model.family.decoding_bytes(model, work.validation_tokens))
    if work.encodes_text:  # before the weights are loaded
        text_encoder = _STREAMED_TEXT_ENCODER * value_bytes * model.family.text_encoder_weights(model)
        validating = max(validating, text_encoder - weights_on_gpu - optimiser_on_gpu)
    offloaded = activations_on_host + sum(base.pinned for base in frozen)
    if plan.cpu_offload:
        offloaded += int((_PINNED_OVERHEAD * (weights + gradients) + optimiser) / shards + whole_optimiser)
    return MemoryEstimate(
        weights=int(weights_on_gpu),
        gradients=int(share * gradients),
        optimiser=int(optimiser_on_gpu),
        gathered=gathered,
        activations=activations,
        validation=int(max(0, validating - step_bytes)),
        offloaded=offloaded,
        mapped=sum(base.mapped for base in frozen),
    )


def _optimiser_bytes(settings: TrainSettings, trained_bytes: Mapping[str, int]) -> tuple[int, int]:
    """Count the moments and the moving average: the bytes that the ranks divide, and those that each holds whole."""
    average = trained_bytes[EXPORTED] if settings.ema_decay else 0
    if settings.optimizer == "adamw8bit":
        return average, sum(trained_bytes.values()) // 2
    return average + 2 * sum(trained_bytes.values()), 0


def _gathered_bytes(counter: StepCounter, adapters: Mapping[str, int], gradients: int) -> int:
    """Count what a rank holds unsharded at one time. `adapters` has the LoRA weights in a block of each network."""
    value_bytes = counter.work.value_bytes
    largest = 0
    for name, size in counter.sizes.items():
        is_trained = name in counter.trained_bytes
        needed = 2 * value_bytes * (size.block + adapters[name])  # one block computes, and the next is prefetched
        if is_trained:  # the previous block's gradients, which are exchanged in float32
            needed += (value_bytes + 4) * (adapters[name] or size.block)
        trains_base = is_trained and not counter.settings.lora_training
        needed += size.outside_blocks * (4 if trains_base else value_bytes)
        largest = max(largest, needed)
    return largest + (int((1 - counter.share) * gradients) if counter.plan.whole_gradients else 0)
