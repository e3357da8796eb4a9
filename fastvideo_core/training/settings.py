"""`TrainSettings`, which joins the shared training settings to those of the chosen method.

This module also translates FastVideo's flags, and applies the defaults that datasets record.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import ConfigDict, Field, NonNegativeFloat, TypeAdapter, model_validator

from fastvideo_core.config.settings import FLOW_KEYS, CommaSeparated, Location, Settings, flag, warn_ignored_setting
from fastvideo_core.dataset.manifest import surviving_manifest
from fastvideo_core.dataset.paths import root_of
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families.settings import with_components_in_model_path
from fastvideo_core.models.location import ModelLocation
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.settings import Timestep
from fastvideo_core.training.common_settings import LEGACY_DEFAULTS, CommonSettings, ResultSettings
from fastvideo_core.training.method import METHODS, Method
from fastvideo_core.training.methods.dmd import DistillationSettings

_EMA_DECAY = 0.999  # FastVideo's
_IMPLIED_SWITCHES = {  # each switch, and the settings that turn it on
    "lora_training": ("lora_rank", "lora_alpha", "lora_layers", "init_lora"),
    "log_validation": (
        "validation_steps",
        "validation_prompts",
        "validation_preprocessed_path",
        "validation_dataset_file",
    ),
}
AnySettings = TypeVar("AnySettings", bound="TrainSettings")


class FastVideoSettings(Settings):
    """FastVideo's flags. Parsing translates each into our equivalent, and leaves the field here at its default."""

    heading = "As in FastVideo"

    dmd_denoising_steps: Annotated[tuple[Timestep, ...], CommaSeparated] = ()
    """Another form of --student-timesteps. Distillation takes these as shifted, unless given --warp-denoising-step."""
    real_score_guidance_scale: NonNegativeFloat | None = None
    """FastVideo's form of the teacher's guidance, which equals --guidance-scale minus 1."""
    init_weights_from_safetensors: Location | None = None
    """An export, or its transformer's file, for the student to start from. --model-path is then only the teacher."""
    use_ema: bool | None = None
    """Turns the moving average off, or on with a default --ema-decay of 0.999."""
    context_noise: int = Field(0, ge=0, le=0)
    """Noise level of a causal student's cached blocks. Only 0 is supported."""
    independent_first_frame: bool = False
    """Whether the first frame is a block of its own. Only false is supported."""


def _with_installed_methods(schema: dict[str, Any]) -> None:
    """Let a deployment name any installed method, and pass the settings of a user's method without importing it."""
    schema["properties"]["objective"]["enum"] = METHODS.names
    schema["additionalProperties"] = not METHODS.are_all_builtin


