"""Curation: scan -> embed -> caption -> clips.csv."""

from collections import deque

from fastvideo_core.curation.run import STEPS, Curation, open_curation
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.summary import CurationSummary
from fastvideo_core.curation.worker import Annotator, Item, Step
from fastvideo_core.dataset.activity import Activity
from fastvideo_core.executor import Executor, JobTask, WorkerSpec

_CPUS_FOR_A_SCAN = 2  # one decodes, and one measures


def curate_footage(settings: CurationSettings, executor: Executor) -> CurationSummary:
    """Write or update a table of clips. Only what has no annotations yet is decoded."""
    with open_curation(CurationSettings.part_of(settings)) as curation:
        for step in STEPS:
            _annotate(curation, step, executor)
        return _write_table(curation, executor, is_final=True).checked()


def refilter_from_cache(settings: CurationSettings) -> CurationSummary | None:
    """Update the table if that takes no worker, as after an edit or with another threshold."""
    with open_curation(CurationSettings.part_of(settings)) as curation:
        return None if any(map(curation.pending, STEPS)) else curation.publish().checked()


def _annotate(curation: Curation, step: Step, executor: Executor) -> None:
    """Do what is left of a step. Its workers take GPUs only for a model or a user's scorer."""
    with executor.progress(f"find what to {step}"):
        batches = executor.step("find work", lambda: curation.pending(step), f"find what to {step}")
    if not batches:
        return
    if step == "caption":  # which may take hours, while the user looks at the rest
        _write_table(curation, executor, is_final=False)

    settings = curation.settings
    uses_gpu = step in curation.models or (step == "scan" and bool(settings.scorers))
    spec: WorkerSpec[Annotator] = WorkerSpec(
        "fastvideo_core.curation.worker:Annotator",
        lambda workers: (settings, curation.models),
        curation.shared_paths(),
        uses_gpu=uses_gpu,
        cpus_each=_CPUS_FOR_A_SCAN if step == "scan" and not uses_gpu else None,
    )
    with (
        executor.start(spec, len(batches)) as workers,
        executor.progress(step, sum(map(len, batches)), workers.done_in_calls) as meter,
    ):
        curation.lease.activity = lambda: Activity.of(meter)

        def as_task(numbered: tuple[int, list[Item]]) -> JobTask:
            number, batch = numbered
            return JobTask(
                "annotate",
                f"{step} batch {number}",
                lambda attempt: curation.attempt(step, batch, workers.next_idle.annotate),
                settings.retries,
            )

        waiting = deque(enumerate(batches, 1))
        for (_, batch), error in executor.outcomes(waiting, as_task, workers.size):
            meter.advance(len(batch))
            if not curation.end(step, batch, error):
                waiting.clear()
    curation.lease.activity = lambda: Activity(step="choose")


def _write_table(curation: Curation, executor: Executor, *, is_final: bool) -> CurationSummary:
    with executor.progress("choose"):
        return executor.step("write table", lambda: curation.publish(is_final=is_final))
