"""Sizes and statistics, read from a model's configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastvideo_core.errors import RequestError

TEXT_LENGTH = 512

# Height, width, frames and fps that each generation of Wan was trained at, by its VAE's spatial compression.
_NATIVE = {8: (480, 832, 81, 16.0), 16: (704, 1280, 121, 24.0)}


@dataclass(frozen=True)
class Geometry:
    spatial: int
    temporal: int
    patch: tuple[int, ...]
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    text_dim: int
    image_tokens: int  # 0 without an image encoder
    image_dim: int
    takes_first_frame: bool  # whether the transformer's input has condition channels

    @classmethod
    def from_configs(cls, configs: Mapping[str, Any]) -> "Geometry":
        vae, transformer, image = configs["vae"], configs["transformer"], configs.get("image_encoder")
        halvings = vae.get("temperal_downsample", [False, True, True])
        return cls(
            spatial=2 ** len(halvings) * (vae.get("patch_size") or 1),
            temporal=2 ** sum(halvings),
            patch=tuple(transformer["patch_size"]),
            latents_mean=tuple(vae["latents_mean"]),
            latents_std=tuple(vae["latents_std"]),
            text_dim=transformer["text_dim"],
            image_tokens=(image["image_size"] // image["patch_size"]) ** 2 + 1 if image else 0,
            image_dim=image["hidden_size"] if image else 0,
            takes_first_frame=transformer["in_channels"] > len(vae["latents_mean"]),
        )

    @property
    def task(self) -> str:
        """Of the rows that flow matching can train this model on."""
        return "i2v" if self.takes_first_frame else "t2v"

    @property
    def channels(self) -> int:
        return len(self.latents_mean)

    @property
    def multiple(self) -> int:
        """Heights and widths are multiples of this."""
        return self.spatial * self.patch[-1]

    @property
    def native(self) -> tuple[int, int, int, float]:
        return _NATIVE.get(self.spatial, _NATIVE[8])

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.channels, (frames - 1) // self.temporal + 1, height // self.spatial, width // self.spatial

    def longest_within(self, frames: int) -> int:
        return frames - (frames - 1) % self.temporal

    def check_side(self, what: str, pixels: int) -> None:
        if pixels % self.multiple:
            below = pixels - pixels % self.multiple
            options = " or ".join(str(side) for side in (below, below + self.multiple) if side)
            raise RequestError(
                f"{what} is {pixels}, but this model needs a multiple of {self.multiple}. Use {options}."
            )

    def check_frames(self, what: str, frames: int) -> None:
        if (below := self.longest_within(frames)) != frames:
            raise RequestError(
                f"{what} is {frames}, but this model needs {self.temporal}k+1 frames. "
                f"Use {below} or {below + self.temporal}."
            )
