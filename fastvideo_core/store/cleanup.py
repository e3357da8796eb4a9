"""Removing what no version needs any more."""

from collections.abc import Collection
from typing import Any

from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.objects import Objects
from fastvideo_core.store import layout
from fastvideo_core.store.manifest import existing_manifest, read_version
from fastvideo_core.store.pins import read_pins
from fastvideo_core.store.writer import Writer, open_writer


def clear_committed_work(writer: Writer, part_keys: Collection[str]) -> None:
    """After a commit: drop the receipts, and the staged parts that rows now hold."""
    objects = writer.objects
    names = [f"{layout.RECEIPTS}/{name}" for name in objects.children(layout.RECEIPTS)]
    names += [
        f"{layout.STAGED_PARTS}/{name}"
        for name in objects.children(layout.STAGED_PARTS)
        if name.partition(".")[0] in part_keys
    ]
    writer.check_lease()
    concurrently(objects.delete, names)


def collect_garbage(location: str, *, force: bool = False) -> dict[str, Any]:
    """Delete superseded and staged files. Work that a rerun would use is kept, unless forced.

    Manifests stay: a deleted version number could be created again by a writer that was paused.
    """
    objects = Objects(location)
    existing_manifest(objects)
    with open_writer(objects, collecting=True) as writer:
        writer.align()
        manifest = writer.manifest
        pinned = (read_version(objects, pin.version) for pin in read_pins(objects))
        shards = [*manifest.shards, *manifest.spares, *(shard for each in pinned if each for shard in each.shards)]
        needed = {place for shard in shards if shard.file for place in layout.places(shard.file)}
        notes = (manifest.verdicts, manifest.facts, *(shard.index for shard in shards))
        needed |= {f"{layout.NOTES}/{note}" for note in notes}
        keep_staged = not manifest.is_complete and not force
        folders = [layout.RETIRED] if keep_staged else [layout.RETIRED, layout.STAGED, layout.NOTES]
        sizes = {f"{folder}/{name}": size for folder in folders for name, size in objects.sizes(folder).items()}
        garbage = sorted(sizes.keys() - needed)
        writer.check_lease()
        concurrently(objects.delete, garbage)
    return {
        "removed_files": len(garbage),
        "removed_bytes": sum(sizes[name] for name in garbage),
        "kept_staged": keep_staged,
    }
