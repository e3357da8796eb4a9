"""Telling from listings alone that a dataset is up to date, without reading the input or holding its samples."""

from fastvideo_core.config.settings import REPORTING_KEYS
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import load_result, mark_missing_or_resized, save_result
from fastvideo_core.dataset.manifest import Manifest
from fastvideo_core.dataset.writer import FolderMismatch, check_writable
from fastvideo_core.files.listing import ListingRecord, tree
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import LAYOUTS
from fastvideo_core.keys import key_of
from fastvideo_core.media.control_parts import CONTROL_PARTS
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.version import package_version

_FOLDERS = (paths.TRAINING, paths.VALIDATION, paths.TRAJECTORY_VIDEOS, paths.MANIFESTS, paths.METADATA, paths.STAGED)


def request_key(settings: DatasetSettings, model: Model) -> str | None:
    """Hash everything that decides a dataset except its input files. None if a user's part or layout may affect it."""
    has_own_control = settings.compute_control and not CONTROL_PARTS.are_all_builtin
    if settings.extra_parts or has_own_control or not LAYOUTS.are_all_builtin:
        return None
    values = settings.model_dump(mode="json", exclude={"model_path", "cache_dir", "force", *REPORTING_KEYS})
    return key_of(package_version(), values, model.name, model.repository.stamp())


def unchanged_summary(output_dir: str, request: str | None) -> BuildSummary | None:
    """Return the summary of a run with nothing to do, or None if the request or any listing has changed."""
    if request is None:
        return None
    result = load_result(Storage(output_dir), request)
    return BuildSummary.model_validate(result) if result else None


def check_unchanged(settings: DatasetSettings) -> BuildSummary | None:
    """Return the summary of a dataset that needs no work, or None. This imports neither torch, Prefect nor Ray."""
    storage = Storage(settings.output_dir)
    check_writable(storage)
    if not storage.size(paths.LAST_RESULT):  # return before opening the model, which may send a request to the Hub
        return None
    request = request_key(settings, open_model(settings.model_path, settings.cache))
    summary = unchanged_summary(settings.output_dir, request)
    return summary.checked(settings.max_failed) if summary else None


def save_unchanged_summary(
    storage: Storage, manifest: Manifest, request: str, listings: ListingRecord, summary: BuildSummary
) -> None:
    """Save the listings of the input and the dataset with the summary, if the dataset is complete and intact."""
    with listings.recording():
        files = {folder: dict(tree(f"{storage.root}/{folder}")) for folder in _FOLDERS}
    mismatch = FolderMismatch.of(storage, manifest)
    if mismatch.absent or mismatch.superseded or mismatch.unrecorded:
        return
    is_complete = mark_missing_or_resized(storage, manifest).is_complete
    if is_complete and manifest.metadata_files <= files[paths.METADATA].keys():
        save_result(storage, request, listings, summary.model_dump(mode="json"))
