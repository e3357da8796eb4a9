"""Caches what is known about input files, so that none is probed, hashed or decoded twice.

This metadata is kept in the user's cache, and also stored with the dataset so that a run on another machine has it.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from functools import partial
from itertools import compress
from operator import itemgetter
from threading import BoundedSemaphore
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_incrementing

from fastvideo_core.files.archives import make_readable
from fastvideo_core.files.backoff import describe_error, is_storage_error
from fastvideo_core.files.cache import Cache, InputMetadata, in_batches
from fastvideo_core.files.fetch import content_digest, map_small_requests
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.inputs.samples.sample import Clip, PairedClip
from fastvideo_core.keys import key_of
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT, Decoders
from fastvideo_core.media.probe import READER_VERSION, Measures, Probe, Window

Subject = TypeVar("Subject")
Result = TypeVar("Result")
OnFile = Callable[[int], None]  # reports progress: called after each file is read, with the total number to read
_Query = Callable[[Decoders, File], dict[str, Any]]  # reads something from a file, as JSON that can be cached

_SAVE_INTERVAL = 2000  # results are cached after this many files
_FORMATS_VERSION = 2  # raise it when more formats become readable, so that files rejected as not media are probed again


def digest_metadata(file: File, digest: str) -> dict[str, Any]:
    return {f"digest:{file.fingerprint}": digest, f"size:{digest}": file.size}


def window_metadata(clip: Clip, outcome: Measures | Rejection) -> dict[str, Any]:
    return {f"window:{clip.pixels_key}": {"reader_version": READER_VERSION} | asdict(outcome)}


def paired_metadata(paired: PairedClip, rejection: Rejection) -> dict[str, Any]:
    return {f"{paired.kind}:{paired.pixels_key}": asdict(rejection)}


def content_metadata(clip: Clip) -> dict[str, Any]:
    """Return the metadata of a decoded clip that depends only on its content, not on where its file is."""
    assert clip.measures is not None
    return {f"size:{clip.digest}": clip.file.size} | window_metadata(clip, clip.measures)


def _stored_rejection(stored: dict[str, Any]) -> Rejection | None:
    return Rejection(Reason(stored["reason"]), stored["detail"]) if "reason" in stored else None


class FileInfoCache:
    """Gives a file's header, digest or window measures, and reads the file only if these are not cached."""

    def __init__(
        self,
        cache: Cache,
        metadata: InputMetadata | None = None,
        *,
        decode_timeout: float = DEFAULT_TIMEOUT,
        retries: int = 2,
        lost: bool = False,
    ) -> None:
        """`lost` says that the dataset has rows whose clips are missing from `metadata`."""
        self._cache = cache
        self._metadata = metadata or InputMetadata()
        self._timeout = decode_timeout
        self._retries = retries
        self._metadata_lost = lost
        self._stored_sizes = self._metadata.values("size")

    def may_be_stored(self, file: File) -> bool:
        """Tell from its size whether the dataset may already have a row made from this file's bytes."""
        return self._metadata_lost or file.size in self._stored_sizes

    def probes(self, files: Sequence[File], on_file: OnFile) -> list[Probe | Rejection | Failure]:
        def read(decoders: Decoders, file: File) -> dict[str, Any]:
            return decoders.probe(file).as_metadata()

        queries = ((f"probe:{READER_VERSION}:{file.fingerprint}", file, read) for file in files)
        return self._query_decoders(queries, Probe.of, on_file)

    def sound_tracks(self, videos: Iterable[File], on_file: OnFile) -> dict[File, bool | Rejection | Failure]:
        """Tell from its header whether each file has a sound track."""

        def read(decoders: Decoders, file: File) -> dict[str, Any]:
            return {"has_sound": decoders.has_sound(file)}

        files = [file for file in dict.fromkeys(videos) if not file.pictures]
        queries = ((f"sound:{file.fingerprint}", file, read) for file in files)
        return dict(zip(files, self._query_decoders(queries, itemgetter("has_sound"), on_file), strict=True))

    def could_be_masks(self, files: Sequence[File]) -> list[bool | Rejection | Failure]:
        """Tell from a few of its frames whether each file is as plain as a mask."""

        def read(decoders: Decoders, file: File) -> dict[str, Any]:
            return {"could_be_mask": decoders.could_be_mask(file)}

        queries = ((f"plain:{file.fingerprint}", file, read) for file in files)
        return self._query_decoders(queries, itemgetter("could_be_mask"), lambda _: None)

    def frame_times(
        self, numbers: Mapping[File, Collection[int]], on_file: OnFile
    ) -> dict[File, dict[int, Fraction] | Rejection | Failure]:
        """Return the start time, in seconds, of each frame in `numbers` that its file has."""

        def read(decoders: Decoders, file: File, wanted: list[int]) -> dict[str, Any]:
            return {"times": list(zip(wanted, decoders.frame_times(file, wanted), strict=True))}

        def times(stored: dict[str, Any]) -> dict[int, Fraction]:
            return {number: Fraction(time) for number, time in stored["times"] if time}

        queries = []
        for file, frames in numbers.items():
            key = f"times:{READER_VERSION}:{key_of(file.fingerprint, sorted(frames))}"
            queries.append((key, file, partial(read, wanted=list(frames))))
        return dict(zip(numbers, self._query_decoders(queries, times, on_file), strict=True))

    def digests(self, files: Sequence[File], needed: Sequence[bool], on_file: OnFile) -> list[str | Failure | None]:
        """Return each file's digest. An uncached file is hashed if its item of `needed` is true, else gives None."""
        wanted = set(compress(files, needed))
        uncached: dict[str, File] = {}
        digests: list[str | Failure | None] = []
        cached = self._lookup(f"digest:{file.fingerprint}" for file in files)
        for file, (key, digest) in zip(files, cached, strict=True):
            if digest is None and file in wanted:
                uncached[key] = file
            digests.append(digest)
        if uncached:
            results = self._compute(uncached, partial(content_digest, cache=self._cache), on_file)
            found = {uncached[key]: result for key, result in results}
            digests = [digest or found.get(file) for file, digest in zip(files, digests, strict=True)]
        for batch in in_batches(zip(files, digests, strict=True)):
            sizes = {f"size:{digest}": file.size for file, digest in batch if isinstance(digest, str)}
            self._metadata.add(sizes, used=True)
        return digests

    def windows(
        self, clips: Sequence[Clip], on_file: OnFile = lambda _: None
    ) -> list[tuple[Clip, Rejection | Failure | None]]:
        """Give each clip the measures or the rejection of its window, if that window has been decoded before."""
        outcomes: list[tuple[Clip, Rejection | Failure | None]] = []
        v1_indexes = []  # windows that reader version 1 (release 0.1.0) decoded, and may have misread
        cached = self._lookup(f"window:{clip.pixels_key}" if clip.digest else "" for clip in clips)
        for clip, (_, stored) in zip(clips, cached, strict=True):
            if clip.probe.is_steady is None and stored and stored.get("reader_version", 1) == 1:
                v1_indexes.append(len(outcomes))
            if not stored or "reason" in stored:
                outcomes.append((clip, _stored_rejection(stored or {})))
            else:
                outcomes.append((replace(clip, measures=Measures(**stored)), None))
        corrections = self._check_v1_windows([clips[index] for index in v1_indexes], on_file)
        for index, correction in zip(v1_indexes, corrections, strict=True):
            clip = clips[index]
            if isinstance(correction, Rejection | Failure):
                outcomes[index] = clip, correction
            elif correction:  # the correction changes the window's content key, so look it up again
                window = replace(clip.window, corrections=(*clip.window.corrections, correction))
                (outcomes[index],) = self.windows([replace(clip, window=window)])
            elif outcomes[index][1]:  # release 0.1.0 rejected a window that now decodes
                outcomes[index] = clip, None
        return outcomes

    def paired_rejections(self, clips: Iterable[PairedClip]) -> list[Rejection | None]:
        """Return what was wrong with each mask or control, if a worker has decoded and rejected it before."""
        cached = self._lookup(f"{paired.kind}:{paired.pixels_key}" for paired in clips)
        return [_stored_rejection(stored or {}) for _, stored in cached]

    def _check_v1_windows(self, clips: Sequence[Clip], on_file: OnFile) -> list[str | Rejection | Failure | None]:
        """Decode windows that release 0.1.0 read, and return the correction that each needs, if any.

        Some containers join streams or change them midway. Only decoding tells whether that release misread a window.
        An mp4, mov or avi is not decoded for this, so a stored one whose aspect ratio changes midway goes unnoticed.
        """

        def read(decoders: Decoders, file: File, window: Window) -> dict[str, Any]:
            return {"correction": decoders.correction_of(file, window)}

        queries = ((f"compared:{clip.pixels_key}", clip.file, partial(read, window=clip.window)) for clip in clips)
        return self._query_decoders(queries, itemgetter("correction"), on_file)

    def _query_decoders(
        self, queries: Iterable[tuple[str, File, _Query]], convert: Callable[[dict[str, Any]], Result], on_file: OnFile
    ) -> list[Result | Rejection | Failure]:
        """Answer each (cache key, file, query) from the cache, or else by reading the file."""
        results: list[Any] = []
        positions = defaultdict[str, list[int]](list)
        uncached: dict[str, tuple[File, _Query]] = {}
        for batch in in_batches(queries):
            cached = self._metadata.recall((key for key, _, _ in batch), self._cache)
            for key, file, query in batch:
                stored = cached.get(key)
                was_not_media = stored and stored.get("reason") == Reason.NOT_MEDIA
                if stored is None or (was_not_media and stored.get("formats_version") != _FORMATS_VERSION):
                    positions[key].append(len(results))
                    uncached[key] = file, query
                results.append(stored and (_stored_rejection(stored) or convert(stored)))  # uncached: replaced below
        # Reading local files is limited by the processors. Remote reads mostly wait, so more can run at once.
        are_local = all(is_local(file.url) for file, _ in uncached.values())
        slots = BoundedSemaphore((os.cpu_count() or 1) * (1 if are_local else 4))
        with Decoders(self._timeout) as decoders:

            def read(task: tuple[File, _Query]) -> dict[str, Any]:
                file, query = task
                try:
                    with slots:
                        return query(decoders, make_readable(file, self._cache))
                except RejectedError as error:
                    return asdict(error.rejection) | {"formats_version": _FORMATS_VERSION}

            for key, stored in self._compute(uncached, read, on_file):
                result = stored if isinstance(stored, Failure) else _stored_rejection(stored) or convert(stored)
                for index in positions[key]:
                    results[index] = result
        return results

    def _lookup(self, keys: Iterable[str]) -> Iterator[tuple[str, Any]]:
        for batch in in_batches(keys):
            cached = self._metadata.recall(batch, self._cache)
            yield from ((key, cached.get(key)) for key in batch)

    def _compute(
        self, files: Mapping[str, Subject], read: Callable[[Subject], Any], on_file: OnFile
    ) -> Iterator[tuple[str, Any]]:
        """Call `read` on each file, with retries, and cache the results. Yield (key, result or `Failure`)."""

        def failure(last_attempt: Any) -> Failure:
            return Failure(describe_error(last_attempt.outcome.exception()))

        retrying = Retrying(
            retry=retry_if_exception(is_storage_error),
            stop=stop_after_attempt(self._retries + 1),
            wait=wait_incrementing(1, 1),
            retry_error_callback=failure,
        )

        def attempt(key: str) -> Any:
            result = retrying(read, files[key])
            on_file(len(files))
            return result

        for batch in in_batches(files, _SAVE_INTERVAL):
            results = dict(zip(batch, map_small_requests(attempt, batch), strict=True))
            successes = {key: value for key, value in results.items() if not isinstance(value, Failure)}
            self._metadata.learn(successes, self._cache)
            yield from results.items()
