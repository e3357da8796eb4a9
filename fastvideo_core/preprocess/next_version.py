"""The steps of preprocessing that hold the dataset's lease: planning, collecting finished shards, and committing."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Activity, Cost, Costs
from fastvideo_core.dataset.cleanup import clear_committed_work, committed_part_keys
from fastvideo_core.dataset.manifest import Manifest, Usage
from fastvideo_core.dataset.metadata_files import IndexedShard, IndexRow
from fastvideo_core.dataset.stored_dataset import mark_checksum_failures, read_stored, write_receipt
from fastvideo_core.dataset.writer import DatasetWriter
from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.models.variants import convolutions_of
from fastvideo_core.preprocess.jobs import FreshRow, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.manifests import final_manifest, interim_manifest, latent_statistics_warning
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.plan import Plan, plan_shards, training_shards
from fastvideo_core.preprocess.plan_checks import check_plan, lasting_warnings, plan_warnings
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.summaries import BuildSummary, by_encoder, summarise_left_out
from fastvideo_core.preprocess.up_to_date import save_unchanged_summary
from fastvideo_core.process.meter import Meter
from fastvideo_core.sampling.solver_choice import SolverChoice

log = logging.getLogger(__name__)


def plan_under_lease(writer: DatasetWriter, input: ScreenedInput, recipe: Recipe, only: Collection[str] = ()) -> Plan:
    """Plan against the newest version, which may have changed since the input was screened. Refuse a bad plan.

    `only` names the shards to check, and to redo if they are failed or damaged.
    """
    writer.lease.activity = lambda: Activity(step="plan")
    is_current = writer.manifest.version == input.stored.manifest.version
    stored = input.stored if is_current else read_stored(writer.storage, writer.manifest)
    plan = plan_shards(input, recipe, mark_checksum_failures(writer.storage, stored, only))
    check_plan(plan)
    writer.skip_to(plan.stored.last_version)
    writer.lease.activity = lambda: Activity(step="start workers")
    return plan.retry_only(only) if only else plan


def commit_unfinished_request(writer: DatasetWriter, plan: Plan, *, on_cuda: bool) -> Plan:
    """Resolve the plan's `auto` precisions, and commit its settings, so that `fvflow rerun` can finish a killed run."""
    plan = plan.on_device(cuda=on_cuda)
    _commit_request(writer, plan)
    return plan


def _commit_request(writer: DatasetWriter, plan: Plan) -> None:
    writer.commit(writer.manifest.model_copy(update={"unfinished": plan.request(is_finished=False)}))


