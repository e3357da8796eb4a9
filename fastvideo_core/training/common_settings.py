"""The training settings that all methods share, in the groups that `fvflow train --help-all` shows."""

import logging
import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fastvideo_core.config.settings import CommaSeparated, Location, Settings
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.prompts.listed import ListedPrompts
from fastvideo_core.inputs.settings import Charset
from fastvideo_core.models.defaults import SamplingSolver
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.geometry import Geometry, Shape
from fastvideo_core.models.lora.files import LoraNames
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.sizes import BasePrecision
from fastvideo_core.process.cards import GpuMemory
from fastvideo_core.sampling.settings import Sigmas, Timestep
from fastvideo_core.training.data.data_path import DataPath, parse_data_path

log = logging.getLogger(__name__)

Betas = Annotated[tuple[Annotated[float, Field(ge=0, lt=1)], ...], CommaSeparated, Field(min_length=2, max_length=2)]
Decay = Literal["constant", "constant_with_warmup", "linear", "cosine"]

LORA_LEARNING_RATE = 1e-4
"""The learning rate of Lightricks' LTX-2 LoRAs and FastVideo's DMD LoRAs. Wan's published rates are 5e-5 to 2e-4."""
# Hides a field's default from Prefect's form. The form submits the defaults that it shows, which then count as given.
BLANK_IN_FORMS: dict[str, Any] = {"json_schema_extra": lambda schema: schema.pop("default")}

Checkpointing = Literal["full", "ops", "block_skip", "attention"]


class SampleSettings(Settings):
    heading = "Samples"

    num_latent_t: PositiveInt | None = None
    """Train on only this many latent frames from the start of each sample."""
    loader: Literal["map", "streaming"] = "map"
    """map shuffles all rows. streaming shuffles files and reads each in order, which suits large row groups and S3."""
    pack_tokens: PositiveInt | None = None
    """Fill each forward pass with samples of any size, up to this many tokens, instead of --train-batch-size."""
    held_out_samples: NonNegativeInt = 0
    """Leave this many samples out of training, and report their loss. Only whole, unseen source videos are chosen."""


class OptimiserSettings(Settings):
    heading = "Optimiser"

    optimizer: Literal["adamw", "adamw8bit"] = "adamw"
    """adamw8bit keeps AdamW's two moments in 8 bits, with bitsandbytes. That saves 6 bytes for each trained weight."""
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
    """Decay of the weights' moving average, after a warm-up. If above 0, the average is validated and exported."""
    ema_start_step: NonNegativeInt = 0
    """Step at which the moving average starts. Until then it equals the weights."""


@dataclass(frozen=True)
class Hyperparameters:
    """A method's values for the settings that a user leaves open. The defaults are FastVideo's for fine-tuning."""

    learning_rate: float = 1e-5
    lora_learning_rate: float = LORA_LEARNING_RATE
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 1e-4
    max_grad_norm: float = 1.0


LEGACY_DEFAULTS = {
    "learning_rate": 1e-5,
    "betas": [0.9, 0.999],
    "weight_decay": 1e-4,
    "max_grad_norm": 1.0,
    "critic_learning_rate": 0,
    "critic_betas": [0.9, 0.999],
}
"""The defaults that releases 0.1 and 0.2 used for every method, in the form in which their runs store them."""


class NetworkSettings(Settings):
    heading = "LoRA and precision"

    expert: Literal["high", "low"] | None = None
    """Train only this expert of a two-expert model, on its own noise levels. Default for a LoRA or dmd: both."""
    lora_training: bool = Field(False, **BLANK_IN_FORMS)
    """Train a LoRA on the attention and feed-forward layers, instead of all weights. Giving its rank implies this."""
    lora_rank: NonNegativeInt = Field(32, **BLANK_IN_FORMS)
    """Train a LoRA of this rank. Default: all weights train; 32 with --lora-training; or the rank of --init-lora."""
    lora_alpha: PositiveFloat | None = None
    """The LoRA is scaled by alpha / rank. Default: the rank."""
    lora_layers: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Adapt only these: self_attention, cross_attention, feed_forward, or parts of names such as to_q, blocks.2?."""
    init_lora: LoraNames = ()
    """Start from this LoRA of any trainer, as FILE[:STRENGTH] or on the Hub. Give it twice for two experts."""
    with_audio: bool | None = None
    """Train sound together with the picture. Default: if a dataset has sound, or as the run began."""
    mixed_precision: Literal["auto", "bf16", "no"] = "auto"
    """The precision of computation and of frozen weights. auto is bf16 on CUDA."""
    base_precision: BasePrecision | None = None
    """For a LoRA, round the frozen blocks to 8 bits (fp8, by 3%) or 4 bits (nf4, by 9%). Default: as stored."""

    def transformer_of(self, model: Model) -> str:
        """Return the name of the model's transformer that is trained. The low-noise expert is the last."""
        return model.transformers[-1 if self.expert == "low" else 0]


