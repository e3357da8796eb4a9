"""Telling whether a generated video is a copy of a training clip, by the correlation of their latents' outlines."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.sampling.metrics import MeasuredVideo, VideoFeature

_OUTLINE = (3, 8, 8)  # latent frames, rows and columns
_COPY = 0.8
_ABOVE_THE_BASE = 0.1  # a given first frame, or a plain scene, makes the base model's video alike too


@dataclass
class Outline(VideoFeature):
    """Latents reduced to one small size, without each channel's mean, which only tells a style's colours."""

    skips_first_frame: bool

    def compute(self, video: MeasuredVideo) -> str:
        assert video.latents is not None
        return self.of_latents(torch.from_numpy(video.latents))

    def of_latents(self, latents: Tensor) -> str:
        """Return the outline of normalised latents [C, t, h, w], scaled to length 1, as text for JSON."""
        given = int(self.skips_first_frame and latents.shape[1] > 1)
        pooled = F.adaptive_avg_pool3d(latents[:, given:].float().cpu(), _OUTLINE)
        outline = (pooled - pooled.mean(dim=(1, 2, 3), keepdim=True)).numpy()
        return base64.b64encode((outline / (np.linalg.norm(outline) or 1)).astype("<f2").tobytes()).decode()


def _vector(outline: str) -> Any:
    return np.frombuffer(base64.b64decode(outline), "<f2").astype(np.float32)


class TrainingClips:
    """The outlines of a run's rows, each with its file's name."""

    def __init__(self, clips: Sequence[Sequence[str]]) -> None:
        self._names, self._outlines = [name for name, _ in clips], np.stack([_vector(each) for _, each in clips])

    def nearest(self, outline: str, of_the_base: str) -> dict[str, Any]:
        """`of_the_base` is the base model's video from the same prompt and noise."""
        at = int((likeness := self._outlines @ _vector(outline)).argmax())
        limit = max(_COPY, self._outlines[at] @ _vector(of_the_base) + _ABOVE_THE_BASE)
        return {
            "nearest_clip": self._names[at],
            "likeness": float(likeness[at]),
            "is_copy": bool(likeness[at] >= limit),
        }
