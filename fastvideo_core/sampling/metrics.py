"""The metrics of generated videos: the built-in ones, and the interface that other packages implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.errors import FvflowError, WorkError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.measures import movement
from fastvideo_core.media.frames import Pixels, Sound

Latents = NDArray[np.float32]  # normalised, [C, t, h, w]


@dataclass(frozen=True)
class MeasuredVideo:
    """A generated video as the VAE decoded it, before any compression."""

    frames: Pixels  # RGB, uint8 [T, H, W, 3]
    caption: str
    fps: float
    generated: slice  # the frames that the model made, without a first or last one that it was given
    reference: Pixels | None = None  # in `validate`, for a metric with `needs_reference`. Shaped like the frames
    latents: Latents | None = None
    reference_latents: Latents | None = None  # for a student: its teacher's final latents, from the same noise
    control: Pixels | None = None  # what an in-context LoRA was given to follow, in the shape of the frames
    sound: Sound | None = None  # of a model that makes any


class VideoFeature(ABC):
    """Something that is computed from a video once, and stored beside it under a name and a version."""

    version: ClassVar[int] = 1
    """Increase the version when the same video would give another value, so that stored values are not reused."""
    needs_reference: ClassVar[bool] = False
    """Whether the feature reads `video.reference`. Such a feature is skipped for a video without a reference."""

    @abstractmethod
    def compute(self, video: MeasuredVideo) -> Any:
        """Return a value that JSON can hold."""


class Metric(VideoFeature):
    """A number for each generated video, which `--metrics` adds to a command's summary, JSON and page.

    It never affects a gate. Adding a metric later costs one more VAE decode, and no video is sampled again.
    """

    @abstractmethod
    def measure(self, video: MeasuredVideo) -> float | Sequence[float] | None:
        """Return one number, or one for each frame, or None if the metric does not apply to this video.

        Several numbers are averaged. If this raises or returns NaN, the command fails but keeps its videos.
        """

    def compute(self, video: MeasuredVideo) -> list[float]:
        value = self.measure(video)
        if value is None:
            return []
        numbers = np.asarray(value, dtype=np.float64)
        if not np.isfinite(numbers).all():
            raise ValueError("it gave NaN or infinity")
        return [float(number) for number in numbers.flat]


def compute_feature(name: str, feature: VideoFeature, video: MeasuredVideo) -> Any:
    try:
        return feature.compute(video)
    except FvflowError:
        raise
    except Exception as error:
        raise WorkError(
            f"The metric '{name}' failed ({describe_error(error)}). Fix the metric, or remove it from --metrics."
        ) from error


def detail(frames: Pixels) -> float:
    """Return the mean square of the Laplacian of [T, H, W, 3], in 8-bit levels."""
    energies = []
    for frame in frames:
        pixels = frame.astype(np.float32)
        neighbours = pixels[:-2, 1:-1] + pixels[2:, 1:-1] + pixels[1:-1, :-2] + pixels[1:-1, 2:]
        energies.append(np.square(neighbours - 4 * pixels[1:-1, 1:-1]).mean())
    return float(np.mean(energies))


class _Detail(Metric):
    def measure(self, video: MeasuredVideo) -> float:
        return detail(video.frames)


class _Motion(Metric):
    version = movement.VERSION

    def measure(self, video: MeasuredVideo) -> float:
        measured = movement.movement_of(video.frames, video.fps)
        return measured.motion if measured else 0


@dataclass
class _Ssim(Metric):
    """SSIM against the reference. Frames that the model was given prove nothing, so they are not scored."""

    multiscale: bool
    needs_reference = True

    def measure(self, video: MeasuredVideo) -> list[float]:
        from fastvideo_core.sampling.ssim import ssim_by_frame  # a flow's driver imports this file without torch

        assert video.reference is not None
        frames = video.frames[video.generated]
        return ssim_by_frame(frames, video.reference[video.generated], multiscale=self.multiscale)


class _LatentError(Metric):
    """The distance between a student's latents and its teacher's final latents, divided by the norm of the latter."""

    needs_reference = True

    def measure(self, video: MeasuredVideo) -> float | None:
        if video.latents is None or video.reference_latents is None:
            return None
        teacher = video.reference_latents.astype(np.float64)
        return float(np.linalg.norm(video.latents - teacher) / np.linalg.norm(teacher))


DETAIL = _Detail()
MOTION = _Motion()
SSIM = _Ssim(multiscale=False)
MS_SSIM = _Ssim(multiscale=True)
LATENT_ERROR = _LatentError()

# What a validation measures.
REFERENCE_METRICS = {"ssim": SSIM, "ms_ssim": MS_SSIM, "latent_error": LATENT_ERROR}

METRICS: Extensions[Metric] = Extensions("metric", Metric, __name__)  # type: ignore[type-abstract]
