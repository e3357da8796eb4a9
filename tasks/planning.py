"""The tasks that decide what to do, and the one that publishes what was done.

What is large is passed and returned in `quote`, or Prefect would search a million samples for futures.
"""

from collections.abc import Sequence

from prefect.utilities.annotations import quote

from fastvideo_core.dataset.integrity import as_listed
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.dataset.writer import Writer
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.next_version import NextVersion, plan_under_lease
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.screened_input import (
    BuildRequest,
    ListedInput,
    ScreenedInput,
    check_usable,
    screen_input,
)
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.preprocess.up_to_date import unchanged_summary
from tasks.runtime.prefect_server import is_embedded
from tasks.task import task
from tasks.ui.progress import Bar
from tasks.ui.run_page import show_dataset
from tasks.ui.runs import watched_runs


@task(name="check for changes")
def check_unchanged(request: BuildRequest) -> BuildSummary | None:
    """A command that has started its own Prefect has checked already."""
    if not is_embedded() and (summary := unchanged_summary(request.settings.output_dir, request.key)):
        show_dataset(read_manifest(Storage(summary.output_dir)), summary.model_dump())
        return summary
    return None


@task(name="filter")
def filter_samples(listed: ListedInput) -> quote:
    with Bar("filter") as bar:
        input = screen_input(listed, bar.tick)
    check_usable(input)
    return quote(input)


@task(name="plan shards")
def plan_shards(writer: Writer, input: ScreenedInput, recipe: Recipe, only: Sequence[str]) -> quote:
    with Bar("plan"):
        return quote(plan_under_lease(writer, input, recipe, only))


@task(name="commit")
def commit(version: NextVersion, stage_seconds: dict[str, float]) -> BuildSummary:
    with Bar("commit"):
        summary = version.commit(stage_seconds)
    if watched_runs():
        show_dataset(as_listed(version.writer.storage, version.writer.manifest), summary.model_dump())
    return summary
