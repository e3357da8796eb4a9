"""Telling a copy from another take of the same scene.

A fixed camera gives every take the same background, and so nearly the same hashes. What differs is what moves. So the
clips' miniatures are compared without their backgrounds, at the place where they fit best.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_PROBES = 32
_CELLS_FOR_ALIGNING = 64
_CONTRAST = 40  # every miniature is given this one, which the levels below refer to
_LEAST_CONTRAST = 8
_LEAST_NOISE = 0.6
_MOST_NOISE = 4
_MOST_UNSHARED_MOTION = 0.06
_MOST_UNSHARED_CAMERA_MOTION = 0.12
_MOST_STILL_DIFFERENCE = 6
_MOST_BACKGROUND_DIFFERENCE = 3


class Take(NamedTuple):
    """A clip's miniatures, as [frames, side, side], and its length."""

    miniatures: NDArray[Any]
    seconds: float

    def mirrored(self) -> "Take":
        return Take(self.miniatures[:, :, ::-1], self.seconds)

    def probes(self) -> NDArray[Any]:
        """Choose the numbers of some frames, evenly spaced."""
        count = len(self.miniatures)
        return np.linspace(0, count - 1, min(_PROBES, count)).round().astype(int)

    def mean_picture(self) -> NDArray[Any]:
        """Return it as [side * side] levels."""
        mean: NDArray[Any] = _normalized(self.miniatures[self.probes()]).mean(axis=0)
        return mean


def have_same_background(first: Take, second: Take) -> bool:
    difference = first.mean_picture() - second.mean_picture()
    return bool(np.median(np.abs(difference - np.median(difference))) <= _MOST_BACKGROUND_DIFFERENCE)


def are_same_take(first: Take, second: Take) -> bool:
    """Say whether, at some place of the longer clip, the same things move in the same way as in the shorter."""
    short, long = sorted((first, second), key=lambda take: (take.seconds, len(take.miniatures)))
    ours, theirs = _aligned(short, long)
    difference = (ours - theirs).std(axis=0)
    noise = np.clip(2 * np.median(difference), _LEAST_NOISE, _MOST_NOISE)
    motion = np.hypot(ours.std(axis=0), theirs.std(axis=0))
    is_moving = motion > 2 * noise
    if not is_moving.any():
        return _are_same_picture(ours.mean(axis=0), theirs.mean(axis=0))
    unshared = np.sum((difference[is_moving] - noise).clip(0) ** 2) / np.sum(motion[is_moving] ** 2)
    camera_moves = is_moving.mean() > 0.5
    return bool(unshared <= (_MOST_UNSHARED_CAMERA_MOTION if camera_moves else _MOST_UNSHARED_MOTION))


def places_along(steps: NDArray[Any], frames: int) -> NDArray[Any]:
    """Slide a clip's probes along a longer clip, with at least two thirds of them inside. Returns [places, probes]."""
    places: NDArray[Any] = np.arange(-(steps[-1] // 3), max(1, frames - 2 * steps[-1] // 3))[:, None] + steps
    return places


def _aligned(short: Take, long: Take) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return some frames of the shorter clip and those of the longer that fit them best, each as [frames, cells]."""
    probes = short.probes()
    ours = _normalized(short.miniatures[probes])
    theirs = _normalized(long.miniatures)
    rate = len(theirs) / long.seconds * short.seconds / len(short.miniatures) if short.seconds else 1
    places = places_along((probes * rate).round().astype(int), len(theirs))
    best = places[np.argmin(_misfits(ours, theirs, places))]
    is_inside = (best >= 0) & (best < len(theirs))
    ours = ours[is_inside]
    best = best[is_inside]

    # A change of the frame rate moves each frame a little in time.
    reach = math.ceil(rate - 0.01)
    nearby = theirs[(best[:, None] + np.arange(-reach, reach + 1)).clip(0, len(theirs) - 1)]
    background_difference = (ours - theirs[best]).mean(axis=0)
    errors = ((nearby - (ours - background_difference)[:, None]) ** 2).sum(axis=2)
    return ours, nearby[np.arange(len(ours)), errors.argmin(axis=1)]


def _misfits(ours: NDArray[Any], theirs: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
    """For each place, return how much the difference of the clips varies over time, in the cells that move most."""
    cells = np.argsort(ours.var(axis=0) + theirs.var(axis=0))[-_CELLS_FOR_ALIGNING:]
    theirs = theirs[:, cells]
    is_inside = (places >= 0) & (places < len(theirs))
    sums = np.zeros((len(places), len(cells)), np.float32)
    squares = np.zeros_like(sums)
    for probe, frame in enumerate(ours[:, cells]):
        difference = (theirs[places[:, probe].clip(0, len(theirs) - 1)] - frame) * is_inside[:, probe, None]
        sums += difference
        squares += difference**2
    counts = is_inside.sum(axis=1, keepdims=True)
    variances: NDArray[Any] = (squares / counts - (sums / counts) ** 2).sum(axis=1)
    return variances


def _are_same_picture(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    """Compare two still pictures. At an edge they may differ more, since resizing and cropping shift it a little."""
    side = math.isqrt(len(ours))
    slope = np.hypot(*np.gradient(((ours + theirs) / 2).reshape(side, side))).ravel()
    tone_curve = np.polynomial.Polynomial.fit(ours, theirs, 2) if len(np.unique(ours)) > 2 else None
    difference = theirs - (tone_curve(ours) if tone_curve else ours)
    allowed = _MOST_STILL_DIFFERENCE + 4 * np.median(np.abs(difference)) + slope / 4
    return bool(np.all(np.abs(difference) <= allowed))


def _normalized(miniatures: NDArray[Any]) -> NDArray[Any]:
    """Return [frames, cells] of one brightness and contrast, which a copy may have changed."""
    levels = miniatures.reshape(len(miniatures), -1).astype(np.float32)
    levels -= levels.mean(axis=1, keepdims=True)
    levels *= _CONTRAST / levels.std(axis=1, keepdims=True).clip(_LEAST_CONTRAST)
    return levels
