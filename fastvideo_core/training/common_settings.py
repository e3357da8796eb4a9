"""The training settings that all methods have."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fastvideo_core.config.settings import CommaSeparated, Location, Settings
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.settings import Timestep
from fastvideo_core.training.data.settings import DataPath, SampleSettings, datasets_in
from fastvideo_core.training.hyperparameters import OptimiserSettings
from fastvideo_core.training.memory.settings import LayoutSettings
from fastvideo_core.training.monitoring.settings import MonitoringSettings
from fastvideo_core.training.network.settings import NetworkSettings
from fastvideo_core.training.saving.settings import SavingSettings


class _RunSettings(ModelSettings):
    heading = "The run"

    data_path: DataPath
    """A dataset or its parquet folder; or several with repeat counts, as a:2,b:1."""
    output_dir: Location
    """The run's folder or URL, which receives checkpoints/, export/ and metrics.jsonl."""
    max_train_steps: PositiveInt = 1000
    """Optimiser steps."""
    max_train_epochs: PositiveFloat | None = None
    """Train for so many passes over the data, in place of --max-train-steps."""
    allow_failed_shards: bool = False
    """Train on a dataset although some of its samples have failed or are unfinished."""
    dry_run: bool = False
    """Only check the request, count the samples and plan each GPU's memory. No weights are loaded."""


class _ObjectiveSettings(Settings):
    heading = "What is learned"

    objective: str = "flow_matching"
    """flow_matching fine-tunes on clips; dmd, ode_init and self_forcing make a few-step student; or your own."""
    training_cfg_rate: float | None = Field(None, ge=0, le=1)
    """How often a caption is left out. Default: the model's own, 0.1 for Wan; 0 for a student."""
    first_frame_rate: float | None = Field(None, ge=0, le=1)
    """For TI2V, the share of samples that are given their first frame. Default: 0 on t2v rows, and 1 on i2v rows."""
    timestep_sampling: Literal["uniform", "logit_normal"] = "uniform"
    """How flow matching draws noise levels, before the shift."""
    flow_shift: PositiveFloat | None = None
    """How far noise levels crowd towards high noise. Default: the model's own; for a student, as in rollouts."""
    student_timesteps: Annotated[tuple[Timestep, ...], CommaSeparated] = ()
    """A student's timesteps before the shift. Default: those of its rollouts or its start, or 1000,750,500,250."""
    block_frames: PositiveInt = 3
    """Latent frames in a block of a causal student. self_forcing keeps those of the export that it starts from."""

    def caption_dropout(self, model: Model) -> float:
        return model.defaults.caption_dropout if self.training_cfg_rate is None else self.training_cfg_rate


class ResultSettings(SampleSettings, OptimiserSettings, NetworkSettings, _ObjectiveSettings):
    """A run is not resumed after a change to any of these, unless the user says how."""


class CommonSettings(MonitoringSettings, SavingSettings, LayoutSettings, ResultSettings, _RunSettings):
    """A run's settings, without those of its method."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if re.fullmatch(rf"{re.escape(self.output_dir)}/export(-\d+)?", self.model_path):
            raise ValueError("--model-path is this run's own export, which it would replace. Use another --output-dir")
        if any(re.match(rf"{re.escape(self.output_dir)}($|:|/export)", each) for each in self.init_lora):
            raise ValueError("--init-lora is this run's own export, which it would replace. Use another --output-dir")
        if not self.lora_rank and not self.init_lora:
            raise ValueError("--lora-rank must be greater than 0. Only with --init-lora does 0 stand for the file's")
        if self.init_lora and not self.lora_training:
            raise ValueError("--init-lora trains a LoRA, so leave out --lora-training false")
        if self.base_precision and not self.lora_training:
            raise ValueError("--base-precision is for frozen weights. Give --lora-rank, or leave it out")
        nodes = self.nnodes or 1
        if self.num_gpus and self.num_gpus != (self.ranks_per_node or 0) * nodes:
            raise ValueError(
                f"--num-gpus {self.num_gpus} is not --nproc-per-node times --nnodes. Give only one of them"
            )
        if self.pack_tokens and self.train_batch_size > 1:
            raise ValueError("--pack-tokens replaces --train-batch-size. For more packs in a step, accumulate")
        if self.pack_tokens and self.loader == "streaming":
            raise ValueError("packs are planned over all rows, so --pack-tokens needs --loader map")
        return self

    @property
    def snapshot_interval(self) -> int:
        if not self.lora_training:
            return 0
        return self.checkpointing_steps if self.snapshot_steps is None else self.snapshot_steps

    @property
    def datasets(self) -> list[tuple[str, int]]:
        return datasets_in(self.data_path)
