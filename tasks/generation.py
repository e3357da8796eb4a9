"""The generate tasks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prefect.utilities.annotations import quote

from fastvideo_core.evaluation.generation.plan import GenerationPlan, GenerationSummary, VideoRequest, plan_generation
from fastvideo_core.evaluation.generation.settings import GenerationSettings
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import VIDEO_MAKER
from tasks.settings import ClusterSettings
from tasks.submission import run_all
from tasks.task import task
from tasks.ui.run_page import show_generated
from tasks.validation import sampling_needs

if TYPE_CHECKING:
    from fastvideo_core.evaluation.generation.worker import VideoMaker


@task(name="plan videos")
def plan_videos(settings: GenerationSettings) -> quote:
    return quote(plan_generation(GenerationSettings.part_of(settings)))


@task(name="generate", task_run_name="generate {name}", retries=1)
def _make(name: str, pool: ActorPool[VideoMaker], request: VideoRequest) -> None:
    pool.worker.make(request)


def make_videos(cluster: Cluster, resources: ClusterSettings, plan: GenerationPlan) -> GenerationSummary:
    if pending := plan.pending:
        needs = sampling_needs(plan.settings, plan.settings.output_dir, plan.model, [each.case for each in pending])
        with ActorPool(cluster, resources, VIDEO_MAKER, len(pending), *needs, lambda size: (plan, size)) as pool:
            run_all("generate", lambda each: _make.submit(each.name, pool, quote(each)), pending, pool.size)
    show_generated((summary := plan.summary()).model_dump())
    return summary
