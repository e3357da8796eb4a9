"""`Model` is one version of a model's files and configs, and `Family` is the interface to its architecture.

Each refers to the other, and neither imports torch.
"""

from __future__ import annotations

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fastvideo_core.errors import RequestError
from fastvideo_core.keys import key_of
from fastvideo_core.models.comfyui import FamilyNodes, PublishedModel
from fastvideo_core.models.conditions import FIRST_FRAME, LAST_FRAME, ConditionSource
from fastvideo_core.models.defaults import Defaults, Precision, apply_shift
from fastvideo_core.models.exports import INDEX, ExportMetadata
from fastvideo_core.models.geometry import FILE_BYTES, Geometry, TransformerSize
from fastvideo_core.models.headers import StoredTensor
from fastvideo_core.models.location import ModelLocation
from fastvideo_core.models.lora.files import LoraFile
from fastvideo_core.models.repositories import FileRepository, Repository
from fastvideo_core.models.stored_files import is_switched_on, unquantised_tensors, weight_files

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

    from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserInput, Predict, VelocityModel
    from fastvideo_core.models.encoders import AudioCodec, ImageEncoder, TextEncoder, Vae
    from fastvideo_core.models.racing import Racer
    from fastvideo_core.models.single_files.formats import SingleFileFormats

log = logging.getLogger(__name__)

Feature = Literal["first frames", "rollouts", "students", "packing", "sequence parallelism", "fp8", "VSA"]

_WEIGHT_SHARD = re.compile(r"([^.]+)-\d{5}-of-(\d{5})\.safetensors")
_IGNORED_INDEX_FIELDS = ("workload_type",)


