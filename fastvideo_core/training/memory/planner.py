"""Estimating a rank's memory from the model's configs, and choosing the fastest memory plan that fits.

If no plan fits, the planner suggests changes to the command.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from fastvideo_core.errors import RequestError, TrainingMemoryError
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME
from fastvideo_core.models.geometry import FILE_BYTES, TransformerSize
from fastvideo_core.models.model import Model
from fastvideo_core.training.common_settings import mesh_shape
from fastvideo_core.training.memory.step import MemoryPlan, StepCounter, Workload
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.settings import TrainSettings

GIB = 1 << 30
_CONTEXT_BYTES = 3 * GIB // 2  # CUDA's context, and the workspaces of cuBLAS, cuDNN and NCCL
_FRAGMENTATION = 0.08
_PINNED_OVERHEAD = 1.55  # torch rounds each block of pinned memory up to a power of two
_PROCESS_BYTES = 3 * GIB  # of host memory: a rank's libraries, and the samples that it reads ahead
_MAX_OVERSHOOT = 1.25  # a plan that the user chose is tried if it needs up to this many times the GPU's memory
_STEP_DOWN = 0.8  # after running out of memory, suggest a plan that needs at most this share


@dataclass(frozen=True)
class DescribedPlan(MemoryPlan):
    """A plan as a run's summary gives it."""

    description: str = ""


@dataclass(frozen=True)
class ExplainedPlan(DescribedPlan):
    """A plan as a forecast gives it."""

    reason: str = ""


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

    def frozen_bytes(size: TransformerSize) -> int:
        fp8_weights = size.layers * size.block if settings.base_precision else 0
        return value_bytes * (size.total - fp8_weights) + fp8_weights

    base_owners = [base.networks[0] for base in method.shared_bases(settings, starts)]  # count a shared base once
    weights = sum(trained_bytes.values())
    for name in base_owners:
        if settings.lora_training or name not in trained_bytes:
            weights += frozen_bytes(sizes[name])
    optimiser = 2 * sum(trained_bytes.values()) + (trained_bytes[EXPORTED] if settings.ema_decay else 0)
    share = 0 if plan.cpu_offload else 1 / shards  # the fraction of the weights that each GPU holds
    counter = StepCounter(settings, model, work, plan, sizes, trained_bytes, share)
    gradients, activations, activations_on_host = method.step_memory(settings, counter)

    gathered = 0
    if counter.is_sharded:
        for name, network_size in sizes.items():
            # Two blocks are gathered, one computing and one prefetched. The previous block's gradients go in float32.
            needed = 2 * value_bytes * (network_size.block + adapters[name])
            if name in trained_bytes:
                needed += (value_bytes + 4) * (adapters[name] or network_size.block)
            trains_base = name in trained_bytes and not settings.lora_training
            needed += network_size.outside_blocks * (4 if trains_base else value_bytes)
            gathered = max(gathered, needed)
        if plan.whole_gradients:
            gathered += int((1 - share) * gradients)

    persistent = share * (weights + optimiser)
    step_bytes = share * gradients + gathered + activations

    validating = 0.0
    if work.validation_tokens:
        other_expert = share * frozen_bytes(size) if settings.expert else 0
        sampling = other_expert + gathered + size.sampling_bytes(work.validation_tokens / settings.sp_size, value_bytes)
        validating = max(sampling, model.family.decoding_bytes(model, work.validation_tokens))
    if work.encodes_text:  # before the weights are loaded
        validating = max(validating, value_bytes * model.family.text_encoder_weights(model) - persistent)
    offloaded = (_PINNED_OVERHEAD * (weights + gradients) + optimiser) / shards if plan.cpu_offload else 0
    return MemoryEstimate(
        weights=int(share * weights),
        gradients=int(share * gradients),
        optimiser=int(share * optimiser),
        gathered=gathered,
        activations=activations,
        validation=int(max(0, validating - step_bytes)),
        offloaded=int(_PINNED_OVERHEAD * activations_on_host + offloaded),
    )


@dataclass(frozen=True)
class Hardware:
    """Bytes on each GPU and on each node, where they are known."""

    gpu: int | None = None
    host: int | None = None
    can_offload: bool = True


