"""The clips of every video, from the stored scans."""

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
from numpy.typing import NDArray

from fastvideo_core.curation.bars import Bars, common_bars
from fastvideo_core.curation.clip import FAILED, CuratedClip, TimeRange
from fastvideo_core.curation.folder import Annotation, CurationFolder, read_miniatures
from fastvideo_core.curation.scan import SCORERS, Scan
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.shots import shots
from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import Entry, Unused, UnusedFiles
from fastvideo_core.inputs.file_lookup import FileAddresses
from fastvideo_core.inputs.samples.windows import clip_region
from fastvideo_core.inputs.tables.table import CURATED_DIGEST
from fastvideo_core.media.probe import Crop

_SHARE_WITH_BARS = 0.9  # so that a logo over the whole frame does not cost a film its crop
_WEIGHT_OF_BITRATE = 0.05  # it decides only between copies of nearly the same size and length
_REASONS = {"brightness": "dark", "motion": "static", "sharpness": "blurry"}
_BLANK = Rejection(Reason.BLANK, "It is black or fading throughout.")


@dataclass(frozen=True, slots=True)
class SourceVideo:
    """A video, a picture or a folder of frames. It has a `file` or a `problem`."""

    address: str  # as the table names it
    entries: Sequence[Entry]
    file: File | None
    problem: Rejection | Failure | None = None


def list_videos(settings: CurationSettings) -> tuple[list[SourceVideo], UnusedFiles]:
    entries, addresses = read_entries(settings, settings.cache), FileAddresses(settings.cache)
    if prompt := next((each for each in entries if each.is_prompt), None):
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
    videos = [_video(address, by_address[address]) for address in sorted(by_address)]
    return videos, UnusedFiles.of(each for each in entries if each.is_unused)


def _video(address: str, entries: Sequence[Entry]) -> SourceVideo:
    if (shown := storable(redact_url(address))) != address or address != address.strip():
        detail = "A table cannot hold its name, or its URL has a query or a password. Rename it, or download it."
        return SourceVideo(shown.strip(), entries, None, Rejection(Reason.UNSUPPORTED, detail))
    file, problem = entries[0].file, entries[0].problem
    return SourceVideo(address, entries, file, None if file or isinstance(problem, Unused) else problem)


def unread_clip(video: SourceVideo, reason: str, detail: str) -> CuratedClip:
    return CuratedClip(video.address, reason=reason, detail=detail, **_as_listed(video.entries[0]))


