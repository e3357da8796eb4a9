"""Removing what no version needs any more. A file goes only if a readable record says that it was replaced."""

import posixpath
from collections.abc import Collection, Iterable, Iterator

from rich.filesize import decimal

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.lease import Pin, read_pins
from fastvideo_core.dataset.manifest import Manifest, existing_manifest, find_superseded, read_version
from fastvideo_core.dataset.metadata_files import IndexedShard
from fastvideo_core.dataset.writer import DatasetWriter, FolderMismatch, open_writer
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.storage import Storage
from fastvideo_core.summary import Block, Summary, format_count


class CleanupSummary(Summary):
    """What `fvflow gc` removed, and what it had to keep."""

    removed_files: int
    removed_bytes: int
    kept_staged: bool
    pins: list[Pin]
    warnings: list[str]

    def describe(self) -> Iterator[Block]:
        yield f"Removed {format_count(self.removed_files, 'file')}, {decimal(self.removed_bytes)}."
        if self.kept_staged:
            yield "Staged work was kept for `fvflow rerun`; --force removes it too."


def committed_part_keys(storage: Storage, shards: Iterable[IndexedShard]) -> set[str]:
    """Return the keys of the staged parts that these shards hold."""
    if not (staged := set(map(_stem, storage.children(paths.STAGED_PARTS)))):
        return staged
    return {key for each in shards for row in each.index.rows for key in row.part_keys.values() if key in staged}


def clear_committed_work(writer: DatasetWriter, part_keys: Collection[str]) -> None:
    """After a commit: drop the receipts, the staged parts that rows now hold, and what killed writers left."""
    storage = writer.storage
    names = [f"{paths.RECEIPTS}/{name}" for name in storage.children(paths.RECEIPTS)]
    names += [
        f"{paths.STAGED_PARTS}/{name}" for name in storage.children(paths.STAGED_PARTS) if _stem(name) in part_keys
    ]
    writer.check_lease()
    concurrently(storage.delete, list(filter(paths.is_ours, names)))
    storage.remove_abandoned_partials(RECORDS_FOLDER)


def find_leftovers(
    storage: Storage, manifest: Manifest, unrecorded: Collection[str], part_keys: Collection[str]
) -> list[str]:
    """List what `manifest`, about to be committed, gives up although no earlier version lists it."""
    found = {*unrecorded, *paths.staged_files(storage)} - manifest.needs
    if manifest.is_complete:
        found |= {_stem(name) for name in storage.children(paths.STAGED_PARTS)}.difference(part_keys, [""])
    return manifest.leftovers if found.issubset(manifest.leftovers) else sorted(found)


def collect_garbage(location: str, *, force: bool = False) -> CleanupSummary:
    """Delete superseded files, but for those of pinned versions. `force` also gives up staged work.

    Manifests stay: a deleted version number could be created again by a writer that was paused.
    """
    storage = Storage(location)
    existing_manifest(storage)
    with open_writer(storage, collecting=True) as writer:
        manifest = writer.manifest
        pins = read_pins(storage)
        pinned = {pin: read_version(storage, pin.version) for pin in pins}
        why_unsafe = _why_unsafe(storage, manifest, pinned)
        if not why_unsafe:
            writer.align()
        folders = (paths.RETIRED, paths.STAGED, paths.METADATA)
        sizes = {f"{folder}/{name}": size for folder in folders for name, size in storage.sizes(folder).items()}
        needed = manifest.needs.union(*(version.needs for version in pinned.values() if version))
        unneeded = [name for name in sorted(sizes) if _name_in_manifests(name) not in needed and paths.is_ours(name)]
        garbage = [] if why_unsafe else _garbage(storage, manifest, unneeded, force=force)
        writer.check_lease()
        concurrently(storage.delete, garbage)
        storage.remove_abandoned_partials(RECORDS_FOLDER)

    kept = sorted(set(unneeded).difference(garbage))
    warnings = [f"Nothing was removed. {why_unsafe}"] if why_unsafe else _pin_warnings(manifest, pinned)
    if not why_unsafe and (unknown := [name for name in kept if name.startswith(paths.RETIRED)]):
        warnings.append(
            f"No readable manifest says what replaced {len(unknown)} retired files, such as {location}/{unknown[0]}, "
            "so they were kept. If `fvflow verify` passes and no training run needs them, delete them."
        )
    return CleanupSummary(
        removed_files=len(garbage),
        removed_bytes=sum(sizes[name] for name in garbage),
        kept_staged=any(name.startswith(paths.STAGED) for name in kept),
        pins=pins,
        warnings=warnings,
    )


def _why_unsafe(storage: Storage, manifest: Manifest, pinned: dict[Pin, Manifest | None]) -> str | None:
    """Why a file that looks superseded may be an only copy."""
    if lost := FolderMismatch.of(storage, manifest).lost_manifest:
        return lost
    sizes = paths.data_sizes(storage)
    for file, shard in manifest.files.items():
        if shard.state == "damaged" or sizes.get(file) != shard.size:
            return f"{shard.name} is damaged, and older files may hold its tensors. Run `fvflow rerun` first."
    for pin, version in pinned.items():
        if version is None:
            return f"The manifest of version {pin.version} is lost, so its files are not known. {_pinned_by(pin)}"
    return None


def _garbage(storage: Storage, manifest: Manifest, unneeded: list[str], *, force: bool) -> list[str]:
    """Until the dataset is complete, a rerun would use what is staged, and the notes that go with it."""
    replaced = find_superseded(storage, manifest, map(_name_in_manifests, unneeded))

    def may_go(name: str) -> bool:
        if name.startswith(paths.RETIRED):
            return _name_in_manifests(name) in replaced
        return force or (manifest.is_complete and (_name_in_manifests(name) in replaced or name.endswith(".partial")))

    return list(filter(may_go, unneeded))


def _pin_warnings(manifest: Manifest, pinned: dict[Pin, Manifest | None]) -> list[str]:
    return [
        f"The files of version {pin.version} were kept. {_pinned_by(pin)}"
        for pin, version in pinned.items()
        if version and version.files.keys() - manifest.files.keys()
    ]


def _pinned_by(pin: Pin) -> str:
    run = f"The training run in {pin.holder}" if pin.holder else "A training run, whose pin cannot be read,"
    return f"{run} needs that version. If the run is abandoned, delete {pin.record} and run `fvflow gc` again."


def _name_in_manifests(name: str) -> str:
    """The name by which manifests refer to this file."""
    return posixpath.basename(name) if name.startswith(paths.METADATA) else _stem(posixpath.basename(name))


def _stem(name: str) -> str:
    return name.partition(".")[0]
