"""The inputs of a transformer, and the two interfaces that run it: `Denoiser` to train, `VelocityModel` to sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvideo_core.models.conditions import Condition, Role
from fastvideo_core.models.control import CONTROL_LATENT
from fastvideo_core.models.devices import compile_with_fallback
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.text_cache import TextCache

Runner = Callable[..., Tensor]  # runner(block, tokens, *rest) calls block.compute(tokens, *rest), perhaps compiled


def run_block_directly(block: Any, *args: Any) -> Tensor:
    output: Tensor = block.compute(*args)
    return output


class CleanLatents(NamedTuple):
    """A keyframe or a reference, whose tokens follow the video's own. They get no noise, and have no loss."""

    latents: Tensor  # normalised [C, n, h, w]
    frame: int = 0  # the index of the video's frame at which they begin. It counts frames, and not latent frames
    scale: int = 1  # how many times smaller than the video's their height and width are

    def to(self, device: torch.device) -> "CleanLatents":
        return self._replace(latents=self.latents.to(device, torch.float32))


@dataclass(frozen=True)
class Conditions:
    """The tensors that a video is generated from, as the encoders give them."""

    text: Tensor  # [L, D]
    negative_text: Tensor | None = None  # None without guidance
    tensors: Mapping[Condition, Tensor] = field(default_factory=dict)
    fps: float | None = None  # default: the model's own
    text_cache: TextCache | None = None  # `for_one_video` adds both caches, and `to` drops them
    negative_text_cache: TextCache | None = None
    appended: tuple[CleanLatents, ...] = ()
    audio: Tensor | None = None  # for a video that is sampled with sound: its noisy latents [tokens, C]

    def to(self, device: torch.device) -> "Conditions":
        """Return the conditions on the device, in float32."""
        negative_text = None if self.negative_text is None else self.negative_text.to(device, torch.float32)
        tensors = {condition: tensor.to(device, torch.float32) for condition, tensor in self.tensors.items()}
        appended = tuple(clean.to(device) for clean in self.appended)
        audio = None if self.audio is None else self.audio.to(device, torch.float32)
        text = self.text.to(device, torch.float32)
        return Conditions(text, negative_text, tensors, self.fps, appended=appended, audio=audio)

    @property
    def branches(self) -> list["Conditions"]:
        """The conditions for each branch of guidance: with the prompt, and then with any negative prompt."""
        if self.negative_text is None:
            return [self]
        return [self, replace(self, text=self.negative_text, text_cache=self.negative_text_cache)]

    @property
    def masked_frames(self) -> int:
        """The number of latent frames, at the start of the video, that are given and have no loss."""
        return sum(condition.masked_frames for condition in self.tensors)

    def with_role(self, role: Role) -> dict[Condition, Tensor]:
        return {condition: tensor for condition, tensor in self.tensors.items() if condition.role == role}

    def with_clean_frames(self, clean: Tensor, geometry: Geometry) -> "Conditions":
        """Add the model's clean first frame, cut from a clip's latents [C, t, h, w]. A still image gets none."""
        added = {
            condition: clean[:, : condition.masked_frames]
            for condition in geometry.conditions.optional
            if 0 < condition.masked_frames < clean.shape[1]
        }
        return replace(self, tensors={**self.tensors, **added})

    def with_appended(self, *clean: CleanLatents) -> "Conditions":
        return replace(self, appended=(*self.appended, *clean))

    def put_in_place(self, latents: Tensor) -> Tensor:
        """Return latents [C, t, h, w] whose first frames are replaced by any clean ones."""
        if not self.masked_frames:
            return latents
        return torch.cat([*self.with_role("in_place").values(), latents[:, self.masked_frames :]], dim=1)

    def frame_timesteps(self, timesteps: Tensor, frames: int) -> Tensor:
        """If there are clean frames, expand the timestep [1] to one per latent frame, with 0 for the clean ones."""
        if not self.masked_frames:
            return timesteps
        return F.pad(timesteps.expand(frames - self.masked_frames), (self.masked_frames, 0))


