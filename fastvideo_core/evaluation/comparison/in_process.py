"""Comparing in the caller's own process."""

from collections.abc import Callable, Mapping
from typing import Any

from fastvideo_core.evaluation.comparison.plan import Job, plan_comparison
from fastvideo_core.evaluation.comparison.result import ComparisonSummary, finish_comparison
from fastvideo_core.evaluation.comparison.settings import ComparisonSettings
from fastvideo_core.evaluation.comparison.worker import Comparer


def compare_snapshots(
    settings: ComparisonSettings | Mapping[str, Any], *, on_progress: Callable[[str, int, int], None] | None = None
) -> ComparisonSummary:
    """Compare a run's snapshots with its base model in this process, write the page, and name the best step.

    `settings` has the keys of `fvflow compare`, and `run`. `on_progress` is given "compare", the jobs that are done
    and their total, in up to two rounds.
    """
    plan = plan_comparison(ComparisonSettings.coerce(settings))
    comparer = Comparer(plan)

    def do(jobs: list[Job]) -> None:
        for done, job in enumerate(jobs, 1):
            comparer.do(job)
            if on_progress:
                on_progress("compare", done, len(jobs))

    return finish_comparison(plan.fill(do))