@dataclass(frozen=True)
class Planner:
    settings: TrainSettings
    model: Model
    work: Workload
    hardware: Hardware

    @cached_property
    def plan(self) -> MemoryPlan:
        """The plan that the flags name, or the fastest that fits, or else the smallest."""
        if self.settings.has_manual_memory_plan or not self.hardware.gpu:
            plan = MemoryPlan.from_flags(self.settings)
        else:
            plans = list(self._plans())
            plan = next(filter(self._fits, plans), None) or min(plans, key=self._gpu_bytes)
        whole = replace(plan, whole_gradients=True)
        is_useful = self.settings.gradient_accumulation_steps > 1 and mesh_shape(self.settings, self.work.ranks)[1] > 1
        return whole if is_useful and not plan.cpu_offload and self.hardware.gpu and self._fits(whole) else plan

    @property
    def fits(self) -> bool | None:
        return self._fits(self.plan) if self.hardware.gpu else None

    @property
    def reason(self) -> str:
        need = f"needs about {_format_gib(self._gpu_bytes(self.plan))}"
        gpu = self.hardware.gpu
        if not gpu:
            return f"It {need}. To plan for a card, give --gpu-memory, or gpu_memory under a config's train."
        need += f" of each GPU's {_format_gib(gpu)}"
        if self.settings.has_manual_memory_plan:
            return f"The flags ask for it, and it {need}."
        if not self.fits:
            return f"It is the smallest, and {need}."
        if not self.plan.checkpointing:
            return f"It is the fastest, and {need}."
        unconstrained = _format_gib(self._gpu_bytes(MemoryPlan()))
        return f"It is the fastest that fits, and {need}; without any it would be {unconstrained}."

    def summary(self) -> dict[str, Any]:
        """Return a forecast's fields about memory."""
        memory = self._memory(self.plan)
        return {
            "fits": self.fits,
            "plan": ExplainedPlan(**asdict(self.plan), description=str(self.plan), reason=self.reason),
            "memory_bytes": memory.total,
            "memory": memory.parts,
            "gpu_bytes": self.hardware.gpu,
            "host_bytes": self._host_bytes(self.plan),
            "would_fit": list(self._remedies()) if self.fits is False else [],
        }

    def check(self) -> str | None:
        """Refuse a run that cannot fit. Otherwise, return a notice about the plan, or None if the GPU is unknown."""
        gpu = self.hardware.gpu
        if not gpu:
            return None
        message = f"Memory plan: {self.plan}. {self.reason}"
        if self.fits:
            return message
        remedies = f"What would fit: {'; or '.join(self._remedies())}."
        if not self._fits_host(self.plan):
            assert self.hardware.host
            host_need = _format_gib(self._host_bytes(self.plan))
            message += f" It needs {host_need} of the node's {_format_gib(self.hardware.host)} as well."
        elif self.settings.has_manual_memory_plan and self._gpu_bytes(self.plan) < _MAX_OVERSHOOT * gpu:
            return f"{message} It may run out of memory. {remedies}"
        raise RequestError(f"The run does not fit. {message} {remedies}")

    def out_of_memory_error(self) -> TrainingMemoryError:
        message = f"Training ran out of memory with this plan: {self.plan}."
        need = self._gpu_bytes(self.plan)
        needs = (self._gpu_bytes(plan) for plan in self._plans() if self._fits_host(plan))
        smaller = [size for size in needs if size < need]
        if smaller and not self.settings.has_manual_memory_plan:
            wanted = next((size for size in smaller if size < _STEP_DOWN * need), min(smaller))
            # Suggest the shortest decimal that selects the wanted plan, and not the next larger one.
            rounded = (math.ceil(wanted / GIB * 10**digits) / 10**digits for digits in range(1, 13))
            above = min(size for size in (*smaller, need) if size > wanted)
            limit = next(gib for gib in rounded if wanted <= int(gib * GIB) < above)
            return TrainingMemoryError(f"{message} Give --gpu-memory {limit} for a smaller one.", limit)
        on_smaller_gpu = replace(self, hardware=replace(self.hardware, gpu=need - 1))
        remedies = "; or ".join(on_smaller_gpu._sufficient_changes())
        advice = f"Free the GPU if something else uses it. What needs less: {remedies or 'a smaller model'}."
        return TrainingMemoryError(f"{message} {advice}")

    def _plans(self) -> Iterator[MemoryPlan]:
        """Yield the plans, fastest first. Keeping attention's output saves the most time for the least memory."""
        yield MemoryPlan()
        layers = self.model.family.transformer_size(self.model).layers
        yield from (MemoryPlan("attention", kept_blocks=kept) for kept in reversed(range(layers)))
        yield MemoryPlan("full")
        if self.hardware.can_offload:
            yield MemoryPlan("full", inputs_on_host=True)
            yield MemoryPlan("attention", cpu_offload=True)
            yield MemoryPlan("full", cpu_offload=True)
            yield MemoryPlan("full", cpu_offload=True, inputs_on_host=True)

    def _memory(self, plan: MemoryPlan) -> MemoryEstimate:
        return estimate_memory(self.settings, self.model, self.work, plan)

    def _gpu_bytes(self, plan: MemoryPlan) -> int:
        return self._memory(plan).total

    def _host_bytes(self, plan: MemoryPlan) -> int:
        """Estimate each node's host memory. Rank 0 also holds one export file twice: as tensors, and serialised."""
        export_file = min(FILE_BYTES, 4 * self.model.family.transformer_size(self.model).total)
        node_ranks = self.work.ranks // (self.settings.nnodes or 1)
        return node_ranks * (_PROCESS_BYTES + self._memory(plan).offloaded) + 2 * export_file

    def _fits_host(self, plan: MemoryPlan) -> bool:
        is_limited = self._memory(plan).offloaded and self.hardware.host
        return not is_limited or self._host_bytes(plan) <= (self.hardware.host or 0)

    def _fits(self, plan: MemoryPlan) -> bool:
        return self._gpu_bytes(plan) <= (self.hardware.gpu or 0) and self._fits_host(plan)

    def _remedies(self) -> Iterator[str]:
        yield from self._sufficient_changes()
        plans = [self.plan] if self.settings.has_manual_memory_plan else self._plans()
        if needs := [self._gpu_bytes(plan) for plan in plans if self._fits_host(plan)]:
            yield f"GPUs of {math.ceil(min(needs) / GIB)} GiB"

    def _sufficient_changes(self) -> Iterator[str]:
        """Yield changes to the command, each of which is enough by itself."""
        settings = self.settings
        work = self.work

        def fits(work: Workload = work, **changed: Any) -> bool:
            return bool(replace(self, settings=settings.model_copy(update=changed), work=work).fits)

        if settings.has_manual_memory_plan and fits(work, **dict.fromkeys(settings.memory_flags)):
            yield "leaving out the flags for checkpointing and offloading"
        if settings.train_batch_size > 1:
            passes = settings.train_batch_size * settings.gradient_accumulation_steps
            if fits(replace(work, tokens=work.tokens // work.videos, videos=1), gradient_accumulation_steps=passes):
                yield f"--train-batch-size 1 --gradient-accumulation-steps {passes}"
        if not settings.lora_training and fits(lora_training=True, lora_rank=32):
            yield "--lora-rank 32"
        conditions = self.model.geometry.conditions
        if settings.pack_tokens:
            if work.longest < work.tokens and fits(replace(work, tokens=work.longest)):
                yield f"--pack-tokens {work.longest}"
        elif not conditions.requires(LAST_FRAME):
            block = settings.causal_frames or 1
            for frames in range(work.latent_frames - 1, 1 if conditions.requires(FIRST_FRAME) else 0, -1):
                if frames % block == 0 and fits(replace(work, tokens=work.tokens * frames // work.latent_frames)):
                    yield f"--num-latent-t {frames}"
                    break
        heads = self.model.family.transformer_size(self.model).heads
        sp_sizes = (1, 2, 4, 8) if "sequence parallelism" in self.model.family.supports else (1,)
        layouts = [(ranks, sp) for ranks in (2, 4, 8, 16, 32, 64) for sp in sp_sizes if ranks % sp == heads % sp == 0]
        for ranks, sp in layouts:
            nodes = math.ceil(ranks / 8)
            unset = {"hsdp_replicate_dim": 1, "hsdp_shard_dim": -1}
            if ranks >= work.ranks and fits(replace(work, ranks=ranks), sp_size=sp, nnodes=nodes, **unset):
                flags = f"--nproc-per-node {ranks // nodes} --sp-size {sp}"
                yield f"--nnodes {nodes} {flags}" if nodes > 1 else flags
                break


def _format_gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