class SparsitySettings(Settings):
    heading = "Sparse attention (VSA)"

    VSA_sparsity: float | None = Field(None, ge=0, lt=1)
    """Train with FastVideo's sparse attention, which skips this share of the video. Default: the model's own."""
    VSA_decay_rate: PositiveFloat = 0.01
    """The sparsity starts at 0, and rises by this much after each interval, up to --VSA-sparsity."""
    VSA_decay_interval_steps: PositiveInt = 1
    """Steps between rises of the sparsity. With 1, a student has its whole sparsity from the start."""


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
    """Ranks over which each sample's tokens are split. It must divide the ranks and the model's attention heads."""
    hsdp_replicate_dim: PositiveInt = 1
    """Number of model replicas. Each replica is sharded over its share of the ranks."""
    hsdp_shard_dim: int = Field(-1, ge=-1)
    """Ranks over which each model replica is sharded. Default: all ranks, divided by the number of replicas."""
    gpu_memory: GpuMemory | None = None
    """GPU memory to plan for: GiB on each GPU, or a card such as rtx4090. Default: that of the smallest GPU."""
    host_memory: PositiveFloat | None = None
    """Host memory to plan for, in GiB on each node. Default: the machine's, or its container's limit."""
    gradient_checkpointing: bool | None = None
    """Recompute each block in the backward pass. Default: the fastest memory plan that fits."""
    enable_gradient_checkpointing_type: Checkpointing | None = None
    """Recompute whole blocks (full), every second (block_skip), or all but matrix products (ops) or self-attention."""
    cpu_offload: bool | None = None
    """Keep weights, gradients and the optimiser in host memory."""
    exact_backward: bool = False
    """Visit every row in attention's backward pass. Default: the share of rows that is measured to learn fastest."""
    allow_tf32: bool = False
    """Let CUDA use TensorFloat-32 for float32 matrix products."""
    dit_precision: Literal["fp32", "bf16"] = "fp32"
    """Trainable weights always have fp32 masters; bf16 is accepted with a notice."""
    dataloader_num_workers: NonNegativeInt = 2
    """Number of steps whose batches each rank reads ahead, in threads."""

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
    def has_manual_memory_plan(self) -> bool:
        """Whether the user chose a memory plan with flags, so that the planner must not choose one."""
        return any(getattr(self, name) is not None for name in self.memory_flags)


