"""A worker that generates videos, and also computes the features of their measures."""

from collections.abc import Sequence

from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.measures.extraction import FeatureExtractor
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.media.encoding import decode_mp4
from fastvideo_core.models.devices import release_memory
from fastvideo_core.sampling.video_store import VideoRequest
from fastvideo_core.sampling.video_worker import VideoWorker


class MeasuringWorker(VideoWorker):
    def add_video_features(self, features: FeatureStore, requests: Sequence[VideoRequest]) -> None:
        """Measure the stored mp4 files, which needs no VAE, and serves videos that were stored without latents."""
        extractor = self.extractor(features)
        for request in requests:
            if features.missing(request.key):
                mp4 = self._store.mp4(request)
                extractor.add_frames(request.key, *decode_mp4(Storage(parent(mp4)).read(name_of(mp4))))
        extractor.add_captions([request.case.caption for request in requests])

    def extractor(self, features: FeatureStore) -> FeatureExtractor:
        """Let the measuring models take the transformer's place, since its memory plan leaves no room for them."""
        if features.models:
            self._sampler = None
            release_memory()
        return FeatureExtractor(features)
