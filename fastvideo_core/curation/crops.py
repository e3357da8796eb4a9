"""Says whether one clip is a cropped copy of another, mirrored or not, from their miniatures.

A coarse search tries rectangles of the whole picture at every offset in time. The best guesses are then fitted exactly.
The clip is a copy only if that rectangle looks the same as the clip, and the same things move in it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.curation.miniatures import ClipMiniatures, are_same_recording, probe_indexes

VERSION = 1  # increase this number when the same clips could get another answer

_MIN_AREA = 0.18  # of the whole picture. A smaller crop has too few cells to compare
_ZOOM_STEP = 0.9
_COARSE_SIDE = 6  # the coarse search compares this many cells in each direction
_FINE_SIDE = 10
_PROBES = 6  # how many frames are compared, within the cropped clip's duration
_MAX_PROBES = 48
_GUESSES = 3
_MIN_COARSE_CORRELATION = 0.8
_MAX_FITTING_STEPS = 12
_MAX_OVERHANG = 0.03  # how far a rectangle may reach out of the picture, as a share of its side
_BLUR = 0.7  # in cells of the whole picture
_MAX_DETAIL_ERROR = 0.05
_MAX_UNSHARED_CHANGE = 0.25
_NOISE = 5e-5  # the squared distance between two encodings of one frame, as unit vectors


class _Placement(NamedTuple):
    """Where a cropped clip lies in the whole one: as shares of the picture, and as a frame of the whole clip."""

    left: float
    top: float
    width: float
    height: float
    first_frame: float


class _Guess(NamedTuple):
    correlation: float
    part: ClipMiniatures  # the cropped clip, or its mirror image
    place: _Placement


def is_crop_of(part: ClipMiniatures, whole: ClipMiniatures) -> bool:
    """Say whether `part` shows a rectangle of `whole`, which may be all of it, for two thirds of its time or more."""
    guesses = sorted(_coarse_guesses(part, whole), key=lambda guess: -guess.correlation)[:_GUESSES]
    likely = (guess for guess in guesses if guess.correlation >= _MIN_COARSE_CORRELATION)
    return any(_is_copy_at(guess.part, whole, _fit(guess.part, whole, guess.place)) for guess in likely)


def _coarse_guesses(part: ClipMiniatures, whole: ClipMiniatures) -> Iterator[_Guess]:
    """Yield the best guess for each size of rectangle, both mirrored and not."""
    rate = whole.frames_per_frame_of(part)
    length = len(part.miniatures)
    whole_length = round(len(whole.miniatures) / rate)  # here, time is counted in frames of `part`
    starts = np.arange(-(length // 3), whole_length - math.ceil(2 * length / 3) + 1)
    if not len(starts):
        return
    probes = probe_indexes(len(whole.miniatures), min(_MAX_PROBES, math.ceil(_PROBES * whole_length / length)))
    matching_frames = (probes / rate).round().astype(int)[:, None] - starts  # [probes, starts]
    is_inside = (matching_frames >= 0) & (matching_frames < length)
    views = [part, part.mirrored()]
    patterns = [_unit_vectors(_shrink(view.miniatures, _COARSE_SIDE)) for view in views]
    for width, height in _sizes(part.aspect / whole.aspect):
        lefts = _positions(width)
        tops = _positions(height)
        rectangles = _all_rectangles(whole.miniatures[probes], lefts, tops, width, height)
        for view, frames in zip(views, patterns, strict=True):
            sums = np.zeros((len(starts), len(tops) * len(lefts)), np.float32)
            for probe, inside in enumerate(is_inside):
                sums[inside] += frames[matching_frames[probe, inside]] @ rectangles[probe].T
            correlations = sums / is_inside.sum(axis=0).clip(1)[:, None]
            start, top, left = np.unravel_index(correlations.argmax(), (len(starts), len(tops), len(lefts)))
            place = _Placement(lefts[left], tops[top], width, height, float(starts[start] * rate))
            yield _Guess(correlations.max(), view, place)


def _sizes(relative_aspect: float) -> Iterator[tuple[float, float]]:
    """Yield the widths and heights to try, from the largest rectangle of this shape that fits."""
    width = min(1, relative_aspect)
    height = min(1, 1 / relative_aspect)
    while width * height >= _MIN_AREA:
        yield width, height
        width *= _ZOOM_STEP
        height *= _ZOOM_STEP


def _positions(size: float) -> NDArray[Any]:
    """Return where a rectangle's side may begin, in steps of half a coarse cell."""
    return np.linspace(0, 1 - size, 1 + math.ceil((1 - size) / size * 2 * _COARSE_SIDE))


def _all_rectangles(frames: NDArray[Any], lefts: Any, tops: Any, width: float, height: float) -> NDArray[Any]:
    """Return the coarse cells of every rectangle as unit vectors: [frames, tops * lefts, cells]."""
    side = frames.shape[-1]
    rows = _weights(tops, height, _COARSE_SIDE, side).reshape(-1, side)
    columns = _weights(lefts, width, _COARSE_SIDE, side).reshape(-1, side)
    cells = (rows @ frames @ columns.T).reshape(len(frames), len(tops), _COARSE_SIDE, len(lefts), _COARSE_SIDE)
    return _unit_vectors(cells.swapaxes(2, 3)).reshape(len(frames), -1, _COARSE_SIDE**2)


