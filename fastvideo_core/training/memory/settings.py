"""The settings that spread a run over ranks and keep it within memory."""

import logging
from typing import ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from fastvideo_core.config.settings import Settings
from fastvideo_core.errors import RequestError

log = logging.getLogger(__name__)

Checkpointing = Literal["full", "ops", "block_skip", "attention"]


class LayoutSettings(Settings):
    heading = "Ranks and memory"
    memory_flags: ClassVar = ("gradient_checkpointing", "enable_gradient_checkpointing_type", "cpu_offload")

    train_batch_size: PositiveInt = 1
    """Samples in one forward pass of one data-parallel rank."""
    gradient_accumulation_steps: PositiveInt = 1
    """Forward passes on each rank in one step."""
    nproc_per_node: PositiveInt | None = None
    """Ranks on each node. Default: one for each GPU, or one on a CPU."""
    nnodes: PositiveInt | None = None
    """Train on this many nodes of the Ray cluster. Default: on this machine."""
    num_gpus: PositiveInt | None = None
    """Ranks on all nodes together: another way to give --nproc-per-node."""
    sp_size: PositiveInt = 1
    """Ranks that share each sequence. It must divide the ranks and the model's attention heads."""
    hsdp_replicate_dim: PositiveInt = 1
    """Copies of the model. Each is sharded over its share of the ranks."""
    hsdp_shard_dim: int = Field(-1, ge=-1)
    """Ranks over which each copy is sharded. Default: all that the copies leave."""
    gpu_memory: PositiveFloat | None = None
    """Plan for so many GiB on each GPU. Default: all that the smallest has."""
    gradient_checkpointing: bool | None = None
    """Recompute each block in the backward pass. Without this and the next two: the fastest plan that fits."""
    enable_gradient_checkpointing_type: Checkpointing | None = None
    """Recompute whole blocks, all but their matrix products, every second block, or all but self-attention."""
    cpu_offload: bool | None = None
    """Keep weights, gradients and the optimiser in host memory."""
    allow_tf32: bool = False
    """Let CUDA use TensorFloat-32 for float32 matrix products."""
    dit_precision: Literal["fp32", "bf16"] = "fp32"
    """Trainable weights always have fp32 masters; bf16 is accepted with a notice."""
    dataloader_num_workers: NonNegativeInt = 2
    """Steps that each rank reads ahead, in threads."""

    @field_validator("dit_precision")
    @classmethod
    def _always_fp32(cls, precision: str) -> str:
        if precision != "fp32":
            log.warning("--dit-precision bf16 does nothing: trainable weights keep fp32 masters, or updates vanish.")
        return "fp32"

    @property
    def ranks_per_node(self) -> int | None:
        return self.nproc_per_node or (self.num_gpus and self.num_gpus // (self.nnodes or 1))

    @property
    def checkpointing(self) -> Checkpointing | None:
        return self.enable_gradient_checkpointing_type or ("full" if self.gradient_checkpointing else None)

    @property
    def names_memory_plan(self) -> bool:
        return any(getattr(self, name) is not None for name in self.memory_flags)


def mesh_shape(settings: LayoutSettings, ranks: int) -> tuple[int, int]:
    """Return how many copies of the model there are, and over how many ranks each is sharded."""
    if ranks % settings.sp_size:
        raise RequestError(f"--sp-size {settings.sp_size} does not divide the {ranks} ranks. Change one of them.")
    copies = settings.hsdp_replicate_dim
    shards = settings.hsdp_shard_dim if settings.hsdp_shard_dim > 0 else max(1, ranks // copies)
    if copies == 1 and ranks % shards == 0:
        copies = ranks // shards
    if copies * shards != ranks:
        raise RequestError(
            f"--hsdp-replicate-dim {copies} times --hsdp-shard-dim {shards} is not the {ranks} ranks. Change them, or "
            "--nproc-per-node."
        )
    return copies, shards
