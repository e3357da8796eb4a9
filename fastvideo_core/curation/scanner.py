"""Measuring a video's frames as they are decoded. It holds only the last few, and some dozen bytes of each other."""

from collections import deque
from collections.abc import Mapping
from typing import IO, Any

import cv2
import numpy as np

from fastvideo_core.curation.bars import Bars
from fastvideo_core.curation.scan import FRAME, LAGS, SAMPLE, SAMPLE_SIDE, SAMPLES_PER_SECOND, Scan
from fastvideo_core.curation.scorer import Scorer, checked_scores
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.media.decoder import THUMBNAIL_SIDE, Decoders, ScannedFrame
from fastvideo_core.media.frames import Pixels
from fastvideo_core.media.probe import Crop

_SLOWEST = 20  # seconds of decoding for one of video, past which a decoder is taken to hang
_BLACK = 24  # the mean luma of a row or a column
_SAMPLES_FOR_BARS = 10 * SAMPLES_PER_SECOND
_FLOW_SIDE = 128
_PICTURE_SIDE = 176
_SCORED_AT_ONCE = 16
_COARSE = (32, 32)


def scan_video(
    decoders: Decoders, file: File, pictures: IO[bytes] | None, scorers: Mapping[str, Scorer]
) -> tuple[Scan, dict[str, list[float]]]:
    """Also return each scorer's scores. Without a file for the samples' `pictures`, only the frames are measured."""
    scanner, probe, damage = _Scanner(pictures, scorers), None, None
    try:
        probe = decoders.probe(file)
        decoders.scan(file, SAMPLES_PER_SECOND if pictures else 0, scanner.take, _SLOWEST * probe.duration)
    except RejectedError as error:
        damage = error.rejection
    scanner.score()
    frames, samples = np.frombuffer(scanner.frames, FRAME), np.frombuffer(scanner.samples, SAMPLE)
    return Scan(probe, frames, samples, scanner.end, damage), scanner.scores


