"""What has been learned about input files, so that none is probed, hashed or judged twice.

This metadata is kept in the user's cache and stored with the dataset, which serves a run on another machine.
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
from fastvideo_core.inputs.samples.sample import Clip
from fastvideo_core.keys import key_of
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.probe import READER_VERSION, Measures, Probe, Window

Subject = TypeVar("Subject")
Answer = TypeVar("Answer")
_Question = Callable[[Decoders, File], dict[str, Any]]

_SAVE_EVERY = 2000
_FORMATS_VERSION = 2  # raise it when more formats are read, so that what was no media before is probed again


def digest_metadata(file: File, digest: str) -> dict[str, Any]:
    return {f"digest:{file.fingerprint}": digest, f"size:{digest}": file.size}


def window_metadata(clip: Clip, outcome: Measures | Rejection) -> dict[str, Any]:
    return {f"window:{clip.pixels_key}": {"reader_version": READER_VERSION} | asdict(outcome)}


def content_metadata(clip: Clip) -> dict[str, Any]:
    """Return the metadata of a decoded clip that holds wherever its file is."""
    assert clip.measures is not None
    return {f"size:{clip.digest}": clip.file.size} | window_metadata(clip, clip.measures)


def _rejection(stored: dict[str, Any]) -> Rejection | None:
    return Rejection(Reason(stored["reason"]), stored["detail"]) if "reason" in stored else None


def _is_outdated(stored: dict[str, Any]) -> bool:
    return stored.get("reason") == Reason.NOT_MEDIA and stored.get("formats_version") != _FORMATS_VERSION


def _with_measures(clip: Clip, stored: dict[str, Any] | None) -> tuple[Clip, Rejection | None]:
    if not stored or "reason" in stored:
        return clip, _rejection(stored or {})
    return replace(clip, measures=Measures(**stored)), None


def _probe(decoders: Decoders, file: File) -> dict[str, Any]:
    return decoders.probe(file).as_metadata()


def _failure(last_attempt: Any) -> Failure:
    return Failure(describe_error(last_attempt.outcome.exception()))


class FileInfoCache:
    """Answers what a file's header, digest or decoded window is, reading the file only if nothing remembers."""

    def __init__(
        self, cache: Cache, metadata: InputMetadata, *, decode_timeout: float, retries: int, lost: bool = False
    ) -> None:
        """`lost` says that there are stored rows of whose clips `metadata` has nothing."""
        self._cache, self._metadata, self._timeout, self._retries = cache, metadata, decode_timeout, retries
        self._lost, self._stored_sizes = lost, metadata.values("size")

    def may_be_stored(self, file: File) -> bool:
        return self._lost or file.size in self._stored_sizes

    def probes(self, files: Sequence[File], on_file: Callable[[int], None]) -> list[Probe | Rejection | Failure]:
        questions = ((f"probe:{READER_VERSION}:{file.fingerprint}", file, _probe) for file in files)
        return self._ask_decoders(questions, Probe.of, on_file)

    def frame_times(
        self, numbers: Mapping[File, Collection[int]], on_file: Callable[[int], None]
    ) -> dict[File, dict[int, Fraction] | Rejection | Failure]:
        """Return when those frames begin that each file has."""

        def ask(decoders: Decoders, at: File, wanted: list[int]) -> dict[str, Any]:
            return {"times": list(zip(wanted, decoders.frame_times(at, wanted), strict=True))}

        def times(stored: dict[str, Any]) -> dict[int, Fraction]:
            return {number: Fraction(time) for number, time in stored["times"] if time}

        questions = (
            (f"times:{READER_VERSION}:{key_of(file.fingerprint, sorted(each))}", file, partial(ask, wanted=[*each]))
            for file, each in numbers.items()
        )
        return dict(zip(numbers, self._ask_decoders(questions, times, on_file), strict=True))

    def digests(
        self, files: Sequence[File], needed: Sequence[bool], on_file: Callable[[int], None]
    ) -> list[str | Failure | None]:
        """Return each file's digest if it is known or `needed`."""
        wanted, unknown = set(compress(files, needed)), dict[str, File]()
        digests: list[str | Failure | None] = []
        for key, digest in self._known(f"digest:{file.fingerprint}" for file in files):
            if digest is None and (file := files[len(digests)]) in wanted:
                unknown[key] = file
            digests.append(digest)
        if unknown:
            answers = self._compute(unknown, partial(content_digest, cache=self._cache), on_file)
            found = {unknown[key]: answer for key, answer in answers}
            digests = [digest or found.get(file) for file, digest in zip(files, digests, strict=True)]
        for batch in in_batches(zip(files, digests, strict=True)):
            self._metadata.add({f"size:{each}": file.size for file, each in batch if isinstance(each, str)}, used=True)
        return digests

    def windows(
        self, clips: Sequence[Clip], on_file: Callable[[int], None] = lambda _: None
    ) -> list[tuple[Clip, Rejection | Failure | None]]:
        """Give each clip the measures of its window, or its rejection, if that has been decoded."""
        outcomes, from_release_1 = list[tuple[Clip, Rejection | Failure | None]](), list[int]()
        known = self._known(f"window:{clip.pixels_key}" if clip.digest else "" for clip in clips)
        for clip, (_, stored) in zip(clips, known, strict=True):
            if clip.probe.is_steady is None and stored and stored.get("reader_version", 1) == 1:
                from_release_1.append(len(outcomes))
            outcomes.append(_with_measures(clip, stored))
        for at, answer in zip(
            from_release_1, self._compared([clips[at] for at in from_release_1], on_file), strict=True
        ):
            clip = clips[at]
            if isinstance(answer, Rejection | Failure):
                outcomes[at] = clip, answer
            elif answer:
                (outcomes[at],) = self.windows(
                    [replace(clip, window=replace(clip.window, corrections=(*clip.window.corrections, answer)))]
                )
            elif outcomes[at][1]:
                outcomes[at] = clip, None
        return outcomes

    def _compared(
        self, clips: Sequence[Clip], on_file: Callable[[int], None]
    ) -> list[str | Rejection | Failure | None]:
        """Decode once more what release 0.1.0 read from containers whose streams may change on the way, or be joined.

        Only that tells whether a correction changes a window, and so whether its stored row is right.
        """

        def ask(decoders: Decoders, at: File, window: Window) -> dict[str, Any]:
            return {"correction": decoders.correction_of(at, window)}

        questions = ((f"compared:{clip.pixels_key}", clip.file, partial(ask, window=clip.window)) for clip in clips)
        return self._ask_decoders(questions, itemgetter("correction"), on_file)

    def _ask_decoders(
        self,
        questions: Iterable[tuple[str, File, _Question]],
        convert: Callable[[dict[str, Any]], Answer],
        on_file: Callable[[int], None],
    ) -> list[Answer | Rejection | Failure]:
        """Answer each question from the metadata under its key, or else from its file."""
        answers, places, unknown = list[Any](), defaultdict[str, list[int]](list), dict[str, tuple[File, _Question]]()
        for batch in in_batches(questions):
            known = self._metadata.recall((key for key, _, _ in batch), self._cache)
            for key, file, question in batch:
                if (stored := known.get(key)) is None or _is_outdated(stored):
                    places[key].append(len(answers))
                    unknown[key] = file, question
                answers.append(stored and (_rejection(stored) or convert(stored)))
        # Local files are bound by the processors, remote ones by waiting.
        are_local = all(is_local(file.url) for file, _ in unknown.values())
        slots = BoundedSemaphore((os.cpu_count() or 1) * (1 if are_local else 4))
        with Decoders(self._timeout) as decoders:

            def answer(question: tuple[File, _Question]) -> dict[str, Any]:
                try:
                    with slots:
                        return question[1](decoders, make_readable(question[0], self._cache))
                except RejectedError as error:
                    return asdict(error.rejection) | {"formats_version": _FORMATS_VERSION}

            for key, stored in self._compute(unknown, answer, on_file):
                for at in places[key]:
                    answers[at] = stored if isinstance(stored, Failure) else _rejection(stored) or convert(stored)
        return answers

    def _known(self, keys: Iterable[str]) -> Iterator[tuple[str, Any]]:
        for batch in in_batches(keys):
            known = self._metadata.recall(batch, self._cache)
            yield from ((key, known.get(key)) for key in batch)

    def _compute(
        self, files: Mapping[str, Subject], ask: Callable[[Subject], Any], on_file: Callable[[int], None]
    ) -> Iterator[tuple[str, Any]]:
        """Yield each key with its new value, or with a `Failure`."""
        retrying = Retrying(
            retry=retry_if_exception(is_storage_error),
            stop=stop_after_attempt(self._retries + 1),
            wait=wait_incrementing(1, 1),
            retry_error_callback=_failure,
        )

        def attempt(key: str) -> Any:
            answer = retrying(ask, files[key])
            on_file(len(files))
            return answer

        for batch in in_batches(files, _SAVE_EVERY):
            answers = dict(zip(batch, map_small_requests(attempt, batch), strict=True))
            self._metadata.learn({key: it for key, it in answers.items() if not isinstance(it, Failure)}, self._cache)
            yield from answers.items()
