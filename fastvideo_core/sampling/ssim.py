"""SSIM and MS-SSIM for each frame, at data range 1, with the library that FastVideo's own gates use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytorch_msssim import ms_ssim, ssim
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import reachable
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.listing import stat
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import read_all
from fastvideo_core.sampling.results import SsimResult, spread

_WINDOW = 11
_MS_SSIM_SHORT_SIDE = 160  # five scales of an 11-pixel window need more than this


@dataclass(frozen=True)
class FrameScores:
    """The scores of each frame."""

    ssim: Sequence[float]
    ms_ssim: Sequence[float]  # empty for frames that are too small

    def summary(self) -> dict[str, Any]:
        return spread("ssim", self.ssim) | spread("ms_ssim", self.ms_ssim)


def score(first: Tensor, second: Tensor) -> FrameScores:
    """Compare two uint8 [T, 3, H, W] videos."""
    if first.shape != second.shape:
        sizes = " and ".join(f"{len(each)} frames of {each.shape[3]}x{each.shape[2]}" for each in (first, second))
        raise RequestError(
            f"The videos differ in length or size ({sizes}), so they have no SSIM. Cut and scale them alike."
        )
    if min(first.shape[2:]) < _WINDOW:
        raise RequestError(f"SSIM needs frames of at least {_WINDOW} pixels a side.")
    single, multiple = [], []
    for a, b in zip(first, second, strict=True):
        pair = a[None] / 255, b[None] / 255
        single.append(ssim(*pair, data_range=1).item())
        if min(a.shape[1:]) > _MS_SSIM_SHORT_SIDE:
            multiple.append(ms_ssim(*pair, data_range=1).item())
    return FrameScores(single, multiple)


def compare_videos(first: str, second: str) -> SsimResult:
    """Compare two video files of the same length and size."""
    with Decoders() as decoders:
        scores = score(read_file(decoders, first), read_file(decoders, second))
    return SsimResult(**scores.summary(), frames=len(scores.ssim), ssim_by_frame=list(scores.ssim))


def read_file(decoders: Decoders, location: str) -> Tensor:
    """Decode a whole video to uint8 [T, 3, H, W]."""
    if (file := stat(location)) is None:
        raise RequestError(f"{location} does not exist, or is not a file.")
    try:
        return read_all(decoders, reachable(file, Cache()))
    except RejectedError as error:
        raise RequestError(f"Cannot read {location}. {error.rejection.detail}") from None
