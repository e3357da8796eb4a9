"""LTX-2's transformer, with or without its audio branch, and the noise levels that Lightricks trains it on.

diffusers' forward pass needs audio. A video without sound gets one token of zeros, from which it is isolated. A model
that uses no audio can therefore leave out the blocks' audio layers, which are nearly a third of the weights.

diffusers' own plan for sequence parallelism is not used. It splits neither per-token timesteps nor the positions of the
attention between audio and video, and needs a number of tokens that the ranks divide.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models.transformers.transformer_ltx2 import (
    LTX2VideoTransformer3DModel,
    LTX2VideoTransformerBlock,
    apply_interleaved_rotary_emb,
    apply_split_rotary_emb,
)
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fastvideo_core.models.attention import SequenceSlice, attend
from fastvideo_core.models.audio import join_audio
from fastvideo_core.models.denoiser import Denoiser, DenoiserBlock, DenoiserInput, KVCache
from fastvideo_core.models.families.ltx2.configs import TEXT_LENGTH, log_shift
from fastvideo_core.models.families.ltx2.tokens import first_frame_mark, token_count, video_tokens
from fastvideo_core.models.text_cache import using_text_caches

_AUDIO_PARAMETER = re.compile("audio|a2v|av_cross")
_AUDIO_ATTENTIONS = ("audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")

_Slices = tuple[SequenceSlice, SequenceSlice]  # this rank's part of an attention's queries, and of its keys

_NORMAL_BOUNDS = [NormalDist().inv_cdf(quantile) for quantile in (0.005, 0.999)]
_UNIFORM_FRACTION = 0.1  # this fraction of the training noise levels is drawn uniformly
_MIN_SIGMA = 1e-3


@dataclass(frozen=True)
class PerturbedInput(DenoiserInput):
    """A video for the pass of spatio-temporal guidance, in which one block's tokens do not attend to each other."""

    perturbed_block: int = field(kw_only=True)


@dataclass(frozen=True)
class IsolatedInput(DenoiserInput):
    """A video for the pass of modality guidance, in which the video and its audio do not attend to each other."""


def velocity(
    forward: Callable[..., Any], transformer: Any, video: DenoiserInput, slices: _Slices | None = None
) -> Tensor:
    """Run diffusers' `forward`, and return the whole velocity. `slices` are this rank's video and audio tokens."""
    config = transformer.config
    latents = video.latents
    own, own_audio = slices or _slices_of(video, None)
    tokens, timesteps, positions = video_tokens(video, transformer.rope)
    sigma = video.timesteps[-1:]  # the last frame is never a clean one
    text_width = config.caption_channels if config.use_prompt_embeddings else config.cross_attention_dim
    audio = video.audio
    audio_text = video.text[:, text_width:]
    if audio is None:
        audio = latents.new_zeros(1, config.audio_in_channels)
        audio_text_width = text_width if config.use_prompt_embeddings else config.audio_cross_attention_dim
        audio_text = video.text.new_zeros(1, audio_text_width)
    audio_positions = transformer.audio_rope.prepare_audio_coords(1, len(audio), audio.device)[0, 0]
    own_timesteps = sigma if timesteps is None else own.take(timesteps)[None]
    with _scaled_for_audio_by(transformer, sigma if video.audio is None else own_timesteps):
        output, audio_output = forward(
            own.take(tokens)[None],
            own_audio.take(audio)[None],
            video.text[None, :, :text_width],
            audio_text[None],
            own_timesteps,
            audio_timestep=sigma,
            video_keyframes_mask=own.take(first_frame_mark(video))[None],
            sigma=sigma,
            video_coords=own.take(positions).transpose(0, 1)[None],
            audio_coords=own_audio.take(audio_positions)[None, None],
            isolate_modalities=video.audio is None or isinstance(video, IsolatedInput),
            spatio_temporal_guidance_blocks=[video.perturbed_block] if isinstance(video, PerturbedInput) else None,
            use_cross_timestep=True,  # so that sigma gates the attention between the two, also for clean tokens
            return_dict=False,
        )
    video_velocity = own.gather(output[0])[: latents[0].numel()].T.reshape(latents.shape)
    return join_audio(video_velocity, None if video.audio is None else own_audio.gather(audio_output[0])).float()


