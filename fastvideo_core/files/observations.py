"""What listings answered while an input was read. If each would answer the same now, the input is unchanged."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

Question = Literal["tree", "children", "stat", "exists"]

_MOST = 10_000
_recording: list["Observations"] = []


class _Version(Protocol):
    @property
    def url(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def stamp(self) -> str: ...


Found = TypeVar("Found", bound=_Version)


@dataclass(eq=False)
class Observations:
    """A digest of each answer. A listing of a folder around `output` leaves out what is in there."""

    output: str
    answers: dict[tuple[Question, str], str] = field(default_factory=dict)
    are_complete: bool = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what any thread of this process asks within the block."""
        _recording.append(self)
        try:
            yield
        finally:
            _recording.remove(self)

    def note(self, question: Question, location: str, answer: str) -> None:
        if len(self.answers) >= _MOST or self.answers.setdefault((question, location), answer) != answer:
            self.are_complete = False

    def counts(self, location: str, file: _Version) -> bool:
        inside = f"{self.output}/"
        return not file.url.startswith(inside) or f"{location}/".startswith(inside)


def observed(question: Question, location: str, files: Iterable[tuple[str, Found]]) -> Iterator[tuple[str, Found]]:
    """Pass on a listing, and record it if it is read to its end. Its order does not matter."""
    sums = dict.fromkeys(_recording, 0)
    for name, file in files:
        for observations in sums:
            if observations.counts(location, file):
                line = f"{name}\0{file.size}\0{file.stamp}".encode(errors="surrogatepass")
                sums[observations] += int.from_bytes(hashlib.blake2b(line, digest_size=16).digest())
        yield name, file
    for observations, total in sums.items():
        observations.note(question, location, f"{total:x}")


def exists(path: str) -> bool:
    """Say whether there is a local file or folder, by a path that may be relative to the working directory."""
    is_there = os.path.exists(path)
    for observations in _recording:
        observations.note("exists", path, os.path.abspath(path) if is_there else "")
    return is_there
