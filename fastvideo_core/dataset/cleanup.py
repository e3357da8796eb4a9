"""Deletes the files that a dataset no longer needs, after a commit and for `fvflow gc`.

A file is deleted only if a readable manifest shows that it was replaced, never because its manifest is missing.
"""

import posixpath
from collections.abc import Collection, Iterable, Iterator

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.lease import Pin, read_pins
from fastvideo_core.dataset.manifest import Manifest, existing_manifest, find_superseded, read_version
from fastvideo_core.dataset.metadata_files import IndexedShard
from fastvideo_core.dataset.writer import DatasetWriter, FolderMismatch, open_writer
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.storage import Storage
from fastvideo_core.summary import Block, Summary, format_bytes, format_command, format_count


class CleanupSummary(Summary):
    """What `fvflow gc` removed, and what it had to keep."""

    removed_files: int
    removed_bytes: int
    kept_staged: bool
    pins: list[Pin]
    warnings: list[str]

    def describe(self) -> Iterator[Block]:
        yield f"Removed {format_count(self.removed_files, 'file')}, {format_bytes(self.removed_bytes)}."
        if self.kept_staged:
            yield "Staged work was kept, so that a rerun can use it; --force removes it too."


def committed_part_keys(storage: Storage, shards: Iterable[IndexedShard]) -> set[str]:
    """Return the keys of the staged parts whose tensors are now stored in these shards."""
    staged = set(map(_stem, storage.children(paths.STAGED_PARTS)))
    rows = (row for shard in shards for row in shard.index.rows)
    return {key for row in rows for key in row.part_keys.values() if key in staged} if staged else set()


def clear_committed_work(writer: DatasetWriter, part_keys: Collection[str]) -> None:
    """After a commit, delete the receipts of finished shards, the staged parts in `part_keys`, and partial files."""
    storage = writer.storage
    names = [f"{paths.RECEIPTS}/{name}" for name in storage.children(paths.RECEIPTS)]
    committed_parts = [name for name in storage.children(paths.STAGED_PARTS) if _stem(name) in part_keys]
    names += [f"{paths.STAGED_PARTS}/{name}" for name in committed_parts]
    writer.check_lease()
    concurrently(storage.delete, list(filter(paths.is_ours, names)))
    storage.remove_abandoned_partials(RECORDS_FOLDER)


def find_leftovers(
    storage: Storage, manifest: Manifest, unrecorded: Collection[str], part_keys: Collection[str]
) -> list[str]:
    """List the data files and staged parts that no version lists, and that `manifest` has no use for either."""
    found = {*unrecorded, *paths.staged_files(storage)} - manifest.needs
    if manifest.is_complete:
        found |= {_stem(name) for name in storage.children(paths.STAGED_PARTS)}.difference(part_keys, [""])
    return manifest.leftovers if found.issubset(manifest.leftovers) else sorted(found)


def collect_garbage(location: str, *, force: bool = False) -> CleanupSummary:
    """Delete superseded files, except those of pinned versions. `force` also deletes staged work.

    Manifests are never deleted, because a paused writer could then create the same version number again.
    """
    storage = Storage(location)
    existing_manifest(storage)  # raises if the folder is no dataset
    with open_writer(storage, collecting=True) as writer:
        manifest = writer.manifest
        pins = read_pins(storage)
        pinned = {pin: read_version(storage, pin.version) for pin in pins}
        unsafe_reason = _unsafe_reason(storage, manifest, pinned)
        if not unsafe_reason:
            writer.move_files_into_place()
        folders = (paths.RETIRED, paths.STAGED, paths.METADATA)
        sizes = {f"{folder}/{name}": size for folder in folders for name, size in storage.sizes(folder).items()}
        needed = manifest.needs.union(*(version.needs for version in pinned.values() if version))
        unneeded = [name for name in sorted(sizes) if _manifest_name(name) not in needed and paths.is_ours(name)]
        garbage = [] if unsafe_reason else _select_garbage(storage, manifest, unneeded, force=force)
        writer.check_lease()
        concurrently(storage.delete, garbage)
        storage.remove_abandoned_partials(RECORDS_FOLDER)

    kept = sorted(set(unneeded).difference(garbage))
    unknown = [name for name in kept if name.startswith(paths.RETIRED)]
    warnings = [
        f"The files of version {pin.version} were kept. {_pin_advice(pin, storage)}"
        for pin, version in pinned.items()
        if version and version.files.keys() - manifest.files.keys()
    ]
    if unsafe_reason:
        warnings = [f"Nothing was removed. {unsafe_reason}"]
    elif unknown:
        warnings.append(
            f"No readable manifest says what replaced {len(unknown)} retired files, such as {location}/{unknown[0]}, "
            f"so they were kept. If {format_command('verify', location)} passes and no training run needs them, "
            "delete them."
        )
    return CleanupSummary(
        removed_files=len(garbage),
        removed_bytes=sum(sizes[name] for name in garbage),
        kept_staged=any(name.startswith(paths.STAGED) for name in kept),
        pins=pins,
        warnings=warnings,
    )


def _unsafe_reason(storage: Storage, manifest: Manifest, pinned: dict[Pin, Manifest | None]) -> str | None:
    """Explain why a file that looks superseded may be the only copy of its rows, or return None if none can be."""
    if lost := FolderMismatch.of(storage, manifest).lost_manifest:
        return lost
    sizes = paths.data_sizes(storage)
    for file, shard in manifest.files.items():
        if shard.state == "damaged" or sizes.get(file) != shard.size:
            rerun = format_command("rerun", storage.root)
            return f"{shard.name} is damaged, and older files may hold its tensors. Run {rerun} first."
    for pin, version in pinned.items():
        if version is None:
            advice = _pin_advice(pin, storage)
            return f"The manifest of version {pin.version} is lost, so its files are not known. {advice}"
    return None


def _select_garbage(storage: Storage, manifest: Manifest, unneeded: list[str], *, force: bool) -> list[str]:
    """Choose the files to delete. Staged files and metadata are kept for a rerun until the dataset is complete."""
    replaced = find_superseded(storage, manifest, map(_manifest_name, unneeded))

    def is_garbage(name: str) -> bool:
        if name.startswith(paths.RETIRED):
            return _manifest_name(name) in replaced
        return force or (manifest.is_complete and (_manifest_name(name) in replaced or name.endswith(".partial")))

    return list(filter(is_garbage, unneeded))


def _pin_advice(pin: Pin, storage: Storage) -> str:
    run = f"The training run in {pin.holder}" if pin.holder else "A training run, whose pin cannot be read,"
    gc = format_command("gc", storage.root)
    return f"{run} needs that version. If the run is abandoned, delete {pin.record} and run {gc} again."


def _manifest_name(name: str) -> str:
    """Return the name by which manifests refer to the file at this path."""
    return posixpath.basename(name) if name.startswith(paths.METADATA) else _stem(posixpath.basename(name))


def _stem(name: str) -> str:
    """Return a file's name up to its first dot. That is empty for a partial file, whose name begins with a dot."""
    return name.partition(".")[0]
