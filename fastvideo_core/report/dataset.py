"""Gathers the values for the report's section on a dataset, without scanning its shards.

It reads metadata, such as the verdicts (why samples were left out).
"""

from typing import Any

from fastvideo_core.dataset.integrity import mark_missing_or_resized
from fastvideo_core.dataset.manifest import existing_manifest
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, read_metadata_file
from fastvideo_core.dataset.status import dataset_status
from fastvideo_core.downsample import first_of_each_kind
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.manifests import latent_statistics_warning
from fastvideo_core.preprocess.summaries import MAX_FILES_LISTED
from fastvideo_core.report import charts
from fastvideo_core.report.row_previews import choose_rows, row_previews
from fastvideo_core.report.settings import ReportSettings


def dataset_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    storage = Storage(location)
    manifest = mark_missing_or_resized(storage, existing_manifest(storage))
    status = dataset_status(location)
    warnings = list(status.warnings)
    previews = []
    examples = {}
    statistics = manifest.latent_statistics
    if statistics and (warning := latent_statistics_warning(statistics, manifest.counts.rows)):
        warnings.append(warning)
    try:
        verdicts = read_metadata_file(storage, manifest.verdicts) if manifest.verdicts else []
        examples = first_of_each_kind(verdicts, lambda verdict: verdict["reason"], MAX_FILES_LISTED)
    except DamagedMetadataError as error:
        warnings.append(f"The samples that were left out cannot be listed: {error}.")
    row_addresses = choose_rows(manifest, settings.previews if settings.decodes_rows else 0)
    if manifest.request and row_addresses:
        try:
            previews = row_previews(storage, manifest.request, row_addresses, settings.preview_frames)
        except (FvflowError, OSError) as error:
            warnings.append(f"No row is shown, because the model or a shard cannot be read ({describe_error(error)}).")
    return status.model_dump() | {
        "warnings": warnings,
        "verification": status.verification_sentence,
        "examples": examples,
        "previews": previews,
        "timing": manifest.timing,
        "latent_chart": statistics and charts.latent_channels(statistics.mean, statistics.variance),
    }
