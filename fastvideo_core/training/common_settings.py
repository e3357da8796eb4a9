"""The training settings that all methods have."""

import logging
import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fastvideo_core.config.settings import CommaSeparated, Location, Settings, as_text
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute, is_local, trim_location
from fastvideo_core.inputs.settings import Charset
from fastvideo_core.models.defaults import SamplingSolver
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.geometry import Geometry, Shape
from fastvideo_core.models.lora.files import LoraNames
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.settings import Sigmas, Timestep

log = logging.getLogger(__name__)

_BEFORE_ABSOLUTE = re.compile(r",(?=/|\w+://)")
Betas = Annotated[tuple[Annotated[float, Field(ge=0, lt=1)], ...], CommaSeparated, Field(min_length=2, max_length=2)]
Decay = Literal["constant", "constant_with_warmup", "linear", "cosine"]

LORA_LEARNING_RATE = 1e-4
"""Lightricks' for a LoRA of LTX-2, and FastVideo's for a DMD student. For Wan, published rates are 5e-5 to 2e-4."""
# Prefect's form sends every default that it shows, and a setting that was sent counts as given.
BLANK_IN_FORMS: dict[str, Any] = {"json_schema_extra": lambda schema: schema.pop("default")}

Checkpointing = Literal["full", "ops", "block_skip", "attention"]


def parse_data_path(data_path: str) -> list[tuple[str, int]]:
    """Parse `a:2,b` into locations and repeat counts. A comma within an absolute path or an existing one is its own."""
    if os.path.exists(data_path := trim_location(data_path)):
        return [(absolute(data_path), 1)]
    is_absolute = os.path.isabs(data_path) or not is_local(data_path)
    found = []
    for part in re.sub(r"(:\d+),", "\\1\0", data_path).split("\0"):
        for item in _BEFORE_ABSOLUTE.split(part) if is_absolute else part.split(","):
            counted = re.fullmatch(r"(.+):(-?[\d.]+)", item.strip())
            location, count = counted.groups() if counted else (item.strip(), "1")
            if not count.isdigit() or not int(count):
                raise ValueError(f"the repeat count of {location} is {count}; it must be a whole number of at least 1")
            found.append((absolute(location), int(count)))
    return found


def _absolute_data_path(given: Any) -> str:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else as_text(given)
    return ",".join(location if count == 1 else f"{location}:{count}" for location, count in parse_data_path(text))


DataPath = Annotated[str, BeforeValidator(_absolute_data_path)]


class SampleSettings(Settings):
    heading = "Samples"

    num_latent_t: PositiveInt | None = None
    """Train on only the first so many latent frames of each sample."""
    loader: Literal["map", "streaming"] = "map"
    """map shuffles all rows. streaming shuffles files and reads each in order, which suits large row groups and S3."""
    pack_tokens: PositiveInt | None = None
    """Fill each forward pass with samples of any size, up to this many tokens, instead of --train-batch-size."""
    held_out_samples: NonNegativeInt = 0
    """Leave this many samples out of training, as whole source videos never trained on, and report their loss."""


class OptimiserSettings(Settings):
    heading = "Optimiser"

    learning_rate: NonNegativeFloat | None = None
    """AdamW's peak learning rate. Default: 1e-4 for a LoRA. For all weights, 1e-5 to fine-tune, 2e-6 for a student."""
    lr_scheduler: Decay = "constant"
    """How the learning rate falls after the warm-up."""
    lr_warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to its peak."""
    betas: Betas | None = None
    """AdamW's decay rates for the gradient and its square. Default: 0.9,0.999; for self_forcing, 0,0.999."""
    weight_decay: NonNegativeFloat | None = None
    """AdamW's weight decay. Default: 1e-4; for dmd and self_forcing, 0.01."""
    max_grad_norm: PositiveFloat | None = None
    """Gradients are clipped to this norm. Default: 1; for self_forcing, 10."""
    ema_decay: float = Field(0, ge=0, lt=1)
    """Above 0, validate and export a moving average of the weights. Its decay warms up to this value."""
    ema_start_step: NonNegativeInt = 0
    """Until this step the average just follows the weights."""


@dataclass(frozen=True)
class Hyperparameters:
    """A method's values for the settings that a user leaves open. The defaults are FastVideo's for fine-tuning."""

    learning_rate: float = 1e-5
    lora_learning_rate: float = LORA_LEARNING_RATE
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 1e-4
    max_grad_norm: float = 1.0


RELEASED_DEFAULTS = {
    "learning_rate": 1e-5,
    "betas": [0.9, 0.999],
    "weight_decay": 1e-4,
    "max_grad_norm": 1.0,
    "critic_learning_rate": 0,
    "critic_betas": [0.9, 0.999],
}
"""What releases 0.1 and 0.2 gave to every method, as their records hold it."""


