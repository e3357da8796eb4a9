"""The flows of `fvflow preprocess` and `fvflow rerun`, which encode an input into the shards of a dataset."""

from collections.abc import Sequence

from fastvideo_core.preprocess.stage import preprocess_dataset
from fastvideo_core.preprocess.summaries import BuildSummary
from flows.flow import flow
from flows.settings import PreprocessSettings, RerunSettings
from tasks.executor import ray_executor
from tasks.runtime.prefect_server import is_embedded
from tasks.ui.page import show_panel
from tasks.ui.runs import watched_runs


@flow(name="preprocess")
def preprocess(settings: PreprocessSettings) -> BuildSummary:
    """Build or update a dataset, running a model only for what changed."""
    return _build(settings, ())


@flow(name="rerun")
def rerun(settings: RerunSettings) -> BuildSummary:
    """Redo what is failed, damaged or unfinished, with the dataset's stored settings."""
    return _build(settings.merge_with_stored(), settings.shard)


def _build(settings: PreprocessSettings, named_shards: Sequence[str]) -> BuildSummary:
    with ray_executor(settings) as executor:
        return preprocess_dataset(
            settings,
            executor,
            only=named_shards,
            may_be_unchanged=not is_embedded(),  # with an embedded Prefect, the command has already checked
            previews=settings.previews if watched_runs() else 0,
            show=show_panel,
        )
