"""The user's cache folder on this machine. Everything in it can be deleted between runs."""

import functools
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cache:
    """This machine's downloads and unpacked archives, and a table of what is known of files."""

    chosen: str | None = None  # None lets each node use its own default

    @property
    def root(self) -> Path:
        return Path(self._named or platformdirs.user_cache_dir("fvflow")).expanduser()

    @property
    def is_named(self) -> bool:
        return bool(self._named)

    @property
    def _named(self) -> str | None:
        return self.chosen or os.environ.get("FVFLOW_CACHE_DIR")

    def once(self, relative: str, make: Callable[[Path], object]) -> Path:
        """Return the file or folder at `relative`. If absent, one process makes it, and it appears only when whole."""
        path = self.root / relative
        if not path.exists():
            self._make_private_folder(path.parent)
            _remove_abandoned_partials_once(path.parent)
            with FileLock(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    partial = path.with_name(f".{path.name}.partial")
                    _remove(partial)
                    try:
                        make(partial)
                        partial.rename(path)
                    finally:
                        _remove(partial)
        return path

    def recall(self, keys: Iterable[str]) -> dict[str, Any]:
        found = {}
        with self._memory() as database:
            for key in keys:
                if row := database.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchone():
                    found[key] = json.loads(row[0])
        return found

    def remember(self, facts: Mapping[str, Any]) -> None:
        with self._memory() as database, database:
            rows = ((key, json.dumps(value)) for key, value in facts.items())
            database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)

    def _make_private_folder(self, folder: Path) -> None:
        """What was fetched with the user's credentials is for the user alone. A named folder keeps its own mode."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.is_named:
            with suppress(OSError):
                self.root.chmod(0o700)

    @contextmanager
    def _memory(self) -> Iterator[sqlite3.Connection]:
        """Open the table. A cache that is damaged, full or read-only costs time, never the run."""
        table = "CREATE TABLE IF NOT EXISTS facts (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID"
        path = self.root / "facts.sqlite"
        try:
            self._make_private_folder(self.root)
            if not path.exists():
                path.touch(mode=0o600)
            database = sqlite3.connect(path, timeout=30)
            database.execute(table)
        except (OSError, sqlite3.Error) as error:
            log.warning("Working without the cache %s (%s). Delete it or choose another --cache-dir.", path, error)
            database = sqlite3.connect(":memory:")
            database.execute(table)
        with closing(database):
            try:
                yield database
            except sqlite3.Error as error:
                log.warning("The cache %s is not usable (%s). Delete it or choose another --cache-dir.", path, error)


@functools.cache  # a folder of downloads may hold a million files
def _remove_abandoned_partials_once(folder: Path) -> None:
    """Remove what a killed process had begun to make. One that lives holds its lock."""
    for partial in folder.glob(".*.partial"):
        lock = partial.with_suffix(".lock")
        if lock.exists():
            with suppress(OSError), FileLock(lock, timeout=0):  # its Timeout is an OSError
                _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
