"""Wan's transformer on one flat sequence of tokens, with diffusers' modules and their names.

diffusers' own forward pass takes videos of one size, attends everywhere, and needs a timestep for every token if they
differ at all. This one also serves packs, the block-causal student and sequence parallelism.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed
from torch import Tensor, nn

from fastvideo_core.models.attention import Segments, SequenceSlice, attend
from fastvideo_core.models.conditions import LAST_FRAME
from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserBlock, DenoiserInput, KVCache, Runner
from fastvideo_core.models.devices import compile_with_fallback
from fastvideo_core.models.encoders import pad_text
from fastvideo_core.models.families.wan.configs import TEXT_LENGTH
from fastvideo_core.models.geometry import Geometry


def condition(
    geometry: Geometry, noisy: Tensor, timesteps: Tensor, conditions: Conditions, first: int
) -> DenoiserInput:
    """Make Wan's input: the noisy latents' channels, then a mask of the given frames, then those frames' latents."""
    latents = conditions.put_in_place(noisy)
    for declared, tensor in conditions.with_role("channels").items():
        given = tensor[:, first : first + noisy.shape[1]].float()
        mask = torch.zeros_like(given[: geometry.temporal])  # a channel for each frame of a latent frame
        if first == 0:
            mask[:, 0] = 1
        if LAST_FRAME in declared.sources:
            mask[-1, -1] = 1
        latents = torch.cat([latents, mask, given])
    text = pad_text(conditions.text.float(), TEXT_LENGTH)  # Wan attends to the zeros, so their number matters
    features = [tensor.flatten(0, -2).float() for tensor in conditions.with_role("features").values()]
    image = features[0] if features else None
    return DenoiserInput(latents, conditions.frame_timesteps(timesteps, noisy.shape[1]), text, image)


