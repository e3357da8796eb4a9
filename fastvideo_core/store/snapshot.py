"""Everything in a dataset that a run can build on: its newest version, and what killed runs had finished.

Where manifests or notes are lost, the data files stand in for them.
"""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.storage import Storage
from fastvideo_core.store import layout
from fastvideo_core.store.footer import read_footer
from fastvideo_core.store.manifest import Manifest, Shard
from fastvideo_core.store.notes import DamagedNoteError, Index, IndexedShard, read_note
from fastvideo_core.store.recovery import Recovery, latest_request
from fastvideo_core.store.writer import Misalignment


class Snapshot:
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self.manifest = manifest
        self._storage, self._recovery = storage, Recovery(storage)
        self._sizes = layout.data_sizes(storage)
        self.has_staged_parts = bool(storage.children(layout.STAGED_PARTS))
        misalignment, staged = Misalignment.of(storage, manifest), layout.staged_files(storage)
        self.unrecorded = misalignment.unrecorded
        self.request, self.last_version = latest_request(storage, manifest, self.unrecorded)

        # Live files that no manifest lists are a lost version's. It had replaced those that it moved away.
        replaced = set(misalignment.absent).difference(staged) if self.unrecorded else set()
        listed = concurrently(self._indexed, manifest.shards)
        self.committed = [each for each in listed if each.shard.file not in replaced]
        self.committed += concurrently(self._recovery.shard, self.unrecorded)
        self.spares = concurrently(self._indexed, manifest.spares)
        self.spares += (each for each in listed if each.shard.file in replaced)
        self.spares += self._predecessors_of_damaged()

        receipts = list(filter(None, concurrently(self._receipt, storage.children(layout.RECEIPTS))))
        known = {*manifest.files, *self.unrecorded}
        self.recovered = concurrently(self._indexed, [shard for shard, _ in receipts if shard.file not in known])
        known |= {*manifest.leftovers, *(each.shard.file for each in self.shards if each.shard.file)}
        unreceipted = [file for file in staged if file not in known and self._own_index(file)]
        self.recovered += concurrently(self._recovery.shard, unreceipted)

        noted = stored_facts(storage, manifest)
        self.committed_facts = {} if self.unrecorded else noted  # about the very inputs of the committed rows
        lacks_facts = bool(self.unrecorded or (manifest.facts and not noted))
        files = [each.shard.file for each in self.shards if each.shard.file] if lacks_facts else unreceipted
        footers = list(filter(None, concurrently(partial(read_footer, storage), files)))
        self.knows_its_inputs = all(footer.index for footer in footers)
        self.facts = dict(noted)
        for facts in (*(footer.facts for footer in footers), *(facts for _, facts in receipts)):
            self.facts |= facts
        self.has_lost_records = (
            lacks_facts or manifest.stands_in_from is not None or not all(each.is_noted for each in self.committed)
        )

    @property
    def shards(self) -> list[IndexedShard]:
        return [*self.committed, *self.recovered, *self.spares]

    def _receipt(self, name: str) -> tuple[Shard, dict[str, Any]] | None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # the shard's own footer then serves
            receipt = json.loads(self._storage.read(f"{layout.RECEIPTS}/{name}"))
            return Shard.model_validate(receipt["shard"]), dict(receipt["facts"])
        return None

    def _indexed(self, shard: Shard) -> IndexedShard:
        """The shard, marked as damaged if a listing is enough to tell."""
        try:
            each = IndexedShard(shard, Index.read(self._storage, shard.index))
        except DamagedNoteError as damage:
            lost = IndexedShard(shard.damaged(str(damage)), Index(), is_noted=False)
            each = self._recovery.shard(shard.file, shard) if shard.file else lost
        if shard.file and self._sizes.get(shard.file) != shard.size:
            return replace(each, shard=shard.damaged("its file is missing or has another size"), unindexed=None)
        return each

    def _own_index(self, file: str) -> Index | None:
        footer = read_footer(self._storage, file)
        return footer.index if footer else None

    def _predecessors_of_damaged(self) -> list[IndexedShard]:
        """An earlier file of a damaged shard may now hold the only copy of some of its tensors."""
        damaged = {each.shard.name for each in self.committed if each.shard.state == "damaged"}
        known = {each.shard.file for each in (*self.committed, *self.spares)}
        return [
            IndexedShard(Shard(name=layout.shard_of(file), file=file, size=size), index, is_noted=False)
            for file, size in self._sizes.items()
            if layout.shard_of(file) in damaged and file not in known and (index := self._own_index(file))
        ]


def stored_facts(storage: Storage, manifest: Manifest) -> dict[str, Any]:
    try:
        return dict(read_note(storage, manifest.facts)) if manifest.facts else {}
    except DamagedNoteError:  # facts can be learned again
        return {}


def write_receipt(storage: Storage, shard: Shard, facts: dict[str, Any]) -> None:
    """Record a finished shard, so that a run that is killed before its commit need not read it again."""
    receipt = {"shard": shard.model_dump(), "facts": facts}
    storage.write(f"{layout.RECEIPTS}/{shard.file or shard.name}.json", json.dumps(receipt).encode())
