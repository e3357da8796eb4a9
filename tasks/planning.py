"""The tasks that decide what to do, and the one that publishes what was done.

What is large is passed and returned in `quote`, or Prefect would search a million samples for futures.
"""

from collections.abc import Sequence

from prefect.utilities.annotations import quote

from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess.next_version import NextVersion, plan_under_lease
from fastvideo_core.preprocess.screened_input import BuildRequest, ScreenedInput, check_usable, screen_input
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.sources.entry import Entry
from fastvideo_core.store.writer import Writer
from tasks.task import task
from tasks.ui.progress import Bar
from tasks.ui.run_page import show_dataset


@task(name="filter")
def filter_samples(request: BuildRequest, entries: list[Entry]) -> quote:
    with Bar("filter") as bar:
        input = screen_input(request, entries, bar.tick)
    check_usable(input)
    return quote(input)


@task(name="plan shards")
def plan_shards(writer: Writer, input: ScreenedInput, recipe: Recipe, only: Sequence[str]) -> quote:
    return quote(plan_under_lease(writer, input, recipe, only))


@task(name="commit")
def commit(version: NextVersion, stage_seconds: dict[str, float]) -> BuildSummary:
    summary = version.commit(stage_seconds)
    show_dataset(version.writer.manifest, summary.model_dump())
    return summary
