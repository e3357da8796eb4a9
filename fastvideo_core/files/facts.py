"""The facts about an input's files that a run has at hand. A million clips have five million, so they spill to disk."""

import json
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from fastvideo_core.files.cache import Cache

Item = TypeVar("Item")

_BATCH = 900  # an old SQLite takes 999 parameters
_encode = json.JSONEncoder(separators=(",", ":")).encode


def in_batches(items: Iterable[Item], size: int = _BATCH) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


class Facts:
    """Facts by key. It knows which note holds each, and which the run has used. Threads may share it."""

    def __init__(self) -> None:
        self._lock, self._table = threading.Lock(), sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._table.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536; "
            "CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT, note INTEGER, used INTEGER) WITHOUT ROWID; BEGIN"
        )
        self._numbers: dict[str, int] = {}  # of the notes. 0 is for a fact that none holds

    def add(self, facts: Mapping[str, Any], *, used: bool = False) -> None:
        """A fact that is here already, and with this value, stays in its note."""
        with self._lock:
            self._table.executemany(
                "INSERT INTO facts VALUES (?, ?, 0, ?) ON CONFLICT (key) DO UPDATE "
                "SET note = note * (value = excluded.value), value = excluded.value, used = used OR excluded.used",
                ((key, _encode(value), used) for key, value in facts.items()),
            )

    def add_note(self, note: str, facts: Iterable[tuple[str, Any]]) -> None:
        """Take in the facts of a note that was read, or has just been written."""
        with self._lock:
            number = self._numbers.setdefault(note, len(self._numbers) + 1)
            self._table.executemany(
                "INSERT INTO facts VALUES (?, ?, ?, 0) ON CONFLICT (key) DO UPDATE "
                "SET note = excluded.note, value = excluded.value",
                ((key, _encode(value), number) for key, value in facts),
            )

    def learn(self, facts: Mapping[str, Any], cache: Cache) -> None:
        if facts:
            cache.remember(facts)
            self.add(facts, used=True)

    def recall(self, keys: Iterable[str], cache: Cache) -> dict[str, Any]:
        """Return those that are here, or else in this machine's cache. They then count as used."""
        found: dict[str, Any] = {}
        for batch in in_batches(keys):
            among = f"key IN ({','.join('?' * len(batch))})"
            self._ask(f"UPDATE facts SET used = 1 WHERE {among}", *batch)
            here = {key: json.loads(it) for key, it in self._ask(f"SELECT key, value FROM facts WHERE {among}", *batch)}
            cached = cache.recall(rest) if (rest := set(batch) - here.keys() - {""}) else {}
            self.add(cached, used=True)
            found |= here | cached
        return found

    def values(self, kind: str) -> set[Any]:
        """Return the values of the facts whose keys begin with `kind` and a colon."""
        rows = self._ask("SELECT DISTINCT value FROM facts WHERE key > ? AND key < ?", f"{kind}:", f"{kind};")
        return {json.loads(value) for (value,) in rows}

    def noted_keys(self) -> set[str]:
        return {key for (key,) in self._ask("SELECT key FROM facts WHERE note")}

    def counts(self) -> dict[str | None, tuple[int, int]]:
        """Count the facts of each note, and the used ones among them. Those of no note are under None."""
        names = {number: note for note, number in self._numbers.items()}
        rows = self._ask("SELECT note, COUNT(*), SUM(used) FROM facts GROUP BY note")
        return {names.get(number): (count, used) for number, count, used in rows}

    def outside(self, notes: Collection[str], size: int, *, only_used: bool) -> Iterator[list[tuple[str, Any]]]:
        """Yield the facts that none of these notes holds, in the order of their keys and `size` at a time."""
        numbers, last = ",".join(str(self._numbers[note]) for note in notes), ""
        query = (
            f"SELECT key, value FROM facts WHERE key > ? AND note NOT IN ({numbers}) AND used >= ? ORDER BY key LIMIT ?"
        )
        while rows := self._ask(query, last, only_used, size):
            yield [(key, json.loads(value)) for key, value in rows]
            last = rows[-1][0]

    def _ask(self, query: str, *parameters: Any) -> list[Any]:
        with self._lock:
            return self._table.execute(query, parameters).fetchall()
