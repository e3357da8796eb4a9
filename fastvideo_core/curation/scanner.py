"""Measures a video's frames as they are decoded, to produce its scan. Only the last few frames stay in memory, with a
few dozen bytes of measurements for each earlier frame.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import cv2
import numpy as np

from fastvideo_core.curation.bars import UNKNOWN, Bars, extend_bars_over_text, find_edge
from fastvideo_core.curation.continuity import ContinuityTracker, FrameDifference
from fastvideo_core.curation.scan import (
    BLEND_LAGS,
    FRAME,
    MINIATURE_SIDE,
    SAMPLE,
    SAMPLE_SIDE,
    SAMPLES_PER_SECOND,
    Scan,
    Scorer,
)
from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.media.decoder import THUMBNAIL_SIDE, Decoders, ScannedFrame
from fastvideo_core.media.frames import Pixels
from fastvideo_core.media.probe import Crop

_MAX_DECODE_RATIO = 20  # a decoder is taken to hang past this many seconds for each second of video
_BLACK = 24  # a row or column is black up to this mean luma
_NOISE_IN_BARS = 12
_SAMPLES_FOR_BARS = 10 * SAMPLES_PER_SECOND
_FLOW_SIDE = 128
_CLOSE_UP_SIDE = 96
_NEARLY_STILL = 2  # motion, in pixels of a frame that is scaled to SAMPLE_SIDE
_PREVIEW_SIDE = 176
_SCORER_BATCH_SIZE = 16
_COARSE = (32, 32)
_MINIATURE = (MINIATURE_SIDE, MINIATURE_SIDE)


class PictureFiles(NamedTuple):
    """The files for a scan's images. They are kept apart from the scan, being too large to read on every run."""

    previews: IO[bytes]  # a JPEG of each sample
    miniatures: IO[bytes]  # a tiny grey copy of each frame


def scan_video(
    decoders: Decoders, file: File, pictures: PictureFiles | None, scorers: Mapping[str, Scorer]
) -> tuple[Scan, dict[str, list[float]]]:
    """Return a video's scan and each scorer's scores. Without `pictures`, only what finds cuts is measured."""
    scanner = _Scanner(pictures, scorers)
    probe = None
    damage = None
    try:
        probe = decoders.probe(file)
        sample_rate = SAMPLES_PER_SECOND if pictures else 0
        decoders.scan(file, sample_rate, scanner.add_frame, _MAX_DECODE_RATIO * probe.duration)
    except RejectedError as error:
        damage = error.rejection
    frames, samples = scanner.finish()
    return Scan(probe, frames, samples, scanner.end, damage), scanner.scores