class NextVersion(AbstractContextManager["NextVersion"]):
    """The dataset version that a run is building. It collects the jobs' results, and commits at intervals.

    As a context manager, it commits the finished shards if a signal or an error ends the block.
    """

    def __init__(self, writer: DatasetWriter, plan: Plan) -> None:
        self.writer = writer
        self.plan = plan
        self._storage = writer.storage
        self._results: dict[str, ShardResult] = {}
        self._is_committed = False
        self._merge_jobs = {job.name: job for job in plan.jobs if job.replaces}
        self.usage = RunUsage(plan, writer.manifest)
        writer.lease.activity = self.usage.activity
        self._started = self._last_published = time.monotonic()
        self._publisher: threading.Thread | None = None
        errors = {indexed.shard.name: indexed.shard.error for indexed in plan.stored.committed}
        for job in plan.skipped:
            self.fail(job, errors[job.name])

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error:
            self.commit_finished()

    def is_file_in_storage(self, built: ShardResult) -> bool:
        """Say whether the shard's file has reached the staging area. True for a shard that has no file."""
        return not built.shard.file or self._storage.size(paths.staged_path(built.shard.file)) is not None

    def record(self, built: ShardResult) -> None:
        """Add a finished shard: check its file's size, write its index and its receipt, and commit if that is due."""
        shard = built.shard
        size = self._storage.size(paths.staged_path(shard.file)) if shard.file else shard.size
        if size != shard.size:
            raise WorkError(f"A worker wrote {shard.size} bytes for {shard.name}, but {self._storage.root} has {size}.")
        shard = shard.model_copy(update={"index": built.index.write(self._storage)})
        self.plan.input.stored.input_metadata.learn(built.stats.input_metadata, self.plan.settings.cache)
        self._results[shard.name] = ShardResult(shard, built.index.as_text(), replace(built.stats, input_metadata={}))
        # `_results` is updated before the receipt is written, so that a signal in between still commits the shard.
        write_receipt(self._storage, shard, dict(built.stats.input_metadata))
        self._publish_if_due()

    def record_solver_choice(self, choice: SolverChoice) -> None:
        """Commit the choice with the unfinished request, so that a run which is killed need not measure again."""
        self._wait_for_publishing()
        self.plan = replace(self.plan, recipe=replace(self.plan.recipe, solver_choice=choice))
        _commit_request(self.writer, self.plan)

    def fail(self, job: ShardJob, error: str) -> None:
        self._results[job.name] = self.plan.failure_result(job, error)

    def commit(self, stage_seconds: Mapping[str, float]) -> BuildSummary:
        """Publish the new version, if it differs from the stored one."""
        assert self._results.keys() >= {job.name for job in self.plan.jobs}
        # A shard that had failed counts as unchanged only if it lacks no row now, so clear its list of failed samples.
        kept = [
            indexed if indexed.shard.state == "done" else replace(indexed, index=replace(indexed.index, pending=[]))
            for indexed in self.plan.unchanged
        ]
        self._wait_for_publishing()
        shards = self._shards(kept)
        stats = self._stats()
        previous = self.writer.manifest
        manifest = final_manifest(self._storage, previous, self.plan, shards, stats, stage_seconds)
        if self.plan.jobs:
            manifest = manifest.model_copy(update={"usage": self.usage.as_stored(stats)})
        if manifest != previous:
            self.writer.commit(manifest)
        self._is_committed = True
        self.writer.move_files_into_place()
        clear_committed_work(self.writer, committed_part_keys(self._storage, shards))
        return self._summary(stats, self.plan.losses.removed)

    def save_last_result(self, summary: BuildSummary) -> None:
        """Cache the summary, so that repeating the request can find the dataset up to date at once. Call this last."""
        if key := self.plan.input.request_key:
            repeat = summary.for_unchanged_rerun([*lasting_warnings(self.plan), *self._row_warnings()])
            save_unchanged_summary(self._storage, self.writer.manifest, key, self.plan.input.listings, repeat)

    def commit_finished(self) -> None:
        """Commit the finished shards of a run that ends early. The other shards keep their stored rows."""
        if not self._is_committed:
            self._is_committed = True
            self._wait_for_publishing()
            self._publish(self._shards(self.plan.unchanged), self._stats())

    def _publish_if_due(self) -> None:
        """Make an interim commit if one is due. It runs in a thread, since an object store is slow to move files."""
        now = time.monotonic()
        interval = max(self.plan.settings.commit_seconds, (self._last_published - self._started) / 10)
        if now - self._last_published < interval or (self._publisher and self._publisher.is_alive()):
            return
        if any(job.name not in self._results for job in self.plan.jobs):
            self._last_published = now
            finished = self._shards(self.plan.unchanged)
            self._publisher = threading.Thread(target=self._publish, args=(finished, self._stats()), daemon=True)
            self._publisher.start()

    def _wait_for_publishing(self) -> None:
        if self._publisher:
            self._publisher.join()

    def _publish(self, finished: Sequence[IndexedShard], stats: ShardStats) -> None:
        try:
            if manifest := interim_manifest(self._storage, self.writer.manifest, self.plan, finished):
                self.writer.commit(manifest.model_copy(update={"usage": self.usage.as_stored(stats)}))
                self.writer.move_files_into_place()
        except storage_errors(WorkError) as error:
            log.warning("Could not commit the finished shards (%s). They stay staged.", describe_error(error))

    def summary_so_far(self, cause: str) -> BuildSummary:
        """Summarise a run that gives up. Every sample that it has not reached counts as failed."""
        stats = self._stats()
        reached = {row.id for _, _, row in self._rows()} | {verdict.id for verdict in stats.left_out}
        unreached = [sample for sample in self.plan.input.screened.samples if sample.id not in reached]
        return self._summary(ShardStats.total(stats, ShardStats.all_failed(unreached, cause)), removed=0)

    def fresh_rows(self, count: int) -> list[FreshRow]:
        """Return the first `count` new rows of the shards for which latents were computed."""
        rows: list[FreshRow] = []
        for job in self.plan.jobs:
            built = self._results.get(job.name)
            if len(rows) >= count or job.replaces or not built or not built.shard.file:
                continue
            if "vae" in built.stats.encoded or "rollout" in built.stats.encoded:
                samples = {sample.id: sample for sample in job.samples}
                for position, row in enumerate(built.index.rows):
                    if row.row_key not in self.plan.intact_row_keys:
                        rows.append(FreshRow(built.shard.file, position, samples[row.id], row.input_key))
        return rows[:count]

    def missing_videos(self) -> dict[str, dict[int, list[str]]]:
        """Name, by data file and row, the trajectory videos that do not exist yet."""
        recipe = self.plan.recipe
        if not recipe.has("rollout") or not recipe.settings.save_trajectory_videos:
            return {}
        existing = {f"{paths.TRAJECTORY_VIDEOS}/{name}" for name in self._storage.sizes(paths.TRAJECTORY_VIDEOS)}
        missing: dict[str, dict[int, list[str]]] = {}
        for file, position, row in self._rows():
            folder = f"{paths.TRAJECTORY_VIDEOS}/{row.id}-{row.part_keys['rollout'][:8]}"
            names = [f"{folder}/timestep_{timestep:07.2f}.mp4" for timestep in recipe.schedule.timesteps]
            if not existing.issuperset(names):
                missing.setdefault(file, {})[position] = names
        return missing

    def _shards(self, unchanged: Sequence[IndexedShard]) -> list[IndexedShard]:
        """List the shards so far, sorted by name: the built ones, and the unchanged ones that no merge has replaced."""
        merges = self._completed_merges()
        replaced = {name for job in merges for name in job.replaces}
        results = self._results_except_merges() + [self._results[job.name] for job in merges]
        shards = [indexed for indexed in unchanged if indexed.shard.name not in replaced]
        shards += [IndexedShard(result.shard, result.index) for result in results]
        return sorted(shards, key=lambda indexed: indexed.shard.name)

    def _results_except_merges(self) -> list[ShardResult]:
        return [result for name, result in self._results.items() if name not in self._merge_jobs]

    def _completed_merges(self) -> list[ShardJob]:
        """List the merges that have every row of the shards that they replace."""
        ended = ((job, self._results[name].shard) for name, job in self._merge_jobs.items() if name in self._results)
        return [job for job, shard in ended if shard.state == "done" and shard.rows == len(job.samples)]

    def _rows(self) -> Iterator[tuple[str, int, IndexRow]]:
        """Yield each training row as (data file, position, row)."""
        for indexed in training_shards(self._shards(self.plan.unchanged)):
            if indexed.shard.file:
                for position, row in enumerate(indexed.index.rows):
                    yield indexed.shard.file, position, row

    def _stats(self) -> ShardStats:
        """Add up the stats of the screening, the training shards and the completed merges."""
        builds = (result.stats for result in self._results_except_merges() if not result.shard.is_validation)
        merges = (self._results[job.name].stats for job in self._completed_merges())
        return ShardStats.total(ShardStats(self.plan.input.screened.left_out), *builds, *merges)

    def _row_warnings(self) -> Iterator[str]:
        manifest = self.writer.manifest
        statistics = manifest.latent_statistics
        if statistics and (warning := latent_statistics_warning(statistics, manifest.counts.rows)):
            yield warning
        if count := manifest.counts.truncated_captions:
            yield f"{count} captions are longer than {self.plan.recipe.geometry.text_length} tokens and were cut there."

    def _summary(self, stats: ShardStats, removed: int) -> BuildSummary:
        plan = self.plan
        manifest = self.writer.manifest
        root = plan.settings.output_dir
        warnings = [*plan_warnings(plan), *self._row_warnings()]
        merged = self._completed_merges()
        for name in sorted(self._merge_jobs.keys() & self._results.keys() - {job.name for job in merged}):
            error = self._results[name].shard.error
            warnings.append(f"Small shards could not be merged, and stay as they are ({error}).")
        indexes = [result.index for result in self._results_except_merges() if not result.shard.is_validation]
        is_reused = Counter(row.row_key in plan.intact_row_keys for index in indexes for row in index.rows)
        return BuildSummary(
            inputs=plan.input.screened.inputs,
            written=is_reused[False],
            reused=is_reused[True] + sum(indexed.shard.rows for indexed in training_shards(plan.unchanged)),
            **summarise_left_out(stats.sorted_left_out),
            encoded=by_encoder(stats.encoded, plan.settings.extra_parts),
            **manifest.counts.model_dump(include={"rows", "validation_rows", "truncated_captions"}),
            removed=removed,
            unused=plan.input.screened.unused_files.counts,
            shards=len(manifest.shards),
            failed_shards={shard.name: shard.error for shard in manifest.shards if shard.state != "done"},
            checked_shards=dict(plan.checked),
            merged_shards=sum(len(job.replaces) for job in merged),
            model_seconds={name: round(seconds, 3) for name, seconds in stats.seconds.items()},
            actor_seconds={name: round(seconds, 3) for name, seconds in stats.actor_seconds.items()},
            vae_convolutions=sorted({convolutions_of(variant) for path, variant in stats.variants if path == "vae"}),
            variants=[f"{path}={variant}" for path, variant in sorted(stats.variants)],
            rollout_solver=plan.recipe.solver_summary(),
            vae_checks=sorted(stats.vae_checks, key=str),
            vae_overflows=stats.vae_overflows,
            output_dir=root,
            version=manifest.version,
            verdicts=manifest.verdicts and f"{root}/{paths.METADATA}/{manifest.verdicts}",
            warnings=warnings,
        )


