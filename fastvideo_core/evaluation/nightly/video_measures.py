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
from fastvideo_core.measures.features import FeatureStore, VideoFeatures
from fastvideo_core.measures.scores import References, diversity, own_measures
from fastvideo_core.media.encoding import decode_mp4
from fastvideo_core.media.frames import Pixels
from fastvideo_core.sampling.results import mean_metrics


class VideoMeasurer:
    """Measures videos against the references of a finished validation, whose folder is `validation`."""

    def __init__(self, store: FeatureStore, validation: Storage) -> None:
        self._store = store
        self._extractor = FeatureExtractor(store)
        references = []
        for name in validation.children() if "picture_model" in store.models else ():
            if name.endswith("_beside_reference.mp4"):
                frames, fps = decode_mp4(validation.read(name))
                references.append(self._features(frames[:, :, frames.shape[2] // 2 :].copy(), fps, ""))
        self._references = References(references) if references else None

    def means(self, case: CaseEvidence, files: Storage) -> dict[str, float]:
        """Return the mean of each measure that can be taken of the case's videos."""
        videos = [self._features(*decode_mp4(files.read(video.file)), video.caption) for video in case.videos]
        return mean_metrics(map(self._measures, videos)) | self._diversity(videos)

    def _features(self, frames: Pixels, fps: float, caption: str) -> VideoFeatures:
        key = key_of(hashlib.sha256(frames.data).hexdigest(), frames.shape, fps)
        self._extractor.add_frames(key, frames, fps)
        self._extractor.add_captions([caption])
        return self._store.read(key, caption)

    def _measures(self, video: VideoFeatures) -> dict[str, float]:
        measures = own_measures(video)
        if self._references:
            measures["likeness"] = self._references.likeness(video)
            measures["copying"] = self._references.nearest(video).copying
        return measures

    def _diversity(self, videos: Sequence[VideoFeatures]) -> dict[str, float]:
        estimate = diversity(videos, range(len(videos))) if "picture_model" in self._store.models else None
        return {"diversity": estimate.value} if estimate else {}
