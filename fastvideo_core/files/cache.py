"""What is remembered about input files: in the user's cache folder, which may be deleted, and within one run."""

import functools
import json
import logging
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
from filelock import FileLock

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Value = TypeVar("Value")

_VARIABLE = "FVFLOW_CACHE_DIR"
_BATCH = 900  # an old SQLite takes 999 parameters
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Cache:
    """This machine's downloads and unpacked archives, and a table of what is known of files."""

    chosen: str | None = None  # None lets each node use its own default

    @property
    def root(self) -> Path:
        return Path(self.chosen or os.environ.get(_VARIABLE) or platformdirs.user_cache_dir("fvflow")).expanduser()

    @property
    def is_user_chosen(self) -> bool:
        return bool(self.chosen or os.environ.get(_VARIABLE))

    def get_or_create(self, relative: str, make: Callable[[Path], object]) -> Path:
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

    def get(self, key: str) -> Any:
        return self.recall([key]).get(key)

    def get_or_compute(self, key: str, compute: Callable[[], Value]) -> Value:
        """Return the key's value, which is computed only once. It is stored as JSON, so tuples come back as lists."""
        value: Value | None = self.get(key)
        if value is None:
            value = compute()
            self.remember({key: value})
        return value

    def get_or_compute_all(
        self, keys: Mapping[Item, str], compute: Callable[[list[Item]], Iterable[Value]]
    ) -> dict[Item, Value]:
        """Return each item's value. Those that the cache lacks under their keys are computed in one call."""
        values = self.recall(keys.values())
        if missing := [item for item, key in keys.items() if key not in values]:
            computed = {keys[item]: value for item, value in zip(missing, compute(missing), strict=True)}
            self.remember(computed)
            values |= computed
        return {item: values[key] for item, key in keys.items()}

    def recall(self, keys: Iterable[str]) -> dict[str, Any]:
        found = {}
        with self._database() as database:
            for key in keys:
                if row := database.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchone():
                    found[key] = json.loads(row[0])
        return found

    def remember(self, entries: Mapping[str, Any]) -> None:
        with self._database() as database, database:
            rows = ((key, json.dumps(value)) for key, value in entries.items())
            database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)

    def _make_private_folder(self, folder: Path) -> None:
        """What was fetched with the user's credentials is for the user alone. A named folder keeps its own mode."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.is_user_chosen:
            with suppress(OSError):
                self.root.chmod(0o700)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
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


def in_batches(items: Iterable[Item], size: int = _BATCH) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


class InputMetadata:
    """What a run knows of its input files, such as headers and digests, by key. Threads may share it.

    A million clips have five million entries, so they spill to disk. Each entry records which of the dataset's
    metadata files holds it, and whether the run has used it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._table.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536; "
            "CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT, note INTEGER, used INTEGER) WITHOUT ROWID; BEGIN"
        )
        self._numbers: dict[str, int] = {}  # of the metadata files. 0 is for an entry that none holds

    def add(self, entries: Mapping[str, Any], *, used: bool = False) -> None:
        """An entry that is here already, and with this value, stays in its file."""
        with self._lock:
            self._table.executemany(
                "INSERT INTO facts VALUES (?, ?, 0, ?) ON CONFLICT (key) DO UPDATE "
                "SET note = note * (value = excluded.value), value = excluded.value, used = used OR excluded.used",
                ((key, _encode(value), used) for key, value in entries.items()),
            )

    def add_file(self, file: str, entries: Iterable[tuple[str, Any]]) -> None:
        """Take in the entries of a metadata file that was read, or has just been written."""
        with self._lock:
            number = self._numbers.setdefault(file, len(self._numbers) + 1)
            self._table.executemany(
                "INSERT INTO facts VALUES (?, ?, ?, 0) ON CONFLICT (key) DO UPDATE "
                "SET note = excluded.note, value = excluded.value",
                ((key, _encode(value), number) for key, value in entries),
            )

    def learn(self, entries: Mapping[str, Any], cache: Cache) -> None:
        if entries:
            cache.remember(entries)
            self.add(entries, used=True)

    def recall(self, keys: Iterable[str], cache: Cache) -> dict[str, Any]:
        """Return those that are here, or else in this machine's cache. They then count as used."""
        found: dict[str, Any] = {}
        for batch in in_batches(keys):
            among = f"key IN ({','.join('?' * len(batch))})"
            self._query(f"UPDATE facts SET used = 1 WHERE {among}", *batch)
            here = {
                key: json.loads(it) for key, it in self._query(f"SELECT key, value FROM facts WHERE {among}", *batch)
            }
            cached = cache.recall(rest) if (rest := set(batch) - here.keys() - {""}) else {}
            self.add(cached, used=True)
            found |= here | cached
        return found

    def values(self, kind: str) -> set[Any]:
        """Return the values of the entries whose keys begin with `kind` and a colon."""
        rows = self._query("SELECT DISTINCT value FROM facts WHERE key > ? AND key < ?", f"{kind}:", f"{kind};")
        return {json.loads(value) for (value,) in rows}

    def keys_in_files(self) -> set[str]:
        return {key for (key,) in self._query("SELECT key FROM facts WHERE note")}

    def counts(self) -> dict[str | None, tuple[int, int]]:
        """Count the entries of each file, and the used ones among them. Those of no file are under None."""
        names = {number: file for file, number in self._numbers.items()}
        rows = self._query("SELECT note, COUNT(*), SUM(used) FROM facts GROUP BY note")
        return {names.get(number): (count, used) for number, count, used in rows}

    def not_in_files(self, files: Collection[str], size: int, *, only_used: bool) -> Iterator[list[tuple[str, Any]]]:
        """Yield the entries that none of these files holds, in the order of their keys and `size` at a time."""
        numbers = ",".join(str(self._numbers[file]) for file in files)
        last = ""
        query = (
            f"SELECT key, value FROM facts WHERE key > ? AND note NOT IN ({numbers}) AND used >= ? ORDER BY key LIMIT ?"
        )
        while rows := self._query(query, last, only_used, size):
            yield [(key, json.loads(value)) for key, value in rows]
            last = rows[-1][0]

    def _query(self, query: str, *parameters: Any) -> list[Any]:
        with self._lock:
            return self._table.execute(query, parameters).fetchall()
