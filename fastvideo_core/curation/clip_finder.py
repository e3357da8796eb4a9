"""The clips of every video, from the stored scans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from fastvideo_core.curation.clip import CuratedClip, Range
from fastvideo_core.curation.folder import Annotation, CurationFolder, read_miniatures
from fastvideo_core.curation.scanned_video import ScannedVideo, SourceVideo, unread_clip
from fastvideo_core.curation.scorer import SCORERS
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.summary import FAILED
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Rejection
from fastvideo_core.inputs.tables.curated import CURATED_DIGEST
from fastvideo_core.media.probe import Crop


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

    def measure(self, range: Range | None, crop: Crop | None, like: CuratedClip) -> CuratedClip:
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
