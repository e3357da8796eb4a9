"""What goes into a family's transformer, and the two forms in which it is run: for training, and for sampling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastvideo_core.models.conditions import Condition, Role
from fastvideo_core.models.geometry import Geometry

Runner = Callable[..., Tensor]  # calls a block's `compute` with its other arguments, of which the tokens come first


def run_block_directly(block: Any, *given: Any) -> Tensor:
    output: Tensor = block.compute(*given)
    return output


@dataclass(frozen=True)
class Conditions:
    """The tensors that a video is generated from, as the encoders give them."""

    text: Tensor  # [L, D]
    negative_text: Tensor | None = None  # None without guidance
    tensors: Mapping[Condition, Tensor] = field(default_factory=dict)
    fps: float | None = None  # default: the model's own

    def to(self, device: torch.device) -> "Conditions":
        """Return the conditions on the device, in float32."""
        negative_text = None if self.negative_text is None else self.negative_text.to(device, torch.float32)
        tensors = {condition: tensor.to(device, torch.float32) for condition, tensor in self.tensors.items()}
        return Conditions(self.text.to(device, torch.float32), negative_text, tensors, self.fps)

    @property
    def branches(self) -> list["Conditions"]:
        """The conditions for each branch of guidance: with the prompt, and then with any negative prompt."""
        return [replace(self, text=text) for text in (self.text, self.negative_text) if text is not None]

    @property
    def masked_frames(self) -> int:
        """The number of latent frames, at the start of the video, that are given and have no loss."""
        return sum(condition.masked_frames for condition in self.tensors)

    def with_role(self, role: Role) -> dict[Condition, Tensor]:
        return {condition: tensor for condition, tensor in self.tensors.items() if condition.role == role}

    def with_clean_frames(self, clean: Tensor, geometry: Geometry) -> "Conditions":
        """Add the model's optional conditions, cut from a clip's own latents [C, t, h, w]. A still gets none."""
        added = {
            condition: clean[:, : condition.masked_frames]
            for condition in geometry.conditions.optional
            if clean.shape[1] > condition.masked_frames
        }
        return replace(self, tensors={**self.tensors, **added})

    def put_in_place(self, latents: Tensor) -> Tensor:
        """Return latents [C, t, h, w] whose first frames are replaced by any clean ones."""
        if not self.masked_frames:
            return latents
        return torch.cat([*self.with_role("in_place").values(), latents[:, self.masked_frames :]], dim=1)

    def frame_timesteps(self, timesteps: Tensor, frames: int) -> Tensor:
        """If there are clean frames, turn a video's timestep [1] into one for each latent frame, with 0 for those."""
        if not self.masked_frames:
            return timesteps
        return F.pad(timesteps.expand(frames - self.masked_frames), (self.masked_frames, 0))


def row_conditions(row: Mapping[str, Any], geometry: Geometry) -> Conditions:
    """Read from a stored row its text, and the conditions that a model requires."""
    tensors = {condition: row[condition.column_in(row)] for condition in geometry.conditions.required}
    return Conditions(row["text_embedding"], None, tensors, row.get("fps"))


@dataclass(frozen=True)
class DenoiserInput:
    """One video as a transformer takes it. `Family.condition` makes it."""

    latents: Tensor  # [C, t, h, w]: the state's channels, and then any of the condition
    timesteps: Tensor  # float32 [n], for n equal spans of its frames
    text: Tensor  # [text_length, D]
    image: Tensor | None = None  # [tokens, D]
    fps: float | None = None  # for a model that takes it

    def cropped(self, frames: int, side: int) -> "DenoiserInput":
        """Return its first frames and their top left corner, at its first timestep."""
        return replace(self, latents=self.latents[:, :frames, :side, :side], timesteps=self.timesteps[:1])


class KVCache:
    """The keys and values of the frames that a causal student has finished, for videos of one size."""

    def __init__(self, most_frames: int | None = None) -> None:
        """Beyond `most_frames`, the oldest are dropped. Keys keep their positions, of which only differences count."""
        self.frames, self._most_frames = 0, most_frames
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # each [videos, frames, a frame's tokens, heads, width]

    def extended(self, layer: int, key: Tensor, value: Tensor, *, remember: bool) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, followed by these."""
        if earlier := self.layers.get(layer):
            key, value = torch.cat([earlier[0], key], dim=1), torch.cat([earlier[1], value], dim=1)
        if remember:
            start = 0 if self._most_frames is None else max(0, key.shape[1] - self._most_frames)
            self.layers[layer] = key[:, start:], value[:, start:]
        return key, value

    def before(self, frame: int) -> "KVCache":
        """Return views of what it held then. It must not have dropped any since."""
        earlier = KVCache()
        earlier.frames = frame
        earlier.layers = {layer: (key[:, :frame], value[:, :frame]) for layer, (key, value) in self.layers.items()}
        return earlier


class DenoiserBlock(nn.Module):
    """One layer of a denoiser, and the unit of sharding. Its `runner` calls its `compute`."""

    def __init__(self) -> None:
        super().__init__()
        self.runner: Runner = run_block_directly

    def forward(self, *given: Any) -> Tensor:
        return self.runner(self, *given)


class Denoiser(nn.Module, ABC):
    """A transformer that can be trained. It may leave out weights that it has no use for.

    Sharded ranks call each block together, so the calls must not depend on the videos' sizes.
    """

    blocks: nn.ModuleList  # of `Block`s
    block_frames: int | None  # if it is causal
    text_length: int  # the keys of its attention to the text

    @abstractmethod
    def forward(
        self, videos: Sequence[DenoiserInput], past: KVCache | None = None, *, remember: bool = False
    ) -> list[Tensor]:
        """Return each video's velocity in float32. Videos of one size may follow `past`, to which `remember` adds."""

    def run_blocks(self, runner: Runner, layers: Sequence[int] | None = None) -> None:
        """Say how these blocks, or all, are run: recomputed, say, or compiled."""
        for layer in range(len(self.blocks)) if layers is None else layers:
            self.blocks[layer].runner = runner  # type: ignore[assignment]

    @abstractmethod
    def compiled(self, runner: Runner) -> Runner:
        """Return the runner under torch.compile."""

    @abstractmethod
    def stored_name(self, name: str) -> str:
        """Return the name that one of its parameters has in diffusers' files."""

    @abstractmethod
    def keeps_float32(self, name: str) -> bool:
        """Tell whether a parameter stays in float32 while the others are stored in 16 bits."""

    def is_trainable(self, name: str) -> bool:
        """Tell whether a full fine-tune changes a parameter."""
        return True


class VelocityModel(ABC):
    """What a sampler calls."""

    @abstractmethod
    def __call__(self, component: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        """Return one expert's velocity for each branch of guidance."""

    @abstractmethod
    def swap_loras(self, model: Any) -> bool:
        """Change to the LoRAs of a `Model` that is otherwise the same. False if it must be loaded anew for that."""