@dataclass(frozen=True)
class Model:
    """One version of a model in diffusers format. It is small and needs no torch, so it can be sent to workers."""

    family: Family
    repository: Repository
    index: dict[str, Any]  # model_index.json, which maps each component (such as "vae") to [library, class]
    files: dict[str, list[str]]  # by component, the names of its files within the repository
    configs: dict[str, dict[str, Any]]  # of the components that have weights
    metadata: ExportMetadata  # empty unless the model is an export
    loras: tuple[LoraFile, ...] = ()  # the LoRAs to apply when sampling
    export: str | None = None  # the folder that the metadata is from, if that is not the repository
    merged_loras: tuple[int, ...] = ()  # the checksums of the LoRAs that are merged into the weights
    why_merged: str | None = None  # set if a LoRA's export cannot be sampled as base model plus LoRA: the reason
    unused_files: tuple[str, ...] = ()  # weights in the repository that nothing loads, and that `files` leaves out
    base_sparsity: float | None = None  # VSA's, without the LoRAs. `with_stored_gates` sets it for FastVideo's models
    requested_sparsity: float | None = None  # replaces the sparsity of a model that has one
    # The components that are single files under their authors' names. `files` has a link to each, and a config.
    single_files: Mapping[str, tuple[Path, ...]] = field(default_factory=dict)
    uses_audio: bool = False  # whether it is trained or sampled with sound. `with_audio` sets it

    @property
    def name(self) -> str:
        return self.repository.pinned

    @property
    def locations(self) -> list[str]:
        """Every place that the model's files come from. A worker must be able to see those that are local."""
        single_files = map(str, chain.from_iterable(self.single_files.values()))
        return list(dict.fromkeys([*ModelLocation.parse(self.name).parts, *single_files]))

    @cached_property
    def geometry(self) -> Geometry:
        return self.family.geometry(self)

    @cached_property
    def defaults(self) -> Defaults:
        return self.family.defaults(self)

    @property
    def transformers(self) -> list[str]:
        """The component name of the only transformer, or those of the high-noise and the low-noise expert."""
        return [name for name in ("transformer", "transformer_2") if name in self.files]

    def all_metadata(self, *, at_any_strength: bool = False) -> list[ExportMetadata]:
        """List the model's metadata, and then that of its LoRAs. Those of strength 0 count only if asked for."""
        return [self.metadata, *(lora.metadata for lora in self.loras if lora.strength or at_any_strength)]

    @property
    def starts_from_image(self) -> bool:
        """Whether validation gives the model a first frame: it requires one, or was trained with first frames."""
        return self.geometry.conditions.requires(FIRST_FRAME) or bool(self.metadata.first_frame_rate)

    def accepts(self, source: ConditionSource, *, is_student: bool) -> bool:
        """Whether the model can be given an image. A student takes an optional one only if it was trained with some."""
        is_from_text = is_student and not any(metadata.first_frame_rate for metadata in self.all_metadata())
        return self.geometry.conditions.accepts(source, is_student=is_from_text)

    @property
    def frames_of_clips(self) -> tuple[ConditionSource, ...]:
        """The frames of a clip that validation gives the model: those that it requires, or was trained with."""
        first = (FIRST_FRAME,) if self.starts_from_image else ()
        takes_last = self.geometry.conditions.requires(LAST_FRAME) or self.metadata.has_keyframes
        return (*first, LAST_FRAME) if takes_last else first

    @property
    def sparsity(self) -> float | None:
        """The sparsity at which the model runs VSA. None if it has no gates, and so attends densely."""
        trained = self.base_sparsity
        for lora in self.loras:
            if lora.strength and lora.has_gates and "VSA" in self.family.supports:
                recorded = lora.metadata.vsa_sparsity
                trained = self.family.published_sparsity(self) if recorded is None else recorded
        return trained if trained is None or self.requested_sparsity is None else self.requested_sparsity

    def with_audio(self, wanted: bool | None) -> Model:
        """Return the model as --with-audio has it used. If that flag is unset, it has sound if it can."""
        components = self.family.audio_components
        if wanted and not components:
            raise RequestError(f"{self.family.name} makes no sound. Leave out --with-audio.")
        if wanted is not False and components and not self.geometry.audio:
            problem = (
                f"{self.name} lacks its {' or '.join(components)}, so it has no sound. Use a whole checkpoint or "
                "repository, or put its audio VAE's file beside the transformer, or give --with-audio false."
            )
            if wanted:
                raise RequestError(problem)
            log.warning("%s", problem)
        return replace(self, uses_audio=wanted is not False and self.geometry.audio is not None)

    def with_audio_as_trained(self, wanted: bool | None) -> Model:
        """Like `with_audio`, but if the flag is unset, a model that was trained without sound has none."""
        is_silent = bool(self.metadata.base_model) and not self.metadata.has_sound
        return self.with_audio(False if wanted is None and is_silent else wanted)

    def expert_at(self, sigma: float) -> str:
        """Name the transformer that works at a noise level."""
        is_high_noise = sigma >= (self.family.boundary(self) or 0) - 1e-9
        return self.transformers[0 if is_high_noise else -1]

    @property
    def has_weights(self) -> bool:
        """Whether the repository has weights, and not only configs."""
        return any(name.endswith(".safetensors") for names in self.files.values() for name in names)

    def with_one_block(self, component: str) -> Model:
        """Return the model with a transformer cut to its first block, for measuring speed or memory."""
        return replace(self, configs=self.configs | {component: self.configs[component] | {"num_layers": 1}})

    def fetch(self, components: Iterable[str]) -> Path:
        """Return the model's folder on this machine, with at least these components in it."""
        names = [name for component in components for name in self._file_names(component)]
        return self.repository.fetch([INDEX, *names])

    def check_complete(self) -> None:
        """Refuse a model that lacks a file, or whose local transformers are quantised. No weights are downloaded."""
        for component in self.files:
            self._file_names(component)  # raises if a file is missing
        self._check_local_weights(self.transformers)

    def check_precision(self, precision: str) -> None:
        """Refuse to sample a merged LoRA in a precision that would round much of it away."""
        if self.why_merged and precision != "fp32":
            raise RequestError(
                f"Only the merged weights of {self.name} can be sampled, and in {precision} they would lose much of "
                f"its LoRA. Give --transformer-precision fp32, or mend the cause: {self.why_merged}"
            )

    def identity(self, *components: str, recorded: str | None = None) -> str:
        """Hash the components' weights and configs, regardless of their location or the version that saved them.

        `recorded` is the hash that a dataset has stored. Up to release 0.2.0, an encoder's hash also covered its
        `unused_files`. If `recorded` is that older hash of the same weights, it is returned, so the two compare equal.
        A transformer's hash still covers its unused files, because a run compares that hash when it resumes.
        """
        key = self._hash_components(components, with_unused=self.transformers)
        if recorded not in (None, key) and recorded == self._hash_components(components, with_unused=components):
            key = recorded
        self._check_local_weights(components)
        return key

    def unused_digests(self, component: str, *, may_download: bool = True) -> dict[str, str]:
        """Return the digests of a component's unused files, by name. An export has them in its metadata instead."""
        folder = f"{component}/"
        digests = {name: digest for name, digest in self.metadata.unused_files.items() if name.startswith(folder)}
        names = [name for name in self.unused_files if name.startswith(folder) and _is_hashed(name)]
        if names and not may_download and isinstance(self.repository, FileRepository):  # the Hub lists its digests
            root = self.repository.fetch([])
            names = [name for name in names if (root / name).exists()]
        if names:
            digests.update(zip(names, self.repository.digests(names), strict=True))
        return digests

    def weights_key(self) -> str:
        """Hash everything that sampling loads, LoRAs included. The files of a local folder are hashed once."""
        encoders = chain.from_iterable(self.family.encoder_components.values())
        self._check_local_weights([*self.transformers, *encoders])
        names = [INDEX, *chain.from_iterable(self.files.values())]
        loras = [[lora.digest(), lora.config, lora.strength, lora.expert] for lora in self.loras if lora.strength]
        vsa = [] if self.sparsity is None else [self.sparsity]  # so that a dense model's key stays as released
        audio = ["with audio"] if self.uses_audio else []
        return key_of(self.repository.content_key(names), self.metadata.student, loras, *vsa, *audio)

    def stored_tensors(self, component: str) -> dict[str, StoredTensor]:
        """List the tensors that the component's library would load. Only single files may be quantised."""
        if component in self.single_files and self.family.single_files:
            tensors = self.family.single_files.tensors(component, self.single_files[component])
            if tensors is None:
                raise RequestError(f"{self.single_files[component][0]} has been replaced. Repeat the command.")
            tensors.check_readable()
            return dict(tensors)
        folder = self.fetch([component]) / component
        paths = weight_files(self.index[component][0], folder)
        return unquantised_tensors(self.name, component, self.configs.get(component, {}), paths)

    def _check_local_weights(self, components: Iterable[str]) -> None:
        """Refuse quantised components, going by the files that are already on this machine. Nothing is downloaded.

        Call this before reusing a stored result, which may have been computed without the quantisation scales.
        """
        root = self.fetch([])
        for component in components:
            if component in self.configs:
                paths = weight_files(self.index[component][0], root / component)
                unquantised_tensors(self.name, component, self.configs[component], filter(Path.exists, paths))

    def _hash_components(self, components: Sequence[str], with_unused: Sequence[str]) -> str:
        """Hash the components' configs and files. Those in `with_unused` have their unused files hashed too."""
        # Exporting removes local paths from a tokenizer's config, so hash the digest that the file had before.
        originals = self.metadata.original_digests
        parts = []
        for component in components:
            names = list(filter(_is_hashed, self._file_names(component)))
            digests = dict(zip(names, self.repository.digests(names), strict=True))
            unused = self.unused_digests(component) if component in with_unused else {}
            if unused:
                digests = dict(sorted((digests | unused).items()))
            config = self.configs.get(component, {})
            settings = {key: value for key, value in config.items() if key[0] != "_" and not key.endswith("_version")}
            parts.append([settings, [originals.get(digest, digest) for digest in digests.values()]])
        return key_of(parts)

    def _file_names(self, component: str) -> list[str]:
        """List a component's files. Refuse the model if any are missing."""
        names = self.files.get(component, [])
        has_safetensors = any(name.endswith(".safetensors") for name in names)
        if not names or (component in self.family.weighted and not has_safetensors):
            raise RequestError(
                f"The model {self.name} has no files for its {component}, or no safetensors among them. "
                "Finish downloading it; pickled .bin weights are never loaded."
            )
        missing = {shard for name in names for shard in _sibling_shards(name)}.difference(names)
        if missing:
            raise RequestError(f"The model {self.name} lacks {min(missing)}. Finish downloading it.")
        return names