class _Scanner:
    def __init__(self, pictures: IO[bytes] | None, scorers: Mapping[str, Scorer]) -> None:
        self._pictures, self._scorers = pictures, scorers
        cv2.setNumThreads(1)  # on such small pictures its other threads only spin, on the decoder's cores
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._begin()

    def _begin(self) -> None:
        self.frames, self.samples, self.end = bytearray(), bytearray(), 0.0
        self.scores: dict[str, list[float]] = {name: [] for name in self._scorers}
        self._recent, self._bars = deque[Any](maxlen=2 * LAGS[-1] + 1), deque[Bars](maxlen=_SAMPLES_FOR_BARS)
        self._histogram: Any = None
        self._sampled: Pixels | None = None
        self._inside, self._unscored = (slice(None), slice(None)), list[Pixels]()
        if self._pictures:
            self._pictures.seek(0)
            self._pictures.truncate()

    def take(self, frame: ScannedFrame) -> None:
        if frame.number == 0:
            self._begin()
        if frame.shape and frame.pixels:
            self._sample(frame.number, np.frombuffer(frame.pixels, np.uint8).reshape(frame.shape))
        thumbnail = np.frombuffer(frame.thumbnail, np.uint8).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
        self.frames += np.array((frame.start, *self._measures(thumbnail)), FRAME).tobytes()
        self.end = frame.end

    def _measures(self, thumbnail: Pixels) -> tuple[Any, ...]:
        grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
        luma, contrast = (each.item() for each in cv2.meanStdDev(grey))
        coarse = cv2.resize(thumbnail, _COARSE, interpolation=cv2.INTER_AREA).astype(np.float32).ravel()
        coarse -= (mean := coarse.mean())
        self._recent.append(now := (coarse, float(mean), float(coarse @ coarse) + len(coarse)))
        histogram = cv2.calcHist([thumbnail], [0, 1, 2], None, [8] * 3, [0, 256] * 3)
        before = histogram if self._histogram is None else self._histogram
        colour_change, self._histogram = cv2.compareHist(before, histogram, cv2.HISTCMP_BHATTACHARYYA), histogram
        change, likeness, _ = _compared(self._ago(1), now, now)
        spans = [_compared(self._ago(2 * lag), self._ago(lag), now) for lag in LAGS]
        span, span_likeness, off_blend = zip(*spans, strict=True)
        own = luma, grey.max(), contrast, change, colour_change, likeness
        return *own, span, off_blend, span_likeness, _hash(grey[self._inside]) if self._pictures else 0

    def _ago(self, frames: int) -> Any:
        return self._recent[max(0, len(self._recent) - 1 - frames)]

    def _sample(self, number: int, pixels: Pixels) -> None:
        grey, (height, width) = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), pixels.shape[:2]
        if bars := _bars_of(grey):
            self._bars.append(bars)
        crop = Bars(*map(min, zip(*self._bars, strict=True))).picture(width, height) or Crop(0, 0, width, height)
        self._inside = _slices(crop, THUMBNAIL_SIDE / width, THUMBNAIL_SIDE / height)
        scale = min(1, SAMPLE_SIDE / min(crop[2:]), 4 * SAMPLE_SIDE / max(crop[2:]))
        small = _resized(grey, scale)
        inside = _slices(crop, small.shape[1] / width, small.shape[0] / height)
        before, self._sampled = self._sampled, small
        is_comparable = before is not None
        motion = self._motion(_resized_to(before, small.shape)[inside], small[inside]) if is_comparable else np.nan
        sharpness = cv2.meanStdDev(cv2.Laplacian(small[inside], cv2.CV_16S))[1].item() ** 2
        brightness = _percentile(small[inside], 0.99)
        picture = _picture(pixels)
        assert self._pictures is not None
        self._pictures.write(cv2.imencode(".jpg", picture[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 60))[1].data)
        measures = number, bars or (-1,) * 4, motion, brightness, sharpness, self._pictures.tell()
        self.samples += np.array(measures, SAMPLE).tobytes()
        if self._scorers:
            self._queue(_resized(pixels[_slices(crop, 1, 1)], scale).copy())

    def _motion(self, before: Any, after: Any) -> float:
        """Return how far the fastest hundredth of the picture has moved, in pixels of a sample."""
        aspect = min(4, max(1 / 4, after.shape[1] / after.shape[0]))
        shape = (_FLOW_SIDE, round(_FLOW_SIDE * aspect)) if aspect > 1 else (round(_FLOW_SIDE / aspect), _FLOW_SIDE)
        flow: Any = self._flow.calc(cv2.resize(before, shape[::-1]), cv2.resize(after, shape[::-1]), None)
        lengths = np.hypot(flow[::2, ::2, 0], flow[::2, ::2, 1]).ravel()
        return float(np.partition(lengths, at := len(lengths) * 99 // 100)[at]) * SAMPLE_SIDE / _FLOW_SIDE

    def _queue(self, pixels: Pixels) -> None:
        if len(self._unscored) == _SCORED_AT_ONCE or any(each.shape != pixels.shape for each in self._unscored[:1]):
            self.score()
        self._unscored.append(pixels)

    def score(self) -> None:
        for name, scorer in self._scorers.items() if self._unscored else ():
            self.scores[name] += checked_scores(name, scorer, np.stack(self._unscored))
        self._unscored.clear()


def _bars_of(grey: Pixels) -> Bars | None:
    """Measure one frame [H, W]. A black one has none."""
    rows, columns = (cv2.reduce(grey, axis, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel() > _BLACK for axis in (1, 0))
    if not rows.any() or not columns.any():
        return None
    return Bars(*(int(np.argmax(lit)) for lit in (rows, rows[::-1], columns, columns[::-1])))


def _compared(first: Any, middle: Any, last: Any) -> tuple[float, float, float]:
    """Return the difference and correlation of two frames, and how far a third is from the nearest mix of them."""
    (a, mean_a, aa), (m, mean_m, mm), (b, mean_b, bb) = first, middle, last
    count, ab = len(a), float(a @ b) + len(a)
    am, bm = float(a @ m) + count, float(b @ m) + count
    whole = aa + bb - 2 * ab + count * (mean_b - mean_a) ** 2
    part = aa + mm - 2 * am + count * (mean_m - mean_a) ** 2
    along = aa - ab - am + bm + count * (mean_b - mean_a) * (mean_m - mean_a)
    share = min(0.75, max(0.25, along / whole)) if whole > 0 else 0.5
    off = part - 2 * share * along + share**2 * whole
    return (max(0, whole) / count) ** 0.5, ab / (aa * bb) ** 0.5, (max(0, off) / count) ** 0.5


def _hash(grey: Any) -> int:
    """Return the perceptual hash: which of the 64 lowest frequencies lie above their median."""
    lowest = cv2.dct(_resized_to(grey, _COARSE).astype(np.float32))[:8, :8].ravel()
    return int.from_bytes(np.packbits(lowest > np.partition(lowest, 31)[31]).tobytes())


def _picture(pixels: Pixels) -> Any:
    """Shrink a frame for previews. Averaging is quick only by whole factors, so it comes last, and by two."""
    scale = min(1, _PICTURE_SIDE / max(pixels.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return _resized_to(cv2.resize(pixels, (2 * width, 2 * height)), (height, width))


def _percentile(grey: Any, share: float) -> int:
    counts = cv2.calcHist([grey], [0], None, [256], [0, 256]).ravel().cumsum()
    return int(np.searchsorted(counts, share * counts[-1]))


def _slices(crop: Crop, across: float, down: float) -> tuple[slice, slice]:
    top, left = round(crop.y * down), round(crop.x * across)
    return slice(top, top + max(1, round(crop.height * down))), slice(left, left + max(1, round(crop.width * across)))


def _resized(pixels: Any, scale: float) -> Any:
    return _resized_to(pixels, [max(1, round(side * min(1, scale))) for side in pixels.shape[:2]])


def _resized_to(pixels: Any, shape: Any) -> Any:
    return pixels if pixels.shape[:2] == tuple(shape) else cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)
