"""The settings of a training run."""

import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fastvideo_core.config.settings import CommaSeparated, Location, Settings, flag
from fastvideo_core.inputs.settings import Charset
from fastvideo_core.models.defaults import SamplingSolver
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.lora.files import LoraNames
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.settings import Sigmas, Timestep
from fastvideo_core.training.data.settings import DataPath, datasets_in
from fastvideo_core.training.hyperparameters import RELEASED_DEFAULTS
from fastvideo_core.training.method import METHODS, Method
from fastvideo_core.training.methods.dmd.settings import (
    ALIASES,
    Betas,
    Decay,
    DistillationSettings,
    FastVideoSettings,
    TeacherSettings,
    translated,
)

log = logging.getLogger(__name__)

# Prefect's form sends every default that it shows, and a setting that was sent counts as given.
_BLANK_IN_FORMS: dict[str, Any] = {"json_schema_extra": lambda schema: schema.pop("default")}


Checkpointing = Literal["full", "ops", "block_skip", "attention"]


def _installed_method(name: str) -> str:
    METHODS.load(name)
    return name


MethodName = Annotated[
    str, AfterValidator(_installed_method), Field(json_schema_extra=lambda schema: schema.update(enum=[*METHODS.names]))
]


class _LearningSettings(Settings):
    heading = "What is learned"

    objective: MethodName = "flow_matching"
    """flow_matching fine-tunes on clips; dmd, ode_init and self_forcing make a few-step student; or your own."""
    expert: Literal["high", "low"] | None = None
    """Train only this one of a model's two experts, on its side of the boundary. Default: a LoRA for each."""
    lora_training: bool = Field(False, **_BLANK_IN_FORMS)
    """Train a LoRA on the attention and feed-forward layers, instead of all weights. Giving its rank implies this."""
    lora_rank: NonNegativeInt = Field(32, **_BLANK_IN_FORMS)
    """The LoRA's rank. With --init-lora, the default is that file's rank and alpha."""
    lora_alpha: PositiveFloat | None = None
    """The LoRA is scaled by alpha / rank. Default: the rank."""
    lora_layers: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Adapt only these: self_attention, cross_attention, feed_forward, or parts of names such as to_q, blocks.2?."""
    init_lora: LoraNames = ()
    """Carry on from this LoRA, of any trainer, as FILE[:STRENGTH] or on the Hub. Give it twice for two experts."""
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
    num_latent_t: PositiveInt | None = None
    """Train on only the first so many latent frames of each sample."""
    mixed_precision: Literal["auto", "bf16", "no"] = "auto"
    """The precision of computation and of frozen weights. auto is bf16 on CUDA."""
    base_precision: Literal["fp8"] | None = None
    """For a LoRA, keep the frozen blocks in 8 bits. Each weight changes by about 3%. Default: --mixed-precision's."""
    loader: Literal["map", "streaming"] = "map"
    """map shuffles all rows. streaming shuffles files and reads each in order, which suits large row groups and S3."""
    pack_tokens: PositiveInt | None = None
    """Fill each forward pass with samples of any size, up to this many tokens, instead of --train-batch-size."""
    held_out_samples: NonNegativeInt = 0
    """Leave this many samples out of training, as whole source videos never trained on, and report their loss."""

    @property
    def method(self) -> Method:
        return METHODS.load(self.objective)

    def caption_dropout(self, model: Model) -> float:
        return model.defaults.caption_dropout if self.training_cfg_rate is None else self.training_cfg_rate

    @property
    def causal_frames(self) -> int | None:
        """The latent frames in a block of the exported network, if that is causal."""
        return self.block_frames if self.method.causal else None


class ResultSettings(DistillationSettings, _LearningSettings):
    """A run is not resumed after a change to any of these, unless the user says how."""

    @classmethod
    def before_they_existed(cls) -> dict[str, Any]:
        """Return the value that each setting stands for in a record which is older than the setting."""
        return ResultSettings().model_dump(mode="json") | RELEASED_DEFAULTS

    def with_method_defaults(self) -> Self:
        """Fill in the optimisers' settings that the user has left open, as the method was published."""
        published = self.method.hyperparameters
        rate = self.learning_rate
        if rate is None:
            rate = published.lora_learning_rate if self.lora_training else published.learning_rate
        defaults = {
            "learning_rate": rate,
            "betas": published.betas,
            "weight_decay": published.weight_decay,
            "max_grad_norm": published.max_grad_norm,
            "critic_learning_rate": 0.0 if published.critic_slowdown == 1 else rate / published.critic_slowdown,
            "critic_betas": published.betas,
        }
        return self.model_copy(update={name: value for name, value in defaults.items() if getattr(self, name) is None})