class _Scanner:
    """Accumulates one video's `FRAME` and `SAMPLE` records. A frame numbered 0 discards the records so far."""

    def __init__(self, pictures: PictureFiles | None, scorers: Mapping[str, Scorer]) -> None:
        self._pictures = pictures
        self._scorers = scorers
        cv2.setNumThreads(1)  # on such small pictures its other threads only spin, on the decoder's cores
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._close_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._reset()

    def _reset(self) -> None:
        self._frames = bytearray()
        self._samples = bytearray()
        self.end = 0.0
        self.scores: dict[str, list[float]] = {name: [] for name in self._scorers}
        self._recent = deque[Any](maxlen=2 * BLEND_LAGS[-1] + 1)
        self._bars = deque[Bars](maxlen=_SAMPLES_FOR_BARS)
        self._previous_histogram: Any = None
        self._previous_sample: Pixels | None = None
        self._picture_region = (slice(None), slice(None))  # the part of a thumbnail between the bars
        self._unscored = list[Pixels]()
        self._continuity = ContinuityTracker()
        self._edges: list[Bars] = []  # the picture's edges in each sample
        self._last_edges = Bars()
        self._thumbnail_bars: list[Any] = []  # indexes of the thumbnail's regions outside `_last_edges`
        for file in self._pictures or ():
            file.seek(0)
            file.truncate()

    def add_frame(self, frame: ScannedFrame) -> None:
        if frame.number == 0:
            self._reset()
        if frame.shape and frame.pixels:
            self._measure_sample(frame.number, np.frombuffer(frame.pixels, np.uint8).reshape(frame.shape))
        thumbnail = np.frombuffer(frame.thumbnail, np.uint8).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
        whole_grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY)
        thumbnail, grey = _without_text(thumbnail, whole_grey, self._thumbnail_bars)
        frame_hash = 0
        if self._pictures:
            frame_hash = _perceptual_hash(grey[self._picture_region])
            self._pictures.miniatures.write(_resize(grey[self._picture_region], _MINIATURE).tobytes())
        is_passing = is_wipe = False  # `finish` sets these
        record = np.array((frame.start, *self._measure_frame(thumbnail, grey), frame_hash, is_passing, is_wipe), FRAME)
        self._frames += record.tobytes()
        layout_change = 1 - float(record["likeness"])
        changes = FrameDifference(float(record["change"]), layout_change, float(record["colour_change"]))
        self._continuity.add_frame(frame.number, frame.start, whole_grey, changes)
        self.end = frame.end

    def finish(self) -> tuple[Any, Any]:
        """Return the frames' and the samples' records, after filling in the fields that depend on later frames."""
        self._run_scorers()
        frames = np.frombuffer(self._frames, FRAME)
        self._continuity.finish(len(frames), self.end)
        for passing in self._continuity.passing:
            frames["is_passing"][passing] = True
        for wipe in self._continuity.wipes:
            frames["is_wipe"][wipe] = True
        samples = np.frombuffer(self._samples, SAMPLE)
        samples["bars"] = extend_bars_over_text(samples["bars"], np.array(self._edges, int).reshape(-1, 4))
        return frames, samples

    def _measure_frame(self, thumbnail: Pixels, grey: Any) -> tuple[Any, ...]:
        """Return the fields of `FRAME` from `luma` to `span_likeness`."""
        luma, contrast = (value.item() for value in cv2.meanStdDev(grey))
        coarse = cv2.resize(thumbnail, _COARSE, interpolation=cv2.INTER_AREA).astype(np.float32).ravel()
        mean = coarse.mean()
        coarse -= mean
        current = (coarse, float(mean), float(coarse @ coarse) + len(coarse))
        self._recent.append(current)
        histogram = cv2.calcHist([thumbnail], [0, 1, 2], None, [8] * 3, [0, 256] * 3)
        previous = histogram if self._previous_histogram is None else self._previous_histogram
        colour_change = cv2.compareHist(previous, histogram, cv2.HISTCMP_BHATTACHARYYA)
        self._previous_histogram = histogram
        change, likeness, _ = _compare_frames(self._frame_before(1), current, current)
        spans = [_compare_frames(self._frame_before(2 * lag), self._frame_before(lag), current) for lag in BLEND_LAGS]
        span, span_likeness, off_blend = zip(*spans, strict=True)
        return luma, grey.max(), contrast, change, colour_change, likeness, span, off_blend, span_likeness

    def _frame_before(self, frames: int) -> Any:
        return self._recent[max(0, len(self._recent) - 1 - frames)]

    def _measure_sample(self, number: int, pixels: Pixels) -> None:
        """Record a sampled frame's bars, motion, brightness and sharpness, store its preview, and queue it to score."""
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        height, width = grey.shape
        bars = _find_black_bars(grey)
        edges = _find_edges(grey, bars) if bars else Bars(*[UNKNOWN] * 4)
        self._edges.append(edges)
        if bars:
            self._last_edges = Bars(*np.where(np.equal(edges, UNKNOWN), self._last_edges, edges).tolist())
            self._bars.append(Bars(*map(max, bars, self._last_edges)))
            self._thumbnail_bars = _bar_regions(self._last_edges.picture(width, height), width, height)
        # On each side, crop the narrowest bar of the recent samples.
        crop = Bars(*map(min, zip(*self._bars, strict=True))).picture(width, height) or Crop(0, 0, width, height)
        self._picture_region = _slices(crop, THUMBNAIL_SIDE / width, THUMBNAIL_SIDE / height)
        scale = min(1, SAMPLE_SIDE / min(crop[2:]), 4 * SAMPLE_SIDE / max(crop[2:]))
        small = _shrink(grey, scale)
        inside = _slices(crop, small.shape[1] / width, small.shape[0] / height)
        motion = np.nan
        if self._previous_sample is not None:
            motion = self._motion(_resize(self._previous_sample, small.shape)[inside], small[inside])
        self._previous_sample = small
        sharpness = cv2.meanStdDev(cv2.Laplacian(small[inside], cv2.CV_16S))[1].item() ** 2
        counts = cv2.calcHist([small[inside]], [0], None, [256], [0, 256]).ravel().cumsum()
        brightness = int(np.searchsorted(counts, 0.99 * counts[-1]))  # the 99th percentile
        jpeg = cv2.imencode(".jpg", _preview_picture(pixels)[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 60))[1]
        assert self._pictures is not None
        self._pictures.previews.write(jpeg.data)
        measures = number, bars or (-1,) * 4, motion, brightness, sharpness, self._pictures.previews.tell()
        self._samples += np.array(measures, SAMPLE).tobytes()
        if self._scorers:
            cropped = _shrink(pixels[_slices(crop, 1, 1)], scale).copy()
            has_other_shape = self._unscored and self._unscored[0].shape != cropped.shape
            if has_other_shape or len(self._unscored) == _SCORER_BATCH_SIZE:
                self._run_scorers()
            self._unscored.append(cropped)

    def _motion(self, before: Any, after: Any) -> float:
        """Return how far the fastest hundredth of the picture has moved, in pixels of a sample.

        A small figure may cover less than a hundredth. So in a nearly still picture, a close-up is measured too.
        """
        aspect = min(4, max(1 / 4, after.shape[1] / after.shape[0]))
        shape = (_FLOW_SIDE, round(_FLOW_SIDE * aspect)) if aspect > 1 else (round(_FLOW_SIDE / aspect), _FLOW_SIDE)
        whole = _fastest_flow(self._flow, cv2.resize(before, shape[::-1]), cv2.resize(after, shape[::-1]))
        motion = whole * SAMPLE_SIDE / _FLOW_SIDE
        region = None if motion >= _NEARLY_STILL else _changing_region(before, after)
        if not region:
            return motion
        close_ups = (cv2.resize(image[region], (_CLOSE_UP_SIDE, _CLOSE_UP_SIDE)) for image in (before, after))
        enlargement = _CLOSE_UP_SIDE / after[region].shape[0]
        local_motion = _fastest_flow(self._close_flow, *close_ups) / enlargement * SAMPLE_SIDE / min(after.shape)
        return max(motion, min(local_motion, _NEARLY_STILL))

    def _run_scorers(self) -> None:
        """Score the queued frames, and check that each scorer gave one finite number for each."""
        if not self._unscored:
            return
        remedy = "Fix it, or leave it out."
        for name, scorer in self._scorers.items():
            frames = np.stack(self._unscored)
            try:
                scores = [float(score) for score in scorer.score(frames)]
            except Exception as error:
                raise WorkError(f"The scorer '{name}' failed ({describe_error(error)}). {remedy}") from error
            if len(scores) != len(frames) or not all(map(math.isfinite, scores)):
                raise WorkError(f"The scorer '{name}' must give one finite number for each frame. {remedy}")
            self.scores[name] += scores
        self._unscored.clear()