class RunUsage:
    """Adds up the time for which a run holds workers, busy or not. The lease's heartbeat thread reads it too.

    The time saved by reuse is the number of reused tensors, times the mean time that earlier runs took to compute one.
    """

    def __init__(self, plan: Plan, previous: Manifest) -> None:
        usage = previous.usage  # release 0.1.0 stored none; its `timing` has the last run's figures
        self._previous_seconds = Counter(usage.model_seconds if usage.encoded else previous.timing.models)
        self._previous_encoded = Counter(usage.encoded or previous.timing.encoded)
        self._previous_cost = usage.spent_in_all
        self._saved_seconds = 0.0
        for encoder in {part.counted_as for part in plan.recipe.parts}:
            if self._previous_encoded[encoder]:
                reused = len(plan.input.screened.samples) - plan.to_encode.get(encoder, 0)
                self._saved_seconds += reused * self._previous_seconds[encoder] / self._previous_encoded[encoder]
        self._meter = Meter("start workers")
        self._gpus = 0.0
        # (Cost of the finished passes, current worker count, their start time). One tuple, so that it changes at once.
        self._holding = (Cost(), 0, 0.0)

    @contextmanager
    def charging_for(self, meter: Meter, workers: int, gpus_per_worker: float) -> Iterator[None]:
        """Charge the run for `workers` for the length of the block."""
        self._holding = self._spent(), workers, time.monotonic()
        self._meter = meter
        self._gpus = gpus_per_worker
        try:
            yield
        finally:
            self._meter = Meter("commit")
            self._holding = (self._spent(), 0, 0.0)

    def activity(self) -> Activity:
        return Activity.of(self._meter, self._costs())

    def as_stored(self, stats: ShardStats) -> Usage:
        seconds = self._previous_seconds + Counter(stats.seconds)
        encoded = self._previous_encoded + Counter(stats.encoded)
        return Usage(**dict(self._costs()), model_seconds=dict(seconds), encoded=dict(encoded))

    def _costs(self) -> Costs:
        spent = self._spent()
        saved = Cost.of(self._saved_seconds, self._gpus)
        return Costs(spent=spent, saved=saved, spent_in_all=self._previous_cost + spent)

    def _spent(self) -> Cost:
        finished_cost, workers, since = self._holding
        return finished_cost + Cost.of(workers * (time.monotonic() - since), self._gpus)
