"""Accounts for every sample of a run, and commits the version of the dataset that results."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Self

from fastvideo_core.config.settings import nearest_name
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.parts.part import Part
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.interim import interim_manifest, interim_shards
from fastvideo_core.preprocess.jobs import BuiltShard, FreshRow, ShardJob, ShardStats
from fastvideo_core.preprocess.outcome import run_summary
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.statistics import latent_statistics
from fastvideo_core.preprocess.survey import Survey, count_buckets, summarise_left_out
from fastvideo_core.samples.sample import Verdict
from fastvideo_core.store import layout
from fastvideo_core.store.cleanup import clear_committed_work, leftovers
from fastvideo_core.store.manifest import Counts, Manifest, Request, Shard, Timing
from fastvideo_core.store.notes import Index, IndexedShard, write_note
from fastvideo_core.store.snapshot import write_receipt
from fastvideo_core.store.writer import Writer

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, survey: Survey, plan: Plan, writer: Writer, settings: dict[str, Any]) -> None:
        """`settings` are stored for `rerun`."""
        self.plan, self._survey, self._writer, self._settings = plan, survey, writer, settings
        self._storage = writer.storage
        self._shards = {each.shard.name: each for each in plan.unchanged}
        self._stats_by_shard: dict[str, ShardStats] = {}
        self._is_closed = False

    @classmethod
    def opened(
        cls, survey: Survey, recipe: Recipe, writer: Writer, settings: dict[str, Any], only: Collection[str] = ()
    ) -> Self:
        """Plan against the version that the writer holds, unless a guard objects."""
        survey.catch_up(writer.manifest)
        guards.check_plan(plan := survey.plan(recipe))
        writer.skip_to(plan.stored.last_version)
        ledger = cls(survey, plan, writer, settings)
        if only:
            ledger._restrict(only)
        return ledger

    @property
    def manifest(self) -> Manifest:
        return self._writer.manifest

    @property
    def open_jobs(self) -> list[ShardJob]:
        return [job for job in self.plan.jobs if job.name not in self._shards]

    def _restrict(self, names: Collection[str]) -> None:
        """Of the shards that are failed or damaged, try only these again."""
        stored = {each.shard.name: each.shard for each in self.plan.stored.committed}
        for name in set(names) - stored.keys():
            raise RequestError(f"The dataset has no shard '{name}'.{nearest_name(name, stored)} See `fvflow status`.")
        for job in self.open_jobs:
            if job.name in stored and stored[job.name].state != "done" and job.name not in names:
                self.fail(job, stored[job.name].error)

    def shared_paths(self) -> list[str]:
        """One of each kind of location that every worker must be able to see."""
        files = (sample.clip.file for job in self.plan.jobs for sample in job.samples[:2] if sample.clip)
        clips = list(dict.fromkeys((file.archive or file).url for file in files))
        return [f"{self._storage.root}/{layout.LEASES}", self.plan.recipe.model.name, *clips[:1], *clips[-1:]]

    def begin(self, *, on_cuda: bool) -> None:
        """Record the request, so that `rerun` can finish this run if it is killed."""
        if self.plan.stored.request is None:
            self.plan.on_device(cuda=on_cuda)
        self._writer.commit(self._writer.manifest.model_copy(update={"unfinished": self._request(self._settings)}))

    def record(self, built: BuiltShard) -> None:
        """The flush task: check that the worker's file has arrived whole, and make its result durable."""
        shard = built.shard
        if shard.file and (size := self._storage.size(layout.staged(shard.file))) != shard.size:
            raise WorkError(f"A worker wrote {shard.size} bytes for {shard.name}, but {self._storage.root} has {size}.")
        shard = shard.model_copy(update={"index": built.index.write(self._storage)})
        self._survey.facts.learn(built.stats.facts)
        self._stats_by_shard[shard.name] = built.stats
        self._shards[shard.name] = IndexedShard(shard, built.index)
        write_receipt(self._storage, shard, built.stats.facts)  # last, so that a signal meanwhile commits the shard

    def has_arrived(self, built: BuiltShard) -> bool:
        return not built.shard.file or self._storage.size(layout.staged(built.shard.file)) is not None

    def fail(self, job: ShardJob, error: str) -> None:
        """The shard keeps its stored file only if none of the rows in it is stale."""
        recipe = job.recipe
        wanted = {recipe.row_key(each, recipe.keys(each)) for each in job.samples if each.is_identified}
        versions = [each for each in self.plan.stored.committed if each.shard.name == job.name]
        current = [each for each in versions if each.shard.state != "damaged"]
        current = [each for each in current if all(row.row_key in wanted for row in each.index.rows)]
        base = current[0] if current else IndexedShard(Shard(name=job.name), Index())
        have = {row.id for row in base.index.rows}
        stats = replace(job.stats, left_out=list(job.stats.left_out))
        stats.left_out += (Verdict.failed(sample, error) for sample in job.samples if sample.id not in have)
        pending = [verdict.id for verdict in stats.left_out if verdict.verdict == "failed"]
        shard = base.shard.model_copy(update={"state": "failed", "failed": len(pending), "error": error})
        self._stats_by_shard[job.name] = stats
        self._shards[job.name] = IndexedShard(shard, replace(base.index, pending=pending))

    def commit(self, stage_seconds: Mapping[str, float] | None = None) -> dict[str, Any]:
        """Publish the new version, if it differs, and return the run's summary."""
        assert not self.open_jobs
        shards = [self._settled(self._shards[name]) for name in sorted(self._shards)]
        shards = [each for each in shards if each.shard.rows or each.shard.failed]
        training = [each for each in shards if not each.shard.is_validation]
        stats = self._stats()
        left_out = sorted(stats.left_out, key=lambda verdict: (verdict.file_name, verdict.id))
        summary = summarise_left_out(left_out)
        absent = {verdict.id for verdict in left_out}
        counts = Counts(
            inputs=self._survey.screening.inputs,
            rows=sum(each.shard.rows for each in training),
            validation_rows=sum(each.shard.rows for each in shards if each.shard.is_validation),
            truncated_captions=sum(each.index.truncated_captions for each in training),
            buckets=count_buckets(each for each in self._survey.screening.samples if each.id not in absent),
            **{name: summary[name] for name in ("rejected", "failed", "rejections")},
        )
        assert counts.inputs == counts.rows + counts.rejected + counts.failed, counts

        previous, facts = self._writer.manifest, self._survey.facts.used
        if counts.failed:  # so that a file which could not be read is still recognised by its size
            facts = self.plan.stored.facts | facts
        timing = Timing(stages=dict(stage_seconds or {}), models=stats.seconds, encoded=dict(stats.encoded))
        manifest = previous.model_copy(
            update={
                "request": self._request(self._settings | {"force": False}),
                "unfinished": None,
                "partial": False,
                "stands_in_from": None,
                "shards": [each.shard for each in shards],
                "spares": self._spares(shards),
                "counts": counts,
                "latent_statistics": latent_statistics([each.index for each in training]),
                "timing": timing if stats.encoded else previous.timing,
                "verdicts": write_note(self._storage, "verdicts", map(asdict, left_out)) if left_out else None,
                "facts": write_note(self._storage, "facts", sorted(facts.items())) if facts else None,
            }
        )
        stored_parts = {key for each in shards for row in each.index.rows for key in row.part_keys.values()}
        given_up = leftovers(self._storage, manifest, self.plan.stored.unrecorded, stored_parts)
        if (manifest := manifest.model_copy(update={"leftovers": given_up})) != previous:
            self._writer.commit(manifest)
        self._is_closed = True
        self._writer.align()
        clear_committed_work(self._writer, stored_parts)

        reused = sum(row.row_key in self.plan.sound_rows for each in training for row in each.index.rows)
        done = {"inputs": counts.inputs, "written": counts.rows - reused, "reused": reused}
        return done | summary | run_summary(self.plan, self.manifest, stats)

    @contextmanager
    def committing_if_stopped(self) -> Iterator[None]:
        """If the block ends in a signal or an error, commit the finished shards. That needs only the storage."""
        try:
            yield
        except BaseException:
            self.commit_finished()
            raise

    def commit_finished(self) -> None:
        """End the run early. Shards that it has not reached keep their stored rows, and `rerun` does the rest."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self._commit_interim()
        except Exception as error:
            if not is_storage_error(error) and not isinstance(error, WorkError):
                raise
            log.warning("Could not commit the finished shards (%s). The next run takes them up.", describe(error))

    def summary_so_far(self, cause: str) -> dict[str, Any]:
        """Of a run that gives up: every sample that it has not reached counts as failed."""
        stats, screening = self._stats(), self._survey.screening
        rows = [row for each in self._shards.values() if not each.shard.is_validation for row in each.index.rows]
        settled = {*(row.id for row in rows), *(verdict.id for verdict in stats.left_out)}
        stats.left_out += (Verdict.failed(sample, cause) for sample in screening.samples if sample.id not in settled)
        reused = sum(row.row_key in self.plan.sound_rows for row in rows)
        done = {"inputs": screening.inputs, "written": len(rows) - reused, "reused": reused}
        return done | summarise_left_out(stats.left_out) | run_summary(self.plan, self.manifest, stats) | {"removed": 0}

    def fresh_rows(self, count: int) -> list[FreshRow]:
        """The first new rows of the shards for which latents were made."""
        rows: list[FreshRow] = []
        for job in self.plan.jobs:
            built, encoded = self._shards.get(job.name), self._stats_by_shard.get(job.name, ShardStats()).encoded
            if len(rows) < count and built and (file := built.shard.file) and (encoded["vae"] or encoded["rollout"]):
                samples = {sample.id: sample for sample in job.samples}
                rows += (
                    FreshRow(file, position, samples[row.id], row.input_key)
                    for position, row in enumerate(built.index.rows)
                    if row.row_key not in self.plan.sound_rows
                )
        return rows[:count]

    def missing_videos(self) -> dict[str, dict[int, list[str]]]:
        """By data file and row, the names of the trajectory videos that do not exist yet."""
        recipe = self.plan.recipe
        if Part.ROLLOUT not in recipe.parts or not recipe.settings.save_trajectory_videos:
            return {}
        existing = {f"{layout.TRAJECTORY_VIDEOS}/{name}" for name in self._storage.sizes(layout.TRAJECTORY_VIDEOS)}
        missing: dict[str, dict[int, list[str]]] = {}
        for each in self._shards.values():
            for position, row in enumerate(() if each.shard.is_validation else each.index.rows):
                folder = f"{layout.TRAJECTORY_VIDEOS}/{row.id}-{row.part_keys[Part.ROLLOUT][:8]}"
                names = [f"{folder}/timestep_{timestep:07.2f}.mp4" for timestep in recipe.schedule.timesteps]
                if each.shard.file and not existing.issuperset(names):
                    missing.setdefault(each.shard.file, {})[position] = names
        return missing

    def _stats(self) -> ShardStats:
        stats = ShardStats(left_out=list(self._survey.screening.left_out))
        for name, each in self._stats_by_shard.items():
            if name != layout.VALIDATION_SHARD:
                stats.add(each)
        return stats

    def _request(self, settings: dict[str, Any]) -> Request:
        recipe = self.plan.recipe
        return Request(settings=settings | {"model_path": recipe.model.name}, recipe=recipe.as_stored)

    def _settled(self, each: IndexedShard) -> IndexedShard:
        """With a state and a stored index that match its pending samples."""
        if each.shard.state == "done":
            return self._noted(each)
        index = each.index if each.shard.name in self._stats_by_shard else replace(each.index, pending=[])
        update: dict[str, Any] = {} if index.pending else {"state": "done", "failed": 0, "error": ""}
        return IndexedShard(each.shard.model_copy(update=update | {"index": index.write(self._storage)}), index)

    def _spares(self, shards: list[IndexedShard]) -> list[Shard]:
        """The files that this version drops, but that hold parts of failed samples."""
        failed = {each.shard.name for each in shards if each.shard.failed}
        needed = {donor.file for job in self.plan.jobs if job.name in failed for donor in job.donors.values()}
        if unread := {each.id for each in self._survey.screening.left_out if each.verdict == "failed"}:
            holders = (each for each in self.plan.stored.shards if any(row.id in unread for row in each.index.rows))
            needed |= {each.shard.file for each in holders if each.shard.file}
        needed -= {each.shard.file for each in shards}
        return [self._noted(each).shard for each in self.plan.stored.shards if each.shard.file in needed]

    def _noted(self, each: IndexedShard) -> IndexedShard:
        if each.is_noted:
            return each
        return IndexedShard(each.shard.model_copy(update={"index": each.index.write(self._storage)}), each.index)

    def _commit_interim(self) -> None:
        if (shards := interim_shards(self.plan, self._shards)) is None:
            return
        previous, facts = self._writer.manifest, self.plan.stored.facts | self._survey.facts.used
        manifest = interim_manifest(previous, list(map(self._noted, shards)), self._survey.screening.samples)
        update = {
            "request": self._request(self._settings | {"force": False}),
            "unfinished": self._request(self._settings),
            "facts": write_note(self._storage, "facts", sorted(facts.items())) if facts else None,
        }
        self._writer.commit(manifest.model_copy(update=update))
        self._writer.align()