class WanDenoiser(Denoiser):
    """A `Denoiser` made of the modules of a `WanTransformer3DModel`."""

    text_length = TEXT_LENGTH

    def __init__(self, stock: Any, block_frames: int | None = None, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.patch_embedding, self.condition_embedder = stock.patch_embedding, stock.condition_embedder
        self.blocks = nn.ModuleList(_Block(block, layer) for layer, block in enumerate(stock.blocks))
        self.block_tables = nn.ModuleList(map(_BlockTables, stock.blocks))
        self.norm_out, self.proj_out, self.scale_shift_table = stock.norm_out, stock.proj_out, stock.scale_shift_table
        self.block_frames, self._group = block_frames, group
        self._patch, self._in_float32 = tuple(stock.config.patch_size), frozenset(stock._keep_in_fp32_modules)
        # Not a child module, whose tables would be lost when the weights leave the meta device.
        rope = WanRotaryPosEmbed(stock.config.attention_head_dim, self._patch, stock.config.rope_max_seq_len)
        self._rotations = lru_cache(32)(lambda *where: _rotations(rope, *where))

    @staticmethod
    def compiled(runner: Runner) -> Runner:
        """Make one graph for videos of one size, whichever that is. A pack's videos take it in turn, each by itself."""
        graph = compile_with_fallback(runner)

        def run(block: nn.Module, tokens: Tensor, tables: nn.Module, *given: Any) -> Tensor:
            layout: _Layout = given[-1]
            if layout.is_regular:
                return graph(block, tokens, tables, *given)
            if not layout.is_pack:
                return runner(block, tokens, tables, *given)
            videos = layout.by_itself(tokens, *given[:-1])
            return torch.cat([graph(block, own, tables, *rest) for own, *rest in videos])

        return run

    def stored_name(self, name: str) -> str:
        return name.replace("block_tables.", "blocks.")

    def keeps_float32(self, name: str) -> bool:
        return not self._in_float32.isdisjoint(name.split("."))

    def forward(
        self, videos: Sequence[DenoiserInput], past: KVCache | None = None, *, remember: bool = False
    ) -> list[Tensor]:
        device, embedder = videos[0].latents.device, self.condition_embedder
        grids = [[side // step for side, step in zip(v.latents.shape[1:], self._patch, strict=True)] for v in videos]
        spans = [len(video.timesteps) for video in videos]
        layout = _Layout(spans, grids, self.block_frames, self._group, past, remember)
        first = past.frames if past else 0
        rotations = layout.slice.of(torch.cat([self._rotations(first, *v.latents.shape[1:], device) for v in videos]))

        patches = torch.cat([_patches(video.latents, self._patch) for video in videos])
        tokens = F.linear(layout.slice.of(patches), self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)
        with torch.autocast(device.type, enabled=False):  # bf16 would round timestep 937.5 to 936
            time = embedder.time_embedder(embedder.timesteps_proj(torch.cat([video.timesteps for video in videos])))
        modulation = embedder.time_proj(F.silu(time)).unflatten(1, (6, -1)).float()
        text = embedder.text_embedder(torch.stack([video.text for video in videos]))
        images = [video.image for video in videos if video.image is not None]
        image = embedder.image_embedder(split_end_frame_features(torch.stack(images), embedder)) if images else None

        if torch.is_grad_enabled() and not tokens.requires_grad:  # or the first block would be compiled apart
            tokens.requires_grad_()
        for block, tables in zip(self.blocks, self.block_tables, strict=True):
            tokens = block(tokens, tables, modulation, text, image, rotations, layout)
        if past and remember:
            past.frames += videos[0].latents.shape[1]

        shift, scale = (self.scale_shift_table + time[:, None]).chunk(2, dim=1)
        tokens = layout.by_time.map(_modulated, [self.norm_out(tokens.float())], [shift, scale]).type_as(tokens)
        outputs = layout.slice.gathered(self.proj_out(tokens)).float().split(layout.lengths)
        return [_unpatched(output, grid, self._patch) for output, grid in zip(outputs, grids, strict=True)]


class _Layout:
    """What every layer needs to know about the sequence."""

    def __init__(
        self,
        spans: list[int],
        grids: list[list[int]],
        block_frames: int | None,
        group: dist.ProcessGroup | None,
        past: KVCache | None,
        remember: bool,
    ) -> None:
        """Each video has so many `spans` with a timestep each, and a grid of tokens."""
        self._spans, self._grids, self._block_frames = spans, grids, block_frames
        self.lengths = [math.prod(grid) for grid in grids]
        self.slice = SequenceSlice(sum(self.lengths), group)
        paired = zip(spans, self.lengths, strict=True)
        self.by_time = self.slice.runs([length // count for count, length in paired for _ in range(count)])
        self.by_video, self._all_videos = self.slice.runs(self.lengths), Segments(self.lengths)
        self.is_regular = bool(self._all_videos.batch) and not past
        self.is_pack = not (self._all_videos.batch or group)
        self._block_tokens = [block_frames * height * width for _, height, width in grids] if block_frames else None
        self._past, self._remember = past, remember

    def by_itself(
        self, tokens: Tensor, modulation: Tensor, text: Tensor, image: Tensor | None, rotations: Tensor
    ) -> Iterator[tuple[Any, ...]]:
        """Yield a block's arguments for each video alone."""
        images = [None] * len(text) if image is None else image.split(1)
        layouts = [
            _Layout([count], [grid], self._block_frames, None, None, False)
            for count, grid in zip(self._spans, self._grids, strict=True)
        ]
        parts = tokens.split(self.lengths), modulation.split(self._spans), text.split(1), images
        return zip(*parts, rotations.split(self.lengths), layouts, strict=True)

    def self_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend within each video, on [n, H, d]. No mask is ever built, so the fused kernels serve."""
        query, key, value = map(self.slice.by_heads, (query, key, value))
        if self._past:
            by_frame = len(self._grids), self._grids[0][0], -1
            seen = self._past.extended(
                layer, key.unflatten(0, by_frame), value.unflatten(0, by_frame), remember=self._remember
            )
            output = self._all_videos.map(attend, [query], [each.flatten(1, 2) for each in seen])
        elif self._block_tokens:
            videos = zip(self._block_tokens, *(each.split(self.lengths) for each in (query, key, value)), strict=True)
            output = torch.cat(
                [
                    attend(block[None], keys[None, : count * size], values[None, : count * size])[0]
                    for size, queries, keys, values in videos
                    for count, block in enumerate(queries.split(size), 1)
                ]
            )
        else:
            output = self._all_videos.map(attend, [query, key, value])
        return self.slice.by_tokens(output)


class _BlockTables(nn.Module):
    """A block's weights that diffusers keeps in float32. They stand apart, since FSDP casts a block as a whole."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.scale_shift_table, self.norm2 = stock.scale_shift_table, stock.norm2


class _Block(DenoiserBlock):
    def __init__(self, stock: Any, layer: int) -> None:
        super().__init__()
        self.attn1, self.attn2, self.ffn = stock.attn1, stock.attn2, stock.ffn
        self.norm1, self.norm3, self._layer = stock.norm1, stock.norm3, layer

    def compute(
        self,
        tokens: Tensor,
        tables: _BlockTables,
        modulation: Tensor,
        text: Tensor,
        image: Tensor | None,
        rotations: Tensor,
        layout: _Layout,
    ) -> Tensor:
        """Apply the block to `tokens` [n, D]. `modulation` has [6, D] for each timestep."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (tables.scale_shift_table + modulation).chunk(6, 1)
        own, cross, by_time = self.attn1, self.attn2, layout.by_time

        def heads(projected: Tensor, norm: Any = None) -> Tensor:
            if norm:  # Wan normalises across all heads
                # CUDA's autocast would give float32, which doubles what is kept, cached and sent to other ranks.
                with torch.autocast(tokens.device.type, enabled=False):
                    projected = F.rms_norm(projected, norm.normalized_shape, norm.weight.type_as(projected), norm.eps)
            return torch.unflatten(projected, -1, (own.heads, -1))

        normed = by_time.map(_modulated, [self.norm1(tokens.float())], [shift, scale]).type_as(tokens)
        query = _rotated(heads(own.to_q(normed), own.norm_q), rotations)
        key = _rotated(heads(own.to_k(normed), own.norm_k), rotations)
        update = own.to_out[0](layout.self_attention(self._layer, query, key, heads(own.to_v(normed))).flatten(1))
        tokens = by_time.map(torch.addcmul, [tokens, update], [gate]).type_as(tokens)

        query = heads(cross.to_q(tables.norm2(tokens.float()).type_as(tokens)), cross.norm_q)
        seen = layout.by_video.map(attend, [query], [heads(cross.to_k(text), cross.norm_k), heads(cross.to_v(text))])
        if image is not None:
            context = heads(cross.add_k_proj(image), cross.norm_added_k), heads(cross.add_v_proj(image))
            seen = seen + layout.by_video.map(attend, [query], context)
        tokens = tokens + cross.to_out[0](seen.flatten(1))

        normed = by_time.map(_modulated, [self.norm3(tokens.float())], [ffn_shift, ffn_scale]).type_as(tokens)
        return by_time.map(torch.addcmul, [tokens, self.ffn(normed)], [ffn_gate]).type_as(tokens)


def split_end_frame_features(features: Tensor, embedder: Any) -> Tensor:
    """Give FLF2V's two pictures a row each of [videos, tokens, D]. Its image embedder joins them again."""
    return features if embedder.image_embedder.pos_embed is None else features.unflatten(1, (2, -1)).flatten(0, 1)


def _modulated(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, tokens, 1 + scale)


def _rotations(rope: Any, first: int, frames: int, height: int, width: int, device: torch.device) -> Tensor:
    """Return the cosines and sines for latent frames from `first` on, as [tokens, 1, d / 2, 2]."""
    pairs = torch.stack([table[0, :, :, ::2] for table in rope(torch.empty(1, 0, frames, height, width))], dim=-1)
    if first:  # a stream may outlast diffusers' table of times
        times = get_1d_rotary_pos_embed(rope.t_dim, torch.arange(first, first + frames), freqs_dtype=torch.float64)
        pairs.unflatten(0, (frames, -1))[..., : rope.t_dim // 2, :] = torch.view_as_real(times)[:, None, None]
    return pairs.to(device, torch.float32)


def _rotated(heads: Tensor, rotations: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # which fuses real products only
        (real, imaginary), (cos, sin) = heads.float().unflatten(-1, (-1, 2)).unbind(-1), rotations.unbind(-1)
        return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2).type_as(heads)
    turned = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2))) * torch.view_as_complex(rotations)
    return torch.view_as_real(turned).flatten(-2).type_as(heads)


def _patches(latents: Tensor, patch: Sequence[int]) -> Tensor:
    """Cut [C, t, h, w] into [tokens, C x patch], in the order of the patch embedding's weight."""
    cut: Tensor = latents.unflatten(3, (-1, patch[2])).unflatten(2, (-1, patch[1])).unflatten(1, (-1, patch[0]))
    return cut.permute(1, 3, 5, 0, 2, 4, 6).flatten(3).flatten(0, 2)


def _unpatched(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    cut = tokens.view(*grid, *patch, -1).permute(6, 0, 3, 1, 4, 2, 5)
    return cut.flatten(5, 6).flatten(3, 4).flatten(1, 2)
