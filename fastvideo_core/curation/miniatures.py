"""Tells a copy of a clip from another recording of the same scene, by what moves in their miniatures.

A miniature is a tiny grey copy of a frame, and its pixels are called cells.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOTION_PROBES = 32  # how many evenly spaced frames (probes) of a clip are compared
_CELLS_FOR_ALIGNING = 64
_CONTRAST = 40  # every miniature is scaled to this contrast, which the grey levels below refer to
_MIN_CONTRAST = 8
_MIN_NOISE = 0.6
_MAX_NOISE = 4
_MAX_UNSHARED_MOTION = 0.06
_MAX_UNSHARED_CAMERA_MOTION = 0.12
_MAX_STILL_DIFFERENCE = 6
_MAX_MIRROR_DIFFERENCE = 6


class ClipMiniatures(NamedTuple):
    """A clip's miniatures, as [frames, rows, columns], and its duration."""

    miniatures: NDArray[Any]
    seconds: float
    aspect: float = 1  # the picture's width divided by its height. A miniature itself is square

    def mean_picture(self) -> NDArray[Any]:
        """Return the mean of the probed frames, as [rows * columns] grey levels."""
        mean: NDArray[Any] = _normalize(self.miniatures[probe_indexes(len(self.miniatures))]).mean(axis=0)
        return mean

    def frames_per_frame_of(self, other: "ClipMiniatures") -> float:
        """Return this clip's frame rate divided by the other's. That is 1 for a folder of frames, which has no rate."""
        if not self.seconds or not other.seconds:
            return 1
        return len(self.miniatures) / self.seconds * other.seconds / len(other.miniatures)

    def mirrored(self) -> "ClipMiniatures":
        return self._replace(miniatures=self.miniatures[:, :, ::-1])


def are_mirror_images(first: ClipMiniatures, second: ClipMiniatures) -> bool:
    """Say whether one clip is a mirrored copy of the other. What stands still must match, as well as what moves."""
    pixels_a, pixels_b = _align(first, second.mirrored())
    picture_a = pixels_a.mean(axis=0).reshape(first.miniatures.shape[1:])
    picture_b = pixels_b.mean(axis=0).reshape(picture_a.shape)
    if (picture_a - picture_b).std() > _MAX_MIRROR_DIFFERENCE:
        return False
    # Two takes of a nearly symmetric scene fit better as they are.
    if np.median(np.abs(picture_a - picture_b)) > np.median(np.abs(picture_a - picture_b[:, ::-1])) + _MIN_NOISE:
        return False
    return _move_alike(pixels_a, pixels_b, picture_a.shape)


def are_same_recording(first: ClipMiniatures, second: ClipMiniatures) -> bool:
    """Say whether, at some place of the longer clip, the same things move in the same way as in the shorter."""
    pixels_a, pixels_b = _align(first, second)
    return _move_alike(pixels_a, pixels_b, first.miniatures.shape[1:])


def _move_alike(pixels_a: NDArray[Any], pixels_b: NDArray[Any], shape: tuple[int, ...]) -> bool:
    """Compare two clips that `_align` has aligned. `shape` is that of one miniature."""
    difference = (pixels_a - pixels_b).std(axis=0)
    noise = np.clip(2 * np.median(difference), _MIN_NOISE, _MAX_NOISE)
    motion = np.hypot(pixels_a.std(axis=0), pixels_b.std(axis=0))
    is_moving = motion > 2 * noise
    if not is_moving.any():
        return _are_same_picture(pixels_a.mean(axis=0), pixels_b.mean(axis=0), shape)
    # The fraction of the motion that the two clips do not have in common.
    unshared = np.sum((difference[is_moving] - noise).clip(0) ** 2) / np.sum(motion[is_moving] ** 2)
    camera_moves = is_moving.mean() > 0.5
    return bool(unshared <= (_MAX_UNSHARED_CAMERA_MOTION if camera_moves else _MAX_UNSHARED_MOTION))


