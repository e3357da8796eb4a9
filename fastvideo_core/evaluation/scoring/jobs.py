"""Finds the features that some sets of videos lack, and has workers compute them."""

from collections.abc import Sequence
from dataclasses import replace

from fastvideo_core.evaluation.scoring.video_sets import Video, VideoSet
from fastvideo_core.evaluation.scoring.worker import ScoringWorker, VideoJob, metric_file
from fastvideo_core.evaluation.video_features import model_locations
from fastvideo_core.executor import Executor, WorkerSpec
from fastvideo_core.files.cache import Cache, in_batches
from fastvideo_core.files.fetch import concurrently, filter_concurrently
from fastvideo_core.files.storage import Storage
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.media.probe import READER_VERSION

_VIDEOS_IN_A_JOB = 8  # their embedded frames fill one batch on a GPU
_CAPTIONS_IN_A_JOB = 256
_CPUS_WITHOUT_MODELS = 4


def measure_videos(
    sets: Sequence[VideoSet],
    references: VideoSet | None,
    store: FeatureStore,
    user_metrics: Sequence[str],
    cache: Cache,
    executor: Executor,
) -> tuple[dict[str, str], int]:
    """Complete the store. Return what is wrong with each undecodable video, by key, and how many were decoded."""
    videos = [video for each in sets for video in each.videos]
    jobs = _jobs(videos, references.videos if references else (), store, user_metrics)
    known_faults = cache.recall(_fault_key(job.video.key) for job in jobs)
    rejections = {job.video.key: known_faults.get(_fault_key(job.video.key), "") for job in jobs}
    rejections = {key: fault for key, fault in rejections.items() if fault}
    jobs = [job for job in jobs if job.video.key not in rejections]
    captions = filter_concurrently(store.lacks_caption, list(dict.fromkeys(video.caption for video in videos)))

    files = {job.video.clip.file.url for job in jobs if not job.video.clip.file.archive}
    spec = WorkerSpec[ScoringWorker](
        f"{ScoringWorker.__module__}:{ScoringWorker.__name__}",
        lambda workers: (store, cache),
        [store.root, *model_locations(store), *sorted(files)],
        uses_gpu=bool(store.models),
        cpus_each=None if store.models else _CPUS_WITHOUT_MODELS,
    )
    with executor.pool(spec) as pool:
        faults = pool.map(
            lambda worker, batch: worker.add_videos(batch),
            list(in_batches(jobs, _VIDEOS_IN_A_JOB)),
            label="evaluate",
            name=lambda batch: f"evaluate {batch[0].video.name}",
            size=len,
        )
        pool.map(
            lambda worker, batch: worker.add_captions(batch),
            list(in_batches(captions, _CAPTIONS_IN_A_JOB)),
            label="captions",
            name=lambda batch: "embed captions",
            size=len,
        )
    found = {key: fault for of_batch in faults for key, fault in of_batch.items()}
    cache.remember({_fault_key(key): fault for key, fault in found.items()})
    return rejections | found, len(jobs)


def _jobs(
    videos: Sequence[Video], references: Sequence[Video], store: FeatureStore, user_metrics: Sequence[str]
) -> list[VideoJob]:
    """List one job for each content that lacks something. References need only the picture model's vectors."""
    storage = Storage(store.root)

    def video_job(video: Video) -> VideoJob:
        metrics = [name for name in user_metrics if storage.size(metric_file(name, video)) is None]
        return VideoJob(video, store.missing(video.key), metrics)

    def reference_job(video: Video) -> VideoJob:
        return VideoJob(video, store.missing(video.key, ["pictures"]))

    distinct = list({(video.key, video.caption): video for video in videos}.values())
    other_references = {video.key: video for video in references}
    for video in videos:
        other_references.pop(video.key, None)
    jobs = []
    seen = set()
    for job in (*concurrently(video_job, distinct), *concurrently(reference_job, list(other_references.values()))):
        if job.video.key in seen:  # the same content with another caption, which only a user's metric can tell apart
            job = replace(job, kinds=())
        seen.add(job.video.key)
        if job.kinds or job.metrics:
            jobs.append(job)
    return jobs


def _fault_key(key: str) -> str:
    return f"undecodable:{READER_VERSION}:{key}"
