"""The flow of `fvflow judge`: it samples a distilled student and its teacher, and fails if they differ too much."""

from fastvideo_core.api import judge_with_page
from fastvideo_core.evaluation.judging import JudgingSummary
from flows.flow import flow
from flows.settings import JudgeSettings
from tasks.executor import ray_executor


@flow(name="judge")
def judge(settings: JudgeSettings) -> JudgingSummary:
    """Compare a student's videos with its teacher's as distributions, and gate on that."""
    with ray_executor(settings) as executor:
        return judge_with_page(settings, executor)
