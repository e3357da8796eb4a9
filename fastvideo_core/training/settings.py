from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from fastvideo_core.files.locations import is_local
from fastvideo_core.models.settings import ModelSettings
from fastvideo_core.settings import Location


class TrainSettings(ModelSettings):
    aliases: ClassVar[Mapping[str, str]] = {
        "pretrained_model_name_or_path": "model_path",
        "num_gpus": "nproc_per_node",
        "cfg": "training_cfg_rate",
    }

    data_path: Location
    """The dataset, or its parquet folder."""
    output_dir: Location
    """The run's folder, which receives export/, metrics.jsonl and train.log."""
    max_train_steps: PositiveInt = 1000
    """Optimiser steps."""
    train_batch_size: PositiveInt = 1
    """Samples in one forward pass on one rank."""
    gradient_accumulation_steps: PositiveInt = 1
    """Forward passes on each rank in one step."""
    learning_rate: NonNegativeFloat = 1e-5
    """AdamW's peak learning rate."""
    lr_scheduler: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    lr_warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to its peak."""
    weight_decay: NonNegativeFloat = 1e-4
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    training_cfg_rate: float = Field(0.1, ge=0, le=1)
    """How often a caption is replaced by zeros."""
    timestep_sampling: Literal["uniform", "logit_normal"] = "uniform"
    """How noise levels are drawn, before the shift."""
    flow_shift: PositiveFloat = 3.0
    """How far noise levels crowd towards high noise."""
    mixed_precision: Literal["auto", "bf16", "no"] = "auto"
    """The precision of computation; weights stay in fp32. auto is bf16 on CUDA."""
    gradient_checkpointing: bool = False
    """Recompute each block's activations in the backward pass, to save memory."""
    nproc_per_node: PositiveInt | None = None
    """Ranks to start. Default: one for each GPU, or one on a CPU."""

    @field_validator("output_dir")
    @classmethod
    def _on_a_disk(cls, location: str) -> str:
        if not is_local(location):
            raise ValueError("a run's folder must be on a local or shared disk")
        return location
