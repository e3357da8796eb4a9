"""The curation tasks."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from prefect.utilities.annotations import quote

from fastvideo_core.curation.run import Curation
from fastvideo_core.curation.summary import CurationSummary
from fastvideo_core.curation.worker import Item, Step
from fastvideo_core.dataset.activity import Activity
from fastvideo_core.errors import RequestError
from fastvideo_core.preprocess.jobs import RETRY_DELAYS
from tasks.executor import windowed
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import ANNOTATOR
from tasks.settings import ClusterSettings
from tasks.task import task
from tasks.ui.progress import Bar
from tasks.ui.run_page import show_curation

if TYPE_CHECKING:
    from fastvideo_core.curation.worker import Annotator

_CPUS_FOR_A_SCAN = 2  # one decodes, and one measures


@task(name="find work", task_run_name="find what to {step}")
def _pending(curation: Curation, step: Step) -> quote:
    with Bar(f"find what to {step}"):
        return quote(curation.pending(step))


@task(name="annotate", task_run_name="{step} batch {number}", retry_delay_seconds=RETRY_DELAYS)
def _annotate(step: Step, number: int, pool: ActorPool[Annotator], curation: Curation, batch: list[Item]) -> None:
    curation.attempt(step, batch, pool.worker.annotate)


def annotate(cluster: Cluster, resources: ClusterSettings, curation: Curation, step: Step) -> None:
    """Do what is left of a step on actors, which take GPUs only for a model or a user's scorer."""
    if not (batches := _pending(curation, step).unquote()):
        return
    if step == "caption":  # which may take hours, while the user looks at the rest
        write_table(curation, is_final=False)
    settings, waiting = curation.settings, deque(enumerate(batches, 1))
    if step not in curation.models and not (step == "scan" and settings.scorers):
        workers = resources.workers or (max(1, cluster.cpus() // _CPUS_FOR_A_SCAN) if step == "scan" else None)
        resources = ClusterSettings(workers=workers, gpus_per_worker=0)
    retried = _annotate.with_options(retries=settings.retries)
    given = settings, curation.models
    with (
        ActorPool(
            cluster, resources, ANNOTATOR, len(batches), curation.shared_paths(), arguments=lambda _: given
        ) as pool,
        Bar(step, sum(map(len, batches)), pool.done_in_calls) as bar,
    ):
        curation.lease.activity = lambda: Activity.of(bar.meter)

        def submit(numbered: tuple[int, list[Item]]) -> Any:
            return retried.submit(step, numbered[0], pool, curation, quote(numbered[1]))

        for (_, batch), error in windowed(submit, waiting, pool.size):
            if isinstance(error, RequestError):
                raise error
            bar.advance(len(batch))
            if not curation.end(step, batch, error):
                waiting.clear()
    curation.lease.activity = lambda: Activity(step="choose")


@task(name="write table")
def write_table(curation: Curation, *, is_final: bool = True) -> CurationSummary:
    with Bar("choose"):
        summary = curation.publish(is_final=is_final)
    if is_final:
        show_curation(summary.model_dump())
    return summary