class LayoutSettings(Settings):
    """How the work is spread and kept within memory."""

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


class SavingSettings(Settings):
    """What a run stores, and how it goes on from there."""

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
    export_copies: bool = False
    """Copy the frozen parts of the model into the export, even with --export-symlinks. Copies are the default."""
    export_symlinks: bool = False
    """Save room by linking to the base model's frozen weights. The export then shares that model's files."""
    export_adapter_only: bool = False
    """For a LoRA, export only its own files, without the merged model."""
    stall_seconds: PositiveFloat = 900
    """End the ranks when a forward and backward pass takes longer. Loading, saving and validation may take any time."""

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _latest_is_the_default(cls, given: Any) -> Any:
        return None if given in ("", "latest") else given


class MonitoringSettings(Settings):
    """What a run shows of its progress. Only in distillation does any of it change the result: the videos' size."""

    heading = "Validation and logging"

    log_validation: bool = Field(False, **_BLANK_IN_FORMS)
    """Generate validation videos during training. Giving their steps or their prompts implies this."""
    validation_steps: PositiveInt = Field(100, **_BLANK_IN_FORMS)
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


_IMPLIED = {
    "lora_training": ("lora_rank", "lora_alpha", "lora_layers", "init_lora"),
    "log_validation": ("validation_steps", "validation_preprocessed_path", "validation_dataset_file"),
}


class TrainSettings(
    FastVideoSettings, MonitoringSettings, SavingSettings, LayoutSettings, TeacherSettings, ResultSettings, _RunSettings
):
    """The settings of a training run: the flags of `fvflow train`, without those of the cluster."""

    aliases: ClassVar[Mapping[str, str]] = {
        "pretrained_model_name_or_path": "model_path",
        "cfg": "training_cfg_rate",
        "training_state_checkpointing_steps": "checkpointing_steps",
        "num_frame_per_block": "block_frames",
        **ALIASES,
        "num_train_epochs": "max_train_epochs",
        "save_every_n_steps": "snapshot_steps",
        "save_every_n_epochs": "snapshot_epochs",
    }
    inert = frozenset(
        "inference_mode tp_size train_sp_batch_size num_euler_timesteps multi_phased_distill_schedule "
        "not_apply_cfg_solver log_visualization override_transformer_cls_name enable_gradient_masking "
        "gradient_mask_last_n_frames validate_cache_structure".split()
    )
    refused: ClassVar[Mapping[str, str]] = {
        "trigger_word": "Give it to `fvflow preprocess`, which then encodes only the captions again.",
    }

    @model_validator(mode="before")
    @classmethod
    def _with_implied(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = {cls.field_name(str(key)): value for key, value in given.items()}
        objective = given.get("objective")
        given = translated(given, distils=objective in METHODS.names and METHODS.load(objective).distils)
        named = {name for name, value in given.items() if value not in (None, [], ())}
        implied: dict[str, Any] = {switch: True for switch, hints in _IMPLIED.items() if named & set(hints)}
        return implied | ({"lora_rank": 0} if "init_lora" in named else {}) | dict(given)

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

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        fields = DistillationSettings.model_fields | TeacherSettings.model_fields
        values = self.model_dump(mode="json", include=set(fields))
        # A run's train_settings.json has values for a critic even if it has none, and may serve as a config.
        unused = {name: (field.default, RELEASED_DEFAULTS.get(name, field.default)) for name, field in fields.items()}
        changed = [name for name in fields if values[name] not in unused[name]]
        if not self.method.distils:
            if changed:
                raise ValueError(
                    f"{flag(changed[0])} is for --objective dmd or self_forcing. Give one, or leave it out"
                )
            return self
        obstacles = {
            "--min-timestep-ratio is above --max-timestep-ratio": self.min_timestep_ratio > self.max_timestep_ratio,
            "a student starts from noise, so its timesteps need 1000": max(self.student_timesteps, default=1000) < 1000,
            "a student always has its caption, so leave out --training-cfg-rate": self.training_cfg_rate,
            "distillation draws its levels evenly, so leave out --timestep-sampling": self.timestep_sampling
            != "uniform",
            "ranks must sample equally many videos, so leave out --pack-tokens": self.pack_tokens
            and self.method.causal,
            "self_forcing always learns from its own samples, so leave out --simulate-generator-forward": (
                self.method.causal and not self.simulate_generator_forward
            ),
        }
        for obstacle in (reason for reason, holds in obstacles.items() if holds):
            raise ValueError(obstacle)
        return self

    @property
    def snapshot_interval(self) -> int:
        return self.lora_training * (self.checkpointing_steps if self.snapshot_steps is None else self.snapshot_steps)

    @property
    def datasets(self) -> list[tuple[str, int]]:
        return datasets_in(self.data_path)