class TrainSettings(FastVideoSettings, DistillationSettings, CommonSettings):
    """The settings of a training run: the flags of `fvflow train`, without those of the cluster."""

    # The settings of our methods are fields, so that help and forms show them. Those of a user's method are extras.
    model_config = ConfigDict(extra="allow", json_schema_extra=_with_installed_methods)

    aliases: ClassVar[Mapping[str, str]] = {
        "pretrained_model_name_or_path": "model_path",
        "cfg": "training_cfg_rate",
        "training_state_checkpointing_steps": "checkpointing_steps",
        "num_frame_per_block": "block_frames",
        "real_score_model_path": "teacher_path",
        "fake_score_model_path": "critic_path",
        "generator_update_interval": "student_every",
        "dfake_gen_update_ratio": "student_every",
        "fake_score_learning_rate": "critic_learning_rate",
        "fake_score_betas": "critic_betas",
        "fake_score_lr_scheduler": "critic_lr_scheduler",
        "num_train_epochs": "max_train_epochs",
        "save_every_n_steps": "snapshot_steps",
        "save_every_n_epochs": "snapshot_epochs",
    }
    ignored_keys = frozenset(
        "inference_mode tp_size train_sp_batch_size num_euler_timesteps multi_phased_distill_schedule "
        "not_apply_cfg_solver log_visualization override_transformer_cls_name enable_gradient_masking "
        "gradient_mask_last_n_frames validate_cache_structure VSA_cache_tile_buf VSA_tile_size".split()
    )
    refused: ClassVar[Mapping[str, str]] = {
        "trigger_word": "Give it to `fvflow preprocess`, which then encodes only the captions again.",
    }

    @model_validator(mode="before")
    @classmethod
    def _with_implied(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        values = {cls.field_name(str(key)): value for key, value in data.items()}
        values = with_components_in_model_path(values)
        method = _method_of(values)
        values = _translate_fastvideo_settings(values, method)
        if not issubclass(cls, method.settings):
            method_values = {name: values[name] for name in values.keys() & method.settings.model_fields}
            values |= dict(method.settings.model_validate(method_values))
        named = {name for name, value in values.items() if value not in (None, [], ())}
        implied: dict[str, Any] = {switch: True for switch, names in _IMPLIED_SWITCHES.items() if named & set(names)}
        if "init_lora" in named:
            implied["lora_rank"] = 0  # stands for the file's own rank
        trains_lora = (implied | values).get("lora_training") in (True, "true")
        if trains_lora and ModelLocation.parse(str(values.get("model_path"))).has_single_file:
            implied["export_adapter_only"] = True  # a merged model would be a second, larger copy of the user's files
        return implied | values

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        accepted = self.method.settings.model_fields
        inapplicable = [name for name in DistillationSettings.model_fields if name not in accepted]
        values = self.model_dump(mode="json", include=set(inapplicable))
        for name in inapplicable:
            default = DistillationSettings.model_fields[name].default
            # Also accept what releases 0.1 and 0.2 stored for every method, since train_settings.json may be a config.
            if values[name] not in (default, LEGACY_DEFAULTS.get(name, default)):
                owners = _methods_with_setting(name)
                raise ValueError(f"{flag(name)} is for --objective {owners}. Give one, or leave it out")
        self.method.check(self)
        return self

    @classmethod
    def extended_for(cls, values: Mapping[str, Any]) -> type[Self]:
        return cast(type[Self], _with_fields_of(cls, _method_of(values).settings))

    @classmethod
    def advice_for_unknown(cls, unknown: str, names: Collection[str], spell: Callable[[str], str] = str) -> str:
        if owners := _methods_with_setting(unknown):
            return f" It is for --objective {owners}."
        return super().advice_for_unknown(unknown, names, spell)

    @property
    def method(self) -> Method[Any]:
        return METHODS.load(self.objective)

    @property
    def causal_frames(self) -> int | None:
        """The latent frames in a block of the exported network, if that is causal."""
        return self.block_frames if self.method.causal else None

    @property
    def follows_high_student(self) -> bool:
        """Whether the run distils a low-noise expert, and so samples after the finished high-noise student."""
        return self.method.makes_student and self.expert == "low"

    @property
    def result_fields(self) -> set[str]:
        """The settings that affect the result. Checkpoints record them, and resuming compares them."""
        method_settings = self.method.settings.model_fields.keys() - set(self.method.locations)
        return {*ResultSettings.model_fields, *method_settings, "seed"}

    @property
    def exported_method_settings(self) -> dict[str, Any]:
        """The settings of a user's method, as an export records them."""
        return self.model_dump(mode="json", include=self.result_fields - TrainSettings.model_fields.keys())

    def values_for_unrecorded_settings(self) -> dict[str, Any]:
        """Return the value to assume for each setting when a stored run predates that setting."""
        method_settings = self.method.settings.model_construct()
        return ResultSettings().model_dump(mode="json") | method_settings.model_dump(mode="json") | LEGACY_DEFAULTS

    def with_method_defaults(self) -> Self:
        """Fill in the unset settings with the method's published values."""
        defaults = self.method.defaults(self)
        return self.model_copy(update={name: value for name, value in defaults.items() if getattr(self, name) is None})

    def with_model_defaults(self, model: Model, *, warns: bool = False) -> Self:
        """Fill in the settings that the method takes from the models that it starts from."""
        return self.model_copy(update=self.method.model_defaults(self, model, warns=warns))


def _method_of(values: Mapping[str, Any]) -> Method[Any]:
    name = values.get("objective")
    return METHODS.load(name if isinstance(name, str) else ResultSettings.model_fields["objective"].default)


def _methods_with_setting(setting: str) -> str:
    """Name the methods that have a setting. This imports every installed method, so use it only for errors."""
    owners = []
    for name in METHODS.names:
        with suppress(RequestError):  # someone's broken package
            if setting in METHODS.load(name).settings.model_fields:
                owners.append(name)
    return " or ".join(owners)


@cache
def _with_fields_of(base: type[Settings], method_settings: type[Settings]) -> type[Settings]:
    if issubclass(base, method_settings):
        return base
    for name in method_settings.model_fields:
        if name in {*base.model_fields, *base.aliases, *base.ignored_keys, *FLOW_KEYS} or hasattr(base, name):
            owner = method_settings.__name__
            raise RequestError(f"{owner} has a setting '{name}', and fvflow uses that name. Rename it.")
    return type(base.__name__, (base, method_settings), {"__doc__": base.__doc__, "__module__": base.__module__})


def _translate_fastvideo_settings(given: Mapping[str, Any], method: Method[Any]) -> dict[str, Any]:
    """Replace FastVideo's settings by their equivalents. Some equivalents exist only for distillation."""
    values = dict(given)
    has_teacher = issubclass(method.settings, DistillationSettings)
    fastvideo = FastVideoSettings(**{name: values.pop(name) for name in values.keys() & FastVideoSettings.model_fields})

    def translate(fastvideo_name: str, name: str, value: Any) -> None:
        if values.get(name) not in (None, (), []):
            raise ValueError(f"{fastvideo_name} stands for {name}, so give only one of them")
        values[name] = value

    if fastvideo.independent_first_frame:
        raise ValueError("all blocks have one length. Leave out --independent-first-frame, or give --block-frames 1")
    if fastvideo.dmd_denoising_steps:
        translate("dmd_denoising_steps", "student_timesteps", fastvideo.dmd_denoising_steps)
        if has_teacher and values.get("warp_denoising_step") is None:
            values["warp_denoising_step"] = False
    if not has_teacher and values.pop("warp_denoising_step", None) is not None:
        warn_ignored_setting("warp_denoising_step")
    if fastvideo.real_score_guidance_scale is not None:
        translate("real_score_guidance_scale", "guidance_scale", fastvideo.real_score_guidance_scale + 1)
    if fastvideo.use_ema is not None:
        decay = TypeAdapter(float).validate_python(values.get("ema_decay") or 0)
        values["ema_decay"] = (decay or _EMA_DECAY) if fastvideo.use_ema else 0.0
    if start := fastvideo.init_weights_from_safetensors:
        export = re.sub(r"/transformer(/[^/]+\.safetensors)?$", "", start)
        if not has_teacher or export.endswith(".safetensors"):
            raise ValueError(
                "--init-weights-from-safetensors takes the export that a distilled student starts from. Otherwise, "
                "give a model in diffusers format as --model-path, or a LoRA as --init-lora"
            )
        values |= {name: values.get(name) or values.get("model_path") for name in ("teacher_path", "critic_path")}
        values["model_path"] = export
    return values


def with_dataset_defaults(settings: AnySettings) -> AnySettings:
    """Fill in the batch size and caption dropout that the run's datasets record."""
    defaults: dict[str, Any] = {}
    for location, _ in settings.datasets:
        manifest = surviving_manifest(Storage(root_of(location)))
        recorded = manifest.request.training_defaults if manifest and manifest.request else {}
        for name, value in recorded.items():
            if defaults.setdefault(name, value) != value and not settings.is_given(name):
                raise RequestError(f"The datasets' files ask for different values of {flag(name)}. Give that flag.")
    return with_defaults(settings, defaults)


def with_defaults(settings: AnySettings, defaults: Mapping[str, Any]) -> AnySettings:
    """Apply each default, unless the user gave that setting or another setting that replaces it."""
    values = {name: value for name, value in defaults.items() if not settings.is_given(name)}
    if settings.pack_tokens:
        values.pop("train_batch_size", None)
    if not settings.method.drops_captions:
        values.pop("training_cfg_rate", None)
    return settings.model_copy(update=values)


def with_epochs_as_steps(settings: TrainSettings, samples: int, tokens: int, ranks: int) -> TrainSettings:
    """Convert lengths in epochs to steps, given an epoch's `samples` and `tokens`. Packs are assumed to be full."""
    passes = settings.gradient_accumulation_steps * ranks // settings.sp_size
    epoch_passes = tokens / settings.pack_tokens if settings.pack_tokens else samples / settings.train_batch_size
    steps_per_epoch = epoch_passes / passes
    steps = {}
    for name, epochs in (("max_train_steps", settings.max_train_epochs), ("snapshot_steps", settings.snapshot_epochs)):
        if epochs:
            steps[name] = max(1, math.ceil(round(epochs * steps_per_epoch, 6)))
    return settings.model_copy(update=steps)
