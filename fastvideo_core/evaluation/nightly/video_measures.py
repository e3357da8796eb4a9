"""Takes the measures of a nightly case's videos.

A baseline's videos are measured anew beside each run's. Its numbers therefore never come from another model or another
definition, and a baseline that was stored without any can still be compared.
"""

import hashlib
from collections.abc import Sequence

from fastvideo_core.evaluation.nightly.evidence import CaseEvidence
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.measures.extraction import FeatureExtractor
from fastvideo_core.measures.features import FeatureStore, Kind, VideoFeatures
from fastvideo_core.measures.scores import References, distribution_distance, diversity, own_measures
from fastvideo_core.media.encoding import decode_mp4
from fastvideo_core.media.frames import Pixels
from fastvideo_core.sampling.results import mean_metrics


class VideoMeasurer:
    """Measures videos against the references of a finished validation, whose folder is `validation`."""

    def __init__(self, store: FeatureStore, validation: Storage) -> None:
        self._store = store
        self._extractor = FeatureExtractor(store)
        self._clips = list[VideoFeatures]()
        for name in validation.children() if "picture_model" in store.models else ():
            if name.endswith("_beside_reference.mp4"):
                frames, fps = decode_mp4(validation.read(name))
                self._clips.append(self._features(frames[:, :, frames.shape[2] // 2 :].copy(), fps, kinds=["pictures"]))
        self._references = References(self._clips) if self._clips else None

    def means(self, case: CaseEvidence, files: Storage) -> dict[str, float]:
        """Return the mean of each measure that can be taken of the case's videos."""
        videos = [self._features(*decode_mp4(files.read(video.file)), video.caption) for video in case.videos]
        return mean_metrics(map(self._measures, videos)) | self._measures_of_set(videos)

    def _features(self, frames: Pixels, fps: float, caption: str = "", kinds: Sequence[Kind] = ()) -> VideoFeatures:
        key = key_of(hashlib.sha256(frames.data).hexdigest(), frames.shape, fps)
        self._extractor.add_frames(key, frames, fps, kinds)
        self._extractor.add_captions([caption])
        return self._store.read(key, caption)

    def _measures(self, video: VideoFeatures) -> dict[str, float]:
        measures = own_measures(video)
        if self._references:
            measures["likeness"] = self._references.likeness(video)
            measures["copying"] = self._references.nearest(video).copying
        return measures

    def _measures_of_set(self, videos: Sequence[VideoFeatures]) -> dict[str, float]:
        if "picture_model" not in self._store.models or not videos:
            return {}
        groups = range(len(videos))
        estimates = {"diversity": diversity(videos, groups)}
        if self._clips:
            clip_groups = [("reference", number) for number in range(len(self._clips))]
            estimates["distribution_distance"] = distribution_distance(videos, groups, self._clips, clip_groups)
        return {name: estimate.value for name, estimate in estimates.items() if estimate}
