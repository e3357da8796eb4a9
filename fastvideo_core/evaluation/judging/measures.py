"""What is measured of a video, and of two sets of videos."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.media.frames import Pixels

Samples = NDArray[np.floating]  # [seeds, ...]


def detail(frames: Pixels) -> float:
    """Return the mean square of the Laplacian of [T, H, W, 3], in 8-bit levels."""
    energies = []
    for frame in frames:
        pixels = frame.astype(np.float32)
        around = pixels[:-2, 1:-1] + pixels[2:, 1:-1] + pixels[1:-1, :-2] + pixels[1:-1, 2:]
        energies.append(np.square(around - 4 * pixels[1:-1, 1:-1]).mean())
    return float(np.mean(energies))


def motion(frames: Pixels) -> float:
    """Return the mean change from frame to frame, in 8-bit levels. A single picture has none."""
    changes = [np.abs(after.astype(np.int16) - before).mean() for before, after in pairwise(frames)]
    return float(np.mean(changes or [0]))


def mean_distance(first: Samples, second: Samples) -> float:
    """Return the mean RMS difference over all pairs of other seeds. Two samples of one seed are not independent."""
    one, other = (each.reshape(len(each), -1).astype(np.float64) for each in (first, second))
    squares = np.square(one).sum(1)[:, None] + np.square(other).sum(1) - 2 * one @ other.T
    return float(np.sqrt(squares.clip(min=0) / one.shape[1])[~np.eye(len(one), dtype=bool)].mean())


def energy_distance(first: Samples, second: Samples) -> float:
    """Estimate it without bias: around 0, on either side, for two sets from one distribution, and above 0 otherwise."""
    return 2 * mean_distance(first, second) - mean_distance(first, first) - mean_distance(second, second)