def _fit(part: ClipMiniatures, whole: ClipMiniatures, guess: _Placement) -> _Placement:
    """Move a guess to where the clips differ least. Place and time move together, since a pan trades them off."""
    from scipy.optimize import least_squares

    probes, offsets = _shared_frames(part, whole, guess)
    wanted = _unit_vectors(_shrink(part.miniatures[probes], _FINE_SIDE))
    steps = np.array(_Placement(left=0.005, top=0.005, width=0.005, height=0.005, first_frame=0.5))

    def differences(values: NDArray[Any]) -> Any:
        left, top, width, height, first_frame = values
        frames = _frames_at(whole, first_frame + offsets)
        return (_unit_vectors(_shrink(frames, _FINE_SIDE, left, top, width, height)) - wanted).ravel()

    def slopes(values: NDArray[Any]) -> Any:
        changes = [differences(values + step) - differences(values - step) for step in np.diag(steps)]
        return np.stack(changes, axis=1) / (2 * steps)

    fit = least_squares(differences, guess, slopes, method="lm", ftol=0.01, x_scale=steps, max_nfev=_MAX_FITTING_STEPS)
    return _Placement(*fit.x)


def _is_copy_at(part: ClipMiniatures, whole: ClipMiniatures, place: _Placement) -> bool:
    overhang = max(-place.left, -place.top, place.left + place.width - 1, place.top + place.height - 1)
    probes, offsets = _shared_frames(part, whole, place)
    if overhang > _MAX_OVERHANG or max(0, place.width) * place.height < _MIN_AREA or not len(probes):
        return False
    side = whole.miniatures.shape[-1]
    part_rows, whole_rows = _common_cells(place.top, place.height, side)
    part_columns, whole_columns = _common_cells(place.left, place.width, side)
    part = part._replace(miniatures=part_rows @ part.miniatures @ part_columns.T)
    whole = whole._replace(miniatures=whole_rows @ whole.miniatures @ whole_columns.T)
    frames = part.miniatures[probes], _frames_at(whole, place.first_frame + offsets)
    return _have_same_details(*frames) and _change_alike(*frames) and are_same_recording(part, whole)


def _have_same_details(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Compare the differences between neighbouring cells, since two unrelated smooth pictures may correlate well."""

    def details(frames: NDArray[Any]) -> NDArray[Any]:
        slopes = [np.diff(frames, axis=axis).reshape(len(frames), 1, -1) for axis in (1, 2)]
        return _unit_vectors(np.concatenate(slopes, axis=2))

    return bool(1 - np.median((details(first) * details(second)).sum(axis=1)) <= _MAX_DETAIL_ERROR)


def _change_alike(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Compare how two runs of frames change, however little. Nothing else tells apart two moments of a slow shot."""
    changes_a, changes_b = (vectors - vectors.mean(axis=0) for vectors in map(_unit_vectors, (first, second)))
    unshared = np.sum((changes_a - changes_b) ** 2) - _NOISE * len(first)
    return bool(unshared <= _MAX_UNSHARED_CHANGE * np.sum(changes_a**2 + changes_b**2))


def _shared_frames(part: ClipMiniatures, whole: ClipMiniatures, place: _Placement) -> tuple[Any, Any]:
    """Pick frames of `part` that `whole` has too. Return their indexes, and the same times in frames of `whole`."""
    offsets = np.arange(len(part.miniatures)) * whole.frames_per_frame_of(part)
    times = place.first_frame + offsets
    shared = np.flatnonzero((times > -1) & (times < len(whole.miniatures)))
    probes = shared[probe_indexes(len(shared), _PROBES)]
    return probes, offsets[probes]


def _frames_at(clip: ClipMiniatures, times: NDArray[Any]) -> Any:
    """Return the miniatures at these frame numbers. One between two frames is a blend of them."""
    times = times.clip(0, len(clip.miniatures) - 1)
    share = (times % 1)[:, None, None]
    return (1 - share) * clip.miniatures[times.astype(int)] + share * clip.miniatures[np.ceil(times).astype(int)]


def _common_cells(start: float, size: float, side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return weights [count, side] for one side of the crop and of the whole, which bring both to the same cells.

    The weights are bell curves, so that it hardly matters where the borders of either clip's own cells fall.
    """
    low = max(0, start) * side + 1
    high = min(1, start + size) * side - 1
    centres = np.linspace(low, high, max(3, round(high - low) + 1))[:, None]

    def bells(first_edge: float, cell_size: float) -> Any:
        distances = first_edge + (np.arange(side) + 0.5) * cell_size - centres
        variance = _BLUR**2 - cell_size**2 / 12  # a cell is an average, and so is blurred already
        weights = np.exp(-(distances**2) / (2 * variance))
        return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)

    return bells(start * side, size), bells(0, 1)


def _shrink(frames: Any, count: int, left: float = 0, top: float = 0, width: float = 1, height: float = 1) -> Any:
    """Average a rectangle of each frame into `count` by `count` cells."""
    side = frames.shape[-1]
    return _weights(top, height, count, side) @ frames @ _weights(left, width, count, side).T


def _weights(start: Any, size: float, count: int, side: int) -> NDArray[Any]:
    """Return [..., count, side]: the weights that average a stretch of a miniature's side into `count` equal parts."""
    edges = (np.asarray(start)[..., None] + np.arange(count + 1) * (size / count)) * side
    covered = (edges[..., None] - np.arange(side)).clip(0, 1)
    weights = np.abs(np.diff(covered, axis=-2))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True).clip(1e-6), np.float32)


def _unit_vectors(pictures: NDArray[Any]) -> NDArray[Any]:
    """Flatten [..., rows, columns] so that the dot product of two pictures is their correlation."""
    vectors = pictures.reshape(*pictures.shape[:-2], -1)
    vectors = vectors - vectors.mean(axis=-1, keepdims=True)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1))
