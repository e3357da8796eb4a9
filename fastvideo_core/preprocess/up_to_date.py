"""Telling from listings alone that a dataset is up to date, without reading the input or holding its samples."""

from fastvideo_core.dataset import last_result, paths
from fastvideo_core.dataset.integrity import mark_missing_or_resized
from fastvideo_core.dataset.manifest import Manifest
from fastvideo_core.dataset.writer import FolderMismatch
from fastvideo_core.files.listing import ListingRecord, tree
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import LAYOUTS
from fastvideo_core.keys import key_of
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.version import package_version

_OWN = (paths.TRAINING, paths.VALIDATION, paths.TRAJECTORY_VIDEOS, paths.MANIFESTS, paths.METADATA, paths.STAGED)


def request_key(settings: DatasetSettings, model: Model) -> str | None:
    """Key all that decides a dataset, apart from its input's files. None where a user's own code has a say."""
    if settings.extra_parts or not LAYOUTS.are_all_builtin:
        return None
    asked = settings.model_dump(mode="json", exclude={"model_path", "cache_dir", "force"})
    return key_of(package_version(), asked, model.name, model.repository.stamp())


def unchanged_summary(output_dir: str, request: str | None) -> BuildSummary | None:
    """Return what preprocessing would say, if it has nothing to do and the last run's record shows that."""
    result = request and last_result.load_result(Storage(output_dir), paths.LAST_RESULT, request)
    return BuildSummary.model_validate(result) if result else None


def remember_unchanged(
    storage: Storage, manifest: Manifest, request: str, seen: ListingRecord, summary: BuildSummary
) -> None:
    """Record the input's listings with the dataset's own, if that is whole and in order now."""
    with seen.recording():
        notes = [dict(tree(f"{storage.root}/{folder}")) for folder in _OWN][_OWN.index(paths.METADATA)]
    mismatch = FolderMismatch.of(storage, manifest)
    is_aligned = not (mismatch.absent or mismatch.superseded or mismatch.unrecorded)
    if (
        is_aligned
        and mark_missing_or_resized(storage, manifest).is_complete
        and manifest.metadata_files <= notes.keys()
    ):
        last_result.save_result(storage, paths.LAST_RESULT, request, seen, summary.model_dump(mode="json"))
