"""Collects everything in a dataset's folder that a run can reuse: the newest version, and killed runs' finished shards.

Where manifests or indexes are lost, their contents are recovered from the data files.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import WRONG_CHECKSUM, size_and_sha256
from fastvideo_core.dataset.manifest import Manifest, Shard, StoredRequest
from fastvideo_core.dataset.metadata_files import IndexedShard, read_input_metadata
from fastvideo_core.dataset.recovery import ShardReader, latest_request, read_footer
from fastvideo_core.dataset.writer import FolderMismatch
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import InputMetadata
from fastvideo_core.files.fetch import concurrently, map_small_requests
from fastvideo_core.files.storage import Storage
from fastvideo_core.summary import format_command


@dataclass(frozen=True)
class StoredDataset:
    """A dataset's manifest, shards and input metadata, as a run found them."""

    manifest: Manifest
    request: StoredRequest | None  # of the latest run that a manifest or a data file records
    last_version: int  # the highest version that a manifest or a data file's footer shows
    committed: list[IndexedShard]
    recovered: list[IndexedShard]  # finished by a run that was killed before its commit
    spares: list[IndexedShard]  # replaced shards whose tensors may still be reused
    unrecorded: list[str]  # live data files that no readable manifest lists
    input_metadata: InputMetadata
    metadata_keys: set[str]  # of the stored input metadata; filled only if a shard has lost its index
    knows_its_inputs: bool  # False if lost input metadata cannot be restored from the data files' footers
    has_staged_parts: bool
    has_lost_records: bool  # whether a manifest, an index file or input metadata is missing or damaged

    @property
    def shards(self) -> list[IndexedShard]:
        return [*self.committed, *self.recovered, *self.spares]

    @property
    def committed_request(self) -> StoredRequest | None:
        """The request of the committed rows, if there are any. `request` may be of a trial that was abandoned."""
        return self.request if self.unrecorded else self.manifest.request or self.request


def read_stored(storage: Storage, manifest: Manifest) -> StoredDataset:
    """Read the indexes, receipts and input metadata of a dataset whose newest manifest is `manifest`."""
    reader = ShardReader(storage)
    mismatch = FolderMismatch.of(storage, manifest)
    unrecorded = mismatch.unrecorded
    staged = paths.staged_files(storage)

    # Live files that no manifest lists belong to a lost version, which replaced the files that are no longer live.
    replaced = set(mismatch.absent).difference(staged) if unrecorded else set()
    listed = map_small_requests(reader.indexed, manifest.shards)
    committed = [indexed for indexed in listed if indexed.shard.file not in replaced]
    committed += concurrently(reader.recover, unrecorded)
    spares = concurrently(reader.indexed, manifest.spares)
    spares += [indexed for indexed in listed if indexed.shard.file in replaced]
    spares += reader.predecessors_of_damaged(committed, spares)

    receipts = list(filter(None, concurrently(partial(_read_receipt, storage), storage.children(paths.RECEIPTS))))
    known_files = {*manifest.files, *unrecorded}
    recovered = concurrently(reader.indexed, [shard for shard, _ in receipts if shard.file not in known_files])
    found_files = [indexed.shard.file for indexed in (*committed, *recovered, *spares) if indexed.shard.file]
    known_files |= {*manifest.leftovers, *found_files}
    without_receipt = [file for file in staged if file not in known_files and reader.footer_index(file)]
    recovered += concurrently(reader.recover, without_receipt)

    input_metadata, lacks_metadata = read_input_metadata(storage, manifest)
    needs_keys = not unrecorded and not lacks_metadata and any(indexed.unindexed for indexed in committed)
    metadata_keys = input_metadata.keys_in_files() if needs_keys else set()
    lacks_metadata = lacks_metadata or bool(unrecorded)
    files = found_files + without_receipt if lacks_metadata else without_receipt
    footers = list(filter(None, concurrently(partial(read_footer, storage), files)))
    for entries in [footer.input_metadata for footer in footers] + [entries for _, entries in receipts]:
        input_metadata.add(entries)
    records_are_intact = manifest.stands_in_from is None and all(indexed.has_index_file for indexed in committed)
    request, last_version = latest_request(storage, manifest, unrecorded)
    return StoredDataset(
        manifest=manifest,
        request=request,
        last_version=last_version,
        committed=committed,
        recovered=recovered,
        spares=spares,
        unrecorded=unrecorded,
        input_metadata=input_metadata,
        metadata_keys=metadata_keys,
        knows_its_inputs=all(footer.index for footer in footers),
        has_staged_parts=bool(storage.children(paths.STAGED_PARTS)),
        has_lost_records=lacks_metadata or not records_are_intact,
    )


def mark_checksum_failures(storage: Storage, stored: StoredDataset, names: Collection[str]) -> StoredDataset:
    """Read the files of the named shards, and mark those as damaged that fail their checksum."""
    if not names:
        return stored
    shard_names = {indexed.shard.name for indexed in stored.committed}
    if unknown := set(names) - shard_names:
        name = min(unknown)
        status = format_command("status", storage.root)
        raise RequestError(f"The dataset has no shard '{name}'.{suggest_name(name, shard_names)} See {status}.")

    def check(indexed: IndexedShard) -> IndexedShard:
        shard = indexed.shard
        with suppress(FileNotFoundError):
            is_checked = shard.name in names and shard.state != "damaged"
            if not is_checked or not shard.file or size_and_sha256(storage, shard.file)[1] == shard.sha256:
                return indexed
        return replace(indexed, shard=shard.damaged(WRONG_CHECKSUM))

    committed = concurrently(check, stored.committed)
    predecessors = ShardReader(storage).predecessors_of_damaged(committed, stored.spares)
    return replace(stored, committed=committed, spares=[*stored.spares, *predecessors])


def _read_receipt(storage: Storage, name: str) -> tuple[Shard, dict[str, Any]] | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # the data file's footer is then used
        receipt = json.loads(storage.read(f"{paths.RECEIPTS}/{name}"))
        return Shard.model_validate(receipt["shard"]), dict(receipt["facts"])
    return None


def write_receipt(storage: Storage, shard: Shard, input_metadata: dict[str, Any]) -> None:
    """Store a finished shard's manifest entry. If the run is killed, the next one need not read the shard's file."""
    receipt = {"shard": shard.model_dump(), "facts": input_metadata}
    storage.write(f"{paths.RECEIPTS}/{shard.file or shard.name}.json", json.dumps(receipt).encode())