def host_bytes(model: Model, precision: Precision) -> int:
    """Estimate the host memory for weights in a worker that samples on a GPU: one file, and any second expert."""
    expert_bytes = (4 if precision in ("fp32", "tf32") else 2) * model.family.transformer_size(model).total
    return (len(model.transformers) - 1) * expert_bytes + min(expert_bytes, FILE_BYTES)


def shifted_scheduler(model: Model, flow_shift: float | None) -> Any:
    """Load diffusers' scheduler. A `flow_shift` replaces the scheduler's shift, even a size-dependent one."""
    import diffusers

    name = model.index["scheduler"][1]
    if not hasattr(diffusers, name):
        raise RequestError(
            f"The scheduler of {model.name} is a {name}, which diffusers does not have. Use a model whose scheduler "
            "is one of diffusers'."
        )
    scheduler = getattr(diffusers, name).from_pretrained(model.fetch(["scheduler"]) / "scheduler")
    if flow_shift is None:
        return scheduler
    config = scheduler.config
    has_flow_sigmas = config.get("use_flow_sigmas") and not config.get("use_karras_sigmas")
    field = "flow_shift" if has_flow_sigmas else "shift"  # as the multistep and the Euler schedulers call it
    if field not in config:
        raise RequestError(f"The scheduler of {model.name} has no flow shift. Leave out --flow-shift, and a row's own.")
    return type(scheduler).from_config(dict(config), use_dynamic_shifting=False, **{field: flow_shift})


