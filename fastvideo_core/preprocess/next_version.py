"""The steps of preprocessing that hold the dataset's lease: from its plan to its commit."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.jobs import FreshRow, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.manifests import final_manifest, interim_manifest, part_keys
from fastvideo_core.preprocess.plan import Plan, plan_shards
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.statistics import health_warning
from fastvideo_core.preprocess.summaries import BuildSummary, by_encoder, summarise_left_out
from fastvideo_core.samples.sample import Verdict
from fastvideo_core.store import layout
from fastvideo_core.store.cleanup import clear_committed_work
from fastvideo_core.store.notes import IndexedShard, IndexRow
from fastvideo_core.store.snapshot import read_snapshot, write_receipt
from fastvideo_core.store.writer import Writer

log = logging.getLogger(__name__)


def plan_under_lease(writer: Writer, input: ScreenedInput, recipe: Recipe, only: Collection[str] = ()) -> Plan:
    """Plan against the version that the writer holds, which may be newer than the screening, unless a guard objects."""
    is_current = writer.manifest.version == input.stored.manifest.version
    plan = plan_shards(input, recipe, input.stored if is_current else read_snapshot(writer.storage, writer.manifest))
    guards.check_plan(plan)
    writer.skip_to(plan.stored.last_version)
    return plan.restricted(only) if only else plan


def begin(writer: Writer, plan: Plan, *, on_cuda: bool) -> Plan:
    """Bind the plan to the workers' device, and record its request, so that `rerun` can finish a killed run."""
    plan = plan.on_device(cuda=on_cuda)
    writer.commit(writer.manifest.model_copy(update={"unfinished": plan.request(is_finished=False)}))
    return plan


class NextVersion:
    """The version that a run is building. It collects one result for each job, and is committed once.

    As a context, it commits the finished shards if a signal or an error ends the block. That needs only the storage.
    """

    def __init__(self, writer: Writer, plan: Plan) -> None:
        self.writer, self.plan, self._storage = writer, plan, writer.storage
        self._results: dict[str, ShardResult] = {}
        self._is_committed = False
        errors = {each.shard.name: each.shard.error for each in plan.stored.committed}
        for job in plan.skipped:
            self.fail(job, errors[job.name])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error:
            self.commit_finished()

    def has_arrived(self, built: ShardResult) -> bool:
        return not built.shard.file or self._storage.size(layout.staged(built.shard.file)) is not None

    def record(self, built: ShardResult) -> None:
        """Check that the worker's file has arrived whole, and make its result durable."""
        shard = built.shard
        if shard.file and (size := self._storage.size(layout.staged(shard.file))) != shard.size:
            raise WorkError(f"A worker wrote {shard.size} bytes for {shard.name}, but {self._storage.root} has {size}.")
        shard = shard.model_copy(update={"index": built.index.write(self._storage)})
        if built.stats.facts:
            self.plan.settings.cache.remember(built.stats.facts)
        self._results[shard.name] = replace(built, shard=shard)
        write_receipt(self._storage, shard, dict(built.stats.facts))  # last, so that a signal meanwhile commits it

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
        shards, stats, previous = self._shards(kept), self._stats(), self.writer.manifest
        manifest = final_manifest(self._storage, previous, self.plan, shards, stats, stage_seconds)
        if manifest != previous:
            self.writer.commit(manifest)
        self._is_committed = True
        self.writer.align()
        clear_committed_work(self.writer, part_keys(shards))
        return self._summary(stats, self.plan.losses.removed)

    def commit_finished(self) -> None:
        """End the run early. Shards that it has not reached keep their stored rows, and `rerun` does the rest."""
        if self._is_committed:
            return
        self._is_committed, shards = True, self._shards(self.plan.unchanged)
        try:
            if manifest := interim_manifest(self._storage, self.writer.manifest, self.plan, shards, self._stats()):
                self.writer.commit(manifest)
                self.writer.align()
        except Exception as error:
            if not is_storage_error(error) and not isinstance(error, WorkError):
                raise
            log.warning("Could not commit the finished shards (%s). The next run takes them up.", describe(error))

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
            built = self._results.get(job.name)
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
        existing = {f"{layout.TRAJECTORY_VIDEOS}/{name}" for name in self._storage.sizes(layout.TRAJECTORY_VIDEOS)}
        missing: dict[str, dict[int, list[str]]] = {}
        for file, position, row in self._rows():
            folder = f"{layout.TRAJECTORY_VIDEOS}/{row.id}-{row.part_keys['rollout'][:8]}"
            names = [f"{folder}/timestep_{timestep:07.2f}.mp4" for timestep in recipe.schedule.timesteps]
            if not existing.issuperset(names):
                missing.setdefault(file, {})[position] = names
        return missing

    def _shards(self, unchanged: Sequence[IndexedShard]) -> list[IndexedShard]:
        built = (IndexedShard(each.shard, each.index) for each in self._results.values())
        return sorted([*unchanged, *built], key=lambda each: each.shard.name)

    def _rows(self) -> Iterator[tuple[str, int, IndexRow]]:
        """Yield each training row, after its file and its position there."""
        for each in self._shards(self.plan.unchanged):
            if each.shard.file and not each.shard.is_validation:
                yield from ((each.shard.file, *numbered) for numbered in enumerate(each.index.rows))

    def _stats(self) -> ShardStats:
        """Add up the screening's and the shards'. Of the validation shard's, only the facts count."""
        shards = (
            ShardStats(facts=each.stats.facts) if each.shard.is_validation else each.stats
            for each in self._results.values()
        )
        return ShardStats.total(ShardStats(self.plan.input.screened.left_out, facts=self.plan.input.facts), *shards)

    def _summary(self, stats: ShardStats, removed: int) -> BuildSummary:
        plan, manifest, root = self.plan, self.writer.manifest, self.plan.settings.output_dir
        counts, statistics = manifest.counts, manifest.latent_statistics
        warnings = [*guards.warnings(plan), statistics and health_warning(statistics)]
        if "stock" in stats.convolutions and plan.settings.vae_convolutions == "winograd":
            warnings.append("Winograd's convolutions do not suit this VAE or its precision, so stock ones were used.")
        if cut := counts.truncated_captions:
            tokens = plan.recipe.geometry.text_length
            warnings.append(f"{cut} captions are longer than {tokens} tokens and were cut there.")
        are_reused = [row.row_key in plan.sound_rows for _, _, row in self._rows()]
        return BuildSummary(
            inputs=plan.input.screened.inputs,
            written=are_reused.count(False),
            reused=are_reused.count(True),
            **summarise_left_out(sorted(stats.left_out, key=lambda verdict: (verdict.file_name, verdict.id))),
            encoded=by_encoder(stats.encoded, plan.settings.extra_parts),
            **counts.model_dump(include={"rows", "validation_rows", "truncated_captions"}),
            removed=removed,
            unused=plan.input.screened.leftovers.counts,
            shards=len(manifest.shards),
            failed_shards={shard.name: shard.error for shard in manifest.shards if shard.state != "done"},
            model_seconds={name: round(seconds, 3) for name, seconds in stats.seconds.items()},
            actor_seconds={name: round(seconds, 3) for name, seconds in stats.actor_seconds.items()},
            vae_convolutions=sorted(stats.convolutions),
            variants=[f"{path}={variant}" for path, variant in sorted(stats.variants)],
            output_dir=root,
            version=manifest.version,
            verdicts=manifest.verdicts and f"{root}/{layout.NOTES}/{manifest.verdicts}",
            warnings=[warning for warning in warnings if warning],
        )
