"""The steps of preprocessing that hold the dataset's lease, from its plan to its commit, and what they cost."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Activity, Cost, Costs
from fastvideo_core.dataset.cleanup import clear_committed_work, committed_part_keys
from fastvideo_core.dataset.manifest import Manifest, Usage
from fastvideo_core.dataset.metadata_files import IndexedShard, IndexRow
from fastvideo_core.dataset.stored_dataset import mark_checksum_failures, read_stored, write_receipt
from fastvideo_core.dataset.writer import DatasetWriter
from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.inputs.samples.sample import Verdict
from fastvideo_core.models.variants import convolutions_of
from fastvideo_core.preprocess.jobs import FreshRow, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.manifests import final_manifest, interim_manifest, latent_statistics_warning
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.plan import Plan, plan_shards
from fastvideo_core.preprocess.plan_checks import check_plan, lasting_warnings, plan_warnings
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.summaries import BuildSummary, by_encoder, summarise_left_out
from fastvideo_core.preprocess.up_to_date import remember_unchanged
from fastvideo_core.process.meter import Meter

log = logging.getLogger(__name__)


def plan_under_lease(writer: DatasetWriter, input: ScreenedInput, recipe: Recipe, only: Collection[str] = ()) -> Plan:
    """Plan against the version that the writer holds, which may be newer than the screening, unless a guard objects.

    `only` names the shards to check, and to redo if they are failed or damaged.
    """
    writer.lease.activity = lambda: Activity(step="plan")
    is_current = writer.manifest.version == input.stored.manifest.version
    stored = input.stored if is_current else read_stored(writer.storage, writer.manifest)
    plan = plan_shards(input, recipe, mark_checksum_failures(writer.storage, stored, only))
    check_plan(plan)
    writer.skip_to(plan.stored.last_version)
    writer.lease.activity = lambda: Activity(step="start workers")
    return plan.restricted(only) if only else plan


def begin(writer: DatasetWriter, plan: Plan, *, on_cuda: bool) -> Plan:
    """Bind the plan to the workers' device, and record its request, so that `rerun` can finish a killed run."""
    plan = plan.on_device(cuda=on_cuda)
    writer.commit(writer.manifest.model_copy(update={"unfinished": plan.request(is_finished=False)}))
    return plan