def _scaled_for_audio_by(transformer: Any, timesteps: Tensor) -> RemovableHandle:
    """Within this block, these timesteps scale and shift the video's tokens in the attention to and from the audio.

    Lightricks and ComfyUI take each token's own timestep for that, and sigma for the gate. diffusers takes one of the
    two for both, which is wrong for clean tokens either way.
    """
    embedder: nn.Module = transformer.av_cross_attn_video_scale_shift
    return embedder.register_forward_pre_hook(lambda *_: timesteps.flatten())


def _slices_of(video: DenoiserInput, group: dist.ProcessGroup | None) -> _Slices:
    audio = SequenceSlice(1, None) if video.audio is None else SequenceSlice(len(video.audio), group)
    return SequenceSlice(token_count(video), group), audio


def _with_zero_audio_gradients(output: Tensor, parameters: Iterable[tuple[str, Tensor]]) -> Tensor:
    """Give the trained audio weights a gradient of zero, for a video without sound.

    Sharded ranks must exchange the same gradients, and a checkpoint has one count of updates for all weights.
    """
    trained = [weight for name, weight in parameters if weight.requires_grad and _AUDIO_PARAMETER.search(name)]
    if not trained or not torch.is_grad_enabled():
        return output
    return output + 0 * torch.stack([weight.flatten()[0].to(output) for weight in trained]).sum()


