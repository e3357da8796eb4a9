"""Judging in the caller's own process."""

from collections.abc import Callable, Mapping
from typing import Any

from fastvideo_core.evaluation.judging.plan import plan_judging
from fastvideo_core.evaluation.judging.result import JudgingSummary, finish_judging
from fastvideo_core.evaluation.judging.settings import JudgingSettings
from fastvideo_core.evaluation.judging.worker import Measurer


def judge_student(
    settings: JudgingSettings | Mapping[str, Any], *, on_progress: Callable[[str, int, int], None] | None = None
) -> JudgingSummary:
    """Compare a student's videos with its teacher's in this process, and write judgement.json and the report.

    `settings` has the keys of `fvflow judge`. `on_progress` is given "judge", the jobs that are done and their total.
    A student that does not pass raises a `RuntimeError`, whose `summary` is what judgement.json holds.
    """
    plan = plan_judging(JudgingSettings.coerce(settings))
    measurer, jobs = Measurer(plan), plan.pending
    for done, job in enumerate(jobs, 1):
        measurer.do(job)
        if on_progress:
            on_progress("judge", done, len(jobs))
    return finish_judging(plan).checked()
