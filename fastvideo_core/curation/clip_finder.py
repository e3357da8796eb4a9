"""Lists the input's videos, and turns their scans into clips with crops, scores and drop reasons, without decoding."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from fastvideo_core.curation.bars import Bars, common_bars
from fastvideo_core.curation.clip import FAILED, CuratedClip, TimeRange
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.scan import SCORERS, Scan
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.shots import find_shots
from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import Entry, Unused, UnusedFiles
from fastvideo_core.inputs.file_lookup import FileAddresses
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.masks import with_stray_masks_unused
from fastvideo_core.inputs.samples.windows import clip_region
from fastvideo_core.inputs.tables.table import CURATED_DIGEST
from fastvideo_core.media.probe import Crop, Probe

_SHARE_WITH_BARS = 0.9  # of a video's sampled frames. Below 1, so that a full-frame logo does not prevent the crop
_WEIGHT_OF_BITRATE = 0.05  # in a clip's quality: it decides only between copies of nearly the same size and length
_DROP_REASONS = {"brightness": "dark", "motion": "static", "sharpness": "blurry"}


@dataclass(frozen=True, slots=True)
class SourceVideo:
    """A video, a photo or a folder of frames in the input. It has either a `file` or a `problem`."""

    address: str  # as the table names it
    entries: Sequence[Entry]
    file: File | None
    problem: Rejection | Failure | None = None


def _list_videos(settings: CurationSettings) -> tuple[list[SourceVideo], UnusedFiles]:
    """Read the input, and group what it lists by video. Also return the files that are not used."""
    file_info = FileInfoCache(settings.cache, decode_timeout=settings.decode_timeout, retries=settings.retries)
    entries = with_stray_masks_unused(read_entries(settings, settings.cache), file_info)
    addresses = FileAddresses(settings.cache)
    if prompt := next((entry for entry in entries if entry.is_prompt), None):
        raise RequestError(
            f"{prompt.file_name} lists prompts without videos, so there is nothing to curate. Name a table's path "
            "column with --path-column, or give the folder of the videos."
        )
    by_address = defaultdict[str, list[Entry]](list)
    for entry in entries:
        if not entry.is_unused:
            by_address[addresses.of(entry.file) if entry.file else entry.file_name].append(entry)
    if not by_address:
        raise RequestError("The input holds no video or picture. Check --input, and --splits.")
    videos = [_source_video(address, by_address[address]) for address in sorted(by_address)]
    return videos, UnusedFiles.of(entry for entry in entries if entry.is_unused)


def _source_video(address: str, entries: Sequence[Entry]) -> SourceVideo:
    shown = storable(redact_url(address))
    if shown != address or address != address.strip():
        detail = "A table cannot hold its name, or its URL has a query or a password. Rename it, or download it."
        return SourceVideo(shown.strip(), entries, None, Rejection(Reason.UNSUPPORTED, detail))
    file = entries[0].file
    problem = entries[0].problem
    return SourceVideo(address, entries, file, None if file or isinstance(problem, Unused) else problem)


@dataclass(eq=False)
class ScannedVideo:
    """Makes the clips of one video from its scan."""

    _video: SourceVideo
    _file: File
    _digest: str
    _scan: Scan
    _scores: Mapping[str, Any]  # each scorer's scores for the scan's samples
    _settings: CurationSettings

    @cached_property
    def _is_video(self) -> bool:
        """Whether the file is a video, as opposed to a photo or a folder of frames."""
        return bool(self._scan.probe and not self._scan.probe.is_image and not self._file.pictures)

    def clips(self) -> list[CuratedClip]:
        """Return the video's clips. Input rows with the same range and crop give one clip with all their captions."""
        clips: dict[Any, CuratedClip] = {}
        captions = defaultdict[Any, dict[str, None]](dict)
        for entry in self._video.entries:
            for clip in self._clips_of(entry):
                key = (clip.range, clip.crop)
                clips.setdefault(key, clip)
                captions[key].update(dict.fromkeys(entry.captions))
        return [replace(clip, **_caption_fields(list(captions[key]))) for key, clip in clips.items()]

    def measure(self, range: TimeRange | None, crop: Crop | None, template: CuratedClip) -> CuratedClip:
        """Return a copy of `template` with the range and crop that the user has chosen, and their scores."""
        first, stop = self._scan.frames_within(range)
        if first >= stop:
            beyond = Rejection(Reason.BAD_RANGE, f"It has no frame there. It lasts {self._scan.end:.3f} s.")
            return _with_rejection(replace(template, range=range, crop=crop, scores={}, hashes=None, shot=None), beyond)
        return replace(self._measure(template, first, stop, crop), range=range, shot=template.shot or 0)

    def _clips_of(self, entry: Entry) -> Iterator[CuratedClip]:
        """Yield the clips within what one input row lists, and a dropped clip for whatever cannot be used."""
        scan = self._scan
        template = CuratedClip(self._video.address, self._digest, **_input_fields(entry))
        try:
            first, stop, crop = self._listed_range(entry)
        except RejectedError as error:
            yield _with_rejection(template, error.rejection)
            return
        ranges = [(first, stop)] if first < stop else []
        if self._is_video and "cuts" in self._settings.stages:
            ranges = [(max(first, low), min(stop, high)) for low, high in self._shots if low < stop and high > first]
        for shot_first, shot_stop in ranges:
            for clip_first, clip_stop in self._divide(shot_first, shot_stop):
                clip = self._measure(template, clip_first, clip_stop, crop or self._crop(shot_first, shot_stop))
                yield replace(clip, origin=clip.range, shot=shot_first)
        if scan.damage and stop == len(scan.frames) and scan.probe:
            rest = TimeRange(_milliseconds(scan.end), _milliseconds(max(scan.probe.duration, scan.end + 0.001)))
            yield _with_rejection(replace(template, range=rest, origin=rest), scan.damage)
        elif not ranges:
            yield _with_rejection(template, Rejection(Reason.BLANK, "It is black or fading throughout."))

    def _listed_range(self, entry: Entry) -> tuple[int, int, Crop | None]:
        """Return the first frame, the stop frame and the crop that an input row asks for."""
        scan = self._scan
        if isinstance(entry.problem, Rejection):
            raise RejectedError(entry.problem.reason, entry.problem.detail)
        if scan.damage and not (len(scan.frames) and self._is_video):
            raise RejectedError(scan.damage.reason, scan.damage.detail)
        assert scan.probe is not None
        span = entry.details.span
        # If the row's range is in frame numbers, look up the exact times of those frames.
        numbers = [int(end) for end in (span.start, span.end) if end is not None] if span and span.in_frames else []
        times = {number: Fraction(scan.time_of(number)) for number in numbers if number <= len(scan.frames)}
        excerpt = clip_region(scan.probe, entry.details if self._is_video else entry.details._replace(span=None), times)
        if not excerpt.span:
            return 0, len(scan.frames), excerpt.crop
        start = float(excerpt.origin)
        return scan.frame_at(start - 2e-3), scan.frame_at(start + excerpt.probe.duration - 2e-3), excerpt.crop

    @cached_property
    def _shots(self) -> list[tuple[int, int]]:
        return find_shots(self._scan.frames, self._settings.cut_threshold)

    def _divide(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """Divide a shot's frames into equal ranges of at most --max-seconds."""
        seconds = self._scan.time_of(stop) - self._scan.time_of(first)
        limit = self._settings.max_seconds
        count = min(stop - first, math.ceil(seconds / limit - 1e-6)) if limit and self._is_video else 1
        return pairwise(first + (stop - first) * number // count for number in range(count + 1))

    @cached_property
    def _common_bars(self) -> Bars:
        return common_bars(_measured_bars(self._scan, slice(None)), _SHARE_WITH_BARS)

    def _crop(self, first: int, stop: int) -> Crop | None:
        """Crop off the video's bars, except where this shot shows something in them. A photo is never cropped."""
        probe = self._scan.probe
        if "bars" not in self._settings.stages or not probe or probe.is_image:
            return None
        shot_bars = _measured_bars(self._scan, self._scan.samples_within(first, stop))
        bars = Bars(*map(min, self._common_bars, common_bars(shot_bars))) if len(shot_bars) else self._common_bars
        return bars.picture(probe.width, probe.height)

    def _measure(self, template: CuratedClip, first: int, stop: int, crop: Crop | None) -> CuratedClip:
        """Return a copy of `template` with the scores, hashes, quality and drop reason of these frames."""
        scan = self._scan
        stages = self._settings.stages
        probe = scan.probe
        assert probe is not None
        span = None
        if self._is_video:
            span = TimeRange(_milliseconds(scan.time_of(first)), _milliseconds(scan.time_of(stop)))
        within = scan.samples_within(first, stop)
        series = dict[str, Any]()
        if "scores" in stages:
            series = {name: scan.samples[name][within] for name in _DROP_REASONS}
            series["motion"] = series["motion"][1:]  # the first was measured across the cut
        series |= {name: values[within] for name, values in self._scores.items()}
        scores = {name: float(f"{np.median(values):.4g}") for name, values in series.items() if len(values)}
        area = crop.width * crop.height if crop else probe.width * probe.height
        pixel_seconds = area * (span.seconds + 1e-3 if span else 1)
        bitrate = max(1, self._file.size) / (probe.width * probe.height * (probe.duration or 1))
        reason, detail = self._drop_reason(span, scores)
        return replace(
            template,
            range=span,
            crop=crop,
            scores=scores,
            reason=reason,
            detail=detail,
            hashes=scan.frames["hash"][first:stop].copy() if "duplicates" in stages else None,
            first_frame=first,
            hashed_seconds=span.seconds if span else 0,
            hashed_aspect=_hashed_aspect(probe, self._common_bars) if self._settings.finds_crops else 1,
            quality=math.log(max(1, pixel_seconds)) + _WEIGHT_OF_BITRATE * math.log(bitrate),
        )

    def _drop_reason(self, span: TimeRange | None, scores: Mapping[str, float]) -> tuple[str, str]:
        """Return the reason and the explanation for dropping a clip, or empty strings to keep it."""
        min_seconds = self._settings.min_seconds
        if span and span.seconds + 1e-3 < min_seconds:
            return Reason.TOO_SHORT.value, f"It lasts {span.seconds:g} s, and --min-seconds is {min_seconds:g}."
        for name, (minimum, maximum) in self._settings.bounds.items():
            if name in scores and minimum is not None and scores[name] < minimum:
                return _DROP_REASONS.get(name, f"low_{name}"), f"Its {name} is {scores[name]:g}, under {minimum:g}."
            if name in scores and maximum is not None and scores[name] > maximum:
                return f"high_{name}", f"Its {name} is {scores[name]:g}, over {maximum:g}."
        return "", ""


def _measured_bars(scan: Scan, within: slice) -> Any:
    """Return the [N, 4] bar widths of these samples, leaving out black frames."""
    bars = scan.samples["bars"][within]
    return bars[bars[:, 0] >= 0]


def _hashed_aspect(probe: Probe, bars: Bars) -> float:
    picture = bars.picture(probe.width, probe.height) or probe
    return picture.width / picture.height


def _input_fields(entry: Entry) -> dict[str, Any]:
    """Return the fields that a clip takes from its input row: the captions and the user's own columns."""
    cells = {name: "" if value is None else str(value) for name, value in (entry.details.kept or {}).items()}
    return _caption_fields(list(entry.captions)) | {"other_cells": cells}


def _caption_fields(captions: list[str]) -> dict[str, Any]:
    """Return a clip's caption fields. Several captions become a JSON list, from which preprocess chooses."""
    text = json.dumps(captions, ensure_ascii=False) if len(captions) > 1 else "".join(captions)
    return {"caption": text, "caption_by": "input" if captions else ""}


def _with_rejection(clip: CuratedClip, rejection: Rejection) -> CuratedClip:
    return replace(clip, reason=rejection.reason.value, detail=rejection.detail)


def _milliseconds(seconds: float) -> int:
    return math.floor(seconds * 1000 + 1e-3)


class ClipFinder:
    """Finds and caches the clips of every video. A scan is read again to measure a range that the user edited."""

    def __init__(self, settings: CurationSettings, folder: CurationFolder, digests: Mapping[str, str]) -> None:
        videos, self.unused_files = _list_videos(settings)
        self.videos = {video.address: video for video in videos}
        self._settings = settings
        self._folder = folder
        self._versions = {name: SCORERS.load(name).version for name in settings.scorer_bounds}
        fingerprints = [video.file.fingerprint for video in videos if video.file]
        cached = settings.cache.recall(CURATED_DIGEST + key for key in fingerprints if key not in digests)
        self.digests: dict[str, str] = {}  # each file's content digest, by its fingerprint
        for fingerprint in fingerprints:
            if digest := digests.get(fingerprint) or cached.get(CURATED_DIGEST + fingerprint):
                self.digests[fingerprint] = digest
        self._clips: dict[str, list[CuratedClip]] = {}
        self._last_measured: dict[str, ScannedVideo | None] = {}  # one video, since edits come video by video

    @property
    def has_new_files(self) -> bool:
        """Whether some file is sure to need a scan. Unlike `unscanned`, this reads nothing."""
        return any(video.file and video.file.fingerprint not in self.digests for video in self.videos.values())

    def add_digests(self, digests: Mapping[File, str]) -> None:
        self.digests.update({file.fingerprint: digest for file, digest in digests.items()})
        self._settings.cache.remember({CURATED_DIGEST + file.fingerprint: digest for file, digest in digests.items()})

    def unscanned(self) -> list[File]:
        """Load the clips of newly scanned videos, and list the files that still need a scan, the largest first."""
        videos = [video for video in self.videos.values() if video.file and video.address not in self._clips]
        loaded = concurrently(self._load_clips, videos)
        self._clips |= {video.address: clips for video, clips in zip(videos, loaded, strict=True) if clips}
        files = (video.file for video in videos if video.file and video.address not in self._clips)
        return sorted(files, key=lambda file: -file.size)

    def clips(self, failure_message: Callable[[File], str]) -> dict[str, list[CuratedClip]]:
        """Return each video's clips. A video without a scan gets one dropped clip that says why."""

        def placeholder(video: SourceVideo) -> CuratedClip:
            clip = CuratedClip(video.address, **_input_fields(video.entries[0]))
            if isinstance(video.problem, Rejection):
                return _with_rejection(clip, video.problem)
            detail = failure_message(video.file) if video.file else str(video.problem)
            return replace(clip, reason=FAILED, detail=detail)

        self.unscanned()  # called for its side effect: it loads the clips of newly scanned videos
        return {address: self._clips.get(address) or [placeholder(video)] for address, video in self.videos.items()}

    def measure(self, range: TimeRange | None, crop: Crop | None, template: CuratedClip) -> CuratedClip:
        scanned = self._last_measured.get(template.file_name) or self._load_scan(self.videos[template.file_name])
        self._last_measured = {template.file_name: scanned}
        return scanned.measure(range, crop, template) if scanned else replace(template, range=range, crop=crop)

    def with_hashes(self, clip: CuratedClip) -> CuratedClip:
        """Add frame hashes to a clip whose file is gone, if its scan is still stored, so that its copies are found."""
        if clip.hashes is not None or not clip.digest or "duplicates" not in self._settings.stages:
            return clip
        scan = self._folder.read_scan(clip.digest, needs_samples=True)
        if scan is None or scan.probe is None:
            return clip
        first, stop = scan.frames_within(clip.range)
        if first >= stop:
            return clip
        seconds = scan.time_of(stop) - scan.time_of(first) if clip.range else 0
        hashes = scan.frames["hash"][first:stop].copy()
        aspect = _hashed_aspect(scan.probe, common_bars(_measured_bars(scan, slice(None)), _SHARE_WITH_BARS))
        return replace(clip, hashes=hashes, first_frame=first, hashed_seconds=seconds, hashed_aspect=aspect)

    def _load_clips(self, video: SourceVideo) -> list[CuratedClip]:
        scanned = self._load_scan(video)
        return scanned.clips() if scanned else []

    def _load_scan(self, video: SourceVideo) -> ScannedVideo | None:
        digest = self.digests.get(video.file.fingerprint) if video.file else None
        if not video.file or not digest:
            return None
        scan = self._folder.read_scan(digest, needs_samples=self._settings.needs_samples)
        versions = self._versions.items()
        scores = {name: self._folder.read(Annotation.scores(digest, name, version)) for name, version in versions}
        if scan is None or any(values is None for values in scores.values()):
            return None
        return ScannedVideo(video, video.file, digest, scan, scores, self._settings)
