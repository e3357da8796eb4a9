"""Measures how a video moves, from the optical flow between its frames. It needs no pretrained model.

Frames are first scaled to a fixed shorter side, so that videos of different sizes can be compared.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastvideo_core.media.frames import Pixels

VERSION = 2  # raise it when the same frames would give other numbers. Version 1 of motion was a difference of pixels

_SIDE = 128  # the shorter side at which frames are compared
_MAX_ASPECT = 8
_FULL_WEIGHT_DETAIL = 4  # in 8-bit levels. Flow is unreliable on a flat area, so less detail counts for less
_FLOW_NOISE = 0.1  # in pixels of the scaled frame. Changes of the flow well under this are not jerks


@dataclass(frozen=True)
class Movement:
    motion: float  # how fast the picture moves, in percent of its shorter side per second
    smoothness: float  # 1 if everything keeps its velocity, and 0 if everything turns round at each frame
    flicker: float  # the change between frames that the flow does not explain, in 8-bit levels


class MovementTracker:
    """Takes a video's frames one at a time, and keeps only the last."""

    def __init__(self, fps: float) -> None:
        import cv2  # only on demand, to start quickly

        cv2.setNumThreads(1)  # on such small pictures its other threads only spin
        self._cv2: Any = cv2
        self._fps = fps
        self._optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._optical_flow.setFinestScale(1)
        self._optical_flow.setVariationalRefinementIterations(0)  # the refinement would mistake flicker for motion
        self._size: tuple[int, int] | None = None
        self._grid: Any = None  # [h, w, 2], each pixel's own position
        self.scaled_frame: Any = None  # the last frame, as it was compared
        self._previous_grey: Any = None
        self._previous_flow: Any = None
        self._speeds = list[float]()  # for each pair of frames, in pixels
        self._velocity_changes = list[float]()
        self._unexplained_changes = list[float]()

    def add(self, frame: Pixels) -> None:
        """Take the next RGB frame, [H, W, 3]."""
        colour = self._scaled(frame)
        grey = self._cv2.cvtColor(colour, self._cv2.COLOR_RGB2GRAY)
        if self._previous_grey is not None:
            self._compare_with_previous(colour, grey)
        self.scaled_frame = colour
        self._previous_grey = grey

    def result(self) -> Movement | None:
        """Return the movement of the frames so far. A single frame has none."""
        if not self._speeds:
            return None
        speed = float(np.mean(self._speeds))
        velocity_change = float(np.mean(self._velocity_changes or [0]))  # at most twice the speed
        return Movement(
            motion=100 * speed / _SIDE * self._fps,
            smoothness=max(0, 1 - velocity_change / (2 * speed + _FLOW_NOISE)),
            flicker=float(np.mean(self._unexplained_changes)),
        )

    def _scaled(self, frame: Pixels) -> Any:
        cv2 = self._cv2
        if self._size is None:
            shorter_side = min(frame.shape[:2])
            height, width = (2 * round(_SIDE / 2 * min(side / shorter_side, _MAX_ASPECT)) for side in frame.shape[:2])
            self._size = (width, height)
            self._grid = np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
        while min(frame.shape[:2]) >= 1.5 * _SIDE:  # OpenCV halves a picture much faster than it scales by any factor
            even = frame[: frame.shape[0] // 2 * 2, : frame.shape[1] // 2 * 2]
            frame = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return cv2.resize(frame, self._size, interpolation=cv2.INTER_LINEAR)

    def _compare_with_previous(self, colour: Any, grey: Any) -> None:
        cv2 = self._cv2
        before = self._previous_grey
        flow = self._optical_flow.calc(before, self._with_levels_of(before, grey), None)
        weights = self._detail_weights(before)
        self._speeds.append(self._mean_length(flow, weights))
        if self._previous_flow is not None:
            self._velocity_changes.append(self._mean_length(flow - self._previous_flow, weights))
        self._previous_flow = flow
        moved_back = cv2.remap(colour, self._grid + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        self._unexplained_changes.append(cv2.norm(moved_back, self.scaled_frame, cv2.NORM_L1) / colour.size)

    def _with_levels_of(self, model: Any, grey: Any) -> Any:
        """Give a frame the brightness and contrast of another, so that a change of exposure is not seen as flow."""
        model_mean, model_spread = (value.item() for value in self._cv2.meanStdDev(model))
        mean, spread = (value.item() for value in self._cv2.meanStdDev(grey))
        gain = (model_spread + 1) / (spread + 1)
        return self._cv2.addWeighted(grey, gain, grey, 0, model_mean - gain * mean)

    def _detail_weights(self, grey: Any) -> Any:
        cv2 = self._cv2
        detail = cv2.blur(cv2.absdiff(grey, cv2.blur(grey, (9, 9))), (9, 9))
        return np.minimum(detail, _FULL_WEIGHT_DETAIL).astype(np.float32)

    def _mean_length(self, flow: Any, weights: Any) -> float:
        lengths = self._cv2.magnitude(*self._cv2.split(flow))
        return float((lengths * weights).sum() / max(weights.sum(), 1))


def movement_of(frames: Pixels, fps: float) -> Movement | None:
    """Measure RGB frames [T, H, W, 3]. A single frame has no movement."""
    tracker = MovementTracker(fps)
    for frame in frames:
        tracker.add(frame)
    return tracker.result()
