"""A visual segment as a grid of tokens: its size, its tensor and its positions."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.segments import Lazy, VaeVideo, Visual, VitVideo
from fastvideo_core.packing.settings import GeometrySettings, Grid

Form = Literal["pixels", "latent", "features"]


@dataclass(frozen=True, eq=False)
class TokenGrid:
    """A visual segment's size in tokens, and the data behind them."""

    size: Grid  # in tokens
    form: Form
    data: Tensor | Lazy
    covered: Grid | None = None  # the frames, rows and columns of pixels that the tokens stand for

    @property
    def tokens(self) -> int:
        return math.prod(self.size)

    def tensor(self) -> Tensor:
        """Load the data. Pixels are cut to whole tokens, so that an encoder gives exactly `tokens`."""
        tensor = self.data.load() if isinstance(self.data, Lazy) else self.data
        if tuple(tensor.shape) != tuple(self.data.shape):
            raise RequestError(
                f"A Lazy of shape {list(self.data.shape)} loaded a tensor of shape {list(tensor.shape)}. "
                "Declare the shape that it loads."
            )
        if self.covered:
            frames, height, width = self.covered
            tensor = tensor.expand(-1, frames, -1, -1) if tensor.shape[1] == 1 else tensor[:, :frames]
            tensor = tensor[:, :, :height, :width]
        # A view would take the whole of its source's storage along from a loader's worker.
        return tensor.clone(memory_format=torch.contiguous_format)


def grid_of(segment: Visual, geometry: GeometrySettings) -> TokenGrid:
    grid = _vae_grid(segment, geometry) if isinstance(segment, VaeVideo) else _vit_grid(segment, geometry)
    if not grid.tokens:
        raise RequestError(f"Pixels of shape {list(grid.data.shape)} are less than one token. Give [C, T, H, W].")
    return grid


def latent_positions(size: Grid, geometry: GeometrySettings) -> Tensor:
    """Return [tokens, 3]: the frame, row and column of each token, in the order of `flatten`."""
    axes = [torch.arange(side) for side in size]
    if geometry.latent_positions == "stretched":
        axes = [axis * largest // len(axis) for axis, largest in zip(axes, geometry.max_grid, strict=True)]
    return torch.cartesian_prod(*axes)


def _vae_grid(segment: VaeVideo, geometry: GeometrySettings) -> TokenGrid:
    (stride_t, stride_h, stride_w), (patch_t, patch_h, patch_w) = geometry.vae_stride, geometry.latent_patch
    if segment.latent is not None:
        _, t, h, w = segment.latent.shape
        if t % patch_t or h % patch_h or w % patch_w:
            raise RequestError(
                f"A latent of shape {list(segment.latent.shape)} does not divide into patches of "
                f"{list(geometry.latent_patch)}. Give it as [C, t, h, w], or change geometry.latent_patch."
            )
        grid = TokenGrid((t // patch_t, h // patch_h, w // patch_w), "latent", segment.latent)
    else:
        assert segment.pixels is not None
        _, frames, height, width = segment.pixels.shape
        t, h, w = ((frames - 1) // stride_t + 1) // patch_t, height // stride_h // patch_h, width // stride_w // patch_w
        covered = (t * patch_t - 1) * stride_t + 1, h * patch_h * stride_h, w * patch_w * stride_w
        grid = TokenGrid((t, h, w), "pixels", segment.pixels, covered)
    if any(side > largest for side, largest in zip(grid.size, geometry.max_grid, strict=True)):
        raise RequestError(
            f"A grid of {list(grid.size)} tokens is larger than geometry.max_grid, {list(geometry.max_grid)}, "
            "so its positions would collide. Raise that."
        )
    for frame in segment.frame_condition_idx:
        if not -grid.size[0] <= frame < grid.size[0]:
            raise RequestError(
                f"frame_condition_idx has {frame}, but the target has {grid.size[0]} latent frames. "
                f"Use {-grid.size[0]} to {grid.size[0] - 1}."
            )
    return grid


def _vit_grid(segment: VitVideo, geometry: GeometrySettings) -> TokenGrid:
    if segment.features is not None:
        rows = segment.features.shape[0]
        size = segment.grid or (1, 1, rows)
        if len(size) != 3 or min(size) < 1 or math.prod(size) != rows:
            raise RequestError(f"grid is {list(size)}; it must be three sides whose product is the {rows} features.")
        return TokenGrid(size, "features", segment.features)
    assert segment.pixels is not None
    _, frames, height, width = segment.pixels.shape
    (patch_t, patch_h, patch_w), merge = geometry.vit_patch, geometry.vit_merge
    t, h, w = 1 if frames == 1 else frames // patch_t, height // patch_h, width // patch_w  # a still is repeated
    if h % merge or w % merge:
        raise RequestError(
            f"Pixels of shape {list(segment.pixels.shape)} are {h} x {w} ViT patches, which do not merge {merge} x "
            f"{merge}. Resize them to multiples of {patch_h * merge} x {patch_w * merge}."
        )
    return TokenGrid((t, h // merge, w // merge), "pixels", segment.pixels, (t * patch_t, h * patch_h, w * patch_w))
