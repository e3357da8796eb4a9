"""Lays a video out as LTX-2's sequence of tokens: its own, and then those of its keyframes and references."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.models.denoiser import CleanLatents, DenoiserInput


def token_count(video: DenoiserInput) -> int:
    return video.latents[0].numel() + sum(clean.latents[0].numel() for clean in video.appended)


def video_tokens(video: DenoiserInput, rope: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the tokens [n, C], their timesteps [n] and their positions [n, 3, 2].

    The timesteps are None if all are the same, since modulating each token by itself takes more memory.
    """
    assert video.fps
    pieces = [CleanLatents(video.latents), *video.appended]
    tokens = torch.cat([piece.latents.flatten(1).T for piece in pieces])
    positions = torch.cat([_positions(piece, rope, video.fps) for piece in pieces])
    if len(video.timesteps) == 1 and not video.appended:
        return tokens, None, positions
    timesteps = video.timesteps.repeat_interleave(video.latents[0].numel() // len(video.timesteps))
    return tokens, F.pad(timesteps, (0, len(tokens) - len(timesteps))), positions


def first_frame_mark(video: DenoiserInput) -> Tensor:
    """Return [n, 1], which is 1 for the tokens of the first latent frame. LTX-2.5 adds an embedding to those."""
    indices = torch.arange(token_count(video), device=video.latents.device)
    return (indices < video.latents[0, 0].numel()).float()[:, None]


def _positions(piece: CleanLatents, rope: Any, fps: float) -> Tensor:
    """Return each token's start and end in the video: in seconds, in rows of pixels and in columns of pixels."""
    bounds = rope.prepare_video_coords(1, *piece.latents.shape[1:], piece.latents.device, fps=1)[0]
    seconds = (bounds[:1] + piece.frame) / fps
    return torch.cat([seconds, bounds[1:] * piece.scale]).transpose(0, 1)


def clean_prediction(video: DenoiserInput, velocity: Tensor) -> Tensor:
    """Return the clean tokens [C, n] that a velocity [C, t, h, w] predicts. Given tokens stay as they are."""
    clean = video.latents - video.timesteps.view(-1, 1, 1) / 1000 * velocity
    return torch.cat([clean.flatten(1), *(given.latents.flatten(1) for given in video.appended)], dim=1)
