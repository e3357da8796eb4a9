"""Everything in a dataset that a run can build on: its newest version, and what killed runs had finished."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.objects import Objects
from fastvideo_core.store import layout
from fastvideo_core.store.manifest import Manifest, Shard
from fastvideo_core.store.notes import DamagedNoteError, Index, read_note


@dataclass(frozen=True)
class IndexedShard:
    shard: Shard
    index: Index


class Snapshot:
    def __init__(self, objects: Objects, manifest: Manifest) -> None:
        self.manifest = manifest
        self._objects = objects
        self._sizes = layout.data_sizes(objects)
        self.has_staged_parts = bool(objects.children(layout.STAGED_PARTS))
        self.committed = concurrently(self._indexed, manifest.shards)
        self.spares = concurrently(self._indexed, manifest.spares)

        names = [name for name in objects.children(layout.RECEIPTS) if name.endswith(".json")]
        receipts = [receipt for receipt in concurrently(self._receipt, names) if receipt]
        shards = [Shard.model_validate(receipt["shard"]) for receipt in receipts]
        published = manifest.files
        self.recovered = concurrently(self._indexed, [shard for shard in shards if shard.file not in published])

        self.facts = stored_facts(objects, manifest)
        for receipt in receipts:
            self.facts |= receipt["facts"]

    @property
    def shards(self) -> list[IndexedShard]:
        return [*self.committed, *self.recovered, *self.spares]

    def _receipt(self, name: str) -> Any:
        with suppress(FileNotFoundError, ValueError):  # without its receipt a shard is only built again
            return json.loads(self._objects.read(f"{layout.RECEIPTS}/{name}"))

    def _indexed(self, shard: Shard) -> IndexedShard:
        """The shard, marked as damaged if a listing is enough to tell."""
        try:
            index, error = Index.read(self._objects, shard.index), ""
        except DamagedNoteError as damage:
            index, error = Index(), str(damage)
        if shard.file and self._sizes.get(shard.file) != shard.size:
            error = "its file is missing or has another size"
        return IndexedShard(shard.model_copy(update={"state": "damaged", "error": error}) if error else shard, index)


def stored_facts(objects: Objects, manifest: Manifest) -> dict[str, Any]:
    try:
        return dict(read_note(objects, manifest.facts)) if manifest.facts else {}
    except DamagedNoteError:  # facts can be learned again
        return {}


def write_receipt(objects: Objects, shard: Shard, facts: dict[str, Any]) -> None:
    """Record a finished shard, so that it survives a run that is killed before its commit."""
    receipt = {"shard": shard.model_dump(), "facts": facts}
    objects.write(f"{layout.RECEIPTS}/{shard.file or shard.name}.json", json.dumps(receipt).encode())