def row_control(row: Mapping[str, Any], frames: int | None = None) -> tuple[CleanLatents, ...]:
    """Return a dataset row's control, if it has one. It is cut to this many latent frames."""
    control = row.get(CONTROL_LATENT)
    if control is None:
        return ()
    return (CleanLatents(control[:, :frames].float(), scale=row["vae_latent"].shape[2] // control.shape[2]),)


def row_conditions(row: Mapping[str, Any], geometry: Geometry, frames: int | None = None) -> Conditions:
    """Read a dataset row's text embedding, the conditions that the model requires, and `frames` of any control."""
    tensors = {condition: row[condition.column_in(row)] for condition in geometry.conditions.required}
    return Conditions(row["text_embedding"], None, tensors, row.get("fps"), appended=row_control(row, frames))


@dataclass(frozen=True)
class DenoiserInput:
    """One video as a transformer takes it. `Family.condition` makes it."""

    latents: Tensor  # [C, t, h, w]: the noisy latents' channels, and then any channels of conditions
    timesteps: Tensor  # float32 [n]: the frames are split into n equal spans, with a timestep each
    text: Tensor  # [text_length, D]
    image: Tensor | None = None  # [tokens, D]
    fps: float | None = None  # for a model that takes it
    text_cache: TextCache | None = None  # given while sampling, for `using_text_caches`
    appended: tuple[CleanLatents, ...] = ()  # for a model that takes keyframes or references
    audio: Tensor | None = None  # noisy latents [tokens, C]. With them, the velocity is that of `join_audio`

    def cropped(self, frames: int, side: int) -> "DenoiserInput":
        """Return the top left corner of the first frames, at the first timestep, with nothing appended."""
        return replace(self, latents=self.latents[:, :frames, :side, :side], timesteps=self.timesteps[:1], appended=())


Predict = Callable[[Sequence[DenoiserInput]], list[Tensor]]  # runs a transformer, and gives each video's velocity
# Takes an expert's name and one input for each branch of guidance, and predicts each input's velocity.
Velocities = Callable[[str, Sequence[DenoiserInput]], list[Tensor]]


class KVCache:
    """The keys and values of the frames that a causal student has finished, for videos of one size."""

    def __init__(self, max_frames: int | None = None) -> None:
        """Beyond `max_frames`, the oldest frames are dropped. Rotary positions are relative, so the rest stay valid."""
        self.frames = 0
        self._max_frames = max_frames
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # each [videos, frames, a frame's tokens, heads, width]

    def extend(self, layer: int, key: Tensor, value: Tensor, *, remember: bool) -> tuple[Tensor, Tensor]:
        """Return a layer's cached keys and values followed by the new ones. `remember` caches the result."""
        if cached := self.layers.get(layer):
            key = torch.cat([cached[0], key], dim=1)
            value = torch.cat([cached[1], value], dim=1)
        if remember:
            start = 0 if self._max_frames is None else max(0, key.shape[1] - self._max_frames)
            self.layers[layer] = key[:, start:], value[:, start:]
        return key, value

    def before(self, frame: int) -> "KVCache":
        """Return a view of the cache as it was before a frame. No frames may have been dropped since."""
        view = KVCache()
        view.frames = frame
        view.layers = {layer: (key[:, :frame], value[:, :frame]) for layer, (key, value) in self.layers.items()}
        return view


class DenoiserBlock(nn.Module):
    """One layer of a denoiser, and the unit of sharding. Subclasses define `compute`, which `runner` calls."""

    def __init__(self) -> None:
        super().__init__()
        self.runner: Runner = run_block_directly

    def forward(self, *args: Any) -> Tensor:
        return self.runner(self, *args)


class Denoiser(nn.Module, ABC):
    """A transformer that can be trained. It may leave out weights that it has no use for.

    Sharded ranks call each block together, so the calls must not depend on the videos' sizes.
    """

    blocks: nn.ModuleList  # of `DenoiserBlock`s
    block_frames: int | None  # the latent frames that a causal model generates at once. None if it is not causal
    text_length: int  # the number of text tokens that it attends to
    sparsity: float | None = None  # VSA's, which may change between passes. With None, any gates are unused

    @abstractmethod
    def forward(
        self, videos: Sequence[DenoiserInput], past: KVCache | None = None, *, remember: bool = False
    ) -> list[Tensor]:
        """Return each video's float32 velocity.

        With `past`, videos of one size also attend to the cached frames. `remember` adds their frames to that cache.
        """

    def run_blocks(self, runner: Runner, layers: Sequence[int] | None = None) -> None:
        """Set how the blocks at `layers`, or all blocks, are run: with recomputation, for example, or compiled."""
        for layer in range(len(self.blocks)) if layers is None else layers:
            self.blocks[layer].runner = runner  # type: ignore[assignment]

    def compiled(self, runner: Runner) -> Runner:
        """Return the runner under torch.compile."""
        return compile_with_fallback(runner)

    def stored_name(self, name: str) -> str:
        """Return the name that a parameter has in diffusers' files."""
        return name

    def keeps_float32(self, name: str) -> bool:
        """Tell whether a parameter stays in float32 while the others are stored in 16 bits."""
        return False

    def is_trainable(self, name: str) -> bool:
        """Tell whether a full fine-tune changes a parameter."""
        return True


class VelocityModel(ABC):
    """A model's transformers, loaded for sampling."""

    @abstractmethod
    def __call__(self, component: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        """Return one expert's velocity for each branch of guidance."""

    @abstractmethod
    def swap_loras(self, model: Any) -> bool:
        """Switch to the LoRAs of a `Model` with the same weights. Return False if that needs a reload."""
