"""A model's transformers for sampling: diffusers' own forward pass, or the variant of it that wins the race."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.families.wan.denoiser import Denoiser, DenoiserInput, compiled, random_video, run_plainly
from fastvideo_core.families.wan.experts import Experts
from fastvideo_core.models.attention import attention_by, choose_attention
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Field, Racer, distance
from fastvideo_core.models.sizes import TransformerSize
from fastvideo_core.models.variants import PATHS, STOCK

_RACED_BLOCKS = 2
_SMALL_SIDE = 32  # of the latents on which stock's rounding is measured


class Velocities:
    """Gives the velocity of a state for its prompt, and for any negative prompt."""

    def __init__(self, model: Model, experts: Experts, racer: Racer, calls: int) -> None:
        """The job has about so many `calls` of this worker ahead of it."""
        self._model, self._experts, self._racer, self._calls = model, experts, racer, calls
        self._forwards: dict[str, _Forward] = {}
        self._attention, self._variant, self._raced_tokens = STOCK, "", 0

    def is_stock(self, shape: Sequence[int], branches: int) -> bool:
        """Whether nothing is faster than diffusers' own way. That is decided once, for the first latents' shape."""
        if not self._variant:
            self._choose(list(shape[1:]), branches)
        return self._attention == self._variant == STOCK

    def __call__(self, component: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        shape = videos[0].latents.shape
        variant = STOCK if self.is_stock(shape, len(videos)) else self._variant
        if self._tokens(shape[1:]) > self._raced_tokens:  # a pair of these may not fit
            variant = "compiled" if "compiled" in variant else STOCK
        transformer = self._experts.bring(component)
        if component not in self._forwards:
            self._forwards[component] = _Forward(transformer)
        with attention_by(self._attention, self._racer.device):
            return self._forwards[component](variant, videos)

    def _tokens(self, sides: Sequence[int]) -> int:
        return math.prod(sides) // math.prod(self._model.geometry.patch)

    def _choose(self, sides: list[int], branches: int) -> None:
        config, transformer = self._model.configs["transformer"], self._experts.bring("transformer")
        self._raced_tokens = tokens = self._tokens(sides)
        flops = self._calls * branches * sum(TransformerSize.of(config).forward_flops(tokens))
        heads, dtype = (config["num_attention_heads"], config["attention_head_dim"]), _dtype(transformer)
        self._attention = choose_attention(self._racer, (tokens, *heads), dtype, flops, trains=False)

        suited = [STOCK] if self._experts.are_offloaded else None  # only diffusers' own pass fetches the blocks

        def field() -> Field:
            short, device = _first_blocks(transformer), self._racer.device
            videos = [random_video(self._model, sides, device, seed) for seed in range(branches)]
            forward, small = _Forward(short), [each.cropped(1, _SMALL_SIDE) for each in videos]
            rounding = distance(forward(STOCK, small), _Forward(copy.deepcopy(short).float())(STOCK, small))
            names = [name for name in PATHS["sampling"] if branches > 1 or "paired" not in name]
            return Field({name: partial(forward, name, videos) for name in names}, rounding)

        with attention_by(self._attention, self._racer.device):
            model, shape = [config, str(dtype), self._attention], [branches, *sides]
            self._variant = self._racer.choose("sampling", model, shape, flops, field, suited=suited)


class _Forward:
    """One transformer in every variant. They share its weights."""

    def __init__(self, transformer: Any) -> None:
        self._transformer, self._denoiser = transformer, list[Denoiser]()

    def __call__(self, variant: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        forward = self._compiled if "compiled" in variant else self._stock
        return forward(videos) if "paired" in variant else [forward([video])[0] for video in videos]

    def _stock(self, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        def stacked(name: str) -> Tensor | None:
            tensors = [getattr(video, name) for video in videos]
            return None if tensors[0] is None else torch.stack(tensors).to(_dtype(self._transformer))

        timesteps = torch.cat([video.timesteps for video in videos])
        return list(self._transformer(stacked("latents"), timesteps, stacked("text"), stacked("image")).sample.float())

    def _compiled(self, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        if not self._denoiser:
            self._denoiser.append(Denoiser(self._transformer))
            self._denoiser[0].run_blocks(compiled(run_plainly))
        dtype = _dtype(self._transformer)
        with torch.autocast(videos[0].latents.device.type, dtype, enabled=dtype != torch.float32):
            velocities: list[Tensor] = self._denoiser[0](videos)
        return velocities


def _dtype(transformer: Any) -> torch.dtype:
    dtype: torch.dtype = transformer.patch_embedding.weight.dtype
    return dtype


def _first_blocks(transformer: Any) -> Any:
    """A shorter transformer with the same weights, and without the hook that would move it between devices."""
    short = copy.copy(transformer)
    short._modules = transformer._modules | {"blocks": transformer.blocks[:_RACED_BLOCKS]}
    short._forward_pre_hooks = {}
    return short
