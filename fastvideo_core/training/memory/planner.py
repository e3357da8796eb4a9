"""Chooses the fastest memory plan that fits.

If no plan fits, the planner suggests changes to the command.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, get_args

from fastvideo_core.errors import RequestError, TrainingMemoryError
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME
from fastvideo_core.models.geometry import FILE_BYTES, TransformerSize
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.sizes import HELD_BLOCKS, BasePrecision, text_encoder_fits
from fastvideo_core.summary import format_bytes
from fastvideo_core.training.common_settings import mesh_shape
from fastvideo_core.training.memory.estimate import GIB, MemoryEstimate, estimate_memory
from fastvideo_core.training.memory.step import MemoryPlan, Workload
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.settings import TrainSettings

_PROCESS_BYTES = 3 * GIB  # of host memory: a rank's libraries, and the samples that it reads ahead
_CPU_PROCESS_BYTES = 3 * GIB // 4  # the same without CUDA's libraries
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
class Hardware:
    """Bytes on each GPU and on each node, where they are known."""

    gpu: int | None = None
    host: int | None = None
    on_cuda: bool = True  # if not, what a GPU would hold takes host memory


@dataclass(frozen=True)
class Planner:
    settings: TrainSettings
    model: Model
    work: Workload
    hardware: Hardware

    @cached_property
    def plan(self) -> MemoryPlan:
        """The plan that the flags name, or the fastest that fits, or else the smallest."""
        if self.settings.has_manual_memory_plan or not self._is_limited:
            plan = self._with_other_expert(self._plan_from_flags())
        else:
            plans = list(map(self._with_other_expert, self._plans()))
            plan = next(filter(self._fits, plans), None) or min(plans, key=self._shortfall)
        whole = replace(plan, whole_gradients=True)
        is_useful = self.settings.gradient_accumulation_steps > 1 and mesh_shape(self.settings, self.work.ranks)[1] > 1
        return whole if is_useful and not plan.cpu_offload and self.hardware.gpu and self._fits(whole) else plan

    @property
    def fits(self) -> bool | None:
        return self._fits(self.plan) if self._is_limited else None

    @property
    def _is_limited(self) -> bool:
        """Whether the memory of the device that computes is known."""
        return bool(self.hardware.gpu or (self.hardware.host and not self.hardware.on_cuda))

    @property
    def reason(self) -> str:
        on_gpu = format_bytes(self._gpu_bytes(self.plan))
        gpu = self.hardware.gpu
        if not self._is_limited:
            return (
                f"It needs about {on_gpu}. To plan for a card, give --gpu-memory, or gpu_memory under a config's train."
            )
        needs = [f"{on_gpu} of each GPU's {format_bytes(gpu)}"] if gpu else []
        if self.hardware.host and self._is_host_limited(self.plan):
            on_host = format_bytes(self._host_bytes(self.plan))
            needs.append(f"{on_host} of the node's {format_bytes(self.hardware.host)}")
        need = f"needs about {' and '.join(needs)}"
        if reread := self._reread_bytes(self.plan):
            need += f", which leaves {format_bytes(reread)} of the streamed blocks to be read from disk for each pass"
        if self.settings.has_manual_memory_plan:
            return f"The flags ask for it, and it {need}."
        if not self.fits:
            return f"It is the smallest, and {need}."
        if not self.plan.checkpointing:
            return f"It is the fastest, and {need}."
        if self.plan.streamed_blocks or not gpu:
            return f"It is the fastest that fits, and {need}."
        unconstrained = format_bytes(self._gpu_bytes(MemoryPlan()))
        return f"It is the fastest that fits, and {need}; without any it would be {unconstrained}."

    def summary(self, *, finds_remedies: bool = True) -> dict[str, Any]:
        """Return a forecast's fields about memory. Finding the remedies for a run that does not fit is slow."""
        memory = self._memory(self.plan)
        return {
            "fits": self.fits,
            "plan": ExplainedPlan(**asdict(self.plan), description=str(self.plan), reason=self.reason),
            "memory_bytes": memory.total,
            "memory": memory.parts,
            "gpu_bytes": self.hardware.gpu,
            "host_bytes": self._host_bytes(self.plan),
            "mapped_bytes": memory.mapped,
            "reread_bytes": self._reread_bytes(self.plan),
            "would_fit": list(self._remedies()) if finds_remedies and self.fits is False else [],
        }

    def check(self) -> str | None:
        """Refuse a run that cannot fit. Otherwise, return a notice about the plan, if there is anything to say."""
        if self.settings.method.makes_student and self.settings.expert == "high":  # the run after it needs more
            replace(self, settings=self.settings.model_copy(update={"expert": "low"})).check()
        gpu = self.hardware.gpu
        if not gpu and self.fits is not False and not self.plan.streamed_blocks:
            return None
        message = f"Memory plan: {self.plan}. {self.reason}"
        if self.fits:
            return message
        remedies = f"What would fit: {'; or '.join(self._remedies()) or 'a smaller model'}."
        is_near = gpu and self._gpu_bytes(self.plan) < _MAX_OVERSHOOT * gpu
        if self.settings.has_manual_memory_plan and is_near and self._fits_host(self.plan):
            return f"{message} It may run out of memory. {remedies}"
        raise RequestError(f"The run does not fit. {message} {remedies}")

    def out_of_memory_error(self) -> TrainingMemoryError:
        message = f"Training ran out of memory with this plan: {self.plan}."
        need = self._gpu_bytes(self.plan)
        needs = (self._gpu_bytes(plan) for plan in self._leanest_plans() if self._fits_host(plan))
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
        layers = self._size.layers
        yield from (MemoryPlan("attention", kept_blocks=kept) for kept in reversed(range(layers)))
        yield MemoryPlan("full")
        on_cuda = self.hardware.on_cuda
        if on_cuda:
            yield MemoryPlan("full", inputs_on_host=True)
        streamable = layers if self.settings.lora_training else 0
        for streamed in range(min(HELD_BLOCKS + 1, layers), streamable + 1):
            yield MemoryPlan("full", streamed_blocks=streamed)
            if on_cuda:
                yield MemoryPlan("full", streamed_blocks=streamed, inputs_on_host=True)
        if on_cuda:
            if not streamable:
                yield MemoryPlan("attention", cpu_offload=True)
            yield MemoryPlan("full", cpu_offload=True, streamed_blocks=streamable)
            yield MemoryPlan("full", cpu_offload=True, streamed_blocks=streamable, inputs_on_host=True)

    def _plan_from_flags(self) -> MemoryPlan:
        """FSDP does not offload quantised matrices, so they are streamed, which also recomputes their blocks."""
        plan = MemoryPlan.from_flags(self.settings)
        is_quantised = self.settings.lora_training and self.work.matrix_size(self.settings, EXPORTED).is_quantised
        if plan.cpu_offload and is_quantised:
            return replace(plan, checkpointing="full", streamed_blocks=self._size.layers)
        return plan

    def _with_other_expert(self, plan: MemoryPlan) -> MemoryPlan:
        """Stream the expert that is not trained, if the run needs it and the plan does not fit otherwise."""
        may_stream = bool(self.settings.expert and self.work.validation_tokens)
        if self.settings.follows_high_student:  # it runs in every step, so recomputing blocks is tried first
            may_stream = plan.checkpointing == "full" or plan.cpu_offload or self.settings.has_manual_memory_plan
        if may_stream and self._is_limited and not self._fits(plan):
            return replace(plan, streams_other_expert=True)
        return plan

    def _leanest_plans(self) -> list[MemoryPlan]:
        """List the plans that may be chosen, each with any other expert streamed."""
        plans = [self._plan_from_flags()] if self.settings.has_manual_memory_plan else self._plans()
        return [replace(plan, streams_other_expert=True) for plan in plans]

    def _memory(self, plan: MemoryPlan) -> MemoryEstimate:
        if plan not in self._estimates:
            self._estimates[plan] = estimate_memory(self.settings, self.model, self.work, plan)
        return self._estimates[plan]

    @cached_property
    def _size(self) -> TransformerSize:
        return self.model.family.transformer_size(self.model)

    @cached_property
    def _estimates(self) -> dict[MemoryPlan, MemoryEstimate]:
        return {}

    def _gpu_bytes(self, plan: MemoryPlan) -> int:
        return self._memory(plan).total

    def _host_bytes(self, plan: MemoryPlan) -> int:
        """Estimate the host memory that each node cannot give back. Mapped files are not part of it."""
        settings = self.settings
        processes, training = self._step_host_bytes(plan)

        size = self._size
        exported = size.layers * size.lora_block(settings.lora_rank) if settings.lora_training else 0
        if not (settings.lora_training and settings.export_adapter_only):
            exported += min(FILE_BYTES // 4, size.total)
        exporting = 2 * 4 * exported  # rank 0 holds a file twice: as tensors, and serialised
        # At other times, each rank holds the extra LoRAs of its samples: in float32 as it reads them, and in 16 bits.
        exporting = max(exporting, self._node_ranks * 3 * self.work.extra_lora_bytes)

        text_encoder = 0
        is_on_gpu = self.hardware.on_cuda and text_encoder_fits(self.model, 2, self.hardware.gpu or sys.maxsize)
        if self.work.encodes_text and not is_on_gpu:
            text_encoder = self.work.value_bytes * self.model.family.text_encoder_weights(self.model)
        if settings.expert:  # the second run of a pair encodes its prompts while torch keeps the first's pinned memory
            return processes + training + max(exporting, text_encoder)
        return processes + max(training + exporting, text_encoder)

    @property
    def _node_ranks(self) -> int:
        return self.work.ranks // (self.settings.nnodes or 1)

    def _step_host_bytes(self, plan: MemoryPlan) -> tuple[int, int]:
        """Return the host memory of a node's ranks during a step: of their processes, and of their tensors."""
        memory = self._memory(plan)
        if self.hardware.on_cuda:
            return self._node_ranks * _PROCESS_BYTES, self._node_ranks * memory.offloaded
        return self._node_ranks * _CPU_PROCESS_BYTES, self._node_ranks * memory.allocated

    def _reread_bytes(self, plan: MemoryPlan) -> int:
        """Count the bytes of streamed blocks for which the host has no room during a step."""
        if not self.hardware.host:
            return 0
        room = self.hardware.host - sum(self._step_host_bytes(plan))
        return max(0, self._memory(plan).mapped - max(0, room))

    def _is_host_limited(self, plan: MemoryPlan) -> bool:
        """A plan that puts nothing in host memory is tried on any GPU machine, unless the user has named a limit."""
        return bool(self._memory(plan).offloaded or self.settings.host_memory or not self.hardware.on_cuda)

    def _fits_host(self, plan: MemoryPlan) -> bool:
        host = self.hardware.host
        return not host or not self._is_host_limited(plan) or self._host_bytes(plan) <= host

    def _fits_gpu(self, plan: MemoryPlan) -> bool:
        return not self.hardware.gpu or self._gpu_bytes(plan) <= self.hardware.gpu

    def _fits(self, plan: MemoryPlan) -> bool:
        return self._fits_gpu(plan) and self._fits_host(plan)

    def _shortfall(self, plan: MemoryPlan) -> tuple[int, int]:
        """Order plans by the GPU memory that they lack, and then by their host memory."""
        return 0 if self._fits_gpu(plan) else self._gpu_bytes(plan), self._host_bytes(plan)

    def _remedies(self) -> Iterator[str]:
        yield from self._sufficient_changes()
        plans = self._leanest_plans()
        if needs := [self._gpu_bytes(plan) for plan in plans if self._fits_host(plan)]:
            yield f"GPUs of {math.ceil(min(needs) / GIB)} GiB"
        if needs := [self._host_bytes(plan) for plan in plans if self._fits_gpu(plan)]:
            yield f"{math.ceil(min(needs) / GIB)} GiB of host memory"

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
        if settings.lora_training and not settings.export_adapter_only and fits(export_adapter_only=True):
            yield "--export-adapter-only"
        if settings.optimizer == "adamw" and fits(optimizer="adamw8bit"):
            yield "--optimizer adamw8bit"
        if settings.lora_training and "fp8" in self.model.family.supports:
            for precision in get_args(BasePrecision):
                if precision != settings.base_precision and fits(base_precision=precision):
                    yield f"--base-precision {precision}"
                    break
        if work.validation_tokens > work.longest and fits(replace(work, validation_tokens=work.longest)):
            yield "samples that are no larger than the dataset's videos"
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
        heads = self._size.heads
        sp_sizes = (1, 2, 4, 8) if "sequence parallelism" in self.model.family.supports else (1,)
        layouts = [(ranks, sp) for ranks in (2, 4, 8, 16, 32, 64) for sp in sp_sizes if ranks % sp == heads % sp == 0]
        for ranks, sp in layouts:
            nodes = math.ceil(ranks / 8)
            unset = {"hsdp_replicate_dim": 1, "hsdp_shard_dim": -1}
            if ranks >= work.ranks and fits(replace(work, ranks=ranks), sp_size=sp, nnodes=nodes, **unset):
                flags = f"--nproc-per-node {ranks // nodes} --sp-size {sp}"
                yield f"--nnodes {nodes} {flags}" if nodes > 1 else flags
                break
