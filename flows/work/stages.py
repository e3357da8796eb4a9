"""The flows that run one stage of the library on Ray. Each imports its stage only when it runs."""

import os
from collections.abc import Sequence

from fastvideo_core.summary import Summary
from flows.settings import (
    CompareSettings,
    CurateSettings,
    EvaluateSettings,
    GenerateSettings,
    JudgeSettings,
    PreprocessSettings,
    RerunSettings,
    ValidateSettings,
)
from tasks.executor import ray_executor
from tasks.ui.page import show_panel
from tasks.ui.runs import watched_runs
from tasks.ui.terminal import console


def curate(settings: CurateSettings) -> Summary:
    from fastvideo_core.curation.run import curate_footage
    from fastvideo_core.report.refresh import refreshing_contact_sheet

    with refreshing_contact_sheet(settings.output_dir), ray_executor(settings) as executor:
        return curate_footage(settings, executor)


def summary_if_up_to_date(settings: PreprocessSettings) -> Summary | None:
    """Return the summary of a dataset that needs no work, or None. With a Prefect server, the flow finds that out."""
    from fastvideo_core.preprocess.up_to_date import check_unchanged

    has_server = os.environ.get("PREFECT_API_URL") or watched_runs()
    summary = None if has_server else check_unchanged(settings)
    if summary:
        console.print("Up to date: nothing has changed since the last run.")
    return summary


def preprocess(settings: PreprocessSettings, named_shards: Sequence[str] = ()) -> Summary:
    from fastvideo_core.preprocess.stage import preprocess_dataset

    has_page = bool(watched_runs())
    with ray_executor(settings) as executor:
        return preprocess_dataset(
            settings,
            executor,
            only=named_shards,
            may_be_unchanged=has_page,  # without one, the caller has tried `summary_if_up_to_date`
            previews=settings.previews if has_page else 0,
            show=show_panel,
        )


def rerun(settings: RerunSettings) -> Summary:
    return preprocess(settings.merge_with_stored(), settings.shard)


def generate(settings: GenerateSettings) -> Summary:
    from fastvideo_core.evaluation.generation import generate_prompts

    with ray_executor(settings) as executor:
        return generate_prompts(settings, executor)


def validate(settings: ValidateSettings) -> Summary:
    from fastvideo_core.evaluation.validation import validate_model

    with ray_executor(settings) as executor:
        return validate_model(settings, executor).checked()


def compare(settings: CompareSettings) -> Summary:
    from fastvideo_core.api import compare_with_page

    with ray_executor(settings) as executor:
        return compare_with_page(settings, executor)


def evaluate(settings: EvaluateSettings) -> Summary:
    from fastvideo_core.api import evaluate_with_page

    with ray_executor(settings) as executor:
        return evaluate_with_page(settings, executor)


def judge(settings: JudgeSettings) -> Summary:
    from fastvideo_core.api import judge_with_page

    with ray_executor(settings) as executor:
        return judge_with_page(settings, executor)
