"""What has been learned about input files, so that none is probed, hashed or judged twice.

Facts are remembered in the user's cache and stored with the dataset, which serves a run on another machine.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from functools import partial
from threading import BoundedSemaphore
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_incrementing

from fastvideo_core.files.archives import reachable
from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, content_digest
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.keys import key_of
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.probe import READER_VERSION, Measures, Probe, Window
from fastvideo_core.samples.sample import Clip

Subject = TypeVar("Subject")
_Question = Callable[[Decoders, File], dict[str, Any]]

_SAVE_EVERY = 2000


def digest_facts(file: File, digest: str) -> dict[str, Any]:
    return {f"digest:{file.fingerprint}": digest, f"size:{digest}": file.size}


def window_facts(clip: Clip, outcome: Measures | Rejection) -> dict[str, Any]:
    return {f"window:{clip.pixels_key}": {"reader_version": READER_VERSION} | asdict(outcome)}


def content_facts(clip: Clip) -> dict[str, Any]:
    """Return the facts of a decoded clip that hold wherever its file is."""
    assert clip.measures is not None
    return {f"size:{clip.digest}": clip.file.size} | window_facts(clip, clip.measures)


def _rejection(fact: dict[str, Any]) -> Rejection | None:
    return Rejection(Reason(fact["reason"]), fact["detail"]) if "reason" in fact else None


def _as_seen(clip: Clip, fact: dict[str, Any] | None) -> tuple[Clip, Rejection | None]:
    if not fact or "reason" in fact:
        return clip, _rejection(fact or {})
    return replace(clip, measures=Measures(**fact)), None


def _probe(decoders: Decoders, file: File) -> dict[str, Any]:
    return decoders.probe(file).as_fact()


def _failure(last_attempt: Any) -> Failure:
    return Failure(describe(last_attempt.outcome.exception()))


class FileInfoCache:
    """Answers what a file's header, digest or decoded window is, reading the file only if nothing remembers."""

    def __init__(
        self, cache: Cache, stored: Mapping[str, Any], *, decode_timeout: float, retries: int, lost: bool = False
    ) -> None:
        """`lost` says that there are stored rows of whose clips `stored` knows nothing."""
        self._cache, self._stored, self._timeout, self._retries = cache, stored, decode_timeout, retries
        self._lost = lost
        self._stored_sizes = {size for key, size in stored.items() if key.startswith("size:")}
        self.used: dict[str, Any] = {}

    def may_be_stored(self, file: File) -> bool:
        return self._lost or file.size in self._stored_sizes

    def learn(self, facts: Mapping[str, Any]) -> None:
        if facts:
            self._cache.remember(facts)
            self.used |= facts

    def probes(self, files: Sequence[File], on_file: Callable[[int], None]) -> list[Probe | Rejection | Failure]:
        keys = [f"probe:{READER_VERSION}:{file.fingerprint}" for file in files]
        unknown = {key: (file, _probe) for key, file in self._unknown(keys, files).items()}
        failures = self._ask_decoders(unknown, on_file)
        return [failures.get(key) or _rejection(self.used[key]) or Probe.of(self.used[key]) for key in keys]

    def frame_times(
        self, numbers: Mapping[File, Collection[int]], on_file: Callable[[int], None]
    ) -> dict[File, dict[int, Fraction] | Rejection | Failure]:
        """Return when those frames begin that each file has."""

        def ask(decoders: Decoders, at: File, wanted: list[int]) -> dict[str, Any]:
            return {"times": list(zip(wanted, decoders.frame_times(at, wanted), strict=True))}

        keys = {
            f"times:{READER_VERSION}:{key_of(file.fingerprint, sorted(each))}": file for file, each in numbers.items()
        }
        unknown = self._unknown([*keys], [*keys.values()])
        failures = self._ask_decoders(
            {key: (file, partial(ask, wanted=[*numbers[file]])) for key, file in unknown.items()}, on_file
        )
        return {
            file: failures.get(key)
            or _rejection(self.used[key])
            or {number: Fraction(time) for number, time in self.used[key]["times"] if time}
            for key, file in keys.items()
        }

    def digests(
        self, files: Sequence[File], needed: Sequence[bool], on_file: Callable[[int], None]
    ) -> list[str | Failure | None]:
        """Return each file's digest if it is known or `needed`."""
        keys = [f"digest:{file.fingerprint}" for file in files]
        wanted = {key for key, is_needed in zip(keys, needed, strict=True) if is_needed}
        unknown = {key: file for key, file in self._unknown(keys, files).items() if key in wanted}
        failures = self._find_out(unknown, partial(content_digest, cache=self._cache), on_file)
        for key, file in zip(keys, files, strict=True):
            if key in self.used:
                self.used[f"size:{self.used[key]}"] = file.size
        return [failures.get(key) or self.used.get(key) for key in keys]

    def windows(
        self, clips: Sequence[Clip], on_file: Callable[[int], None] = lambda _: None
    ) -> list[tuple[Clip, Rejection | Failure | None]]:
        """Give each clip the measures of its window, or its rejection, if that has been decoded."""
        keys = [f"window:{clip.pixels_key}" if clip.digest else "" for clip in clips]
        self._recall(keys)
        outcomes: list[tuple[Clip, Rejection | Failure | None]] = [
            _as_seen(clip, self.used.get(key)) for clip, key in zip(clips, keys, strict=True)
        ]
        doubted = [
            at
            for at, (clip, key) in enumerate(zip(clips, keys, strict=True))
            if clip.probe.is_steady is None and key in self.used and self.used[key].get("reader_version", 1) == 1
        ]
        for at, answer in zip(doubted, self._compared([clips[at] for at in doubted], on_file), strict=True):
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

        keys = [f"compared:{clip.pixels_key}" for clip in clips]
        self._recall(keys)
        unknown = {
            key: (clip.file, partial(ask, window=clip.window))
            for key, clip in zip(keys, clips, strict=True)
            if key not in self.used
        }
        failures = self._ask_decoders(unknown, on_file)
        return [failures.get(key) or _rejection(self.used[key]) or self.used[key]["correction"] for key in keys]

    def _ask_decoders(
        self, questions: Mapping[str, tuple[File, _Question]], on_file: Callable[[int], None]
    ) -> dict[str, Failure]:
        # Local files are bound by the processors, remote ones by waiting.
        are_local = all(is_local(file.url) for file, _ in questions.values())
        slots = BoundedSemaphore((os.cpu_count() or 1) * (1 if are_local else 4))
        with Decoders(self._timeout) as decoders:

            def answer(question: tuple[File, _Question]) -> dict[str, Any]:
                try:
                    with slots:
                        return question[1](decoders, reachable(question[0], self._cache))
                except RejectedError as error:
                    return asdict(error.rejection)

            return self._find_out(questions, answer, on_file)

    def _recall(self, keys: Iterable[str]) -> None:
        wanted = set(keys) - self.used.keys()
        self.used |= {key: self._stored[key] for key in wanted if key in self._stored}
        if rest := wanted - self.used.keys() - {""}:
            self.used |= self._cache.recall(rest)

    def _unknown(self, keys: Sequence[str], files: Sequence[File]) -> dict[str, File]:
        self._recall(keys)
        return {key: file for key, file in zip(keys, files, strict=True) if key not in self.used}

    def _find_out(
        self, files: Mapping[str, Subject], ask: Callable[[Subject], Any], on_file: Callable[[int], None]
    ) -> dict[str, Failure]:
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

        keys, failures = list(files), dict[str, Failure]()
        for at in range(0, len(keys), _SAVE_EVERY):
            batch = keys[at : at + _SAVE_EVERY]
            answers = dict(zip(batch, concurrently(attempt, batch), strict=True))
            failures |= {key: answer for key, answer in answers.items() if isinstance(answer, Failure)}
            self.learn({key: answer for key, answer in answers.items() if key not in failures})
        return failures
