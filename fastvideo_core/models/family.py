"""The seam between a model family and everything else."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from fastvideo_core.errors import RequestError
from fastvideo_core.models.defaults import shifted

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

    from fastvideo_core.models.defaults import Defaults
    from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserInput
    from fastvideo_core.models.encoders import ImageEncoder, TextEncoder, Vae
    from fastvideo_core.models.geometry import Geometry
    from fastvideo_core.models.model import Model
    from fastvideo_core.models.racing import Racer
    from fastvideo_core.models.settings import Convolutions, Precision
    from fastvideo_core.models.sizes import TransformerSize
    from fastvideo_core.models.velocities import VelocityModel


Feature = Literal["first frames", "rollouts", "students", "packing", "sequence parallelism", "fp8"]


class Family(ABC):
    """All that is known of one kind of model: a folder in `families/` with a `FAMILY`, or an entry point.

    It holds no state, since it travels to workers inside a `Model`. The methods up to `original_name` run on the
    driver, and must not import torch.
    """

    name: str  # for people. Datasets record it
    supports: Collection[Feature] = ()  # besides fine-tuning from text, in full or as a LoRA, and sampling
    obstacles: Mapping[Feature, str] = {}  # why it lacks the others
    classes: Mapping[str, str]  # by component, the classes in model_index.json by which its models are told
    weighted: Sequence[str]  # the components that have weights and a config.json, if a model has them at all
    encoder_components: Mapping[str, Sequence[str]]  # behind "text", "vae" and "clip"; the last has the weights
    advice: str  # a sentence for a user whose model is refused
    text_length: int  # the most tokens of a caption
    negative_prompt: str  # its makers'. Callers use `negative_prompt_of`
    guided_passes: int = 2  # of the transformer, in each step of `guided_velocity`
    sampling_version: int = 1  # raise it when the same settings give another video, so that stored ones are not reused
    blocks_name: str = "blocks"  # of the transformer's list of blocks, and of the denoiser's
    lora_layers: Mapping[str, Sequence[str]]  # by kind, the layers that a LoRA may change, named within a block
    # Whether its makers load a LoRA as `diffusion_model.LAYER.lora_A.weight` and `lora_B`, and ignore alpha. diffusers
    # and ComfyUI must read that form too: both files of an export then have it.
    has_original_lora_form: bool = False
    image_layers: Sequence[str] = ()  # parts of the names of the layers that only a model with an image encoder has
    tiny_models: Mapping[str, str] = {}  # by their --model-path, folders within this package
    # For `init`, by Hub id and the best first: how each model's configs differ from those of the first tiny model.
    suggested_models: Mapping[str, Mapping[str, Mapping[str, Any]]] = {}

    def require(self, feature: Feature, remedy: str) -> None:
        """Refuse a feature that the family lacks."""
        if feature not in self.supports:
            reason = self.obstacles.get(feature, "the family does not declare it")
            raise RequestError(f"{self.name} does not support {feature}: {reason}. {remedy}")

    @abstractmethod
    def geometry(self, model: Model) -> Geometry:
        """Read the model's sizes from its configs, or refuse it. Callers use `model.geometry`."""

    @abstractmethod
    def defaults(self, model: Model) -> Defaults:
        """Return the shift, guidance, steps and solver that its makers publish. Callers use `model.defaults`."""

    def negative_prompt_of(self, model: Model) -> str:
        """Return the negative prompt that its makers publish for this model."""
        return self.negative_prompt

    def flow_shift(self, model: Model, height: int, width: int) -> float:
        """Return the shift with which its makers sample a video of this size."""
        return model.defaults.sampling_shift

    def noise_levels(self, model: Model, steps: int, flow_shift: float, solver: str) -> list[float]:
        """Return the sigma before each step, as its makers space them. The last step ends at 0."""
        return [shifted(1 - step / steps, flow_shift) for step in range(steps)]

    def cleaned(self, text: str) -> str:
        """Return a prompt as its makers give it to the tokenizer. Callers of `text_encoder` apply this."""
        return text

    def needs_cleaning(self, text: str) -> bool:
        """Tell whether `cleaned` changes the text. Planning asks this of every caption, so it must be quick."""
        return self.cleaned(text) != text

    def has_own_image_resizing(self, model: Model) -> bool:
        """Tell whether `image_encoder` resizes pictures otherwise than `stock_image_encoder`."""
        return False

    def boundary(self, model: Model) -> float | None:
        """Return the sigma below which the model's second expert takes over, if it states one."""
        return None

    def published_student(self, model: Model) -> dict[str, Any] | None:
        """Return the fields of a `Student`, if the model is published as a few-step one. Refuse an unknown pipeline."""
        return None

    def parts(self, model: Model, task: str) -> tuple[str, ...]:
        """Name the parts, beside the text, of the rows that a task such as t2v or i2v makes for the model."""
        return ("latent",)

    @abstractmethod
    def check_trainable(self, model: Model, component: str) -> None:
        """Refuse a transformer that the family's `Denoiser` cannot train."""

    @abstractmethod
    def transformer_size(self, model: Model, component: str = "transformer") -> TransformerSize: ...

    @abstractmethod
    def text_encoder_weights(self, model: Model) -> int:
        """Count the text encoder's weights."""

    @abstractmethod
    def decoding_bytes(self, model: Model, tokens: int) -> int:
        """Estimate the GPU memory in which the VAE decodes a video of so many tokens, in tiles."""

    @abstractmethod
    def vae_flops(self, model: Model, pixels: int) -> tuple[float, float]:
        """Estimate the operations that encode a video of so many pixels, and those that decode it."""

    @abstractmethod
    def original_name(self, name: str) -> str:
        """Translate diffusers' name for a transformer's layer or weight to its authors', which ComfyUI uses."""

    @abstractmethod
    def text_encoder(self, model: Model, precision: Precision, device: torch.device) -> TextEncoder: ...

    def image_encoder(self, model: Model, precision: Precision, device: torch.device) -> ImageEncoder:
        """Load the image encoder of a model whose geometry has `image_tokens`."""
        raise NotImplementedError

    def stock_image_encoder(self, model: Model, precision: Precision, device: torch.device) -> ImageEncoder:
        """Load it with the repository's image processor, which diffusers and FastVideo use."""
        return self.image_encoder(model, precision, device)

    @abstractmethod
    def vae(
        self,
        model: Model,
        precision: Precision,
        device: torch.device,
        convolutions: Convolutions = "stock",
        racer: Racer | None = None,
        clips: int = 1,
    ) -> Vae:
        """Load the VAE. With a `racer`, its first clips choose a variant, for a job of about so many `clips`."""

    @abstractmethod
    def decoder_class(self) -> type[nn.Module]:
        """Return the module that the VAE calls again and again while it decodes, so that a hook can interrupt it."""

    @abstractmethod
    def condition(
        self, model: Model, noisy: Tensor, timesteps: Tensor, conditions: Conditions, first: int = 0
    ) -> DenoiserInput:
        """Make the denoiser's input for the prompt, from a float32 state [C, t, h, w] on the conditions' device.

        The state begins at latent frame `first`, and may end before the conditions do.
        """

    @abstractmethod
    def denoiser(
        self, transformer: Any, block_frames: int | None = None, group: ProcessGroup | None = None
    ) -> Denoiser:
        """Make a denoiser that shares the weights of diffusers' `transformer`, which may be on the meta device.

        With `block_frames`, a token sees only its own and earlier blocks of frames. `group` shares each sequence.
        """

    @abstractmethod
    def stock_velocities(self, transformer: Any, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        """Run diffusers' own forward pass on videos of one size. Every other pass must agree with it."""

    def training_sigma(self, tokens: int, random: torch.Generator) -> Tensor:
        """Draw a noise level for a sample of so many tokens, if the model's defaults have no `training_shift`."""
        raise NotImplementedError

    def guided_velocity(
        self,
        model: Model,
        predict: Callable[[Sequence[DenoiserInput]], list[Tensor]],
        videos: Sequence[DenoiserInput],
        scale: float,
    ) -> Tensor:
        """Guide one step as its makers do. `videos` has the prompt's branch, and then any negative prompt's."""
        prompted, *negative = predict(videos)
        return negative[0] + scale * (prompted - negative[0]) if negative else prompted

    def scheduler(
        self, model: Model, steps: int, tokens: int, device: torch.device, flow_shift: float | None = None
    ) -> Any:
        """Return diffusers' scheduler, set up as the model's pipeline does it for a video of so many tokens.

        It serves `--solver scheduler`. A `flow_shift` replaces the scheduler's own.
        """
        from fastvideo_core.models.model import shifted_scheduler

        scheduler = shifted_scheduler(model, flow_shift)
        scheduler.set_timesteps(steps, device=device)
        return scheduler

    def velocity_model(
        self, model: Model, precision: Precision, racer: Racer, calls: int = 0, tokens: int = 0
    ) -> VelocityModel:
        """Load the transformers for sampling, in a job of about so many guided `calls`.

        The job's largest video has so many `tokens`. At 0, it has the model's own size.
        """
        from fastvideo_core.models.velocities import DenoiserVelocities

        return DenoiserVelocities(model, precision, racer.device, tokens)
