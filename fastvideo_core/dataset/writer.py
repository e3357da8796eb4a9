"""Commits new versions of a dataset while holding its lease, and moves data files to match the newest manifest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.lease import DEFAULT_SECONDS, Lease, current_holder, refuse_if_held
from fastvideo_core.dataset.manifest import Manifest, find_superseded, surviving_manifest
from fastvideo_core.errors import WorkError
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.summary import format_command


def check_writable(storage: Storage) -> None:
    """Refuse, without writing anything, a folder that is someone else's or that another run is writing to."""
    storage.check_is_ours("fvflow", lambda names: RECORDS_FOLDER in names or paths.holds_data(storage))
    _, holder = current_holder(storage)
    refuse_if_held(storage, holder)


@dataclass(frozen=True)
class FolderMismatch:
    """How the files in the two parquet folders, the live files, differ from those that a manifest lists."""

    root: str
    absent: list[str]  # data files that should be live
    superseded: list[str]  # live data files that should be retired
    unrecorded: list[str]  # live data files that no readable manifest knows of
    stray: list[str]  # parquet files that are not ours

    @classmethod
    def of(cls, storage: Storage, manifest: Manifest) -> "FolderMismatch":
        found = {
            f"{folder}/{name}": paths.file_of(name)
            for folder in (paths.TRAINING, paths.VALIDATION)
            for name in storage.sizes(folder)
            if name.endswith(".parquet")
        }
        ours = {file for name, file in found.items() if file and paths.live_path(file) == name}
        stray = found.keys() - {paths.live_path(file) for file in ours}
        unlisted = ours - manifest.files.keys()
        spares = unlisted & manifest.needs
        replaced = find_superseded(storage, manifest, unlisted) | spares
        absent = manifest.files.keys() - ours
        return cls(storage.root, sorted(absent), sorted(replaced), sorted(unlisted - replaced), sorted(stray))

    @property
    def lost_manifest(self) -> str | None:
        """A warning if live files prove that a manifest is lost, and otherwise None."""
        if not self.unrecorded:
            return None
        example = paths.live_path(self.unrecorded[0])
        return (
            f"No manifest lists {len(self.unrecorded)} of the data files, such as {example}, "
            f"so one is lost. Run {format_command('rerun', self.root)}, which takes their rows in."
        )


class DatasetWriter:
    """The holder of a dataset's lease, through which versions are committed."""

    def __init__(self, storage: Storage, lease: Lease) -> None:
        self.storage = storage
        self.lease = lease
        self.manifest = surviving_manifest(storage)
        # After a takeover, commit the same manifest again. That uses up the next version number, so the lease's
        # previous holder cannot commit if it was only paused.
        while lease.taken_over and not self._try_commit(self.manifest):
            self.manifest = surviving_manifest(storage)

    def skip_to(self, version: int) -> None:
        """Continue numbering after a version whose manifest is lost, so that versions stay in order."""
        self.manifest = self.manifest.model_copy(update={"version": max(version, self.manifest.version)})

    def commit(self, manifest: Manifest) -> None:
        if not self._try_commit(manifest):
            raise self._takeover_error()

    def move_files_into_place(self) -> None:
        """Move the manifest's data files into the parquet folders, and retire the replaced ones. None is deleted."""
        self.check_lease()
        mismatch = FolderMismatch.of(self.storage, self.manifest)
        if mismatch.absent or mismatch.superseded:
            self._delete_fastvideo_caches()
            concurrently(self._retire, mismatch.superseded)
            concurrently(self._publish, mismatch.absent)
            self._delete_fastvideo_caches()

    def check_lease(self) -> None:
        if not self.lease.is_held():
            raise self._takeover_error()

    def _try_commit(self, manifest: Manifest) -> bool:
        """Create the next version's manifest. Return False if another writer has already created that version."""
        self.check_lease()
        version = self.manifest.version + 1
        now = datetime.now(UTC).isoformat(timespec="seconds")
        update = {"version": version, "committed_at": now, "committed_by": self.lease.token}
        manifest = manifest.model_copy(update=update | {"format_version": FORMAT_VERSION})
        if not self.storage.create(paths.numbered_path(paths.MANIFESTS, version), manifest.model_dump_json().encode()):
            return False
        self.manifest = manifest
        return True

    def _takeover_error(self) -> WorkError:
        return WorkError(
            f"Another run took over {self.storage.root} while this one was paused or cut off, so this one committed "
            f"nothing more. See {format_command('status', self.storage.root)}."
        )

    def _retire(self, file: str) -> None:
        self.storage.move(paths.live_path(file), paths.retired_path(file))

    def _publish(self, file: str) -> None:
        # Take the file from the first path that exists. `fvflow verify` and the next plan report one that is missing.
        if source := next(filter(self.storage.size, (paths.staged_path(file), paths.retired_path(file))), None):
            self.storage.move(source, paths.live_path(file))

    def _delete_fastvideo_caches(self) -> None:
        """Delete FastVideo's cached lists of parquet files, which it would otherwise trust although they are stale."""
        for folder in ("", f"{paths.TRAINING}/", f"{paths.VALIDATION}/"):
            self.storage.delete(folder + paths.FASTVIDEO_FILE_LIST)


@contextmanager
def open_writer(
    storage: Storage, lease_seconds: float = DEFAULT_SECONDS, *, collecting: bool = False
) -> Iterator[DatasetWriter]:
    check_writable(storage)
    with Lease(storage, lease_seconds, collecting=collecting) as lease:
        yield DatasetWriter(storage, lease)
