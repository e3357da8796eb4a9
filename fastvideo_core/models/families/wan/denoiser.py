"""Wan's transformer on one flat sequence of tokens, with diffusers' modules and their names.

diffusers' own forward pass takes videos of one size, attends everywhere, and needs a timestep for every token if they
differ at all. `WanDenoiser` also supports packed videos, block-causal attention, VSA and sequence parallelism.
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

from fastvideo_core.errors import RequestError
from fastvideo_core.models.attention import Segments, SequenceSlice, attend
from fastvideo_core.models.conditions import LAST_FRAME
from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserBlock, DenoiserInput, KVCache, Runner
from fastvideo_core.models.devices import compile_with_fallback
from fastvideo_core.models.encoders import pad_text
from fastvideo_core.models.families.wan.configs import TEXT_LENGTH
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.loading import stays_float32
from fastvideo_core.models.text_cache import using_text_caches
from fastvideo_core.models.vsa import GATE
from fastvideo_core.models.vsa.attention import SparseAttention


def condition(
    geometry: Geometry, noisy: Tensor, timesteps: Tensor, conditions: Conditions, first: int
) -> DenoiserInput:
    """Make Wan's input: the noisy latents' channels, then a mask of the given frames, then those frames' latents."""
    latents = conditions.put_in_place(noisy)
    for declared, tensor in conditions.with_role("channels").items():
        condition_latents = tensor[:, first : first + noisy.shape[1]].float()
        mask = torch.zeros_like(condition_latents[: geometry.temporal])  # a channel for each frame of a latent frame
        if first == 0:
            mask[:, 0] = 1  # the first latent frame holds only the first frame
        if LAST_FRAME in declared.sources:
            mask[-1, -1] = 1  # the last frame of the last latent frame
        latents = torch.cat([latents, mask, condition_latents])
    text = pad_text(conditions.text.float(), TEXT_LENGTH)  # Wan attends to the zeros, so their number matters
    features = [tensor.flatten(0, -2).float() for tensor in conditions.with_role("features").values()]
    image = features[0] if features else None
    return DenoiserInput(latents, conditions.frame_timesteps(timesteps, noisy.shape[1]), text, image)


