"""The files that a worker is decoding, each fetched and hashed once for all of its windows."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import content_digest, on_this_disk
from fastvideo_core.files.file import File


@dataclass
class _Copy:
    users: int = 0
    fetched: tuple[File, str] | None = None
    fetching: threading.Lock = field(default_factory=threading.Lock)
    removal: ExitStack = field(default_factory=ExitStack)


class LocalCopies:
    """Shared by threads. A copy goes with its last user, unless it is the one that is kept for later windows."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._lock = cache, threading.Lock()
        self._copies: dict[File, _Copy] = {}
        self._kept: File | None = None

    @contextmanager
    def of(self, file: File, *, keep: bool) -> Iterator[tuple[File, str]]:
        """Yield the file on this disk, and its digest. With `keep`, it stays until another file is asked for."""
        with self._lock:
            copy = self._copies.setdefault(file, _Copy())
            copy.users += 1
            self._kept = file if keep else None
            self._remove_idle()
        try:
            with copy.fetching:
                if copy.fetched is None:
                    local = copy.removal.enter_context(on_this_disk(file, self._cache))
                    copy.fetched = local, content_digest(local, self._cache)
            yield copy.fetched
        finally:
            with self._lock:
                copy.users -= 1
                self._remove_idle()

    def close(self) -> None:
        with self._lock:
            self._kept = None
            self._remove_idle()

    def _remove_idle(self) -> None:
        for file in [file for file, copy in self._copies.items() if not copy.users and file != self._kept]:
            self._copies.pop(file).removal.close()
