"""The stages as Python functions. Each runs in the caller's process what its command runs on Ray."""

from collections.abc import Mapping
from typing import Any

from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.stage import curate_footage
from fastvideo_core.curation.summary import CurationSummary
from fastvideo_core.executor import LocalExecutor, OnProgress
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.stage import preprocess_dataset
from fastvideo_core.preprocess.summaries import BuildSummary


def curate_clips(
    settings: CurationSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> CurationSummary:
    """Write or update a table of clips, as `fvflow curate` does. It decodes only what has no annotations yet."""
    return curate_footage(CurationSettings.coerce(settings), LocalExecutor(on_progress))


def build_dataset(
    settings: DatasetSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> BuildSummary:
    """Build or update a dataset in this process, as `fvflow preprocess` does on actors.

    `on_progress(stage, done, total)` is called as files are screened and samples are finished. Raises a ValueError
    for a wrong request, and a RuntimeError if samples failed; finished shards are kept in either case.
    """
    return preprocess_dataset(DatasetSettings.coerce(settings), LocalExecutor(on_progress))