class WanDenoiser(Denoiser):
    text_length = TEXT_LENGTH

    def __init__(self, original: Any, block_frames: int | None = None, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.patch_embedding = original.patch_embedding
        self.condition_embedder = original.condition_embedder
        self.blocks = nn.ModuleList(_Block(block, layer) for layer, block in enumerate(original.blocks))
        self.block_tables = nn.ModuleList(map(_BlockTables, original.blocks))
        self.norm_out = original.norm_out
        self.proj_out = original.proj_out
        self.scale_shift_table = original.scale_shift_table
        self.block_frames = block_frames
        self.sparsity = getattr(original, "sparsity", None)  # set by `add_gates`
        self._group = group
        self._patch = tuple(original.config.patch_size)
        self._original_class = type(original)
        # `rope` is not made a child module: its tables would be lost when the weights leave the meta device.
        rope = WanRotaryPosEmbed(original.config.attention_head_dim, self._patch, original.config.rope_max_seq_len)
        self._rotations = lru_cache(32)(lambda *where: _rotations(rope, *where))

    @staticmethod
    def compiled(runner: Runner) -> Runner:
        """Compile one graph for batches of equally long videos. Videos of mixed lengths go through it one at a time."""
        graph = compile_with_fallback(runner)

        def run(block: nn.Module, tokens: Tensor, tables: nn.Module, *args: Any) -> Tensor:
            layout: _Layout = args[-1]
            if layout.is_regular:
                return graph(block, tokens, tables, *args)
            if not layout.is_pack:
                return runner(block, tokens, tables, *args)
            videos = layout.split_by_video(tokens, *args[:-1])
            return torch.cat([graph(block, video_tokens, tables, *rest) for video_tokens, *rest in videos])

        return run

    def stored_name(self, name: str) -> str:
        return name.replace("block_tables.", "blocks.")

    def keeps_float32(self, name: str) -> bool:
        return stays_float32(self._original_class, name)

    def forward(
        self, videos: Sequence[DenoiserInput], past: KVCache | None = None, *, remember: bool = False
    ) -> list[Tensor]:
        device = videos[0].latents.device
        embedder = self.condition_embedder
        shapes = [video.latents.shape[1:] for video in videos]
        grids = [[side // step for side, step in zip(shape, self._patch, strict=True)] for shape in shapes]
        spans = [len(video.timesteps) for video in videos]
        layout = _Layout(spans, grids, self.block_frames, self._group, past, remember=remember)
        if self.sparsity is not None:
            if past or self.block_frames:
                raise RequestError("A causal student cannot use VSA. Use a model and LoRAs that have no VSA gates.")
            layout.sparse = [SparseAttention(grid, self.sparsity, device) for grid in grids]
        first = past.frames if past else 0
        rotations = layout.slice.take(torch.cat([self._rotations(first, *shape, device) for shape in shapes]))

        patches = torch.cat([_patchify(video.latents, self._patch) for video in videos])
        tokens = F.linear(layout.slice.take(patches), self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)
        with torch.autocast(device.type, enabled=False):  # bf16 would round timestep 937.5 to 936
            time = embedder.time_embedder(embedder.timesteps_proj(torch.cat([video.timesteps for video in videos])))
        modulation = embedder.time_proj(F.silu(time)).unflatten(1, (6, -1)).float()
        text = embedder.text_embedder(torch.stack([video.text for video in videos]))
        images = [video.image for video in videos if video.image is not None]
        image = embedder.image_embedder(split_end_frame_features(torch.stack(images), embedder)) if images else None

        # Make the first block's input require gradients like the others', so that one compiled graph serves all blocks.
        if torch.is_grad_enabled() and not tokens.requires_grad:
            tokens.requires_grad_()
        constant_inputs = context_inputs(text, image, "attn2.")
        with using_text_caches([video.text_cache for video in videos], self.blocks, lambda *_: constant_inputs):
            for block, tables in zip(self.blocks, self.block_tables, strict=True):
                tokens = block(tokens, tables, modulation, text, image, rotations, layout)
        if past and remember:
            past.frames += videos[0].latents.shape[1]

        shift, scale = (self.scale_shift_table + time[:, None]).chunk(2, dim=1)
        tokens = layout.by_time.map(_modulate, [self.norm_out(tokens.float())], [shift, scale]).type_as(tokens)
        outputs = layout.slice.gather(self.proj_out(tokens)).float().split(layout.lengths)
        return [_unpatchify(output, grid, self._patch) for output, grid in zip(outputs, grids, strict=True)]


class _Layout:
    """How the videos lie in the token sequence, and which tokens attend to which."""

    def __init__(
        self,
        spans: list[int],
        grids: list[list[int]],
        block_frames: int | None,
        group: dist.ProcessGroup | None = None,
        past: KVCache | None = None,
        remember: bool = False,
    ) -> None:
        """For each video, `spans` has the number of timesteps, and `grids` the frames, rows and columns of tokens."""
        self._spans = spans
        self._grids = grids
        self._block_frames = block_frames
        self.lengths = [math.prod(grid) for grid in grids]
        self.slice = SequenceSlice(sum(self.lengths), group)
        span_lengths = []
        for count, length in zip(spans, self.lengths, strict=True):
            span_lengths += [length // count] * count
        self.by_time = self.slice.segments(span_lengths)
        self.by_video = self.slice.segments(self.lengths)
        self._all_videos = Segments(self.lengths)
        self.is_regular = bool(self._all_videos.batch) and not past  # videos of equal length, and no cache
        self.is_pack = not (self._all_videos.batch or group)  # videos of different lengths, on one rank
        self._block_tokens = [block_frames * height * width for _, height, width in grids] if block_frames else None
        self._past = past
        self._remember = remember
        self.sparse: list[SparseAttention] = []  # for each video, if the model uses VSA

    def split_by_video(
        self, tokens: Tensor, modulation: Tensor, text: Tensor, image: Tensor | None, rotations: Tensor
    ) -> Iterator[tuple[Any, ...]]:
        """Yield a block's arguments for each video alone."""
        images = [None] * len(text) if image is None else image.split(1)
        videos = zip(self._spans, self._grids, strict=True)
        layouts = [_Layout([count], [grid], self._block_frames) for count, grid in videos]
        for layout, attention in zip(layouts, self.sparse, strict=False):
            layout.sparse = [attention]
        parts = tokens.split(self.lengths), modulation.split(self._spans), text.split(1), images
        return zip(*parts, rotations.split(self.lengths), layouts, strict=True)

    def self_attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend within each video, on [n, H, d]. No mask is ever built, so fused kernels can be used."""
        query, key, value = map(self.slice.by_heads, (query, key, value))
        if self._past:
            by_frame = len(self._grids), self._grids[0][0], -1
            keys, values = self._past.extend(
                layer, key.unflatten(0, by_frame), value.unflatten(0, by_frame), remember=self._remember
            )
            output = self._all_videos.map(attend, [query], [keys.flatten(1, 2), values.flatten(1, 2)])
        elif self._block_tokens:  # each block of frames attends to itself and to the earlier blocks
            splits = [tensor.split(self.lengths) for tensor in (query, key, value)]
            outputs = []
            for size, queries, keys, values in zip(self._block_tokens, *splits, strict=True):
                for count, block in enumerate(queries.split(size), 1):
                    outputs.append(attend(block[None], keys[None, : count * size], values[None, : count * size])[0])
            output = torch.cat(outputs)
        else:
            output = self._all_videos.map(attend, [query, key, value])
        return self.slice.by_tokens(output)

    def sparse_attention(self, query: Tensor, key: Tensor, value: Tensor, gate: Tensor) -> Tensor:
        """Attend within each video with VSA, on [n, H, d]."""
        tensors = [self.slice.by_heads(tensor) for tensor in (query, key, value, gate)]
        if len(self.sparse) == 1:  # no length is named, so that one compiled graph serves all lengths
            return self.slice.by_tokens(self.sparse[0](*tensors))
        videos = zip(self.sparse, *(tensor.split(self.lengths) for tensor in tensors), strict=True)
        return self.slice.by_tokens(torch.cat([attention(*video) for attention, *video in videos]))


class _BlockTables(nn.Module):
    """A block's weights that diffusers keeps in float32. They are a separate module, since FSDP casts a whole block."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.scale_shift_table = original.scale_shift_table
        self.norm2 = original.norm2


class _Block(DenoiserBlock):
    """One transformer block: self-attention, attention to the text and any image, and a feed-forward layer."""

    def __init__(self, original: Any, layer: int) -> None:
        super().__init__()
        self.attn1 = original.attn1
        self.attn2 = original.attn2
        self.ffn = original.ffn
        self.norm1 = original.norm1
        self.norm3 = original.norm3
        self.to_gate_compress: Any = getattr(original, GATE, None)
        self._layer = layer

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
        self_attn = self.attn1
        cross_attn = self.attn2
        by_time = layout.by_time

        def heads(projected: Tensor, norm: Any = None) -> Tensor:
            if norm:  # Wan normalises across all heads
                # CUDA's autocast would give float32, which doubles what is kept, cached and sent to other ranks.
                with torch.autocast(tokens.device.type, enabled=False):
                    projected = F.rms_norm(projected, norm.normalized_shape, norm.weight.type_as(projected), norm.eps)
            return torch.unflatten(projected, -1, (self_attn.heads, -1))

        normed = by_time.map(_modulate, [self.norm1(tokens.float())], [shift, scale]).type_as(tokens)
        query = _rotate(heads(self_attn.to_q(normed), self_attn.norm_q), rotations)
        key = _rotate(heads(self_attn.to_k(normed), self_attn.norm_k), rotations)
        value = heads(self_attn.to_v(normed))
        if layout.sparse:
            update = layout.sparse_attention(query, key, value, heads(self.to_gate_compress(normed)))
        else:
            update = layout.self_attention(self._layer, query, key, value)
        del value
        update = self_attn.to_out[0](update.flatten(1))
        tokens = by_time.map(torch.addcmul, [tokens, update], [gate]).type_as(tokens)

        query = heads(cross_attn.to_q(tables.norm2(tokens.float()).type_as(tokens)), cross_attn.norm_q)
        attended = layout.by_video.map(
            attend, [query], [heads(cross_attn.to_k(text), cross_attn.norm_k), heads(cross_attn.to_v(text))]
        )
        if image is not None:
            context = heads(cross_attn.add_k_proj(image), cross_attn.norm_added_k), heads(cross_attn.add_v_proj(image))
            attended = attended + layout.by_video.map(attend, [query], context)
        tokens = tokens + cross_attn.to_out[0](attended.flatten(1))

        normed = by_time.map(_modulate, [self.norm3(tokens.float())], [ffn_shift, ffn_scale]).type_as(tokens)
        return by_time.map(torch.addcmul, [tokens, self.ffn(normed)], [ffn_gate]).type_as(tokens)


def context_inputs(text: Tensor, image: Tensor | None, prefix: str = "") -> dict[str, Tensor]:
    """Return the input of each layer that makes cross-attention's keys and values, by `prefix` and its name."""
    inputs = {"to_k": text, "to_v": text, "add_k_proj": image, "add_v_proj": image}
    return {prefix + name: tensor for name, tensor in inputs.items() if tensor is not None}


def split_end_frame_features(features: Tensor, embedder: Any) -> Tensor:
    """Split FLF2V's features [videos, tokens, D] into a row for each image. Its image embedder joins them again."""
    return features if embedder.image_embedder.pos_embed is None else features.unflatten(1, (2, -1)).flatten(0, 1)


def _modulate(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, tokens, 1 + scale)


def _rotations(rope: Any, first: int, frames: int, height: int, width: int, device: torch.device) -> Tensor:
    """Return the cosines and sines for latent frames from `first` on, as [tokens, 1, d / 2, 2]."""
    pairs = torch.stack([table[0, :, :, ::2] for table in rope(torch.empty(1, 0, frames, height, width))], dim=-1)
    if first:  # compute the time axis afresh, since a causal video may run past the end of diffusers' table
        times = get_1d_rotary_pos_embed(rope.t_dim, torch.arange(first, first + frames), freqs_dtype=torch.float64)
        pairs.unflatten(0, (frames, -1))[..., : rope.t_dim // 2, :] = torch.view_as_real(times)[:, None, None]
    return pairs.to(device, torch.float32)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """Apply the rotary position embedding."""
    pairs = heads.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses only real products
        real, imaginary = pairs.unbind(-1)
        cos, sin = rotations.unbind(-1)
        rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotations))
    return rotated.flatten(-2).type_as(heads)


def _patchify(latents: Tensor, patch: Sequence[int]) -> Tensor:
    """Cut [C, t, h, w] into [tokens, C x patch], in the order of the patch embedding's weight."""
    cut: Tensor = latents.unflatten(3, (-1, patch[2])).unflatten(2, (-1, patch[1])).unflatten(1, (-1, patch[0]))
    return cut.permute(1, 3, 5, 0, 2, 4, 6).flatten(3).flatten(0, 2)


def _unpatchify(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    """Turn the output tokens back into latents [C, t, h, w]."""
    cut = tokens.view(*grid, *patch, -1).permute(6, 0, 3, 1, 4, 2, 5)
    return cut.flatten(5, 6).flatten(3, 4).flatten(1, 2)
