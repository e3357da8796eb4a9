"""The worker of `fvflow evaluate`. It decodes each video once, and stores everything that is computed from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastvideo_core.evaluation.scoring.video_sets import Video
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, local_copy_of
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.measures.extraction import FeatureExtractor, FrameCollector
from fastvideo_core.measures.features import FeatureStore, Kind
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.media.frames import Pixels
from fastvideo_core.sampling.metrics import METRICS, MeasuredVideo, compute_feature

_DECODERS = 4
_PREVIEW_FRAMES = 129


@dataclass(frozen=True)
class VideoJob:
    """What one video lacks."""

    video: Video
    kinds: Sequence[Kind]
    metrics: Sequence[str] = ()  # of --metrics


def preview_file(key: str) -> str:
    return f"previews/{key}.mp4"


def metric_file(name: str, video: Video) -> str:
    return f"metrics/{key_of(name, METRICS.load(name).version, video.key, video.caption)}.txt"


class ScoringWorker:
    def __init__(self, store: FeatureStore, cache: Cache) -> None:
        self._storage = Storage(store.root)
        self._cache = cache
        self._extractor = FeatureExtractor(store)
        self._decoders = Decoders()

    def close(self) -> None:
        self._decoders.close()

    def add_captions(self, captions: Sequence[str]) -> None:
        self._extractor.add_captions(captions)

    def add_videos(self, jobs: Sequence[VideoJob]) -> dict[str, str]:
        """Store what the videos lack. Return, by content key, what is wrong with each that cannot be decoded."""
        holds_whole_videos = any(job.metrics for job in jobs)
        outcomes = concurrently(self._process, jobs, 1 if holds_whole_videos else _DECODERS)
        self._extractor.add_collected([outcome for outcome in outcomes if isinstance(outcome, FrameCollector)])
        return {job.video.key: outcome for job, outcome in zip(jobs, outcomes, strict=True) if isinstance(outcome, str)}

    def _process(self, job: VideoJob) -> FrameCollector | str:
        """Store a video's preview and --metrics. Return its frames for the models, or what is wrong with it."""
        try:
            sink = self._decode(job)
        except RejectedError as error:
            return error.rejection.detail
        if not sink.collector.pictures:
            return "Its header promises far more frames than can be decoded. Replace the file."
        if sink.small_frames:
            self._store_preview(job.video, np.stack(sink.small_frames))
        if job.metrics:
            self._store_metrics(job, np.stack(sink.full_frames))
        return sink.collector

    def _decode(self, job: VideoJob) -> "_FrameSink":
        clip = job.video.clip
        sink = _FrameSink(job)
        with local_copy_of(clip.file, self._cache) as file:
            # Without a window every frame comes once. Retiming could repeat frames, which would look like jerks.
            self._decoders.decode(file, None if job.video.is_whole_file else clip.window, sink.add)
        return sink

    def _store_preview(self, video: Video, frames: Pixels) -> None:
        preview = encode_mp4(frames, video.clip.window.fps, crf=22, preset="ultrafast")
        self._storage.write(preview_file(video.key), preview)

    def _store_metrics(self, job: VideoJob, frames: Pixels) -> None:
        video = MeasuredVideo(frames, job.video.caption, job.video.clip.window.fps, generated=slice(None))
        for name in job.metrics:
            values = compute_feature(name, METRICS.load(name), video)
            self._storage.write(metric_file(name, job.video), str(np.mean(values) if values else np.nan).encode())


class _FrameSink:
    """Hands a decoder's frames to a collector, and keeps those that the preview and the user's metrics need."""

    def __init__(self, job: VideoJob) -> None:
        self._job = job
        self._restart()

    def _restart(self) -> None:
        video = self._job.video
        self.collector = FrameCollector(video.key, self._job.kinds, video.clip.window.frames, video.clip.window.fps)
        self.small_frames = list[Pixels]()
        self.full_frames = list[Pixels]()

    def add(self, position: int, repeats: int, shape: tuple[int, int, int], data: bytearray) -> None:
        if position == 0:  # decoding starts again after a crash
            self._restart()
        frame = np.frombuffer(data, np.uint8).reshape(shape)
        for _ in range(repeats):
            self.collector.add(frame)
            if self.collector.tracker and len(self.small_frames) < _PREVIEW_FRAMES:
                self.small_frames.append(self.collector.tracker.scaled_frame)
            if self._job.metrics:
                self.full_frames.append(frame.copy())