class NextVersion:
    """The version that a run is building. It collects one result for each job, and publishes some on the way.

    As a context, it commits the finished shards if a signal or an error ends the block. That needs only the storage.
    """

    def __init__(self, writer: DatasetWriter, plan: Plan) -> None:
        self.writer, self.plan, self._storage = writer, plan, writer.storage
        self._results: dict[str, ShardResult] = {}
        self._is_committed, self._merges = False, {job.name: job for job in plan.jobs if job.replaces}
        self.usage = RunUsage(plan, writer.manifest)
        writer.lease.activity = self.usage.activity
        self._started = self._published = time.monotonic()
        self._publishing: threading.Thread | None = None
        errors = {each.shard.name: each.shard.error for each in plan.stored.committed}
        for job in plan.skipped:
            self.fail(job, errors[job.name])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error:
            self.commit_finished()

    def has_arrived(self, built: ShardResult) -> bool:
        return not built.shard.file or self._storage.size(paths.staged_path(built.shard.file)) is not None

    def record(self, built: ShardResult) -> None:
        """Check that the worker's file has arrived whole, and make its result durable."""
        shard = built.shard
        if shard.file and (size := self._storage.size(paths.staged_path(shard.file))) != shard.size:
            raise WorkError(f"A worker wrote {shard.size} bytes for {shard.name}, but {self._storage.root} has {size}.")
        shard = shard.model_copy(update={"index": built.index.write(self._storage)})
        self.plan.input.stored.input_metadata.learn(built.stats.input_metadata, self.plan.settings.cache)
        self._results[shard.name] = ShardResult(shard, built.index.as_text(), replace(built.stats, input_metadata={}))
        write_receipt(
            self._storage, shard, dict(built.stats.input_metadata)
        )  # last, so that a signal meanwhile commits it
        self._publish_if_due()

    def fail(self, job: ShardJob, error: str) -> None:
        self._results[job.name] = self.plan.failure(job, error)

    def commit(self, stage_seconds: Mapping[str, float]) -> BuildSummary:
        """Publish the new version, if it differs from the stored one."""
        assert self._results.keys() >= {job.name for job in self.plan.jobs}
        # An unchanged shard that had failed has every row that is wanted now.
        kept = [
            replace(each, index=replace(each.index, pending=[])) if each.shard.state != "done" else each
            for each in self.plan.unchanged
        ]
        self._wait_for_publishing()
        shards, stats, previous = self._shards(kept), self._stats(), self.writer.manifest
        manifest = final_manifest(self._storage, previous, self.plan, shards, stats, stage_seconds)
        if self.plan.jobs:
            manifest = manifest.model_copy(update={"usage": self.usage.as_stored(stats)})
        if manifest != previous:
            self.writer.commit(manifest)
        self._is_committed = True
        self.writer.align()
        clear_committed_work(self.writer, committed_part_keys(self._storage, shards))
        return self._summary(stats, self.plan.losses.removed)

    def remember(self, summary: BuildSummary) -> None:
        """Last of all, leave the record by which the same request finds the dataset up to date."""
        if key := self.plan.input.request_key:
            repeat = summary.of_a_repeat([*lasting_warnings(self.plan), *self._warnings_of_rows()])
            remember_unchanged(self._storage, self.writer.manifest, key, self.plan.input.seen, repeat)

    def commit_finished(self) -> None:
        """End the run early. Shards that it has not reached keep their stored rows, and `rerun` does the rest."""
        if not self._is_committed:
            self._is_committed = True
            self._wait_for_publishing()
            self._publish(self._shards(self.plan.unchanged), self._stats())

    def _publish_if_due(self) -> None:
        """In the background, since a store copies each file and the workers must not wait for that."""
        now, is_busy = time.monotonic(), self._publishing and self._publishing.is_alive()
        is_due = now - self._published >= max(self.plan.settings.commit_seconds, (self._published - self._started) / 10)
        if is_due and not is_busy and any(job.name not in self._results for job in self.plan.jobs):
            self._published, finished = now, (self._shards(self.plan.unchanged), self._stats())
            self._publishing = threading.Thread(target=self._publish, args=finished, daemon=True)
            self._publishing.start()

    def _wait_for_publishing(self) -> None:
        if self._publishing:
            self._publishing.join()

    def _publish(self, finished: Sequence[IndexedShard], stats: ShardStats) -> None:
        try:
            if manifest := interim_manifest(self._storage, self.writer.manifest, self.plan, finished):
                self.writer.commit(manifest.model_copy(update={"usage": self.usage.as_stored(stats)}))
                self.writer.align()
        except storage_errors(WorkError) as error:
            log.warning("Could not commit the finished shards (%s). They stay staged.", describe_error(error))

    def summary_so_far(self, cause: str) -> BuildSummary:
        """Summarise a run that gives up. Every sample that it has not reached counts as failed."""
        stats = self._stats()
        settled = {*(row.id for _, _, row in self._rows()), *(verdict.id for verdict in stats.left_out)}
        unreached = [Verdict.failed(each, cause) for each in self.plan.input.screened.samples if each.id not in settled]
        return self._summary(ShardStats.total(stats, ShardStats(unreached)), removed=0)

    def fresh_rows(self, count: int) -> list[FreshRow]:
        """Return the first new rows of the shards for which latents were made."""
        rows: list[FreshRow] = []
        for job in self.plan.jobs:
            built = None if job.replaces else self._results.get(job.name)
            if (
                len(rows) < count
                and built
                and (file := built.shard.file)
                and {"vae", "rollout"} & {*built.stats.encoded}
            ):
                samples = {sample.id: sample for sample in job.samples}
                rows += (
                    FreshRow(file, position, samples[row.id], row.input_key)
                    for position, row in enumerate(built.index.rows)
                    if row.row_key not in self.plan.sound_rows
                )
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
        replaced = {name for job in self._merged() for name in job.replaces}
        built = [*self._own_results(), *(self._results[job.name] for job in self._merged())]
        shards = [each for each in unchanged if each.shard.name not in replaced]
        return sorted(
            [*shards, *(IndexedShard(each.shard, each.index) for each in built)], key=lambda each: each.shard.name
        )

    def _own_results(self) -> list[ShardResult]:
        """List those of the jobs that are no merges."""
        return [result for name, result in self._results.items() if name not in self._merges]

    def _merged(self) -> list[ShardJob]:
        """List the merges that have every row of the shards that they replace."""
        ended = ((job, self._results[name].shard) for name, job in self._merges.items() if name in self._results)
        return [job for job, shard in ended if shard.state == "done" and shard.rows == len(job.samples)]

    def _rows(self) -> Iterator[tuple[str, int, IndexRow]]:
        """Yield each training row, after its file and its position there."""
        for each in self._shards(self.plan.unchanged):
            if each.shard.file and not each.shard.is_validation:
                yield from ((each.shard.file, *numbered) for numbered in enumerate(each.index.rows))

    def _stats(self) -> ShardStats:
        """Add up the screening's and the shards', but for the validation shard's. A merge leaves no sample out."""
        own = (each.stats for each in self._own_results() if not each.shard.is_validation)
        merges = (self._results[job.name].stats for job in self._merged())
        return ShardStats.total(ShardStats(self.plan.input.screened.left_out), *own, *merges)

    def _warnings_of_rows(self) -> Iterator[str]:
        manifest, tokens = self.writer.manifest, self.plan.recipe.geometry.text_length
        if warning := manifest.latent_statistics and latent_statistics_warning(manifest.latent_statistics):
            yield warning
        if cut := manifest.counts.truncated_captions:
            yield f"{cut} captions are longer than {tokens} tokens and were cut there."

    def _summary(self, stats: ShardStats, removed: int) -> BuildSummary:
        plan, manifest, root = self.plan, self.writer.manifest, self.plan.settings.output_dir
        counts, warnings, merged = manifest.counts, [*plan_warnings(plan), *self._warnings_of_rows()], self._merged()
        for name in sorted(self._merges.keys() & self._results.keys() - {job.name for job in merged}):
            warnings.append(
                f"Small shards could not be merged, and stay as they are ({self._results[name].shard.error})."
            )
        new = (row for each in self._own_results() if not each.shard.is_validation for row in each.index.rows)
        are_reused = Counter(row.row_key in plan.sound_rows for row in new)
        return BuildSummary(
            inputs=plan.input.screened.inputs,
            written=are_reused[False],
            reused=are_reused[True] + sum(each.shard.rows for each in plan.unchanged if not each.shard.is_validation),
            **summarise_left_out(sorted(stats.left_out, key=lambda verdict: (verdict.file_name, verdict.id))),
            encoded=by_encoder(stats.encoded, plan.settings.extra_parts),
            **counts.model_dump(include={"rows", "validation_rows", "truncated_captions"}),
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
            output_dir=root,
            version=manifest.version,
            verdicts=manifest.verdicts and f"{root}/{paths.METADATA}/{manifest.verdicts}",
            warnings=warnings,
        )


