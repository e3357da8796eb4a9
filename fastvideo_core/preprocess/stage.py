"""Runs `fvflow preprocess` from start to end, on any `Executor`.

Its steps are: download -> filter -> plan -> for each shard: encode, roll out, flush -> commit. A part is one tensor of
a row. Parts and shard files are "staged": they wait in the dataset's staging folder until the commit.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fastvideo_core.dataset.writer import check_writable, open_writer
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.executor import Executor, JobTask, WorkerError, Workers, WorkerSpec
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import host_bytes
from fastvideo_core.preprocess.choosing_solver import with_chosen_solver
from fastvideo_core.preprocess.jobs import JobQueue, PartialJob, ShardJob, ShardResult, ShardStats, useful_workers
from fastvideo_core.preprocess.next_version import NextVersion, commit_unfinished_request, plan_under_lease
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.screened_input import list_and_screen, resolve_request
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.preprocess.up_to_date import unchanged_summary
from fastvideo_core.process.meter import timed
from fastvideo_core.summary import Panel

if TYPE_CHECKING:
    from fastvideo_core.preprocess.worker.builder import ShardBuilder
    from fastvideo_core.preprocess.worker.previews import TrajectoryDecoder

BUILDER = "fastvideo_core.preprocess.worker.builder:ShardBuilder"
_TRAJECTORY_DECODER = "fastvideo_core.preprocess.worker.previews:TrajectoryDecoder"
_MAX_FAILURE_STREAK = 3


class IncompleteShardError(WorkError):
    """A shard was recorded without some of its rows. Raising this marks its Prefect task run as failed."""


def preprocess_dataset(
    settings: DatasetSettings,
    executor: Executor,
    *,
    only: Sequence[str] = (),
    may_be_unchanged: bool = True,
    previews: int = 0,
    show: Callable[[Panel], None] = lambda panel: None,
) -> BuildSummary:
    """Build or update a dataset, and raise if it counts as failed.

    `only` names the shards to check, and to redo if they are failed or damaged. `may_be_unchanged=False` skips the
    quick check for an up-to-date dataset. Up to `previews` new rows are decoded and passed to `show`.
    """
    storage = Storage(settings.output_dir)
    check_writable(storage)
    seconds: dict[str, float] = {}
    with timed(seconds, "download"):
        model = executor.step("download model", lambda: open_model(settings.model_path, settings.cache))
        request = resolve_request(settings, model)
        if may_be_unchanged and not only:
            unchanged = executor.step("check for changes", lambda: unchanged_summary(settings.output_dir, request.key))
            if unchanged:
                return unchanged.checked(settings.max_failed)
    input = list_and_screen(request, executor, seconds)
    with timed(seconds, "plan"), executor.progress("identify weights"):
        recipe = executor.step("identify weights", input.recipe.with_weight_hashes)

    with open_writer(storage, settings.lease_seconds) as writer, ExitStack() as encoding_workers:
        with timed(seconds, "plan"), executor.progress("plan"):
            plan = executor.step("plan shards", lambda: plan_under_lease(writer, input, recipe, only))
        if plan.jobs:
            with timed(seconds, "encode"), executor.progress("start workers"):
                # The workers start before `NextVersion` is made, since their device decides the plan's precisions.
                workers = encoding_workers.enter_context(_start_builders(executor, plan, plan.jobs, rollouts=False))
                plan = commit_unfinished_request(writer, plan, on_cuda=workers.has_cuda())

        with NextVersion(writer, plan) as version:
            to_roll_out: list[ShardJob] = []
            if plan.jobs:
                # Entering the stack again stops its workers after this pass, which frees their memory for the rollouts.
                with timed(seconds, "encode"), encoding_workers:
                    to_roll_out = _ShardPass(executor, workers, version, rollouts=False).run(plan.jobs, previews, show)
            if to_roll_out:
                with timed(seconds, "rollout"):
                    start_one = partial(_start_builders, executor, plan, rollouts=True, workers=1)
                    jobs = with_chosen_solver(to_roll_out, executor, start_one, version)
                    with _start_builders(executor, plan, jobs, rollouts=True) as workers:
                        _ShardPass(executor, workers, version, rollouts=True).run(jobs, previews, show)
            with executor.progress("commit"):
                summary = executor.step("commit", lambda: version.commit(seconds))
        _decode_trajectories(executor, version)
        version.save_last_result(summary)
    return summary.checked(settings.max_failed)


def _start_builders(
    executor: Executor, plan: Plan, jobs: Sequence[ShardJob], *, rollouts: bool, workers: int = 0
) -> "AbstractContextManager[Workers[ShardBuilder]]":
    """Start the workers of one pass. Each is told how many samples to expect, to decide whether to time its kernels.

    There are at most `workers`, or by default as many as the jobs can keep busy.
    """
    settings = DatasetSettings.extract_from(plan.settings)
    samples = sum(len(job.samples) for job in jobs)
    memory = host_bytes(plan.recipe.model, settings.transformer_precision) if rollouts else 0
    spec: WorkerSpec[ShardBuilder] = WorkerSpec(
        BUILDER, lambda count: (settings, samples // count), plan.shared_paths(), memory
    )
    return executor.start(spec, workers or useful_workers(jobs, rollouts=rollouts))


def _decode_trajectories(executor: Executor, version: NextVersion) -> None:
    """Write the videos of --save-trajectory-videos that do not exist yet."""
    videos = version.missing_videos()
    if not videos:
        return
    plan = version.plan
    spec: WorkerSpec[TrajectoryDecoder] = WorkerSpec(
        _TRAJECTORY_DECODER, lambda workers: (plan.settings.output_dir, plan.recipe), plan.shared_paths()
    )
    with executor.pool(spec) as pool:
        pool.map(
            lambda decoder, file: decoder.decode(file, videos[file]),
            list(videos),
            label="decode",
            kind="decode trajectories",
            name=lambda file: f"decode {file}",
            retries=2,
        )


class _ShardPass:
    """One pass over the shards: encoding, or rollouts. Each pass has its own workers, which load only its models."""

    def __init__(
        self, executor: Executor, workers: "Workers[ShardBuilder]", version: NextVersion, *, rollouts: bool
    ) -> None:
        self._executor = executor
        self._workers = workers
        self._version = version
        self._rollouts = rollouts
        self._label = "rollout" if rollouts else "encode"
        self._retries = version.plan.settings.retries

    def run(self, jobs: Sequence[ShardJob], previews: int, show: Callable[[Panel], None]) -> list[ShardJob]:
        """Run the jobs and flush each finished shard. Return the jobs that are encoded but still need rollouts."""
        workers = self._workers
        version = self._version
        queue = JobQueue(jobs, workers.size, rollouts=self._rollouts)
        streak = FailureStreak(version, len(jobs))
        samples = sum(len(job.samples) for job in jobs)
        # Each worker computes one shard while it uploads another. One job more keeps them busy during a flush.
        max_in_flight = 2 * workers.size + 1
        unfinished = []
        # Leaving `version` by an error commits the finished shards. The caller has entered it too, but here it commits
        # before the progress bar and the workers close: the same signal may have ended Prefect's server and Ray.
        with (
            self._executor.progress(self._label, samples, workers.done_in_calls) as meter,
            version,
            version.usage.charging_for(meter, workers.size, workers.gpus_each),
        ):
            for job, outcome in self._executor.outcomes(queue.waiting, self._as_task, max_in_flight):
                if isinstance(job, PartialJob):
                    meter.advance(queue.samples_finished_by(job))
                    queue.end_partial_job(job, outcome)
                    continue
                if isinstance(outcome, ShardResult):
                    outcome = self._flush(outcome)
                if isinstance(outcome, ShardJob):  # encoded, and its rollouts are still to do
                    unfinished.append(outcome)
                elif isinstance(outcome, BaseException):
                    version.fail(job, describe_error(outcome))
                meter.advance(queue.samples_finished_by(job))
                streak.record(job, outcome)
        self._preview(previews, show)  # while the workers still have their VAE
        return unfinished

    def _as_task(self, job: ShardJob | PartialJob) -> JobTask:
        kind = f"{self._label} piece" if isinstance(job, PartialJob) else self._label
        return JobTask(kind, f"{self._label} {job.name}", partial(self._attempt, job), self._retries)

    def _attempt(self, job: ShardJob | PartialJob, attempt: int) -> list[ShardJob] | ShardJob | ShardResult:
        """Build the shard. For a partial job, or if rollouts come in the next pass, only stage parts for later."""
        if isinstance(job, PartialJob):
            subjobs = [self._isolate_on_last_retry(subjob, attempt) for subjob in job.subjobs]
            return self._workers.next_idle.precompute_each(subjobs, self._rollouts)
        shard_job = self._isolate_on_last_retry(job, attempt)
        if job.recipe.has("rollout") and not self._rollouts:
            return self._workers.next_idle.precompute(shard_job, self._rollouts)
        # A retry or an only attempt first waits for earlier uploads: if it killed the worker, they would be lost too.
        if attempt > 1 or not self._retries:
            return self._workers.next_idle.build(shard_job)
        # The worker uploads in the background, and takes its next job meanwhile. This call returns when either
        # the worker reports that the upload has ended, or the driver sees the file in storage.
        return self._workers.call_with_upload(
            lambda builder, in_background: builder.build(shard_job, in_background),
            lambda builder, built: builder.has_uploaded(built.shard.file or ""),
            self._version.is_file_in_storage,
        )

    def _isolate_on_last_retry(self, job: ShardJob, attempt: int) -> ShardJob:
        """On the last retry, compute each sample in its own call, so that one that kills its worker fails alone."""
        if attempt <= max(1, self._retries):
            return job
        samples: list[InputSample] = []
        stats = [job.stats]
        for sample in job.samples:
            try:
                staged = self._workers.next_idle.precompute(job.with_samples([sample]), self._rollouts)
            except WorkerError as error:
                stats.append(ShardStats.all_failed([sample], f"It failed even when run alone: {error}"))
            else:
                samples += staged.samples
                stats.append(staged.stats)
        return replace(job, samples=samples, staged=True, stats=ShardStats.total(*stats))

    def _flush(self, built: ShardResult) -> ShardResult | Exception:
        """Add the shard to the next version. Return `built`, or the error if the shard could not be added."""

        def add_to_version() -> None:
            self._version.record(built)
            if built.shard.state == "failed":
                raise IncompleteShardError(f"{built.shard.failed} of its samples failed. {built.shard.error}")

        try:
            with suppress(IncompleteShardError):
                self._executor.step("flush", add_to_version, f"flush {built.shard.name}")
        except RequestError:
            raise
        except Exception as error:  # noqa: BLE001 - the other shards may still be stored
            return error
        return built

    def _preview(self, count: int, show: Callable[[Panel], None]) -> None:
        rows = self._version.fresh_rows(count)

        def decode_and_show() -> None:
            previews = self._workers.next_idle.previews(self._version.plan.recipe, rows)
            blocks = [block for preview in previews for block in preview.blocks()]
            show(Panel("previews", f"{len(rows)} new rows, decoded from their stored latents.", blocks))

        if rows:
            with suppress(Exception):  # a failed preview shows in its own task run, and must not fail the run
                self._executor.step("preview", decode_and_show)


class FailureStreak:
    """Stops a run whose latest shards all failed for one reason, before the whole dataset is encoded in vain."""

    def __init__(self, version: NextVersion, jobs: int) -> None:
        self._version = version
        self._jobs_left = jobs
        self._failed_before = {shard.name for shard in version.writer.manifest.shards if shard.state == "failed"}
        self._causes: list[str] = []  # one error for each shard of the streak
        self._failed_samples = 0

    def record(self, job: ShardJob, outcome: ShardResult | ShardJob | BaseException) -> None:
        """Count a job's outcome, and raise if the run should stop. Ignore merges and shards that had failed before."""
        self._jobs_left -= 1
        if job.name in self._failed_before or job.replaces:
            return
        causes = self._failure_causes(job, outcome)
        if not causes or (self._causes and _without_details(causes[0]) != _without_details(self._causes[0])):
            self._causes = []
            self._failed_samples = 0
        self._causes += causes[:1]
        self._failed_samples += len(causes)
        settings = self._version.plan.settings
        if len(self._causes) >= _MAX_FAILURE_STREAK and self._failed_samples > settings.max_failed and self._jobs_left:
            self._version.commit_finished()
            raise WorkError(
                f"{len(self._causes)} shards in a row failed alike ({self._causes[-1]}), so the run stopped with "
                f"{self._jobs_left} still to do. Finished shards are saved. If these samples themselves are at fault, "
                f"repeat the preprocess command with --max-failed {self._failed_samples} or more. Otherwise remove the "
                f"cause, then: fvflow rerun {shlex.quote(settings.output_dir)}",
                self._version.summary_so_far(self._causes[-1]),
            )

    def _failure_causes(self, job: ShardJob, outcome: ShardResult | ShardJob | BaseException) -> list[str]:
        """Return the error of each failed sample, or nothing if any sample of the job made progress."""
        if isinstance(outcome, BaseException):
            return [describe_error(outcome)] * len(job.samples)
        if isinstance(outcome, ShardResult):
            made_progress = any(row.row_key not in self._version.plan.intact_row_keys for row in outcome.index.rows)
        else:
            made_progress = bool(outcome.samples)
        return [] if made_progress else [verdict.detail for verdict in outcome.stats.failed]


def _without_details(cause: str) -> str:
    """Remove numbers and paths, so that the same error compares equal for different files."""
    return re.sub(r"\S*[\d/]\S*", "", cause)
