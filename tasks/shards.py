"""The tasks that run once for each shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from prefect.runtime import task_run
from prefect.utilities.annotations import quote

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe
from fastvideo_core.models.model import host_bytes
from fastvideo_core.preprocess.jobs import RETRY_DELAYS, FreshRow, ShardJob, ShardResult
from fastvideo_core.preprocess.next_version import NextVersion
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.pieces import Piece, StageWork, useful_workers
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.streak import FailureStreak
from tasks.executor import windowed
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import BUILDER, TRAJECTORY_DECODER
from tasks.settings import ClusterSettings
from tasks.submission import run_all
from tasks.task import task
from tasks.ui.progress import Bar
from tasks.ui.run_page import show_previews
from tasks.ui.runs import watched_runs

if TYPE_CHECKING:
    from fastvideo_core.preprocess.worker.builder import ShardBuilder
    from fastvideo_core.preprocess.worker.previews import TrajectoryDecoder


class IncompleteShardError(WorkError):
    """The shard is recorded with the rows that it has. This makes its task run show that others are missing."""


def builders(
    cluster: Cluster, resources: ClusterSettings, plan: Plan, jobs: Sequence[ShardJob], *, rollouts: bool = False
) -> ActorPool[ShardBuilder]:
    """Return the pool for one stage of these jobs."""
    memory = host_bytes(plan.recipe.model, plan.settings.transformer_precision) if rollouts else 0
    settings, samples = DatasetSettings.part_of(plan.settings), sum(len(job.samples) for job in jobs)
    paths, useful = plan.shared_paths(), useful_workers(jobs, rollouts=rollouts)
    return ActorPool(cluster, resources, BUILDER, useful, paths, memory, lambda size: (settings, samples // size))


def encode_shards(pool: ActorPool[ShardBuilder], version: NextVersion, previews: int) -> list[ShardJob]:
    """Return the jobs that await their rollouts. The others are flushed."""
    return _run_stage(_encode, pool, version.plan.jobs, version, previews)


def roll_out_shards(pool: ActorPool[ShardBuilder], version: NextVersion, jobs: list[ShardJob], previews: int) -> None:
    _run_stage(_roll_out, pool, jobs, version, previews)


def decode_trajectories(cluster: Cluster, resources: ClusterSettings, version: NextVersion) -> None:
    if videos := version.missing_videos():
        paths, given = version.plan.shared_paths(), (version.plan.settings.output_dir, version.plan.recipe)
        with ActorPool(cluster, resources, TRAJECTORY_DECODER, len(videos), paths, arguments=lambda _: given) as pool:
            run_all("decode", lambda file: _decode.submit(file, pool, quote(videos[file])), list(videos), pool.size)


@task(name="encode", task_run_name="encode {name}")
def _encode(name: str, pool: ActorPool[ShardBuilder], job: ShardJob, version: NextVersion) -> quote:
    """Return the built shard; or, where rollouts come next, the job with its encoded parts staged."""
    job = _isolated_if_last(pool, job, version, rollouts=False)
    return quote(pool.worker.stage(job, False) if job.recipe.has("rollout") else _build(pool, job, version))


@task(name="rollout", task_run_name="rollout {name}")
def _roll_out(name: str, pool: ActorPool[ShardBuilder], job: ShardJob, version: NextVersion) -> quote:
    job = _isolated_if_last(pool, job, version, rollouts=True)
    return quote(_build(pool, job, version))


def _stage_piece(name: str, pool: ActorPool[ShardBuilder], piece: Piece, version: NextVersion, rollouts: bool) -> quote:
    shares = [_isolated_if_last(pool, each, version, rollouts=rollouts) for each in piece.shares]
    return quote(pool.worker.stage_each(shares, rollouts))


@task(name="flush", task_run_name="flush {name}")
def _flush(name: str, version: NextVersion, built: ShardResult) -> None:
    version.record(built)
    if built.shard.state == "failed":
        raise IncompleteShardError(f"{built.shard.failed} of its samples failed. {built.shard.error}")


@task(name="preview")
def _preview(pool: ActorPool[ShardBuilder], recipe: Recipe, rows: list[FreshRow]) -> None:
    description = f"{len(rows)} new rows, decoded from their stored latents."
    show_previews("previews", pool.worker.previews(recipe, rows), description)


@task(name="decode trajectories", task_run_name="decode {file}", retries=2)
def _decode(file: str, pool: ActorPool[TrajectoryDecoder], videos: dict[int, list[str]]) -> None:
    pool.worker.decode(file, videos)


def _run_stage(
    stage: Any, pool: ActorPool[ShardBuilder], jobs: Sequence[ShardJob], version: NextVersion, previews: int
) -> list[ShardJob]:
    """Run a stage on every job, flushing each shard that it builds. Return the jobs that need a further stage."""
    retrying: dict[str, Any] = {"retries": version.plan.settings.retries, "retry_delay_seconds": RETRY_DELAYS}
    rollouts, stage = stage is _roll_out, stage.with_options(**retrying)
    in_pieces = task(f"{stage.name} piece", task_run_name=f"{stage.name} {{name}}", **retrying)(_stage_piece)
    unfinished, streak, work = [], FailureStreak(version, len(jobs)), StageWork(jobs, pool.size, rollouts=rollouts)

    def submit(job: ShardJob | Piece) -> Any:
        if isinstance(job, Piece):
            return in_pieces.submit(job.name, pool, quote(job), version, rollouts)
        return stage.submit(job.name, pool, quote(job), version)

    # The commit comes before the bar and the pool close: a signal may have ended Prefect's server and Ray as well.
    with (
        Bar(stage.name, sum(len(job.samples) for job in jobs), pool.done_in_calls) as bar,
        version,
        version.usage.stage(bar.meter, pool.size, pool.gpus_each),
    ):
        # Each actor has one shard at work and one on its way to storage; one more, so that none waits for a flush.
        for job, outcome in windowed(submit, work.waiting, 2 * pool.size + 1):
            if isinstance(outcome, RequestError):
                raise outcome
            result = outcome.unquote() if isinstance(outcome, quote) else outcome
            bar.advance(work.uncounted(job))
            if isinstance(job, Piece):
                work.end(job, result)
                continue
            if isinstance(result, ShardResult):
                flushed = _flush(job.name, version, quote(result), return_state=True).result(raise_on_failure=False)
                if isinstance(flushed, BaseException) and not isinstance(flushed, IncompleteShardError):
                    result = flushed
            if isinstance(result, ShardJob):
                unfinished.append(result)
            elif isinstance(result, BaseException):
                version.fail(job, describe(result))
            streak.note(job, result)
    if watched_runs() and (rows := version.fresh_rows(previews)):  # while the actors still have their VAE
        _preview(pool, quote(version.plan.recipe), quote(rows), return_state=True)  # whose failure is not the run's
    return unfinished


def _isolated_if_last(
    pool: ActorPool[ShardBuilder], job: ShardJob, version: NextVersion, *, rollouts: bool
) -> ShardJob:
    attempt, retries = task_run.get_run_count(), version.plan.settings.retries
    return job.isolated_if_last(attempt, retries, lambda alone: pool.worker.stage(alone, rollouts))


def _build(pool: ActorPool[ShardBuilder], job: ShardJob, version: NextVersion) -> ShardResult:
    """Only a first attempt overlaps with its neighbours, since one that kills the worker takes their upload along."""
    overlap = task_run.get_run_count() == 1 and version.plan.settings.retries > 0
    built, actor = pool.call_on_one(lambda worker: worker.build(job, overlap))
    if overlap and (file := built.shard.file):
        pool.wait_for(actor, lambda worker: worker.has_uploaded(file), lambda: version.has_arrived(built))
    return built
