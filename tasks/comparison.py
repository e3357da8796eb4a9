"""The compare tasks. They import the library's code only when they run, since reading a run's rows takes torch."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from prefect.utilities.annotations import quote

from fastvideo_core.evaluation.comparison.settings import ComparisonSettings
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import COMPARER
from tasks.settings import ClusterSettings
from tasks.submission import run_all
from tasks.task import task
from tasks.ui.pipeline_page import show_comparison
from tasks.validation import sampling_needs

if TYPE_CHECKING:
    from fastvideo_core.evaluation.comparison.plan import ComparisonPlan, Job
    from fastvideo_core.evaluation.comparison.result import ComparisonSummary
    from fastvideo_core.evaluation.comparison.worker import Comparer


@task(name="plan comparison")
def plan_grid(settings: ComparisonSettings) -> quote:
    from fastvideo_core.evaluation.comparison.plan import plan_comparison

    return quote(plan_comparison(ComparisonSettings.part_of(settings)))


@task(name="compare", task_run_name="compare {what}", retries=1)
def _do(what: str, pool: ActorPool[Comparer], job: Job) -> None:
    pool.worker.do(job)


def fill_grid(cluster: Cluster, resources: ClusterSettings, plan: ComparisonPlan) -> ComparisonPlan:
    """Start actors only if there is a job, and keep them for the second round."""
    paths, memory = sampling_needs(plan.settings, plan.output_dir, plan.run.base, plan.cases)
    paths += [plan.run.location, *{row.dataset for row in plan.run.trained}]
    with ExitStack() as actors:
        pools = list[ActorPool["Comparer"]]()

        def submit(job: Job) -> Any:
            what = f"step {job.step}, prompt {job.case.number}" if job.case else f"step {job.step}, {job.kind}"
            return _do.submit(what, pools[0], quote(job))

        def do(jobs: list[Job]) -> None:
            if jobs and not pools:
                pool = ActorPool(cluster, resources, COMPARER, len(jobs), paths, memory, lambda size: (plan, size))
                pools.append(actors.enter_context(pool))
            if jobs:
                run_all("compare", submit, jobs, pools[0].size)

        return plan.fill(do)


@task(name="name the best step")
def name_best_step(plan: ComparisonPlan) -> ComparisonSummary:
    from fastvideo_core.evaluation.comparison.result import finish_comparison

    summary = finish_comparison(plan)
    show_comparison(summary.model_dump())
    return summary