class NetworkSettings(Settings):
    heading = "LoRA and precision"

    expert: Literal["high", "low"] | None = None
    """Train only this one of a model's two experts, on its side of the boundary. Default: a LoRA for each."""
    lora_training: bool = Field(False, **BLANK_IN_FORMS)
    """Train a LoRA on the attention and feed-forward layers, instead of all weights. Giving its rank implies this."""
    lora_rank: NonNegativeInt = Field(32, **BLANK_IN_FORMS)
    """The LoRA's rank. With --init-lora, the default is that file's rank and alpha."""
    lora_alpha: PositiveFloat | None = None
    """The LoRA is scaled by alpha / rank. Default: the rank."""
    lora_layers: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Adapt only these: self_attention, cross_attention, feed_forward, or parts of names such as to_q, blocks.2?."""
    init_lora: LoraNames = ()
    """Carry on from this LoRA, of any trainer, as FILE[:STRENGTH] or on the Hub. Give it twice for two experts."""
    mixed_precision: Literal["auto", "bf16", "no"] = "auto"
    """The precision of computation and of frozen weights. auto is bf16 on CUDA."""
    base_precision: Literal["fp8"] | None = None
    """For a LoRA, keep the frozen blocks in 8 bits. Each weight changes by about 3%. Default: --mixed-precision's."""

    def transformer_of(self, model: Model) -> str:
        """Return the component that is trained."""
        return model.transformers[-1 if self.expert == "low" else 0]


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


class SavingSettings(Settings):
    heading = "Checkpoints and exports"

    checkpointing_steps: NonNegativeInt = 500
    """Save a checkpoint every so many steps, and always after the last."""
    checkpoints_total_limit: PositiveInt = 2
    """Keep only this many of the newest checkpoints."""
    weight_only_checkpointing_steps: NonNegativeInt = 0
    """Also export the model every so many steps, as export-STEP/."""
    snapshot_steps: NonNegativeInt | None = None
    """Write a LoRA by itself every so many steps, as export-STEP/. Default: every --checkpointing-steps."""
    snapshot_epochs: PositiveFloat | None = None
    """The same in epochs, in place of --snapshot-steps."""
    resume_from_checkpoint: Location | None = None
    """Start from this checkpoint's folder. Without it, or with `latest`, the run resumes from its own newest."""
    on_change: Literal["stop", "restart", "continue"] = "stop"
    """What to do when the data, the base weights or a setting that affects the result differ from the checkpoint's."""
    export_adapter_only: bool = False
    """For a LoRA, export only its own files, without the merged model."""
    stall_seconds: PositiveFloat = 900
    """End the ranks when a forward and backward pass takes longer. Loading, saving and validation may take any time."""

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _latest_is_the_default(cls, given: Any) -> Any:
        return None if given in ("", "latest") else given


class MonitoringSettings(Settings):
    heading = "Validation and logging"

    log_validation: bool = Field(False, **BLANK_IN_FORMS)
    """Generate validation videos during training. Giving their steps or their prompts implies this."""
    validation_steps: PositiveInt = Field(100, **BLANK_IN_FORMS)
    """Validate at step 0, every so many steps, and after the last."""
    validation_preprocessed_path: Location | None = None
    """The validation parquet. Default: the first dataset's validation_parquet_dataset/."""
    validation_dataset_file: Location | None = None
    """Prompts and references. Default: those of the validation parquet. Without that, they are encoded at the start."""
    charset: Charset = None
    """The encoding of the validation file, if it is not Unicode. Default: the dataset's."""
    validation_sampling_steps: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """Sample each prompt with each of these numbers of steps. Default: each row's own, or the model's."""
    validation_guidance_scale: NonNegativeFloat | None = None
    """Classifier-free guidance in validation. Default: the model's own. A student uses none."""
    validation_flow_shift: PositiveFloat | None = None
    """How far the steps of validation videos crowd towards high noise. Default: what the model's makers publish."""
    validation_solver: SamplingSolver | None = None
    """The solver of validation videos, as in `fvflow generate`. Default: that of the model's makers."""
    validation_sigmas: Sigmas = ()
    """The noise levels of validation videos, such as 1,0.9,0.6, in place of their steps and flow shift."""
    num_height: PositiveInt | None = None
    """The height of validation videos, and of a distilled student's samples. Default: the dataset's, or a row's."""
    num_width: PositiveInt | None = None
    """The width of validation videos, and of a distilled student's samples. Default: the dataset's, or a row's."""
    num_frames: PositiveInt | None = None
    """The frames in validation videos, and in a distilled student's samples. Default: the dataset's, or a row's."""
    vae_tiling: bool = False
    """Decode validation videos in tiles, to save memory. Default: only after running out of it."""
    held_out_steps: PositiveInt = 100
    """Measure the held-out loss every so many steps, and after the last."""
    wandb_mode: Literal["offline", "online", "disabled"] | None = None
    """Where W&B logs to. Default: $WANDB_MODE, or else offline. metrics.jsonl is always written."""
    tracker_project_name: str = "fvflow"
    """The W&B project."""
    wandb_run_name: str | None = None
    """The W&B run's name. Default: the name of the run's folder."""


def video_shape(settings: MonitoringSettings, geometry: Geometry, default: Shape) -> Shape:
    """Return the latents' [C, t, h, w] that the flags ask for, with `default` for the sides that they leave open."""
    given = settings.num_frames, settings.num_height, settings.num_width
    geometry.check_frames("--num-frames", settings.num_frames or 1)
    geometry.check_side("--num-height", settings.num_height or 0)
    geometry.check_side("--num-width", settings.num_width or 0)
    channels, *asked = geometry.latent_shape(*(side or 1 for side in given))
    return channels, *(new if flag else old for flag, new, old in zip(given, asked, default[1:], strict=True))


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
        return parse_data_path(self.data_path)
