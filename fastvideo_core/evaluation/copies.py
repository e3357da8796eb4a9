"""Detects generated videos that copy a training clip's layout.

Each video's latents are pooled to a small "outline", and two videos are alike if their outlines correlate. This needs
no picture model, and sees a copy while it is still too rough for one. It misses a copy that is mirrored or cropped.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.measures.scores import NearestReference, copying
from fastvideo_core.sampling.metrics import MeasuredVideo, VideoFeature

if TYPE_CHECKING:  # torch is imported only where workers need it, so that planning a comparison is quick
    from torch import Tensor

_OUTLINE_SHAPE = (3, 8, 8)  # latent frames, rows and columns
_SAME_CLIP = 0.98  # rows that correlate this much are one clip, at two sizes or with two captions
_SAME_TAKE = 0.65  # clips that correlate this much may be cut from one take, and would hide its copies
_MIN_USUAL = 0.3  # a new video may correlate this much with some clip, however unlike each other the clips are
_MIN_ROOM = 0.2  # between the usual correlation and a full copy's


@dataclass
class Outline(VideoFeature):
    """Latents pooled to a small fixed size. Each channel's mean is removed, since it reflects only overall colour."""

    skips_first_frame: bool

    @property
    def name(self) -> str:
        """The name of the stored value. Two runs that share a store may need both kinds for one video."""
        return "outline_without_first_frame" if self.skips_first_frame else "outline"

    def compute(self, video: MeasuredVideo) -> str:
        import torch

        assert video.latents is not None
        return self.of_latents(torch.from_numpy(video.latents))

    def of_latents(self, latents: "Tensor") -> str:
        """Return the outline of normalised latents [C, t, h, w], scaled to length 1, as text for JSON."""
        import torch.nn.functional as F

        first_frame = int(self.skips_first_frame and latents.shape[1] > 1)
        pooled = F.adaptive_avg_pool3d(latents[:, first_frame:].float().cpu(), _OUTLINE_SHAPE)
        outline = (pooled - pooled.mean(dim=(1, 2, 3), keepdim=True)).numpy()
        return base64.b64encode((outline / (np.linalg.norm(outline) or 1)).astype("<f2").tobytes()).decode()


def _decode_outline(outline: str) -> Any:
    return np.frombuffer(base64.b64decode(outline), "<f2").astype(np.float32)


def _usual_correlation(between_clips: NDArray[np.float32]) -> float:
    """Estimate how much a new take correlates with its nearest clip. With a fixed camera, any two clips are alike."""
    to_nearest_take = np.where(between_clips < _SAME_TAKE, between_clips, -1).max(axis=1)
    of_any_two = between_clips[between_clips < _SAME_CLIP]
    return float(max(np.median(to_nearest_take), np.median(of_any_two) if of_any_two.size else 0, _MIN_USUAL))


class ClipOutlines:
    """The outlines of a run's training clips, from pairs of a file name and an outline."""

    def __init__(self, clips: Sequence[Sequence[str]]) -> None:
        self.names = [name for name, _ in clips]
        self._outlines = np.stack([_decode_outline(outline) for _, outline in clips])
        self._usual = _usual_correlation(self._outlines @ self._outlines.T)

    def nearest(self, outline: str, base_outline: str) -> NearestReference:
        """Find the most similar clip. `base_outline` is of the base model's video from the same prompt and noise.

        `copying` is 0 for a video that is no nearer to a clip than that one is, or than a new take would be.
        """
        correlations = self._outlines @ _decode_outline(outline)
        index = int(correlations.argmax())
        correlation = float(correlations[index])
        usual = max(self._usual, float((self._outlines @ _decode_outline(base_outline)).max()))
        return NearestReference(index, correlation, copying(1 - correlation, 1 - usual, _MIN_ROOM))
