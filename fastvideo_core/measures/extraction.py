"""Computes the features that a store lacks, from a single pass over each video's frames. This runs on a worker."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from PIL import Image

from fastvideo_core.measures.features import EMBEDDED_FRAMES, FeatureStore, Kind
from fastvideo_core.measures.movement import MovementTracker
from fastvideo_core.media.frames import Pixels
from fastvideo_core.models.vision import PictureEncoder, PictureTextEncoder


class FrameCollector:
    """Takes a video's frames one at a time, and keeps what its missing features need. `count` may be an estimate."""

    def __init__(self, key: str, kinds: Sequence[Kind], count: int, fps: float) -> None:
        self.key = key
        self.kinds = kinds
        self.tracker = MovementTracker(fps) if "movement" in kinds else None
        self.pictures = list[Image.Image]()
        self._embedded_positions = {int((part + 0.5) * count / EMBEDDED_FRAMES) for part in range(EMBEDDED_FRAMES)}
        self._position = 0

    def add(self, frame: Pixels) -> None:
        """Take the next RGB frame, [H, W, 3]. The caller may overwrite it afterwards."""
        if self.tracker:
            self.tracker.add(frame)
        if self._position in self._embedded_positions:
            self.pictures.append(Image.fromarray(frame))  # PIL copies an RGB array
        self._position += 1


class FeatureExtractor:
    """Fills a store. Each model is loaded when it is first needed."""

    def __init__(self, store: FeatureStore) -> None:
        self._store = store

    def add_frames(self, key: str, frames: Pixels, fps: float, kinds: Sequence[Kind] = ()) -> None:
        """Store the missing features of RGB frames [T, H, W, 3] that are in memory: all, or those of these `kinds`."""
        video = FrameCollector(key, self._store.missing(key, kinds), len(frames), fps)
        for frame in frames:
            video.add(frame)
        self.add_collected([video])

    def add_collected(self, videos: Sequence[FrameCollector]) -> None:
        """Store the features of videos whose frames have all been seen. They share the models' batches."""
        for video in videos:
            if video.tracker:
                self._store.write_movement(video.key, video.tracker.result())
        for kind in ("pictures", "pictures_for_text"):
            self._embed(kind, [video for video in videos if kind in video.kinds])

    def add_captions(self, captions: Sequence[str]) -> None:
        missing = list(filter(self._store.lacks_caption, dict.fromkeys(captions)))
        if missing:
            for caption, vector in zip(missing, self._text_encoder.embed_texts(missing), strict=True):
                self._store.write_caption(caption, vector)

    def _embed(self, kind: Kind, videos: Sequence[FrameCollector]) -> None:
        if not videos:
            return
        encoder = self._picture_encoder if kind == "pictures" else self._text_encoder
        vectors = encoder.embed([picture for video in videos for picture in video.pictures], whole=True)
        ends = np.cumsum([len(video.pictures) for video in videos])
        for video, own_vectors in zip(videos, np.split(vectors, ends[:-1]), strict=True):
            self._store.write_pictures(kind, video.key, own_vectors)

    @cached_property
    def _picture_encoder(self) -> PictureEncoder:
        return PictureEncoder(self._store.model("pictures"))

    @cached_property
    def _text_encoder(self) -> PictureTextEncoder:
        return PictureTextEncoder(self._store.model("pictures_for_text"))
