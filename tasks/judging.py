"""The judge tasks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prefect.utilities.annotations import quote

from fastvideo_core.evaluation.judging.plan import TEACHER, Job, JudgingPlan, plan_judging
from fastvideo_core.evaluation.judging.result import JudgingSummary, finish_judging
from fastvideo_core.evaluation.judging.settings import JudgingSettings
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import MEASURER
from tasks.settings import ClusterSettings
from tasks.submission import run_all
from tasks.task import task
from tasks.ui.pipeline_page import show_judgement
from tasks.validation import sampling_needs

if TYPE_CHECKING:
    from fastvideo_core.evaluation.judging.worker import Measurer


@task(name="plan judgement")
def plan_judgement(settings: JudgingSettings) -> quote:
    return quote(plan_judging(JudgingSettings.part_of(settings)))


@task(name="measure", task_run_name="measure {what}", retries=1)
def _measure(what: str, pool: ActorPool[Measurer], job: Job) -> None:
    pool.worker.do(job)


def measure_videos(cluster: Cluster, resources: ClusterSettings, plan: JudgingPlan) -> None:
    if not (jobs := plan.pending):
        return
    paths, memory = sampling_needs(plan.settings, plan.settings.output_dir, plan.candidates[TEACHER].model, plan.cases)
    for candidate in plan.candidates.values():
        paths += [candidate.model.name, *(each.name for each in candidate.model.loras)]
    with ActorPool(cluster, resources, MEASURER, len(jobs), paths, memory, lambda size: (plan, size)) as pool:
        run_all(
            "judge",
            lambda job: _measure.submit(f"{job.candidate}, prompt {job.prompt}", pool, quote(job)),
            jobs,
            pool.size,
        )


@task(name="gate")
def gate(plan: JudgingPlan) -> JudgingSummary:
    show_judgement((summary := finish_judging(plan)).model_dump())
    return summary
