"""What a stored row is, whatever its name or place: its content, and the footage that it shows."""

from collections.abc import Iterable, Set
from typing import NamedTuple

from fastvideo_core.dataset.metadata_files import IndexRow
from fastvideo_core.keys import key_of

_KEY_DIGITS = 12


class RowIdentity(NamedTuple):
    """The keys by which a row is recognised in another dataset, or in another version of its own."""

    id: str
    content: str  # changes with any of its tensors
    footage: tuple[str, ...]  # rows that share one of these keys show the same video or prompt
    name: str  # the key of its file's name, or empty for a prompt

    def is_among(self, footage: Set[str]) -> bool:
        """Whether it shows any of that footage. Footage that was stored without a digest is also known by its name."""
        return self.name in footage or not footage.isdisjoint(self.footage)


def indexed_identity(row: IndexRow, name: str, digest: str) -> RowIdentity:
    """Identify a row of ours. `digest` is that of its source file, or empty if the dataset did not record it."""
    content = key_of(row.part_keys)[:_KEY_DIGITS]
    latents = row.part_keys.get("latent", "")[:_KEY_DIGITS]
    footage = tuple(key for key in (digest or name, row.input_key, latents) if key)
    return RowIdentity(row.id, content, footage, name)


def unindexed_identity(id: str, name: str, file_key: object, position: int) -> RowIdentity:
    """Identify a row by its place in one version of a parquet file, since its tensors are too large to read."""
    content = key_of(file_key, position)[:_KEY_DIGITS]
    return RowIdentity(id, content, (content, name) if name else (content,), name)


def footage_of(rows: Iterable[RowIdentity]) -> set[str]:
    return {key for row in rows for key in row.footage}


def join_keys(keys: Iterable[str]) -> str:
    """Return a set of keys as one string, which JSON reads far faster than a list. `str.split` undoes it."""
    return " ".join(sorted(keys))