class ScannedVideo:
    """Makes the clips of one video."""

    def __init__(
        self, video: SourceVideo, digest: str, scan: Scan, scores: Mapping[str, Any], settings: CurationSettings
    ) -> None:
        """`scores` has those of each scorer, for the scan's samples."""
        assert video.file is not None
        self._video, self._digest, self._scan, self._scores, self._settings = video, digest, scan, scores, settings
        self._file = video.file
        self._is_timed = bool(scan.probe and not scan.probe.is_image and not video.file.pictures)

    def clips(self) -> list[CuratedClip]:
        """Entries that name the same range give one clip, with all of their captions."""
        found, captions = dict[Any, CuratedClip](), dict[Any, dict[str, None]]()
        for entry in self._video.entries:
            for clip in self._of(entry):
                found.setdefault(key := (clip.range, clip.crop), clip)
                captions.setdefault(key, {}).update(dict.fromkeys(entry.captions))
        return [replace(clip, **_captioned([*captions[key]])) for key, clip in found.items()]

    def at(self, range: TimeRange | None, crop: Crop | None, like: CuratedClip) -> CuratedClip:
        """Measure a range that the user has chosen."""
        scan = self._scan
        first, stop = scan.frames_within(range)
        if first >= stop:
            beyond = Rejection(Reason.BAD_RANGE, f"It has no frame there. It lasts {scan.end:.3f} s.")
            return _rejected(replace(like, range=range, crop=crop, scores={}, hashes=None, shot=None), beyond)
        return replace(self._measured(like, first, stop, crop), range=range, shot=like.shot or 0)

    def _of(self, entry: Entry) -> Iterator[CuratedClip]:
        scan, plain = self._scan, CuratedClip(self._video.address, self._digest, **_as_listed(entry))
        try:
            first, stop, crop = self._excerpt(entry)
        except RejectedError as error:
            yield _rejected(plain, error.rejection)
            return
        ranges = [(first, stop)] if first < stop else []
        if self._is_timed and "cuts" in self._settings.stages:
            ranges = [(max(first, low), min(stop, high)) for low, high in self._shots if low < stop and high > first]
        for low, high in ranges:
            for piece in self._divided(low, high):
                clip = self._measured(plain, *piece, crop or self._crop(low, high))
                yield replace(clip, origin=clip.range, shot=low)
        if scan.damage and stop == len(scan.frames) and scan.probe:
            rest = TimeRange(_milliseconds(scan.end), _milliseconds(max(scan.probe.duration, scan.end + 0.001)))
            yield _rejected(replace(plain, range=rest, origin=rest), scan.damage)
        elif not ranges:
            yield _rejected(plain, _BLANK)

    def _excerpt(self, entry: Entry) -> tuple[int, int, Crop | None]:
        scan, problem = self._scan, entry.problem
        if isinstance(problem, Rejection) or ((problem := scan.damage) and not (len(scan.frames) and self._is_timed)):
            raise RejectedError(problem.reason, problem.detail)
        assert scan.probe is not None
        span = entry.details.span
        numbers = [int(each) for each in span[:2] if each is not None] if span and span.in_frames else []
        times = {number: Fraction(scan.time_of(number)) for number in numbers if number <= len(scan.frames)}
        excerpt = clip_region(scan.probe, entry.details if self._is_timed else entry.details._replace(span=None), times)
        if not excerpt.span:
            return 0, len(scan.frames), excerpt.crop
        start = float(excerpt.origin)
        return scan.frame_at(start - 2e-3), scan.frame_at(start + excerpt.probe.duration - 2e-3), excerpt.crop

    @cached_property
    def _shots(self) -> list[tuple[int, int]]:
        return shots(self._scan.frames, self._settings.cut_threshold)

    def _divided(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        seconds, most = self._scan.time_of(stop) - self._scan.time_of(first), self._settings.max_seconds
        count = min(stop - first, math.ceil(seconds / most - 1e-6)) if most and self._is_timed else 1
        return pairwise(first + (stop - first) * number // count for number in range(count + 1))

    def _bars(self, within: slice) -> Any:
        bars = self._scan.samples["bars"][within]
        return bars[bars[:, 0] >= 0]

    @cached_property
    def _common_bars(self) -> Bars:
        return common_bars(self._bars(slice(None)), _SHARE_WITH_BARS)

    def _crop(self, first: int, stop: int) -> Crop | None:
        """The video's bars, but for what this shot shows in them. A picture's black ground is part of it."""
        if "bars" not in self._settings.stages or not (probe := self._scan.probe) or probe.is_image:
            return None
        own = self._bars(self._scan.samples_within(first, stop))
        bars = Bars(*map(min, self._common_bars, common_bars(own))) if len(own) else self._common_bars
        return bars.picture(probe.width, probe.height)

    def _measured(self, like: CuratedClip, first: int, stop: int, crop: Crop | None) -> CuratedClip:
        scan, settings, probe = self._scan, self._settings, self._scan.probe
        assert probe is not None
        span = (
            TimeRange(_milliseconds(scan.time_of(first)), _milliseconds(scan.time_of(stop))) if self._is_timed else None
        )
        within, series = scan.samples_within(first, stop), dict[str, Any]()
        if "scores" in settings.stages:
            series = {name: scan.samples[name][within] for name in _REASONS}
            series["motion"] = series["motion"][1:]  # the first was measured across the cut
        series |= {name: values[within] for name, values in self._scores.items()}
        scores = {name: float(f"{np.median(values):.4g}") for name, values in series.items() if len(values)}
        pixels = math.prod(crop[2:] if crop else (probe.width, probe.height)) * (span.seconds + 1e-3 if span else 1)
        bitrate = max(1, self._file.size) / (probe.width * probe.height * (probe.duration or 1))
        reason, detail = self._drop_reason(span, scores)
        return replace(
            like,
            range=span,
            crop=crop,
            scores=scores,
            reason=reason,
            detail=detail,
            hashes=scan.frames["hash"][first:stop].copy() if "duplicates" in settings.stages else None,
            first_frame=first,
            hashed_seconds=span.seconds if span else 0,
            quality=math.log(max(1, pixels)) + _WEIGHT_OF_BITRATE * math.log(bitrate),
        )

    def _drop_reason(self, span: TimeRange | None, scores: Mapping[str, float]) -> tuple[str, str]:
        if span and span.seconds + 1e-3 < (shortest := self._settings.min_seconds):
            return Reason.TOO_SHORT.value, f"It lasts {span.seconds:g} s, and --min-seconds is {shortest:g}."
        for name, (least, most) in self._settings.bounds.items():
            if (score := scores.get(name)) is not None:
                if least is not None and score < least:
                    return _REASONS.get(name, f"low_{name}"), f"Its {name} is {score:g}, under {least:g}."
                if most is not None and score > most:
                    return f"high_{name}", f"Its {name} is {score:g}, over {most:g}."
        return "", ""


def _as_listed(entry: Entry) -> dict[str, Any]:
    cells = {name: "" if value is None else str(value) for name, value in (entry.details.kept or {}).items()}
    return _captioned(list(entry.captions)) | {"other_cells": cells}


def _captioned(captions: list[str]) -> dict[str, Any]:
    """Several are written as a list, from which preprocess chooses."""
    text = json.dumps(captions, ensure_ascii=False) if len(captions) > 1 else "".join(captions)
    return {"caption": text, "caption_by": "input" * bool(captions)}


def _rejected(clip: CuratedClip, rejection: Rejection) -> CuratedClip:
    return replace(clip, reason=rejection.reason.value, detail=rejection.detail)


def _milliseconds(seconds: float) -> int:
    return math.floor(seconds * 1000 + 1e-3)


class ClipFinder:
    """Holds each video's clips. Its scan is read again for a range of the user's."""

    def __init__(
        self,
        videos: Sequence[SourceVideo],
        settings: CurationSettings,
        folder: CurationFolder,
        digests: Mapping[str, str],
    ) -> None:
        self.videos, self._settings, self._folder = {each.address: each for each in videos}, settings, folder
        self._versions = {name: SCORERS.load(name).version for name in settings.scorer_bounds}
        fingerprints = [each.file.fingerprint for each in videos if each.file]
        cached = settings.cache.recall(CURATED_DIGEST + each for each in fingerprints if each not in digests)
        self.digests = {
            each: known for each in fingerprints if (known := digests.get(each) or cached.get(CURATED_DIGEST + each))
        }
        self._clips: dict[str, list[CuratedClip]] = {}

    def learn(self, digests: Mapping[File, str]) -> None:
        self.digests.update({file.fingerprint: digest for file, digest in digests.items()})
        self._settings.cache.remember({CURATED_DIGEST + file.fingerprint: digest for file, digest in digests.items()})

    def unscanned(self) -> list[File]:
        """List the files of which something is not stored, the largest first."""
        videos = [each for each in self.videos.values() if each.file and each.address not in self._clips]
        found = concurrently(lambda video: scanned.clips() if (scanned := self._scanned(video)) else [], videos)
        self._clips |= {video.address: clips for video, clips in zip(videos, found, strict=True) if clips}
        files = (each.file for each in videos if each.file and each.address not in self._clips)
        return sorted(files, key=lambda file: -file.size)

    def clips(self, failure: Callable[[File], str]) -> dict[str, list[CuratedClip]]:
        def unread(video: SourceVideo) -> CuratedClip:
            if isinstance(video.problem, Rejection):
                return unread_clip(video, video.problem.reason.value, video.problem.detail)
            return unread_clip(video, FAILED, failure(video.file) if video.file else str(video.problem))

        self.unscanned()
        return {address: self._clips.get(address) or [unread(video)] for address, video in self.videos.items()}

    def file_of(self, clip: CuratedClip) -> File | None:
        return video.file if (video := self.videos.get(clip.file_name)) else None

    def measure(self, range: TimeRange | None, crop: Crop | None, like: CuratedClip) -> CuratedClip:
        scanned = self._scanned(self.videos[like.file_name])
        return scanned.at(range, crop, like) if scanned else replace(like, range=range, crop=crop)

    def with_fingerprints(self, clip: CuratedClip) -> CuratedClip:
        """Give a clip whose file is gone what its copies are recognised by, if its scan is still stored."""
        if clip.hashes is not None or not clip.digest or "duplicates" not in self._settings.stages:
            return clip
        scan = self._folder.read_scan(clip.digest, needs_samples=True)
        if scan is None:
            return clip
        first, stop = scan.frames_within(clip.range)
        if first >= stop:
            return clip
        seconds = scan.time_of(stop) - scan.time_of(first) if clip.range else 0
        return replace(clip, hashes=scan.frames["hash"][first:stop].copy(), first_frame=first, hashed_seconds=seconds)

    def miniatures_of(self, clip: CuratedClip) -> NDArray[Any] | None:
        return read_miniatures(self._folder, clip.digest, clip.first_frame, len(clip.hashes))

    def _scanned(self, video: SourceVideo) -> ScannedVideo | None:
        if not (digest := video.file and self.digests.get(video.file.fingerprint)):
            return None
        scan = self._folder.read_scan(digest, needs_samples=self._settings.needs_samples)
        scores = {name: self._folder.read(Annotation.scores(digest, name, it)) for name, it in self._versions.items()}
        if scan is None or any(each is None for each in scores.values()):
            return None
        return ScannedVideo(video, digest, scan, scores, self._settings)