@lru_cache(4096)
def probe_indexes(frames: int, count: int = _MOTION_PROBES) -> NDArray[Any]:
    """Return the indexes of at most `count` evenly spaced frames. Callers share the array."""
    return np.linspace(0, frames - 1, min(count, frames)).round().astype(int)


def slide_along(steps: NDArray[Any], frames: int) -> Any:
    """Slide a clip's probed frames along a longer clip, two thirds or more inside. Return [alignments, probes]."""
    return np.arange(-(steps[-1] // 3), max(1, frames - 2 * steps[-1] // 3))[:, None] + steps


def _align(first: ClipMiniatures, second: ClipMiniatures) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return some frames of the shorter clip and those of the longer that fit them best, each as [frames, cells]."""
    short, long = sorted((first, second), key=lambda clip: (clip.seconds, len(clip.miniatures)))
    probes = probe_indexes(len(short.miniatures))
    pixels_a = _normalize(short.miniatures[probes])
    pixels_b = _normalize(long.miniatures)
    rate = long.frames_per_frame_of(short)
    alignments = slide_along((probes * rate).round().astype(int), len(pixels_b))
    best = alignments[np.argmin(_alignment_errors(pixels_a, pixels_b, alignments))]
    is_inside = (best >= 0) & (best < len(pixels_b))
    pixels_a = pixels_a[is_inside]
    best = best[is_inside]

    # A change of the frame rate moves each frame a little in time.
    reach = math.ceil(rate - 0.01)
    nearby = pixels_b[(best[:, None] + np.arange(-reach, reach + 1)).clip(0, len(pixels_b) - 1)]
    background_difference = (pixels_a - pixels_b[best]).mean(axis=0)
    errors = ((nearby - (pixels_a - background_difference)[:, None]) ** 2).sum(axis=2)
    return pixels_a, nearby[np.arange(len(pixels_a)), errors.argmin(axis=1)]


def _alignment_errors(pixels_a: NDArray[Any], pixels_b: NDArray[Any], alignments: NDArray[Any]) -> Any:
    """For each alignment, return how much the difference of the clips varies over time, in the cells that move most."""
    cells = np.argsort(pixels_a.var(axis=0) + pixels_b.var(axis=0))[-_CELLS_FOR_ALIGNING:]
    pixels_b = pixels_b[:, cells]
    is_inside = (alignments >= 0) & (alignments < len(pixels_b))
    sums = np.zeros((len(alignments), len(cells)), np.float32)
    squares = np.zeros_like(sums)
    for probe, frame in enumerate(pixels_a[:, cells]):
        difference = (pixels_b[alignments[:, probe].clip(0, len(pixels_b) - 1)] - frame) * is_inside[:, probe, None]
        sums += difference
        squares += difference**2
    counts = is_inside.sum(axis=1, keepdims=True)
    return (squares / counts - (sums / counts) ** 2).sum(axis=1)


def _are_same_picture(pixels_a: NDArray[Any], pixels_b: NDArray[Any], shape: tuple[int, ...]) -> bool:
    """Compare two still pictures. At an edge they may differ more, since resizing and cropping shift it a little."""
    slope = np.hypot(*np.gradient(((pixels_a + pixels_b) / 2).reshape(shape))).ravel()
    tone_curve = np.polynomial.Polynomial.fit(pixels_a, pixels_b, 2) if len(np.unique(pixels_a)) > 2 else None
    difference = pixels_b - (tone_curve(pixels_a) if tone_curve else pixels_a)
    allowed = _MAX_STILL_DIFFERENCE + 4 * np.median(np.abs(difference)) + slope / 4
    return bool(np.all(np.abs(difference) <= allowed))


def _normalize(miniatures: NDArray[Any]) -> NDArray[Any]:
    """Return [frames, cells] at a standard brightness and contrast, since a copy may have changed both."""
    levels = miniatures.reshape(len(miniatures), -1).astype(np.float32)
    levels -= levels.mean(axis=1, keepdims=True)
    levels *= _CONTRAST / levels.std(axis=1, keepdims=True).clip(_MIN_CONTRAST)
    return levels
