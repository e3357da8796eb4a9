"""Preprocessing in the caller's process. `flows/preprocess.py` takes the same steps, with tasks and actors."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import tenacity

from fastvideo_core.dataset.writer import check_writable, open_writer
from fastvideo_core.errors import FvflowError, WorkError
from fastvideo_core.executor import WorkerError
from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.devices import release_memory
from fastvideo_core.models.families import open_model
from fastvideo_core.preprocess.jobs import RETRY_DELAYS, ShardJob, ShardResult
from fastvideo_core.preprocess.next_version import NextVersion, begin, plan_under_lease
from fastvideo_core.preprocess.screened_input import check_usable, list_input, resolve, screen_input
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.streak import FailureStreak
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.preprocess.up_to_date import unchanged_summary
from fastvideo_core.preprocess.worker.builder import ShardBuilder
from fastvideo_core.preprocess.worker.previews import TrajectoryDecoder
from fastvideo_core.process.hardware import has_cuda
from fastvideo_core.process.meter import Meter, timed

log = logging.getLogger(__name__)

OnProgress = Callable[[str, int, int], None]


def build_dataset(
    settings: DatasetSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> BuildSummary:
    """Build or update a dataset in this process, as `fvflow preprocess` does on actors.

    `on_progress(stage, done, total)` is called as files are screened and samples are finished. Raises a ValueError
    for a wrong request, and a RuntimeError if samples failed; finished shards are kept in either case.
    """
    settings = DatasetSettings.coerce(settings)
    report, seconds = on_progress or (lambda *_: None), dict[str, float]()
    check_writable(storage := Storage(settings.output_dir))
    with timed(seconds, "download"):
        request = resolve(settings, open_model(settings.model_path, settings.cache))
        if unchanged := unchanged_summary(settings.output_dir, request.key):
            return unchanged.checked(settings.max_failed)
        listed = list_input(request)
    with timed(seconds, "filter"):
        check_usable(input := screen_input(listed, _counting(partial(report, "filter"))))
        del listed  # there may be a million entries
    with timed(seconds, "plan"):
        recipe = input.recipe.identified()

    with open_writer(storage, settings.lease_seconds) as writer:
        with timed(seconds, "plan"):
            plan = plan_under_lease(writer, input, recipe)
        with NextVersion(writer, begin(writer, plan, on_cuda=has_cuda()) if plan.jobs else plan) as version:
            jobs = version.plan.jobs
            for stage in ("encode", "rollout"):
                if jobs:
                    with timed(seconds, stage):
                        jobs = _run_stage(version, jobs, partial(report, stage), rollouts=stage == "rollout")
                    release_memory()
            summary = version.commit(seconds)
        if videos := version.missing_videos():
            decoder = TrajectoryDecoder(settings.output_dir, version.plan.recipe)
            for done, (file, names) in enumerate(videos.items(), 1):
                decoder.decode(file, names)
                report("decode", done, len(videos))
        version.remember(summary)
    return summary.checked(settings.max_failed)


def _run_stage(
    version: NextVersion, jobs: Sequence[ShardJob], report: Callable[[int, int], None], *, rollouts: bool
) -> list[ShardJob]:
    """Return the jobs that await their rollouts. The stage's models go with its builder, as they do with an actor."""
    settings, streak = version.plan.settings, FailureStreak(version, len(jobs))
    unfinished, done, counted, total = [], 0, 0, sum(len(job.samples) for job in jobs)
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(WorkError),
        stop=tenacity.stop_after_attempt(settings.retries + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS)),
        reraise=True,
    )
    builder = ShardBuilder(settings, total)
    meter = Meter("rollout" if rollouts else "encode", total, lambda: max(0, builder.samples_done - counted))
    with closing(builder), version.usage.stage(meter, 1, float(has_cuda())):

        def stage(job: ShardJob) -> ShardJob:
            with _as_from_a_worker():
                return builder.stage(job, rollouts)

        for job in jobs:
            outcome: ShardResult | ShardJob | WorkError
            try:
                for attempt in attempts:
                    with attempt, _as_from_a_worker():
                        ready = job.isolated_if_last(attempt.retry_state.attempt_number, settings.retries, stage)
                        outcome = stage(ready) if job.recipe.has("rollout") and not rollouts else builder.build(ready)
                if isinstance(outcome, ShardJob):
                    unfinished.append(outcome)
                elif isinstance(outcome, ShardResult):
                    with _as_from_a_worker():
                        version.record(outcome)
            except WorkError as error:
                version.fail(job, describe(outcome := error))
            counted = builder.samples_done
            meter.advance(len(job.samples))
            report(done := done + len(job.samples), total)
            streak.note(job, outcome)
    return unfinished


@contextmanager
def _as_from_a_worker() -> Iterator[None]:
    """Turn any error into the one that a pool of actors would raise for it."""
    try:
        yield
    except FvflowError:
        raise
    except Exception as error:
        log.debug("A shard failed.", exc_info=True)
        raise (WorkError if is_storage_error(error) else WorkerError)(describe(error)) from error


def _counting(report: Callable[[int, int], None]) -> Callable[[int], None]:
    """Count the files of each round of screening, whose threads tell only the round's total."""
    done, lock = 0, threading.Lock()

    def on_file(total: int) -> None:
        nonlocal done
        with lock:
            report(done + 1, total)
            done = (done + 1) % total

    return on_file