def _find_black_bars(grey: Pixels) -> Bars | None:
    """Measure the black bars of one [H, W] frame. Return None for a frame that is black throughout."""
    rows, columns = (cv2.reduce(grey, axis, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel() > _BLACK for axis in (1, 0))
    if not rows.any() or not columns.any():
        return None
    return Bars(*(int(np.argmax(lit)) for lit in (rows, rows[::-1], columns, columns[::-1])))


def _find_edges(grey: Pixels, bars: Bars) -> Bars:
    """Find the straight edges of a frame's picture, past any text in its bars. A dark one may leave some `UNKNOWN`."""
    if not any(bars):
        return bars
    darkest_border = min(line.mean() for line in (grey[0], grey[-1], grey[:, 0], grey[:, -1]))
    lit = cv2.threshold(grey, min(_BLACK, darkest_border + _NOISE_IN_BARS), 1, cv2.THRESH_BINARY)[1]
    rows, columns = (cv2.reduce(lit, axis, cv2.REDUCE_AVG, dtype=cv2.CV_32F).ravel() for axis in (1, 0))
    return Bars(*map(find_edge, bars, (rows, rows[::-1], columns, columns[::-1])))


def _bar_regions(picture: Crop | None, width: int, height: int) -> list[Any]:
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


def _fastest_flow(optical_flow: Any, before: Any, after: Any) -> float:
    """Return the 99th percentile of the flow, in pixels."""
    flow = optical_flow.calc(before, after, None)
    lengths = np.hypot(flow[::2, ::2, 0], flow[::2, ::2, 1]).ravel()
    rank = len(lengths) * 99 // 100
    return float(np.partition(lengths, rank)[rank])


def _changing_region(before: Any, after: Any) -> tuple[slice, slice] | None:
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


def _compare_frames(first: Any, middle: Any, last: Any) -> tuple[float, float, float]:
    """Return the RMS difference and correlation of `first` and `last`, and `middle`'s distance from a mix of the two.

    Each frame is (centred pixels, mean, squared norm). Below, `ab` is the dot product of `a` and `b`, plus 1 for each
    pixel so that no norm is zero.
    """
    a, mean_a, aa = first
    m, mean_m, mm = middle
    b, mean_b, bb = last
    count = len(a)
    ab = float(a @ b) + count
    am = float(a @ m) + count
    bm = float(b @ m) + count
    first_to_last = aa + bb - 2 * ab + count * (mean_b - mean_a) ** 2
    first_to_middle = aa + mm - 2 * am + count * (mean_m - mean_a) ** 2
    projection = aa - ab - am + bm + count * (mean_b - mean_a) * (mean_m - mean_a)
    mix = min(0.75, max(0.25, projection / first_to_last)) if first_to_last > 0 else 0.5
    residual = first_to_middle - 2 * mix * projection + mix**2 * first_to_last
    return (max(0, first_to_last) / count) ** 0.5, ab / (aa * bb) ** 0.5, (max(0, residual) / count) ** 0.5


def _perceptual_hash(grey: Any) -> int:
    """Return the perceptual hash: which of the 64 lowest frequencies lie above their median."""
    lowest = cv2.dct(_resize(grey, _COARSE).astype(np.float32))[:8, :8].ravel()
    return int.from_bytes(np.packbits(lowest > np.partition(lowest, 31)[31]).tobytes())


def _preview_picture(pixels: Pixels) -> Any:
    """Shrink a frame for previews. Area averaging is fast only for whole factors, so first resize to twice the size."""
    scale = min(1, _PREVIEW_SIDE / max(pixels.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return _resize(cv2.resize(pixels, (2 * width, 2 * height)), (height, width))


def _slices(crop: Crop, across: float, down: float) -> tuple[slice, slice]:
    """Return the rows and columns of a crop, in an image that is scaled by these factors."""
    top = round(crop.y * down)
    left = round(crop.x * across)
    return slice(top, top + max(1, round(crop.height * down))), slice(left, left + max(1, round(crop.width * across)))


def _shrink(pixels: Any, scale: float) -> Any:
    return _resize(pixels, [max(1, round(side * scale)) for side in pixels.shape[:2]])


def _resize(pixels: Any, shape: Any) -> Any:
    return pixels if pixels.shape[:2] == tuple(shape) else cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)
