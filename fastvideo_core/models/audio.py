"""How a video's sound travels through training and sampling, for a model that `uses_audio`.

Audio latents are [tokens, C]. Solvers and trainers handle one tensor for each video, so the latents or velocities of a
video and its audio are joined into one flat tensor. A text embedding has the audio's features after the video's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.geometry import AUDIO_LATENT, AUDIO_TEXT
from fastvideo_core.models.model import Model


def join_audio(video: Tensor, audio: Tensor | None) -> Tensor:
    """Join a video's tensor [C, t, h, w] and its audio's. Without audio, return the video's as it is."""
    return video if audio is None else torch.cat([video.flatten(), audio.flatten()])


def split_audio(joined: Tensor, video_shape: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """Undo `join_audio`. The audio's tensor stays flat."""
    if joined.ndim > 1:
        return joined, None
    size = math.prod(video_shape)
    return joined[:size].view(tuple(video_shape)), joined[size:]


def with_row_audio(
    video: DenoiserInput, row: Mapping[str, Any], model: Model, random: torch.Generator
) -> tuple[DenoiserInput, Tensor | None]:
    """Add a row's audio to the input, as noisy as the video, and return flow matching's target for that audio.

    A row without sound has no target. Its latents are absent, or zeros if its track is silent throughout.
    """
    geometry = model.geometry
    clean = row.get(AUDIO_LATENT)
    if not (model.uses_audio and geometry.audio and video.fps) or clean is None or not clean.any():
        return video, None
    frames = geometry.video_frames(video.latents.shape[1])  # fewer than the row's under --num-latent-t
    clean = clean[: geometry.audio.tokens(frames, video.fps)].to(video.latents)
    noise = torch.randn(clean.shape, generator=random).to(clean)
    text = video.text
    if text.shape[1] == geometry.text_dim:  # the empty text of a dropped caption has both halves already
        text = torch.cat([text, row[AUDIO_TEXT].to(text)], dim=1)
    noisy = torch.lerp(clean, noise, video.timesteps[-1] / 1000)
    return replace(video, text=text, audio=noisy), noise - clean
