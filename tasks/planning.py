"""The tasks that decide what to do, and the one that publishes what was done."""

from collections.abc import Sequence
from typing import Any

from fastvideo_core.config.settings import Settings
from fastvideo_core.models.model import Model
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.ledger import Ledger
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.survey import Survey
from fastvideo_core.sources.entry import Entry
from fastvideo_core.store.writer import Writer
from tasks.task import task
from tasks.ui.progress import Bar
from tasks.ui.run_page import show_dataset


@task(name="filter")
def filter_samples(settings: DatasetSettings, model: Model, entries: list[Entry]) -> Survey:
    with Bar("filter") as bar:
        survey = Survey(settings, model, entries, bar.tick)
    guards.check_usable(survey.screening, survey.summary)
    return survey


@task(name="plan shards")
def plan_shards(survey: Survey, recipe: Recipe, writer: Writer, settings: Settings, only: Sequence[str]) -> Ledger:
    return Ledger.opened(survey, recipe, writer, settings.model_dump(mode="json"), only)


@task(name="commit")
def commit(ledger: Ledger, stage_seconds: dict[str, float]) -> dict[str, Any]:
    summary = ledger.commit(stage_seconds)
    show_dataset(ledger.manifest, summary)
    return summary