class Ltx2Denoiser(Denoiser):
    """A `Denoiser` that imitates an `LTX2VideoTransformer3DModel`, so that diffusers' `forward` can run on it."""

    text_length = TEXT_LENGTH
    block_frames = None

    def __init__(self, original: Any, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        _share_members(self, original)
        self._group = group
        self.config = original.config
        self.prompt_modulation = original.prompt_modulation
        self.gradient_checkpointing = False  # each block's runner handles recomputation
        self._uses_audio: bool = getattr(original, "uses_audio", False)
        self.transformer_blocks = nn.ModuleList(
            _Block(block, self._uses_audio) for block in original.transformer_blocks
        )

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.transformer_blocks

    def is_trainable(self, name: str) -> bool:
        return "keyframes" not in name and (self._uses_audio or not _AUDIO_PARAMETER.search(name))

    def forward(
        self, videos: Sequence[DenoiserInput], past: KVCache | None = None, *, remember: bool = False
    ) -> list[Tensor]:
        # LTX-2.3 modulates the text by the timestep, so its keys and values differ at every step.
        cached_blocks = [block for block in self.blocks if not block.cross_attn_adaln]
        velocities = []
        for video in videos:
            assert self._uses_audio or video.audio is None
            slices = _slices_of(video, self._group)
            if self._group:
                self._split_attention(*slices)
            with using_text_caches([video.text_cache], cached_blocks, _text_inputs):
                predicted = velocity(partial(LTX2VideoTransformer3DModel.forward, self), self, video, slices)
            if self._uses_audio and video.audio is None:  # each block does this for its own weights
                outside = (pair for pair in self.named_parameters() if not pair[0].startswith("transformer_blocks."))
                predicted = _with_zero_audio_gradients(predicted, outside)
            velocities.append(predicted)
        return velocities

    def _split_attention(self, video: SequenceSlice, audio: SequenceSlice) -> None:
        """Tell each attention how its queries and its keys are split. Every rank has the whole text.

        diffusers' block hands a mask to each attention untouched, so the slices travel in the masks' place.
        """
        slices = {
            "self_attention_mask": (video, video),
            "audio_self_attention_mask": (audio, audio),
            "a2v_cross_attention_mask": (video, audio),
            "v2a_cross_attention_mask": (audio, video),
        }
        for block in self.blocks:
            block.slices = slices  # type: ignore[assignment]


def _text_inputs(_: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    return dict.fromkeys(["attn2.to_k", "attn2.to_v"], kwargs["encoder_hidden_states"])


class _Block(DenoiserBlock):
    """An `LTX2VideoTransformerBlock`, without its audio layers unless it `uses_audio`."""

    get_mod_params = staticmethod(LTX2VideoTransformerBlock.get_mod_params)

    def __init__(self, original: Any, uses_audio: bool) -> None:
        super().__init__()
        _share_members(self, original)
        self._uses_audio = uses_audio
        # Copy the block's boolean options, which diffusers' `forward` reads from `self`.
        vars(self).update({name: value for name, value in vars(original).items() if isinstance(value, bool)})
        attentions = ["attn1", "attn2"]
        if uses_audio:
            attentions += _AUDIO_ATTENTIONS
        else:
            for name in (*_AUDIO_ATTENTIONS, "audio_ff"):
                setattr(self, name, _Silence())
        self.slices: dict[str, _Slices] = {}  # of the current video, under sequence parallelism
        self.perturbed_attn = True  # diffusers can otherwise perturb only LTX-2.3
        for attention in map(original.get_submodule, attentions):
            attention.set_processor(_AttentionProcessor())
            attention.norm_q = _NormWithoutAutocast(attention.norm_q)
            attention.norm_k = _NormWithoutAutocast(attention.norm_k)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        video, audio = self.runner(self, hidden_states, kwargs | self.slices)
        if self._uses_audio and not kwargs["use_a2v_cross_attention"]:
            video = _with_zero_audio_gradients(video, self.named_parameters())
        return video, audio if self._uses_audio else kwargs["audio_hidden_states"]

    def compute(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        outputs: tuple[Tensor, Tensor] = LTX2VideoTransformerBlock.forward(self, hidden_states, **kwargs)
        return outputs


class _AttentionProcessor:
    """Computes an `LTX2Attention` layer through `attend`. diffusers passes the arguments by these names."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: _Slices | None = None,
        query_rotary_emb: Any = None,
        key_rotary_emb: Any = None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: Any = None,
    ) -> Tensor:
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        heads = attn.to_v(context).unflatten(2, (attn.heads, -1))
        if perturbation_mask is None:  # in a perturbed block, each token keeps its own value
            query = attn.norm_q(attn.to_q(hidden_states))
            key = attn.norm_k(attn.to_k(context))
            if query_rotary_emb is not None:
                rotate = apply_split_rotary_emb if attn.rope_type == "split" else apply_interleaved_rotary_emb
                query = rotate(query, query_rotary_emb)
                key = rotate(key, key_rotary_emb or query_rotary_emb)
            query = query.unflatten(2, (attn.heads, -1))
            key = key.unflatten(2, (attn.heads, -1))
            # The audio has few queries, so a sampled backward pass would add noise and save nothing.
            heads = _attend_across_ranks(query, key, heads, attention_mask, is_exact=encoder_hidden_states is not None)
        if attn.to_gate_logits is not None:
            heads = heads * (2 * attn.to_gate_logits(hidden_states).sigmoid())[..., None]
        output: Tensor = attn.to_out[0](heads.flatten(2))
        return output


def _attend_across_ranks(
    query: Tensor, key: Tensor, value: Tensor, slices: _Slices | None, *, is_exact: bool
) -> Tensor:
    """Attend on [1, tokens, heads, width]. With `slices`, each rank computes some heads over all ranks' tokens."""
    if slices is None:
        return attend(query, key, value, exact_backward=is_exact)
    queries, keys = slices
    by_heads = queries.by_heads(query[0])[None], keys.by_heads(key[0])[None], keys.by_heads(value[0])[None]
    heads = attend(*by_heads, exact_backward=is_exact)
    return queries.by_tokens(heads[0])[None]


class _NormWithoutAutocast(nn.RMSNorm):
    """Keeps its input's dtype, as in Lightricks' sampling. CUDA's autocast would give float32, at twice the memory."""

    def __init__(self, original: nn.RMSNorm) -> None:
        super().__init__(list(original.normalized_shape), original.eps, device="meta")
        self.weight = original.weight

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, self.weight.type_as(x), self.eps)


class _Silence(nn.Module):
    """Replaces an audio layer, and returns zeros."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.zeros_like(hidden_states)


def _share_members(module: nn.Module, original: nn.Module) -> None:
    """Give `module` the children and parameters of diffusers' module, under the same names."""
    for name, part in (*original.named_children(), *original.named_parameters(recurse=False)):
        setattr(module, name, part)


def training_sigma(tokens: int, random: torch.Generator) -> Tensor:
    """Draw a noise level as Lightricks' trainer does: mostly from a logit-normal, stretched to reach 0 and 1."""
    choice, uniform = torch.rand(2, generator=random, dtype=torch.float64).unbind()
    if choice < _UNIFORM_FRACTION:
        return uniform.mul(1 - _MIN_SIGMA).add(_MIN_SIGMA).float()
    normals = torch.cat([torch.special.ndtri(uniform)[None], uniform.new_tensor(_NORMAL_BOUNDS)])
    drawn, low, high = (normals + log_shift(tokens)).sigmoid()
    stretched: Tensor = _MIN_SIGMA + ((drawn - low) / (high - low) - _MIN_SIGMA).abs()  # mirrored at its lower end
    return stretched.clamp(max=1).float()
