"""Caches what is costly to learn about input files, such as downloads, headers and digests.

`Cache` is this machine's cache folder, which may be deleted at any time. `InputMetadata` lasts for one run.
"""

import functools
import json
import logging
import math
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import platformdirs
from filelock import FileLock

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Value = TypeVar("Value")

_CACHE_DIR_VARIABLE = "FVFLOW_CACHE_DIR"
_MAX_SQL_PARAMETERS = 900  # an old SQLite takes 999 parameters
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Cache:
    """This machine's downloads and unpacked archives, and an SQLite table of JSON values by key."""

    folder: str | None = None  # None lets each node use its own default

    @property
    def root(self) -> Path:
        folder = self.folder or os.environ.get(_CACHE_DIR_VARIABLE) or platformdirs.user_cache_dir("fvflow")
        return Path(folder).expanduser()

    @property
    def is_user_chosen(self) -> bool:
        return bool(self.folder or os.environ.get(_CACHE_DIR_VARIABLE))

    def get_or_create(self, relative: str, make: Callable[[Path], object]) -> Path:
        """Return the cached file or folder at `relative`. If it is absent, one process makes it, atomically."""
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
        """Return each item's value. The items whose keys are not cached are computed in a single call."""
        values = self.recall(keys.values())
        if missing := [item for item, key in keys.items() if key not in values]:
            computed = {keys[item]: value for item, value in zip(missing, compute(missing), strict=True)}
            self.remember(computed)
            values |= computed
        return {item: values[key] for item, key in keys.items()}

    def recall(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the cached value of each of these keys that has one."""
        found = {}
        with self._database() as database:
            for key in keys:
                if row := database.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchone():
                    found[key] = json.loads(row[0])
        return found

    def remember(self, entries: Mapping[str, Any]) -> None:
        """Store these JSON values by key, in place of any earlier ones."""
        with self._database() as database, database:  # entering the connection makes this one transaction
            rows = ((key, json.dumps(value)) for key, value in entries.items())
            database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)

    def _make_private_folder(self, folder: Path) -> None:
        """Create a folder that only the user can read, since downloads may have needed the user's credentials."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.is_user_chosen:  # a folder that the user chose keeps its mode
            with suppress(OSError):
                self.root.chmod(0o700)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """Open the database. If it is damaged, full or read-only, warn and carry on without it."""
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
    """Remove the partial files of killed processes. A live process still holds the lock of its file."""
    for partial in folder.glob(".*.partial"):
        lock = partial.with_suffix(".lock")
        if lock.exists():
            with suppress(OSError), FileLock(lock, timeout=0):  # a held lock raises Timeout, which is an OSError
                _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def in_batches(items: Iterable[Item], size: int = _MAX_SQL_PARAMETERS) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def fill_batches(
    groups: Iterable[tuple[list[Item], int]], max_size: float, max_items: float = math.inf
) -> Iterator[list[Item]]:
    """Join consecutive (items, size) groups into batches within both limits. A group is never split."""
    batch: list[Item] = []
    batch_size = 0
    for items, size in groups:
        if batch and (len(batch) + len(items) > max_items or batch_size + size > max_size):
            yield batch
            batch = []
            batch_size = 0
        batch += items
        batch_size += size
    if batch:
        yield batch


class EntryCounts(NamedTuple):
    total: int
    used: int  # by this run


class InputMetadata:
    """One run's key-value store for metadata of input files, such as headers and digests. Threads may share it.

    A million clips have five million entries, so the store is a temporary SQLite table that spills to disk. Each entry
    records which of the dataset's metadata files holds it, and whether the run has used it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connection = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._connection.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536; "
            "CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT, file INTEGER, used INTEGER) WITHOUT ROWID; BEGIN"
        )
        self._file_numbers: dict[str, int] = {}  # by metadata file. An entry that is in no file has 0

    def add(self, entries: Mapping[str, Any], *, used: bool = False) -> None:
        """Add or update entries. An entry stays assigned to its metadata file only if its value is unchanged."""
        with self._lock:
            self._connection.executemany(
                "INSERT INTO entries VALUES (?, ?, 0, ?) ON CONFLICT (key) DO UPDATE "
                "SET file = file * (value = excluded.value), value = excluded.value, used = used OR excluded.used",
                ((key, _encode(value), used) for key, value in entries.items()),
            )

    def add_file(self, file: str, entries: Iterable[tuple[str, Any]]) -> None:
        """Add the entries of a metadata file that has just been read or written."""
        with self._lock:
            number = self._file_numbers.setdefault(file, len(self._file_numbers) + 1)
            self._connection.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, 0) ON CONFLICT (key) DO UPDATE "
                "SET file = excluded.file, value = excluded.value",
                ((key, _encode(value), number) for key, value in entries),
            )

    def learn(self, entries: Mapping[str, Any], cache: Cache) -> None:
        """Store newly computed entries, both here and in this machine's cache."""
        if entries:
            cache.remember(entries)
            self.add(entries, used=True)

    def recall(self, keys: Iterable[str], cache: Cache) -> dict[str, Any]:
        """Look the keys up here, or else in this machine's cache, and mark the entries found as used."""
        found: dict[str, Any] = {}
        for batch in in_batches(keys):
            condition = f"key IN ({','.join('?' * len(batch))})"
            self._query(f"UPDATE entries SET used = 1 WHERE {condition}", *batch)
            rows = self._query(f"SELECT key, value FROM entries WHERE {condition}", *batch)
            stored = {key: json.loads(value) for key, value in rows}
            missing = set(batch) - stored.keys() - {""}
            cached = cache.recall(missing) if missing else {}
            self.add(cached, used=True)
            found |= stored | cached
        return found

    def values(self, kind: str) -> set[Any]:
        """Return the values of the entries whose keys begin with `kind` and a colon."""
        # ";" is the character after ":", so this range holds exactly the keys with that prefix.
        rows = self._query("SELECT DISTINCT value FROM entries WHERE key > ? AND key < ?", f"{kind}:", f"{kind};")
        return {json.loads(value) for (value,) in rows}

    def keys_in_files(self) -> set[str]:
        return {key for (key,) in self._query("SELECT key FROM entries WHERE file")}

    def counts(self) -> dict[str | None, EntryCounts]:
        """Count all entries and the used entries of each metadata file. Entries in no file are under None."""
        names = {number: file for file, number in self._file_numbers.items()}
        rows = self._query("SELECT file, COUNT(*), SUM(used) FROM entries GROUP BY file")
        return {names.get(number): EntryCounts(count, used) for number, count, used in rows}

    def not_in_files(self, files: Collection[str], size: int, *, only_used: bool) -> Iterator[list[tuple[str, Any]]]:
        """Yield the entries that are in none of these metadata files, sorted by key, in batches of `size`."""
        numbers = ",".join(str(self._file_numbers[file]) for file in files)
        condition = f"key > ? AND file NOT IN ({numbers}) AND used >= ?"
        query = f"SELECT key, value FROM entries WHERE {condition} ORDER BY key LIMIT ?"
        last_key = ""
        while rows := self._query(query, last_key, only_used, size):
            yield [(key, json.loads(value)) for key, value in rows]
            last_key = rows[-1][0]

    def _query(self, query: str, *parameters: Any) -> list[Any]:
        with self._lock:
            return self._connection.execute(query, parameters).fetchall()
