"""Choosing the fastest memory plan that fits the cards, and saying what would fit when none does."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from fastvideo_core.errors import RequestError, TrainingMemoryError
from fastvideo_core.models.model import Model
from fastvideo_core.training.memory.estimate import GIB, ExplainedPlan, Memory, estimate_memory, host_bytes
from fastvideo_core.training.memory.settings import mesh_shape
from fastvideo_core.training.memory.step import MemoryPlan, Workload
from fastvideo_core.training.settings import TrainSettings

_HOPELESS = 1.25  # times the card: a plan that the user's own flags name is tried up to here
_STEP_DOWN = 0.8  # of the plan that ran out of memory


@dataclass(frozen=True)
class Hardware:
    """Bytes on each GPU and on each node, where they are known."""

    gpu: int | None = None
    host: int | None = None
    can_offload: bool = True


@dataclass(frozen=True)
class Planner:
    """The memory plan of one run on given hardware."""

    settings: TrainSettings
    model: Model
    work: Workload
    hardware: Hardware

    @cached_property
    def plan(self) -> MemoryPlan:
        """The plan that the flags name, or the fastest that fits, or else the smallest."""
        if self.settings.names_memory_plan or not self.hardware.gpu:
            plan = MemoryPlan.from_flags(self.settings)
        else:
            plans = list(self._plans())
            plan = next(filter(self._fits, plans), None) or min(plans, key=self._need)
        whole = replace(plan, whole_gradients=True)
        is_useful = self.settings.gradient_accumulation_steps > 1 and mesh_shape(self.settings, self.work.ranks)[1] > 1
        return whole if is_useful and not plan.cpu_offload and self.hardware.gpu and self._fits(whole) else plan

    @property
    def fits(self) -> bool | None:
        return self._fits(self.plan) if self.hardware.gpu else None

    @property
    def reason(self) -> str:
        need, gpu = f"needs about {_shown(self._need(self.plan))}", self.hardware.gpu
        if not gpu:
            return f"It {need}. To plan for a card, give --gpu-memory, or gpu_memory under a config's train."
        need += f" of each GPU's {_shown(gpu)}"
        if self.settings.names_memory_plan:
            return f"The flags ask for it, and it {need}."
        if not self.fits:
            return f"It is the smallest, and {need}."
        if not self.plan.checkpointing:
            return f"It is the fastest, and {need}."
        return f"It is the fastest that fits, and {need}; without any it would be {_shown(self._need(MemoryPlan()))}."

    def summary(self) -> dict[str, Any]:
        """Return a forecast's fields about memory."""
        memory = self._memory(self.plan)
        return {
            "fits": self.fits,
            "plan": ExplainedPlan(**asdict(self.plan), description=str(self.plan), reason=self.reason),
            "memory_bytes": memory.total,
            "memory": memory.parts,
            "gpu_bytes": self.hardware.gpu,
            "host_bytes": self._host(self.plan),
            "would_fit": list(self._remedies()) if self.fits is False else [],
        }

    def check(self) -> str | None:
        """Refuse a run that cannot fit. Returns what to tell the user of one that may."""
        if not (gpu := self.hardware.gpu):
            return None
        told = f"Memory plan: {self.plan}. {self.reason}"
        if self.fits:
            return told
        remedies = f"What would fit: {'; or '.join(self._remedies())}."
        if not self._fits_host(self.plan):
            assert self.hardware.host
            told += f" It needs {_shown(self._host(self.plan))} of the node's {_shown(self.hardware.host)} as well."
        elif self.settings.names_memory_plan and self._need(self.plan) < _HOPELESS * gpu:
            return f"{told} It may run out of memory. {remedies}"
        raise RequestError(f"The run does not fit. {told} {remedies}")

    def out_of_memory_error(self) -> TrainingMemoryError:
        """Return the error for a run that has run out of memory with this plan."""
        told, need = f"Training ran out of memory with this plan: {self.plan}.", self._need(self.plan)
        smaller = [each for plan in self._plans() if self._fits_host(plan) and (each := self._need(plan)) < need]
        if smaller and not self.settings.names_memory_plan:
            wanted = next((each for each in smaller if each < _STEP_DOWN * need), min(smaller))
            rounded = (math.ceil(wanted / GIB * 10**digits) / 10**digits for digits in range(1, 13))
            above = min(each for each in (*smaller, need) if each > wanted)
            limit = next(each for each in rounded if wanted <= int(each * GIB) < above)
            return TrainingMemoryError(f"{told} Give --gpu-memory {limit} for a smaller one.", limit)
        remedies = "; or ".join(replace(self, hardware=replace(self.hardware, gpu=need - 1))._changes())
        advice = f"Free the GPU if something else uses it. What needs less: {remedies or 'a smaller model'}."
        return TrainingMemoryError(f"{told} {advice}")

    def _plans(self) -> Iterator[MemoryPlan]:
        """Yield the plans, fastest first. Attention is most of a block's work, and little of what it keeps."""
        yield MemoryPlan()
        layers = self.model.family.transformer_size(self.model).layers
        yield from (MemoryPlan("attention", kept) for kept in reversed(range(layers)))
        yield MemoryPlan("full")
        if self.hardware.can_offload:
            yield MemoryPlan("full", inputs_on_host=True)
            yield MemoryPlan("attention", cpu_offload=True)
            yield MemoryPlan("full", cpu_offload=True)
            yield MemoryPlan("full", cpu_offload=True, inputs_on_host=True)

    def _memory(self, plan: MemoryPlan) -> Memory:
        return estimate_memory(self.settings, self.model, self.work, plan)

    def _need(self, plan: MemoryPlan) -> int:
        return self._memory(plan).total

    def _host(self, plan: MemoryPlan) -> int:
        return host_bytes(self.settings, self.model, self.work, self._memory(plan))

    def _fits_host(self, plan: MemoryPlan) -> bool:
        is_bound = self._memory(plan).offloaded and self.hardware.host
        return not is_bound or self._host(plan) <= (self.hardware.host or 0)

    def _fits(self, plan: MemoryPlan) -> bool:
        return self._need(plan) <= (self.hardware.gpu or 0) and self._fits_host(plan)

    def _remedies(self) -> Iterator[str]:
        yield from self._changes()
        plans = [self.plan] if self.settings.names_memory_plan else self._plans()
        if needs := [self._need(plan) for plan in plans if self._fits_host(plan)]:
            yield f"GPUs of {math.ceil(min(needs) / GIB)} GiB"

    def _changes(self) -> Iterator[str]:
        """Yield changes to the command, each of which is enough by itself."""
        settings, work = self.settings, self.work

        def fits(work: Workload = work, **changed: Any) -> bool:
            return bool(replace(self, settings=settings.model_copy(update=changed), work=work).fits)

        if settings.names_memory_plan and fits(work, **dict.fromkeys(settings.memory_flags)):
            yield "leaving out the flags for checkpointing and offloading"
        if settings.train_batch_size > 1:
            passes = settings.train_batch_size * settings.gradient_accumulation_steps
            if fits(replace(work, tokens=work.tokens // work.videos, videos=1), gradient_accumulation_steps=passes):
                yield f"--train-batch-size 1 --gradient-accumulation-steps {passes}"
        if not settings.lora_training and fits(lora_training=True, lora_rank=32):
            yield "--lora-rank 32"
        if settings.pack_tokens:
            if work.longest < work.tokens and fits(replace(work, tokens=work.longest)):
                yield f"--pack-tokens {work.longest}"
        else:
            shorter = range(work.latent_frames - 1, 0, -1)
            if frames := next(
                (n for n in shorter if fits(replace(work, tokens=work.tokens * n // work.latent_frames))), 0
            ):
                yield f"--num-latent-t {frames}"
        heads = self.model.family.transformer_size(self.model).heads
        sp_sizes = (1, 2, 4, 8) if "sequence parallelism" in self.model.family.supports else (1,)
        layouts = [(ranks, sp) for ranks in (2, 4, 8, 16, 32, 64) for sp in sp_sizes if ranks % sp == heads % sp == 0]
        for ranks, sp in layouts:
            nodes, unset = -(-ranks // 8), {"hsdp_replicate_dim": 1, "hsdp_shard_dim": -1}
            if ranks >= work.ranks and fits(replace(work, ranks=ranks), sp_size=sp, nnodes=nodes, **unset):
                yield f"--nnodes {nodes} " * (nodes > 1) + f"--nproc-per-node {ranks // nodes} --sp-size {sp}"
                break


def _shown(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
