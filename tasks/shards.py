"""The tasks that run once for each shard."""

from dataclasses import replace
from typing import Any

from prefect.runtime import task_run
from prefect.utilities.annotations import quote

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe
from fastvideo_core.models.sizes import host_bytes
from fastvideo_core.parts.part import Part
from fastvideo_core.preprocess.jobs import BuiltShard, FreshRow, ShardJob, ShardStats
from fastvideo_core.preprocess.ledger import Ledger
from fastvideo_core.preprocess.streak import FailureStreak
from fastvideo_core.samples.sample import Verdict
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool, WorkerError
from tasks.runtime.workers import BUILDER, TRAJECTORY_DECODER
from tasks.settings import ShardSettings
from tasks.submission import run_all, windowed
from tasks.task import task
from tasks.ui.artifacts import watched_run
from tasks.ui.progress import Bar
from tasks.ui.run_page import show_previews

_RETRY_DELAYS = [0.5, 2.0, 10.0]


class IncompleteShardError(WorkError):
    """The shard is recorded with the rows that it has. This makes its task run show that others are missing."""


def encode_shards(cluster: Cluster, settings: ShardSettings, ledger: Ledger) -> list[ShardJob]:
    """Returns the jobs that await their rollouts. The others are flushed."""
    with ActorPool(cluster, settings, BUILDER, len(ledger.open_jobs), ledger.shared_paths()) as pool:
        ledger.begin(on_cuda=pool.has_cuda())
        return _run_stage(_encode, pool, ledger.open_jobs, ledger, settings.previews)


def roll_out_shards(cluster: Cluster, settings: ShardSettings, ledger: Ledger, jobs: list[ShardJob]) -> None:
    recipe = ledger.plan.recipe
    memory = host_bytes(recipe.model, recipe.settings.transformer_precision)
    with ActorPool(cluster, settings, BUILDER, len(jobs), ledger.shared_paths(), host_bytes=memory) as pool:
        _run_stage(_roll_out, pool, jobs, ledger, settings.previews)


def decode_trajectories(cluster: Cluster, settings: ShardSettings, ledger: Ledger) -> None:
    if videos := ledger.missing_videos():
        with ActorPool(cluster, settings, TRAJECTORY_DECODER, len(videos), ledger.shared_paths()) as pool:
            pool.arguments = (ledger.plan.recipe,)
            run_all("decode", lambda file: _decode.submit(file, pool, quote(videos[file])), list(videos), pool.size)


@task(name="encode", task_run_name="encode {name}")
def _encode(name: str, pool: ActorPool, job: ShardJob, ledger: Ledger) -> quote:
    """The built shard; or, where rollouts come next, the job with its encoded parts staged."""
    job = _isolated_on_last_retry(pool, job, rollouts=False)
    return quote(pool.call("stage", job, False) if Part.ROLLOUT in job.recipe.parts else _build(pool, job, ledger))


@task(name="rollout", task_run_name="rollout {name}")
def _roll_out(name: str, pool: ActorPool, job: ShardJob, ledger: Ledger) -> quote:
    return quote(_build(pool, _isolated_on_last_retry(pool, job, rollouts=True), ledger))


@task(name="flush", task_run_name="flush {name}")
def _flush(name: str, ledger: Ledger, built: BuiltShard) -> None:
    ledger.record(built)
    if built.shard.state == "failed":
        raise IncompleteShardError(f"{built.shard.failed} of its samples failed. {built.shard.error}")


@task(name="preview")
def _preview(pool: ActorPool, rows: list[FreshRow]) -> None:
    show_previews("previews", pool.call("previews", rows), f"{len(rows)} new rows, decoded from their stored latents.")


@task(name="decode trajectories", task_run_name="decode {file}", retries=2)
def _decode(file: str, pool: ActorPool, videos: dict[int, list[str]]) -> None:
    pool.call("decode", file, videos)


def _run_stage(stage: Any, pool: ActorPool, jobs: list[ShardJob], ledger: Ledger, previews: int) -> list[ShardJob]:
    """Run a stage on every job, flushing each shard that it builds. Returns the jobs that need a further stage."""
    pool.arguments = (ledger.plan.recipe, sum(len(job.samples) for job in jobs) // max(1, pool.size))
    stage = stage.with_options(retries=ledger.plan.recipe.settings.retries, retry_delay_seconds=_RETRY_DELAYS)
    unfinished, streak = [], FailureStreak(ledger, len(jobs))
    # The commit comes before the bar and the pool close: a signal may have ended Prefect's server and Ray as well.
    with Bar(stage.name, sum(len(job.samples) for job in jobs)) as bar, ledger.committing_if_stopped():
        # Each actor has one shard at work and one on its way to storage; one more, so that none waits for a flush.
        for job, outcome in windowed(
            lambda job: stage.submit(job.name, pool, quote(job), ledger), jobs, 2 * pool.size + 1
        ):
            if isinstance(outcome, RequestError):
                raise outcome
            result = outcome.unquote() if isinstance(outcome, quote) else outcome
            if isinstance(result, BuiltShard):
                flushed = _flush(job.name, ledger, quote(result), return_state=True).result(raise_on_failure=False)
                if isinstance(flushed, BaseException) and not isinstance(flushed, IncompleteShardError):
                    result = flushed
            if isinstance(result, ShardJob):
                unfinished.append(result)
            elif isinstance(result, BaseException):
                ledger.fail(job, describe(result))
            bar.advance(len(job.samples))
            streak.note(job, result)
    if watched_run() and (rows := ledger.fresh_rows(previews)):  # while the actors still have their VAE
        _preview(pool, quote(rows), return_state=True)  # whose failure does not fail the run
    return unfinished


def _build(pool: ActorPool, job: ShardJob, ledger: Ledger) -> BuiltShard:
    """Only a first attempt overlaps with its neighbours, since one that kills the worker takes their upload along."""
    overlap = task_run.get_run_count() == 1 and job.recipe.settings.retries > 0
    built, actor = pool.call_on_one("build", job, overlap)
    assert isinstance(built, BuiltShard)
    if overlap and built.shard.file:
        pool.wait_for(actor, "has_uploaded", built.shard.file, lambda: ledger.has_arrived(built))
    return built


def _isolated_on_last_retry(pool: ActorPool, job: ShardJob, *, rollouts: bool) -> ShardJob:
    """Stage each sample by itself, so that one which kills its worker every time fails alone."""
    if task_run.get_run_count() <= max(1, job.recipe.settings.retries):
        return job
    samples, stats = [], ShardStats()
    stats.add(job.stats)
    for sample in job.samples:
        try:
            staged = pool.call("stage", replace(job, samples=[sample], stats=ShardStats()), rollouts)
        except WorkerError as error:
            stats.left_out.append(Verdict.failed(sample, f"It failed even when run alone: {error}"))
        else:
            samples += staged.samples
            stats.add(staged.stats)
    return replace(job, samples=samples, staged=True, stats=stats)