def mesh_shape(settings: LayoutSettings, ranks: int) -> tuple[int, int]:
    """Return the number of model replicas, and the number of ranks over which each replica is sharded."""
    if ranks % settings.sp_size:
        raise RequestError(f"--sp-size {settings.sp_size} does not divide the {ranks} ranks. Change one of them.")
    replicas = settings.hsdp_replicate_dim
    shards = settings.hsdp_shard_dim if settings.hsdp_shard_dim > 0 else max(1, ranks // replicas)
    if replicas == 1 and ranks % shards == 0:
        replicas = ranks // shards
    if replicas * shards != ranks:
        raise RequestError(
            f"--hsdp-replicate-dim {replicas} times --hsdp-shard-dim {shards} is not the {ranks} ranks. Change them, "
            "or --nproc-per-node."
        )
    return replicas, shards


class SavingSettings(Settings):
    heading = "Checkpoints and exports"

    checkpointing_steps: NonNegativeInt = 500
    """Steps between checkpoints. A checkpoint is always saved after the last step."""
    checkpoints_total_limit: PositiveInt = 2
    """Keep only this many of the newest checkpoints."""
    weight_only_checkpointing_steps: NonNegativeInt = 0
    """Steps between additional exports of the model, which are written to export-STEP/."""
    snapshot_steps: NonNegativeInt | None = None
    """Steps between snapshots, which hold only the LoRA and go to export-STEP/. Default: --checkpointing-steps."""
    snapshot_epochs: PositiveFloat | None = None
    """Epochs between snapshots of the LoRA, in place of --snapshot-steps."""
    resume_from_checkpoint: Location | None = None
    """Start from this checkpoint's folder. Without it, or with `latest`, the run resumes from its own newest."""
    on_change: Literal["stop", "restart", "continue"] = "stop"
    """What to do when the data, the base weights or a setting that affects the result differ from the checkpoint's."""
    export_adapter_only: bool = False
    """For a LoRA, export only its own files, without the merged model. Default: true for a base of single files."""
    stall_seconds: PositiveFloat = 900
    """Time limit of one forward and backward pass, in seconds. Loading, saving and validation have no limit."""

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _latest_is_the_default(cls, value: Any) -> Any:
        return None if value in ("", "latest") else value


class MonitoringSettings(Settings):
    heading = "Validation and logging"

    log_validation: bool = Field(False, **BLANK_IN_FORMS)
    """Generate validation videos during training. Implied by --validation-steps or by validation prompts."""
    validation_steps: PositiveInt = Field(100, **BLANK_IN_FORMS)
    """Steps between validations, besides step 0 and the last. Default: no validation, or 100 if it is turned on."""
    validation_prompts: ListedPrompts = ()
    """A prompt to sample during training and in `compare`, with any options, as in "a cat --w 640". May be repeated."""
    validation_lora: LoraNames = ()
    """A LoRA to sample with but not to train, such as a 4-step LoRA, as in `generate --lora`. May be repeated."""
    validation_preprocessed_path: Location | None = None
    """The validation parquet. Default: the first dataset's validation_parquet_dataset/."""
    validation_dataset_file: Location | None = None
    """File of validation prompts and references, which are encoded at the start. Default: the validation parquet."""
    charset: Charset = None
    """The encoding of the validation file, if it is not Unicode. Default: the dataset's."""
    validation_sampling_steps: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """Numbers of sampling steps to try for each validation prompt. Default: each row's own, or the model's."""
    validation_guidance_scale: NonNegativeFloat | None = None
    """Classifier-free guidance in validation. Default: the model's own. A student uses none."""
    validation_flow_shift: PositiveFloat | None = None
    """How far the steps of validation videos crowd towards high noise. Default: the model's published shift."""
    validation_solver: SamplingSolver | None = None
    """The solver of validation videos, as in `fvflow generate`. Default: the model's published solver."""
    validation_sigmas: Sigmas = ()
    """The noise levels of validation videos, such as 1,0.9,0.6, in place of their steps and flow shift."""
    validation_draft: bool = False
    """Make the validation videos drafts, as `fvflow generate --draft` does."""
    num_height: PositiveInt | None = None
    """Height of validation videos and a distilled student's samples, in pixels. Default: the dataset's, or a row's."""
    num_width: PositiveInt | None = None
    """Width of validation videos and a distilled student's samples, in pixels. Default: the dataset's, or a row's."""
    num_frames: PositiveInt | None = None
    """The frames in validation videos, and in a distilled student's samples. Default: the dataset's, or a row's."""
    vae_tiling: bool = False
    """Decode validation videos in tiles, to save memory. Default: only after running out of memory."""
    held_out_steps: PositiveInt = 100
    """Steps between measurements of the held-out loss. It is also measured after the last step."""
    wandb_mode: Literal["offline", "online", "disabled"] | None = None
    """Where W&B logs to. Default: $WANDB_MODE, or else offline. metrics.jsonl is always written."""
    tracker_project_name: str = "fvflow"
    """The W&B project."""
    wandb_run_name: str | None = None
    """The W&B run's name. Default: the name of the run's folder."""

    @property
    def lists_all_prompts(self) -> bool:
        """Whether --validation-prompts are the only prompts. They replace the dataset's, but add to a given file's."""
        return bool(self.validation_prompts) and not (self.validation_dataset_file or self.validation_preprocessed_path)


SAMPLING_FIELDS = {name for name in MonitoringSettings.model_fields if name.startswith(("validation_", "num_"))}
"""The settings that say what a run samples, and how."""


def video_shape(settings: MonitoringSettings, geometry: Geometry, default: Shape) -> Shape:
    """Return the latent [C, t, h, w] for --num-frames, --num-height and --num-width. `default` fills unset sizes."""
    geometry.check_frames("--num-frames", settings.num_frames or 1)
    geometry.check_side("--num-height", settings.num_height or 0)
    geometry.check_side("--num-width", settings.num_width or 0)
    channels, frames, height, width = geometry.latent_shape(
        settings.num_frames or 1, settings.num_height or 1, settings.num_width or 1
    )
    return (
        channels,
        frames if settings.num_frames else default[1],
        height if settings.num_height else default[2],
        width if settings.num_width else default[3],
    )


class _RunSettings(ModelSettings):
    heading = "The run"

    data_path: DataPath
    """A dataset or its parquet folder; or several with repeat counts, as a:2,b:1."""
    output_dir: Location
    """The run's folder or URL, which receives checkpoints/, export/ and metrics.jsonl."""
    max_train_steps: PositiveInt = 1000
    """Number of optimiser steps to train for."""
    max_train_epochs: PositiveFloat | None = None
    """Number of passes over the data to train for, in place of --max-train-steps."""
    allow_failed_shards: bool = False
    """Train on a dataset although some of its samples have failed or are unfinished."""
    dry_run: bool = False
    """Only check the request, count the samples and plan each GPU's memory. No weights are loaded."""


class _ObjectiveSettings(Settings):
    heading = "What is learned"

    objective: str = "flow_matching"
    """flow_matching fine-tunes on clips; dmd, ode_init and self_forcing make a few-step student; or your own."""
    training_cfg_rate: float | None = Field(None, ge=0, le=1)
    """Probability of dropping a sample's caption. Default: the model's own, 0.1 for Wan; 0 for a student."""
    first_frame_rate: float | None = Field(None, ge=0, le=1)
    """For TI2V and LTX-2, the share of samples given their first frame. Default: 0 on t2v rows, else 1; dmd 0.5."""
    timestep_sampling: Literal["uniform", "logit_normal"] = "uniform"
    """How flow matching draws noise levels, before the shift."""
    flow_shift: PositiveFloat | None = None
    """How far noise levels crowd towards high noise. Default: the model's own; for a student, as in rollouts."""
    student_timesteps: Annotated[tuple[Timestep, ...], CommaSeparated] = ()
    """A student's timesteps before the shift. Default: as in its rollouts or starting model, or 1000,750,500,250."""
    block_frames: PositiveInt = 3
    """Latent frames in a block of a causal student. self_forcing keeps the block size of its starting export."""

    def first_frame_rate_for(self, model: Model, task: str | None) -> float:
        """Return the share of samples that get a clean first frame, on rows of this --preprocess-task."""
        if self.first_frame_rate is not None:
            return self.first_frame_rate
        return float(any(condition.task == task for condition in model.geometry.conditions.optional))

    def caption_dropout(self, model: Model) -> float:
        return model.defaults.caption_dropout if self.training_cfg_rate is None else self.training_cfg_rate


class ResultSettings(SparsitySettings, SampleSettings, OptimiserSettings, NetworkSettings, _ObjectiveSettings):
    """The settings that affect the trained weights. To resume after changing one, the user must give `--on-change`."""


class CommonSettings(MonitoringSettings, SavingSettings, LayoutSettings, ResultSettings, _RunSettings):
    """A run's settings, without those of its method."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if re.fullmatch(rf"{re.escape(self.output_dir)}/export(-\d+)?", self.model_path):
            raise ValueError("--model-path is this run's own export, which it would replace. Use another --output-dir")
        if any(re.match(rf"{re.escape(self.output_dir)}($|:|/export)", lora) for lora in self.init_lora):
            raise ValueError("--init-lora is this run's own export, which it would replace. Use another --output-dir")
        if not self.lora_rank and not self.init_lora:
            raise ValueError("--lora-rank must be greater than 0. Only with --init-lora does 0 stand for the file's")
        if self.init_lora and not self.lora_training:
            raise ValueError("--init-lora trains a LoRA, so leave out --lora-training false")
        if self.base_precision and not self.lora_training:
            raise ValueError("--base-precision is for frozen weights. Give --lora-rank, or leave it out")
        if self.num_gpus and self.num_gpus != (self.ranks_per_node or 0) * (self.nnodes or 1):
            given = f"--num-gpus {self.num_gpus}"
            raise ValueError(f"{given} is not --nproc-per-node times --nnodes. Give only one of them")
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
