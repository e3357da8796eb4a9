"""Measuring a video's frames as they are decoded. It holds only the last few, and some dozen bytes of each other."""

import math
from collections import deque
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import cv2
import numpy as np

from fastvideo_core.curation.bars import UNKNOWN, Bars, picture_edges, with_their_text
from fastvideo_core.curation.continuity import Changes, Continuity
from fastvideo_core.curation.scan import (
    FRAME,
    LAGS,
    MINIATURE_SIDE,
    SAMPLE,
    SAMPLE_SIDE,
    SAMPLES_PER_SECOND,
    Scan,
    Scorer,
    checked_scores,
)
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.media.decoder import THUMBNAIL_SIDE, Decoders, ScannedFrame
from fastvideo_core.media.frames import Pixels
from fastvideo_core.media.probe import Crop

_SLOWEST = 20  # seconds of decoding for one of video, past which a decoder is taken to hang
_BLACK = 24  # the mean luma of a row or a column
_NOISE_IN_BARS = 12
_SAMPLES_FOR_BARS = 10 * SAMPLES_PER_SECOND
_FLOW_SIDE = 128
_CLOSE_UP_SIDE = 96
_NEARLY_STILL = 2  # in pixels of a sample
_PICTURE_SIDE = 176
_SCORED_AT_ONCE = 16
_COARSE = (32, 32)
_MINIATURE = (MINIATURE_SIDE, MINIATURE_SIDE)


class PictureFiles(NamedTuple):
    """Where a scan writes what is too large to be read at every run."""

    previews: IO[bytes]  # a JPEG of each sample
    miniatures: IO[bytes]  # of each frame


def scan_video(
    decoders: Decoders, file: File, pictures: PictureFiles | None, scorers: Mapping[str, Scorer]
) -> tuple[Scan, dict[str, list[float]]]:
    """Also return each scorer's scores. Without files for the `pictures`, only what finds cuts is measured."""
    scanner, probe, damage = _Scanner(pictures, scorers), None, None
    try:
        probe = decoders.probe(file)
        decoders.scan(file, SAMPLES_PER_SECOND if pictures else 0, scanner.take, _SLOWEST * probe.duration)
    except RejectedError as error:
        damage = error.rejection
    frames, samples = scanner.finish()
    return Scan(probe, frames, samples, scanner.end, damage), scanner.scores


class _Scanner:
    def __init__(self, pictures: PictureFiles | None, scorers: Mapping[str, Scorer]) -> None:
        self._pictures, self._scorers = pictures, scorers
        cv2.setNumThreads(1)  # on such small pictures its other threads only spin, on the decoder's cores
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._close_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._begin()

    def _begin(self) -> None:
        self._frames, self._samples, self.end = bytearray(), bytearray(), 0.0
        self.scores: dict[str, list[float]] = {name: [] for name in self._scorers}
        self._recent, self._bars = deque[Any](maxlen=2 * LAGS[-1] + 1), deque[Bars](maxlen=_SAMPLES_FOR_BARS)
        self._histogram: Any = None
        self._sampled: Pixels | None = None
        self._inside, self._unscored = (slice(None), slice(None)), list[Pixels]()
        self._continuity = Continuity()
        self._edges: list[Bars] = []  # of each sample
        self._last_edges = Bars()
        self._thumbnail_bars: list[Any] = []  # what lies beyond those edges
        for file in self._pictures or ():
            file.seek(0)
            file.truncate()

    def take(self, frame: ScannedFrame) -> None:
        if frame.number == 0:
            self._begin()
        if frame.shape and frame.pixels:
            self._sample(frame.number, np.frombuffer(frame.pixels, np.uint8).reshape(frame.shape))
        thumbnail = np.frombuffer(frame.thumbnail, np.uint8).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
        whole_grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
        thumbnail, grey = _without_text(thumbnail, whole_grey, self._thumbnail_bars)
        frame_hash = 0
        if self._pictures:
            frame_hash = _hash(grey[self._inside])
            self._pictures.miniatures.write(_resized_to(grey[self._inside], _MINIATURE).tobytes())
        record = np.array((frame.start, *self._measures(thumbnail, grey), frame_hash, False, False), FRAME)
        self._frames += record.tobytes()
        changes = Changes(float(record["change"]), 1 - float(record["likeness"]), float(record["colour_change"]))
        self._continuity.take(frame.number, frame.start, whole_grey, changes)
        self.end = frame.end

    def finish(self) -> tuple[Any, Any]:
        """Return the records of the frames and of the samples, with what only later frames could tell."""
        self._score()
        frames = np.frombuffer(self._frames, FRAME)
        self._continuity.finish(len(frames), self.end)
        for passing in self._continuity.passing:
            frames["is_passing"][passing] = True
        for wipe in self._continuity.wipes:
            frames["is_wipe"][wipe] = True
        samples = np.frombuffer(self._samples, SAMPLE)
        samples["bars"] = with_their_text(samples["bars"], np.array(self._edges, int).reshape(-1, 4))
        return frames, samples

    def _measures(self, thumbnail: Pixels, grey: Any) -> tuple[Any, ...]:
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
        return *own, span, off_blend, span_likeness

    def _ago(self, frames: int) -> Any:
        return self._recent[max(0, len(self._recent) - 1 - frames)]

    def _sample(self, number: int, pixels: Pixels) -> None:
        grey, (height, width) = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), pixels.shape[:2]
        bars = _bars_of(grey)
        edges = _edges_of(grey, bars) if bars else Bars(*[UNKNOWN] * 4)
        self._edges.append(edges)
        if bars:
            self._last_edges = Bars(*np.where(np.equal(edges, UNKNOWN), self._last_edges, edges).tolist())
            self._bars.append(Bars(*map(max, bars, self._last_edges)))
            self._thumbnail_bars = _thumbnail_bars(self._last_edges.picture(width, height), width, height)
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
        self._pictures.previews.write(cv2.imencode(".jpg", picture[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 60))[1].data)
        measures = number, bars or (-1,) * 4, motion, brightness, sharpness, self._pictures.previews.tell()
        self._samples += np.array(measures, SAMPLE).tobytes()
        if self._scorers:
            self._queue(_resized(pixels[_slices(crop, 1, 1)], scale).copy())

    def _motion(self, before: Any, after: Any) -> float:
        """Return how far the fastest hundredth of the picture has moved, in pixels of a sample.

        A small figure before a still background is less than that, so in such a picture it is measured by itself.
        """
        aspect = min(4, max(1 / 4, after.shape[1] / after.shape[0]))
        shape = (_FLOW_SIDE, round(_FLOW_SIDE * aspect)) if aspect > 1 else (round(_FLOW_SIDE / aspect), _FLOW_SIDE)
        whole = _fastest(self._flow, cv2.resize(before, shape[::-1]), cv2.resize(after, shape[::-1]))
        motion = whole * SAMPLE_SIDE / _FLOW_SIDE
        if motion >= _NEARLY_STILL or not (part := _changing_part(before, after)):
            return motion
        close_ups = (cv2.resize(each[part], (_CLOSE_UP_SIDE, _CLOSE_UP_SIDE)) for each in (before, after))
        enlargement = _CLOSE_UP_SIDE / after[part].shape[0]
        own = _fastest(self._close_flow, *close_ups) / enlargement * SAMPLE_SIDE / min(after.shape)
        return max(motion, min(own, _NEARLY_STILL))

    def _queue(self, pixels: Pixels) -> None:
        if len(self._unscored) == _SCORED_AT_ONCE or any(each.shape != pixels.shape for each in self._unscored[:1]):
            self._score()
        self._unscored.append(pixels)

    def _score(self) -> None:
        for name, scorer in self._scorers.items() if self._unscored else ():
            self.scores[name] += checked_scores(name, scorer, np.stack(self._unscored))
        self._unscored.clear()