class RunUsage:
    """Adds up the time for which a run holds workers, busy or not. Other threads may ask it."""

    def __init__(self, plan: Plan, previous: Manifest) -> None:
        known = previous.usage.encoded  # format 1 has only the last run's figures
        self._seconds = Counter(previous.usage.model_seconds if known else previous.timing.models)
        self._encoded, self._before = Counter(known or previous.timing.encoded), previous.usage.spent_in_all
        encoders, samples = {part.counted_as for part in plan.recipe.parts}, len(plan.input.screened.samples)
        self._saved_seconds = sum(
            (samples - plan.to_encode.get(name, 0)) * self._seconds[name] / self._encoded[name]
            for name in encoders
            if self._encoded[name]
        )
        self._meter, self._gpus = Meter("start workers"), 0.0
        self._holding = (Cost(), 0, 0.0)  # the cost of the stages that have ended; and this one's workers, and start

    @contextmanager
    def stage(self, meter: Meter, workers: int, gpus_per_worker: float) -> Iterator[None]:
        self._holding = self._spent(), workers, time.monotonic()
        self._meter, self._gpus = meter, gpus_per_worker
        try:
            yield
        finally:
            self._meter, self._holding = Meter("commit"), (self._spent(), 0, 0.0)

    def activity(self) -> Activity:
        return Activity.of(self._meter, self._costs())

    def as_stored(self, stats: ShardStats) -> Usage:
        seconds, encoded = self._seconds + Counter(stats.seconds), self._encoded + Counter(stats.encoded)
        return Usage(**dict(self._costs()), model_seconds=dict(seconds), encoded=dict(encoded))

    def _costs(self) -> Costs:
        spent = self._spent()
        return Costs(spent=spent, saved=Cost.of(self._saved_seconds, self._gpus), spent_in_all=self._before + spent)

    def _spent(self) -> Cost:
        ended, workers, since = self._holding
        return ended + Cost.of(workers * (time.monotonic() - since), self._gpus)
