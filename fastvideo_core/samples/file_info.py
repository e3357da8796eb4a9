"""What has been learned about input files, so that none is probed, hashed or judged twice.

Facts are remembered in the user's cache and stored with the dataset, which serves a run on another machine.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from threading import BoundedSemaphore
from typing import Any

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_incrementing

from fastvideo_core.files.archives import reachable
from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, content_digest
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.rejections import Failure, Reason, RejectedError, Rejection
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.probe import Measures, Probe
from fastvideo_core.samples.sample import PIXELS_VERSION, Clip

_SAVE_EVERY = 2000


def digest_facts(file: File, digest: str) -> dict[str, Any]:
    return {f"digest:{file.fingerprint}": digest, f"size:{digest}": file.size}


def window_facts(clip: Clip, outcome: Measures | Rejection) -> dict[str, Any]:
    return {f"window:{clip.pixels_key}": asdict(outcome)}


def content_facts(clip: Clip) -> dict[str, Any]:
    """Return the facts of a decoded clip that hold wherever its file is."""
    assert clip.measures is not None
    return {f"size:{clip.digest}": clip.file.size} | window_facts(clip, clip.measures)


def _rejection(fact: dict[str, Any]) -> Rejection | None:
    return Rejection(Reason(fact["reason"]), fact["detail"]) if "reason" in fact else None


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
        keys = [f"probe:{PIXELS_VERSION}:{file.fingerprint}" for file in files]
        unknown = self._unknown(keys, files)
        # Local probes are bound by the processors, remote ones by waiting.
        slots = BoundedSemaphore((os.cpu_count() or 1) * (1 if all(is_local(each.url) for each in files) else 4))
        with Decoders(self._timeout) as decoders:

            def probe(file: File) -> dict[str, Any]:
                try:
                    with slots:
                        return asdict(decoders.probe(reachable(file, self._cache)))
                except RejectedError as error:
                    return asdict(error.rejection)

            failures = self._find_out(unknown, probe, on_file)
        return [failures.get(key) or _rejection(self.used[key]) or Probe(**self.used[key]) for key in keys]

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

    def windows(self, clips: Sequence[Clip]) -> list[Measures | Rejection | None]:
        """Recall what decoding each clip's window showed, if that has been done."""
        keys = [f"window:{clip.pixels_key}" if clip.digest else "" for clip in clips]
        self._recall(keys)
        return [(fact := self.used.get(key)) and (_rejection(fact) or Measures(**fact)) for key in keys]

    def _recall(self, keys: Iterable[str]) -> None:
        wanted = set(keys) - self.used.keys()
        self.used |= {key: self._stored[key] for key in wanted if key in self._stored}
        if rest := wanted - self.used.keys() - {""}:
            self.used |= self._cache.recall(rest)

    def _unknown(self, keys: Sequence[str], files: Sequence[File]) -> dict[str, File]:
        self._recall(keys)
        return {key: file for key, file in zip(keys, files, strict=True) if key not in self.used}

    def _find_out(
        self, files: dict[str, File], ask: Callable[[File], Any], on_file: Callable[[int], None]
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