def _bars_of(grey: Pixels) -> Bars | None:
    """Measure one frame [H, W]. A black one has none."""
    rows, columns = (cv2.reduce(grey, axis, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel() > _BLACK for axis in (1, 0))
    if not rows.any() or not columns.any():
        return None
    return Bars(*(int(np.argmax(lit)) for lit in (rows, rows[::-1], columns, columns[::-1])))


def _edges_of(grey: Pixels, bars: Bars) -> Bars:
    if not any(bars):
        return bars
    darkest_border = min(line.mean() for line in (grey[0], grey[-1], grey[:, 0], grey[:, -1]))
    lit = cv2.threshold(grey, min(_BLACK, darkest_border + _NOISE_IN_BARS), 1, cv2.THRESH_BINARY)[1]
    rows, columns = (cv2.reduce(lit, axis, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel() for axis in (1, 0))
    return picture_edges(bars, rows, columns)


def _thumbnail_bars(picture: Crop | None, width: int, height: int) -> list[Any]:
    """Index the parts of a thumbnail that lie wholly outside the picture."""
    if not picture:
        return []
    margin = 1  # scaling spreads the picture this far
    top = max(0, picture.y * THUMBNAIL_SIDE // height - margin)
    bottom = math.ceil((picture.y + picture.height) * THUMBNAIL_SIDE / height) + margin
    left = max(0, picture.x * THUMBNAIL_SIDE // width - margin)
    right = math.ceil((picture.x + picture.width) * THUMBNAIL_SIDE / width) + margin
    return [np.s_[:top], np.s_[bottom:], np.s_[:, :left], np.s_[:, right:]]


def _without_text(thumbnail: Pixels, grey: Any, bars: list[Any]) -> tuple[Pixels, Any]:
    """Blacken what is written in the bars, or a black frame with a subtitle would pass for a picture."""
    for bar in bars:
        levels = grey[bar]
        if not levels.size or levels.max() <= _BLACK:
            continue
        black = np.partition(levels.ravel(), levels.size // 4)[levels.size // 4]
        if black <= _BLACK:  # else a picture has filled it since the last sample
            thumbnail = thumbnail.copy()
            thumbnail[bar] = black
            grey = grey.copy()
            grey[bar] = black
    return thumbnail, grey


def _fastest(optical_flow: Any, before: Any, after: Any) -> float:
    """Return the 99th percentile of the flow, in pixels."""
    flow = optical_flow.calc(before, after, None)
    lengths = np.hypot(flow[::2, ::2, 0], flow[::2, ::2, 1]).ravel()
    at = len(lengths) * 99 // 100
    return float(np.partition(lengths, at)[at])


def _changing_part(before: Any, after: Any) -> tuple[slice, slice] | None:
    """Return a small square around the greatest change, unless noise explains that."""
    side = min(after.shape) // 10
    if side < 4:
        return None
    change = cv2.blur(cv2.absdiff(before, after), (side // 3, side // 3))
    _, greatest, _, (x, y) = cv2.minMaxLoc(change)
    if greatest < 3 * cv2.mean(change)[0] + 3:
        return None
    top = min(max(0, y - side // 2), after.shape[0] - side)
    left = min(max(0, x - side // 2), after.shape[1] - side)
    return slice(top, top + side), slice(left, left + side)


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