def pipeline_class(model: Model, classes: Collection[str], fields: Collection[str] = ()) -> str | None:
    """Return the pipeline class in model_index.json, if any. Refuse classes and fields other than the listed ones."""
    name: str | None = model.index.get("_class_name")
    if name is not None and name not in classes:
        raise RequestError(
            f"The {INDEX} of {model.name} names the pipeline {name}, whose way of sampling fvflow does not "
            f"implement. Use a model for one of {', '.join(classes)}."
        )
    for key, value in model.index.items():
        is_known = key.startswith("_") or key in fields or key in _IGNORED_INDEX_FIELDS
        is_list = isinstance(value, list) and len(value) >= 2  # a component is a library and a class, or two nulls
        is_component = is_list and all(isinstance(item, str | None) for item in value[:2])
        if not is_known and not is_component and is_switched_on(value):
            raise RequestError(
                f"The {INDEX} of {model.name} sets {key} to {value}, which fvflow does not implement. Use another "
                "model, or delete that field if it does not change how the model is sampled."
            )
    return name


class Family(ABC):
    """The interface to one architecture, such as Wan: a folder in `families/` with a `FAMILY`, or an entry point.

    A family holds no state, since it travels to workers inside a `Model`. The methods up to `original_name` run on the
    driver, and must not import torch. The types in their signatures may gain fields.

    Follow the authors' own code, which often samples differently from the scheduler file in the model's repository.
    List a model's image inputs in its `Geometry`, as in `conditions=ConditionSet((CLEAN_FIRST_FRAME,))`, and compute
    the denoiser's attention with `attend`, from `models/attention.py`.
    """

    name: str  # shown to users, and stored in datasets
    supports: Collection[Feature] = ()  # besides fine-tuning from text, in full or as a LoRA, and sampling
    obstacles: Mapping[Feature, str] = {}  # why each other feature is unsupported
    classes: Mapping[str, str]  # by component, the classes in model_index.json that identify the family's models
    successor_classes: Mapping[str, str] = {}  # each class that a later version has in place of one of `classes`
    weighted: Sequence[str]  # the components that have weights and a config.json, if a model has them at all
    encoder_components: Mapping[str, Sequence[str]]  # for text, vae, clip and audio. The last listed has the weights
    advice: str  # a sentence for a user whose model is refused
    negative_prompt: str  # the authors' default. Callers use `negative_prompt_of`
    has_checkable_vae: bool = False  # whether `vae` returns a `CheckableVae`. If not, CUDA's default for it is tf32
    guided_passes: int = 2  # of the transformer, in each step of `guided_velocity`
    sampling_version: int = 1  # raise it when the same settings give another video, so that stored ones are not reused
    blocks_name: str = "blocks"  # the attribute with the list of blocks, in the transformer and in the denoiser
    lora_layers: Mapping[str, Sequence[str]]  # by kind, the layers that a LoRA may change, named within a block
    # Whether the authors' loader reads `diffusion_model.LAYER.lora_A.weight` and `lora_B`, and ignores alpha. If so, an
    # export's diffusers file and its ComfyUI file are both written in that form, so those programs must read it too.
    has_original_lora_form: bool = False
    audio_components: Sequence[str] = ()  # those that sound needs, if the family makes any
    audio_lora_layers: Mapping[str, Sequence[str]] = {}  # the further `lora_layers` of a model that uses audio
    image_layers: Sequence[str] = ()  # substrings that mark the layers which only a model with an image encoder has
    single_files: SingleFileFormats | None = None  # how to read the files that ComfyUI uses, if the family can
    comfyui_nodes: type[FamilyNodes] | None = None  # without them, `fvflow export` writes no workflow
    tiny_models: Mapping[str, str] = {}  # by their --model-path, folders within this package
    # For `init`, by Hub id and the best first: how each model's configs differ from those of the first tiny model.
    suggested_models: Mapping[str, Mapping[str, Mapping[str, Any]]] = {}

    def require(self, feature: Feature, remedy: str) -> None:
        if feature not in self.supports:
            reason = self.obstacles.get(feature, "the family does not declare it")
            raise RequestError(f"{self.name} does not support {feature}: {reason}. {remedy}")

    @abstractmethod
    def geometry(self, model: Model) -> Geometry:
        """Read the model's sizes from its configs, or refuse it. Callers use `model.geometry`."""

    @abstractmethod
    def defaults(self, model: Model) -> Defaults:
        """Return the shift, guidance, steps and solver that the authors publish. Callers use `model.defaults`."""

    def component_folders(self, model: Model) -> Mapping[str, str | None]:
        """Name the repository's folders to use in place of some components' own. None leaves a component out."""
        return {}

    def negative_prompt_of(self, model: Model) -> str:
        """Return the negative prompt that the authors publish for this model."""
        return self.negative_prompt

    def flow_shift(self, model: Model, height: int, width: int) -> float:
        """Return the shift with which the authors sample a video of this size."""
        return model.defaults.sampling_shift

    def noise_levels(self, model: Model, steps: int, flow_shift: float, solver: str) -> list[float]:
        """Return the sigma before each step, as the authors space them. The last step ends at 0."""
        return [apply_shift(1 - step / steps, flow_shift) for step in range(steps)]

    def cleaned(self, text: str) -> str:
        """Clean a prompt as the authors do before tokenising it. Callers of `text_encoder` apply this."""
        return text

    def needs_cleaning(self, text: str) -> bool:
        """Tell whether `cleaned` changes the text. Planning asks this of every caption, so it must be quick."""
        return self.cleaned(text) != text

    def has_own_image_resizing(self, model: Model) -> bool:
        """Tell whether `image_encoder` resizes images differently from `stock_image_encoder`."""
        return False

    def boundary(self, model: Model) -> float | None:
        """Return the sigma below which the model's second expert takes over, if it states one."""
        return None

    def published_student(self, model: Model) -> dict[str, Any] | None:
        """Return the fields of a `Student`, if the model is published as a few-step model. Refuse unknown pipelines."""
        return None

    def published_model(self, model: Model) -> PublishedModel:
        """Name the published model that has this one's architecture, for the files that `fvflow export` writes."""
        return PublishedModel(self.name, self.name, f"{self.name}/lora", implementation="diffusers")

    def published_sparsity(self, model: Model) -> float:
        """For a family that supports VSA: return the sparsity to assume for gates that come without one."""
        raise NotImplementedError

    def parts(self, model: Model, task: str) -> tuple[str, ...]:
        """Name the parts (encoded pieces of a dataset row) that a task such as t2v stores, apart from the text."""
        stored = (condition.part for condition in model.geometry.conditions.declared if condition.task == task)
        return ("latent", *filter(None, stored))

    @abstractmethod
    def check_trainable(self, model: Model, component: str) -> None:
        """Refuse a transformer that the family's `Denoiser` cannot train."""

    @abstractmethod
    def transformer_size(self, model: Model, component: str = "transformer") -> TransformerSize: ...

    @abstractmethod
    def text_encoder_weights(self, model: Model) -> int:
        """Count the text encoder's parameters."""

    @abstractmethod
    def decoding_bytes(self, model: Model, tokens: int) -> int:
        """Estimate the GPU memory that the VAE needs to decode a video of `tokens` tokens, in tiles."""

    @abstractmethod
    def vae_flops(self, model: Model, pixels: int) -> tuple[float, float]:
        """Estimate the operations to encode a video of `pixels` pixels in all, and to decode it."""

    @abstractmethod
    def original_name(self, name: str) -> str:
        """Translate diffusers' name for a transformer's layer or weight to its authors', which ComfyUI uses."""

    @abstractmethod
    def text_encoder(self, model: Model, precision: Precision, device: torch.device) -> TextEncoder: ...

    def image_encoder(self, model: Model, precision: Precision, device: torch.device) -> ImageEncoder:
        """Load the image encoder of a model whose geometry has `image_tokens`."""
        raise NotImplementedError

    def stock_image_encoder(self, model: Model, precision: Precision, device: torch.device) -> ImageEncoder:
        """Load the image encoder with the repository's image processor, as diffusers and FastVideo do."""
        return self.image_encoder(model, precision, device)

    @abstractmethod
    def vae(
        self, model: Model, precision: Precision, device: torch.device, racer: Racer | None = None, clips: int = 1
    ) -> Vae:
        """Load the VAE. On first use, a `racer` picks its fastest implementation for a job of about `clips` clips."""

    def audio_codec(self, model: Model, device: torch.device) -> AudioCodec:
        """Return the encoder and decoder of sound, for a model whose geometry has `audio`."""
        raise NotImplementedError

    @abstractmethod
    def decoder_class(self) -> type[nn.Module]:
        """Return the module that the VAE calls repeatedly while it decodes, so that a hook can interrupt decoding."""

    @abstractmethod
    def condition(
        self, model: Model, noisy: Tensor, timesteps: Tensor, conditions: Conditions, first: int = 0
    ) -> DenoiserInput:
        """Build the denoiser's input from float32 noisy latents [C, t, h, w] on the conditions' device.

        The latents begin at latent frame `first`, and may end before the conditions do. `conditions.with_role` selects
        the tensors of one role, `put_in_place` puts clean frames in, and `frame_timesteps` gives those timestep 0.
        """

    @abstractmethod
    def denoiser(
        self, transformer: Any, block_frames: int | None = None, group: ProcessGroup | None = None
    ) -> Denoiser:
        """Make a denoiser that shares the weights of diffusers' `transformer`, which may be on the meta device.

        With `block_frames`, a token attends only to its own block of that many latent frames, and to earlier blocks.
        With `group`, each token sequence is split across the group's ranks (sequence parallelism).
        """

    @abstractmethod
    def stock_velocities(self, transformer: Any, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        """Run diffusers' own forward pass on videos of one size. Every other pass must agree with it."""

    def training_sigma(self, tokens: int, random: torch.Generator) -> Tensor:
        """Draw a noise level for a sample of `tokens` tokens, if the model's defaults have no `training_shift`."""
        raise NotImplementedError

    def guided_velocity(self, model: Model, predict: Predict, videos: Sequence[DenoiserInput], scale: float) -> Tensor:
        """Apply guidance as the authors do. `videos` has the prompt's branch, and then any negative prompt's."""
        prompted, *negative = predict(videos)
        return negative[0] + scale * (prompted - negative[0]) if negative else prompted

    def scheduler(
        self, model: Model, steps: int, tokens: int, device: torch.device, flow_shift: float | None = None
    ) -> Any:
        """Return diffusers' scheduler, set up as the model's pipeline does for a video of `tokens` tokens.

        It serves `--solver scheduler`. A `flow_shift` replaces the scheduler's own.
        """
        scheduler = shifted_scheduler(model, flow_shift)
        scheduler.set_timesteps(steps, device=device)
        return scheduler

    def velocity_model(
        self, model: Model, precision: Precision, racer: Racer, calls: int = 0, tokens: int = 0
    ) -> VelocityModel | None:
        """Load the transformers for sampling, if the family has a faster way than its denoiser.

        Callers use `load_velocity_model`, which explains the arguments.
        """
        return None


def _is_hashed(name: str) -> bool:
    """Tell whether a file's digest goes into `Model.identity`. Configs are hashed by value, shard indexes never."""
    return not name.endswith(("/config.json", ".index.json"))


def _sibling_shards(name: str) -> list[str]:
    """If the file is one shard of a component's weights, name all the shards and their index."""
    match = _WEIGHT_SHARD.fullmatch(name)
    if not match:
        return []
    stem, count = match.groups()
    numbered = (f"{stem}-{number + 1:05d}-of-{count}.safetensors" for number in range(int(count)))
    return [*numbered, f"{stem}.safetensors.index.json"]
