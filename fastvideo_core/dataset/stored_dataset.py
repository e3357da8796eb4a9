"""Everything in a dataset that a run can build on: its newest version, and what killed runs had finished.

Where manifests or indexes are lost, the data files stand in for them.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import WRONG_CHECKSUM, listed_damage, size_and_sha256
from fastvideo_core.dataset.manifest import Manifest, Shard, StoredRequest
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, Index, IndexedShard, read_input_metadata
from fastvideo_core.dataset.recovery import Recovery, latest_request, read_footer
from fastvideo_core.dataset.writer import FolderMismatch
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import InputMetadata
from fastvideo_core.files.fetch import concurrently, map_small_requests
from fastvideo_core.files.storage import Storage


@dataclass(frozen=True)
class StoredDataset:
    """A dataset's shards and records, as a run found them."""

    manifest: Manifest
    request: StoredRequest | None  # of the last run that a manifest or a data file tells of
    last_version: int
    committed: list[IndexedShard]
    recovered: list[IndexedShard]  # finished by a run that was killed before its commit
    spares: list[IndexedShard]  # replaced, but their tensors may serve
    unrecorded: list[str]  # live data files that no readable manifest lists
    input_metadata: InputMetadata
    committed_metadata_keys: set[str]  # about the committed rows' inputs, if a shard has lost its index
    knows_its_inputs: bool
    has_staged_parts: bool
    has_lost_records: bool

    @property
    def shards(self) -> list[IndexedShard]:
        return [*self.committed, *self.recovered, *self.spares]


def read_stored(storage: Storage, manifest: Manifest) -> StoredDataset:
    reader = _ShardReader(storage)
    mismatch = FolderMismatch.of(storage, manifest)
    unrecorded = mismatch.unrecorded
    staged = paths.staged_files(storage)

    # Live files that no manifest lists are a lost version's. It had replaced those that it moved away.
    replaced = set(mismatch.absent).difference(staged) if unrecorded else set()
    listed = map_small_requests(reader.indexed, manifest.shards)
    committed = [each for each in listed if each.shard.file not in replaced]
    committed += concurrently(reader.recovery.shard, unrecorded)
    spares = concurrently(reader.indexed, manifest.spares)
    spares += (each for each in listed if each.shard.file in replaced)
    spares += reader.predecessors_of_damaged(committed, spares)

    receipts = list(filter(None, concurrently(reader.receipt, storage.children(paths.RECEIPTS))))
    known = {*manifest.files, *unrecorded}
    recovered = concurrently(reader.indexed, [shard for shard, _ in receipts if shard.file not in known])
    held = [each.shard.file for each in (*committed, *recovered, *spares) if each.shard.file]
    known |= {*manifest.leftovers, *held}
    unreceipted = [file for file in staged if file not in known and reader.own_index(file)]
    recovered += concurrently(reader.recovery.shard, unreceipted)

    input_metadata, lacks_metadata = read_input_metadata(storage, manifest)
    needs_keys = not unrecorded and not lacks_metadata and any(each.unindexed for each in committed)
    stored_keys = input_metadata.keys_in_files() if needs_keys else set()
    lacks_metadata = lacks_metadata or bool(unrecorded)
    files = held + unreceipted if lacks_metadata else unreceipted
    footers = list(filter(None, concurrently(partial(read_footer, storage), files)))
    for learned in (*(footer.input_metadata for footer in footers), *(each for _, each in receipts)):
        input_metadata.add(learned)
    is_on_record = manifest.stands_in_from is None and all(each.has_index_file for each in committed)
    return StoredDataset(
        manifest,
        *latest_request(storage, manifest, unrecorded),
        committed,
        recovered,
        spares,
        unrecorded,
        input_metadata=input_metadata,
        committed_metadata_keys=stored_keys,
        knows_its_inputs=all(footer.index for footer in footers),
        has_staged_parts=bool(storage.children(paths.STAGED_PARTS)),
        has_lost_records=lacks_metadata or not is_on_record,
    )


def mark_checksum_failures(storage: Storage, stored: StoredDataset, names: Collection[str]) -> StoredDataset:
    """Read the files of the named shards, and mark those as damaged that fail their checksum."""
    if not names:
        return stored
    known = {each.shard.name for each in stored.committed}
    if unknown := set(names) - known:
        name = min(unknown)
        raise RequestError(f"The dataset has no shard '{name}'.{suggest_name(name, known)} See `fvflow status`.")

    def checked(each: IndexedShard) -> IndexedShard:
        shard = each.shard
        with suppress(FileNotFoundError):
            is_checked = shard.name in names and shard.state != "damaged"
            if not is_checked or not shard.file or size_and_sha256(storage, shard.file)[1] == shard.sha256:
                return each
        return replace(each, shard=shard.damaged(WRONG_CHECKSUM))

    committed = concurrently(checked, stored.committed)
    earlier = _ShardReader(storage).predecessors_of_damaged(committed, stored.spares)
    return replace(stored, committed=committed, spares=[*stored.spares, *earlier])


class _ShardReader:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._sizes = paths.data_sizes(storage)
        self.recovery = Recovery(storage)

    def receipt(self, name: str) -> tuple[Shard, dict[str, Any]] | None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # the shard's own footer then serves
            receipt = json.loads(self._storage.read(f"{paths.RECEIPTS}/{name}"))
            return Shard.model_validate(receipt["shard"]), dict(receipt["facts"])
        return None

    def indexed(self, shard: Shard) -> IndexedShard:
        """Read the shard's index, and mark it as damaged if a listing is enough to tell."""
        try:
            each = IndexedShard(shard, Index.read(self._storage, shard.index))
        except DamagedMetadataError as error:
            lost = IndexedShard(shard.damaged(str(error)), Index(), has_index_file=False)
            each = self.recovery.shard(shard.file, shard) if shard.file else lost
        if damage := listed_damage(self._storage, shard, self._sizes):
            return replace(each, shard=shard.damaged(damage), unindexed=None)
        return each

    def own_index(self, file: str) -> Index | None:
        footer = read_footer(self._storage, file)
        return footer.index if footer else None

    def predecessors_of_damaged(self, committed: list[IndexedShard], spares: list[IndexedShard]) -> list[IndexedShard]:
        """An earlier file of a damaged shard may now hold the only copy of some of its tensors."""
        damaged = {each.shard.name for each in committed if each.shard.state == "damaged"}
        known = {each.shard.file for each in (*committed, *spares)}
        return [
            IndexedShard(Shard(name=paths.shard_of(file), file=file, size=size), index, has_index_file=False)
            for file, size in self._sizes.items()
            if paths.shard_of(file) in damaged and file not in known and (index := self.own_index(file))
        ]


def write_receipt(storage: Storage, shard: Shard, input_metadata: dict[str, Any]) -> None:
    """Record a finished shard, so that a run that is killed before its commit need not read it again."""
    receipt = {"shard": shard.model_dump(), "facts": input_metadata}
    storage.write(f"{paths.RECEIPTS}/{shard.file or shard.name}.json", json.dumps(receipt).encode())
