"""Making up for lost manifests and indexes from the data files."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.footer import read_footer, read_rows
from fastvideo_core.dataset.integrity import size_and_sha256
from fastvideo_core.dataset.manifest import Manifest, Shard, StoredRequest, existing_manifest, surviving_manifest
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, Index, IndexedShard, StoredRow
from fastvideo_core.dataset.writer import FolderMismatch
from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT


class Recovery:
    """Rebuilds shards' records from their data files."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def shard(self, file: str, recorded: Shard | None = None) -> IndexedShard:
        """The file's shard, from all of its bytes. `recorded` is what a manifest or a receipt still says of it."""
        shard = recorded or Shard(name=paths.shard_of(file), file=file)
        if (footer := read_footer(self._storage, file)) is None:
            return IndexedShard(shard.damaged("its file cannot be opened"), Index(), has_index_file=False)
        size, sha256 = size_and_sha256(self._storage, file)
        if recorded and footer.index and sha256 == recorded.sha256:
            return IndexedShard(recorded, footer.index, has_index_file=False)
        rows = read_rows(self._storage, file)
        index = footer.index or self._surviving_index(rows)
        if not recorded:
            content = footer.index.content if footer.index else ""
            shard = shard.model_copy(update={"size": size, "sha256": sha256, "content": content, "rows": len(rows)})
        if index is None:
            return IndexedShard(shard.damaged("its index is lost"), Index(), False, (footer.recipe, rows))
        if sha256 != shard.sha256 or not all(row.is_intact for row in rows) or not _describes(index, rows):
            shard = shard.damaged("its file does not match its checksums")
        return IndexedShard(shard, index, has_index_file=False)

    def _surviving_index(self, rows: Sequence[StoredRow]) -> Index | None:
        candidates = self._stored_indexes.get(rows[0].values.get("id", ""), []) if rows else []
        return next((index for index in candidates if _describes(index, rows)), None)

    @cached_property
    def _stored_indexes(self) -> dict[str, list[Index]]:
        """Every index that can be read, by the id of its first row."""
        indexes = defaultdict(list)
        for name in self._storage.children(paths.NOTES):
            with suppress(DamagedMetadataError):
                if name.startswith("index-") and (index := Index.read(self._storage, name)).rows:
                    indexes[index.rows[0].id].append(index)
        return indexes


def _describes(index: Index, rows: Sequence[StoredRow]) -> bool:
    """A value that cannot be read does not speak against it."""
    return len(index.rows) == len(rows) and all(
        row.values.get("id") in (None, listed.id)
        and set(listed.part_checksums.values()).issuperset(
            checksum for name, checksum in row.checksums.items() if checksum and name != "trajectory_timesteps"
        )
        for listed, row in zip(index.rows, rows, strict=True)
    )


def latest_request(storage: Storage, manifest: Manifest, unrecorded: Sequence[str]) -> tuple[StoredRequest | None, int]:
    """Of the last run that a manifest or else a data file tells of; and the highest version that either knows."""
    files = [*unrecorded, *(() if manifest.last_request else paths.staged_files(storage))]
    footers = [footer for footer in concurrently(partial(read_footer, storage), files) if footer and footer.recipe]
    if not footers:
        return manifest.last_request, manifest.version
    newest = max(footers, key=lambda footer: footer.version)  # of equals the first, which is no validation file
    is_later = manifest.last_request is None or newest.version > manifest.origin
    request = StoredRequest(settings=newest.settings, recipe=newest.recipe) if is_later else manifest.last_request
    return request, max(manifest.version, newest.version)


def stored_request(storage: Storage) -> StoredRequest:
    """What `rerun` repeats."""
    manifest = surviving_manifest(storage)
    request, _ = latest_request(storage, manifest, FolderMismatch.of(storage, manifest).unrecorded)
    if request is None and not manifest.version and not paths.holds_data(storage):
        existing_manifest(storage)  # which explains that this is no dataset
    if request is None or not request.settings:
        raise RequestError(
            f"Nothing in {storage.root} says which settings it was built with. Run its `fvflow preprocess` command "
            "again, which keeps every intact row."
        )
    settings = dict(request.settings)
    settings.pop("vae_convolutions", None)  # a flag of releases up to 0.2.0
    if "family" in request.recipe and settings.get("negative_prompt") == ENGLISH_NEGATIVE_PROMPT:
        settings["negative_prompt"] = None  # release 0.2.0 stored Wan's prompt for other families, and used their own
    return request.model_copy(update={"settings": settings})
