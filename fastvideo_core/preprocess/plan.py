"""The shard plan: which shards stay as they are, which are rebuilt, and what each can take from stored rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from fastvideo_core.config.settings import nearest_name
from fastvideo_core.errors import RequestError
from fastvideo_core.parts.part import PARTS
from fastvideo_core.parts.recipe import BFLOAT16_SUFFIX, Recipe
from fastvideo_core.parts.tasks import validation_recipe
from fastvideo_core.preprocess.corrections import correction_of, misread_rows
from fastvideo_core.preprocess.jobs import Donor, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.reindexing import reindexed
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.samples.sample import Sample, Verdict
from fastvideo_core.samples.screening import Screened
from fastvideo_core.store import layout
from fastvideo_core.store.manifest import Request, Shard
from fastvideo_core.store.notes import Index, IndexedShard
from fastvideo_core.store.snapshot import Snapshot


class Losses(NamedTuple):
    """Of the stored rows: how many leave, and how many lose their dearest part although nobody edited them."""

    stored_rows: int
    removed: int
    with_input: int
    to_settings: int
    corrected: Mapping[str, int]  # lost too, but rightly, so they count as neither


@dataclass(frozen=True)
class Plan:
    """The work that takes a stored dataset to the one that its input and settings call for."""

    input: ScreenedInput
    recipe: Recipe
    stored: Snapshot
    unchanged: Sequence[IndexedShard]
    jobs: Sequence[ShardJob]
    to_encode: Mapping[str, int]  # samples, by encoder
    bytes_to_write: int
    reused: int
    sound_rows: Set[str]  # the keys of the stored rows that are intact
    losses: Losses
    skipped: Sequence[ShardJob] = ()  # failed or damaged shards that the user leaves as they are

    @property
    def settings(self) -> DatasetSettings:
        return self.input.settings

    def request(self, *, is_finished: bool) -> Request:
        """Return what the manifest records of this run. A finished run's --force must not apply to its reruns."""
        settings = self.settings.model_dump(mode="json") | {"model_path": self.recipe.model.name}
        return Request(settings=settings | ({"force": False} if is_finished else {}), recipe=self.recipe.as_stored)

    def on_device(self, *, cuda: bool) -> "Plan":
        """Settle the automatic precisions of a new dataset. One that has stored keys keeps its own."""
        if self.stored.request:
            return self
        recipes = {id(job.recipe): replace(job.recipe, on_cuda=cuda) for job in self.jobs}
        jobs = [replace(job, recipe=recipes[id(job.recipe)]) for job in self.jobs]
        return replace(self, recipe=replace(self.recipe, on_cuda=cuda), jobs=jobs)

    def restricted(self, names: Collection[str]) -> "Plan":
        """Of the shards that are failed or damaged, try only these again."""
        stored = {each.shard.name: each.shard for each in self.stored.committed}
        for name in set(names) - stored.keys():
            raise RequestError(f"The dataset has no shard '{name}'.{nearest_name(name, stored)} See `fvflow status`.")
        others = {name for name, shard in stored.items() if shard.state != "done" and name not in names}
        skipped = [job for job in self.jobs if job.name in others]
        return replace(self, jobs=[job for job in self.jobs if job.name not in others], skipped=skipped)

    def failure(self, job: ShardJob, error: str) -> ShardResult:
        """Return the result of a job that failed whole. It keeps its stored file only if no row in that is stale."""
        recipe = job.recipe
        wanted = {recipe.row_key(each, recipe.keys(each)) for each in job.samples if each.is_identified}
        versions = [each for each in self.stored.committed if each.shard.name == job.name]
        current = [each for each in versions if each.shard.state != "damaged"]
        current = [each for each in current if all(row.row_key in wanted for row in each.index.rows)]
        base = current[0] if current else IndexedShard(Shard(name=job.name), Index())
        have = {row.id for row in base.index.rows}
        lacking = [Verdict.failed(sample, error) for sample in job.samples if sample.id not in have]
        stats = ShardStats.total(job.stats, ShardStats(lacking))
        shard = base.shard.model_copy(update={"state": "failed", "failed": len(stats.failed), "error": error})
        return ShardResult(shard, replace(base.index, pending=[verdict.id for verdict in stats.failed]), stats)

    def shared_paths(self) -> list[str]:
        """List one of each kind of location that every worker must be able to see."""
        files = (sample.clip.file for job in self.jobs for sample in job.samples[:2] if sample.clip)
        clips = list(dict.fromkeys((file.archive or file).url for file in files))
        return [f"{self.settings.output_dir}/{layout.LEASES}", self.recipe.model.name, *clips[:1], *clips[-1:]]


def plan_shards(input: ScreenedInput, recipe: Recipe, stored: Snapshot) -> Plan:
    """Rows keep their shard, and new samples form new shards. The dataset keeps the defaults of its first build."""
    samples, validation = input.screened.samples, input.validation
    if stored.request:
        recipe = recipe.continuing(stored.request.recipe)
    if any(each.unindexed for each in stored.committed):
        by_id = {sample.id: sample for sample in (*samples, *validation)}
        committed = [reindexed(each, recipe, by_id, stored.committed_facts) for each in stored.committed]
        stored = replace(stored, committed=committed)
    planner = _Planner(input.settings, recipe, stored)
    jobs = [planner.job(name, members, recipe) for name, members in planner.grouped(samples)]
    if validation and not planner.keep(layout.VALIDATION_SHARD, validation, validation_recipe(recipe)):
        jobs.append(planner.job(layout.VALIDATION_SHARD, validation, validation_recipe(recipe)))
    counts = planner.to_encode, planner.bytes_to_write, planner.reused
    return Plan(
        input, recipe, stored, planner.unchanged, jobs, *counts, planner.sound_rows, planner.losses(input.screened)
    )


class _Planner:
    """Goes through the samples once, and counts as it goes."""

    def __init__(self, settings: DatasetSettings, recipe: Recipe, stored: Snapshot) -> None:
        self._settings, self._recipe, self._stored = settings, recipe, stored
        self.unchanged: list[IndexedShard] = []
        self.to_encode, self.bytes_to_write, self.reused = Counter[str](), 0, 0
        self._versions = defaultdict(list)
        for each in (*stored.committed, *stored.recovered):
            if each.shard.state != "damaged":
                self._versions[each.shard.name].append(each)
        self.sound_rows = {row.row_key for each in self._versions.values() for one in each for row in one.index.rows}
        self._donors = {
            key: Donor(each.shard.file, position, row.part_checksums[part])
            for each in sorted(stored.shards, key=lambda each: each.shard.state != "damaged")
            if each.shard.file
            for position, row in enumerate(each.index.rows)
            for part, key in row.part_keys.items()
        }
        self._wanted: set[str] = set()

    def grouped(self, samples: Sequence[Sample]) -> Iterator[tuple[str, list[Sample]]]:
        homes: dict[str, str] = {}
        for each in (*self._stored.committed, *self._stored.recovered):
            if not each.shard.is_validation:
                for id in (*(row.id for row in each.index.rows), *each.index.pending):
                    homes.setdefault(id, each.shard.name)
        groups, homeless = defaultdict[str, list[Sample]](list), list[Sample]()
        for sample in samples:
            (groups[homes[sample.id]] if sample.id in homes else homeless).append(sample)
        for name in sorted(groups):
            members = groups[name]
            if self.keep(name, members, self._recipe):
                continue
            members, *overflow = self._split(members, len(members))  # other settings may have made its rows larger
            homeless += (sample for rest in overflow for sample in rest)
            yield name, members

        settings = self._settings
        size = settings.samples_per_file or min(256, max(8, math.ceil(len(homeless) / 64)))
        taken = [
            int(each.shard.name.rpartition("-")[2]) for each in self._stored.shards if not each.shard.is_validation
        ]
        names = map(layout.shard_name, count(max(taken, default=-1) + 1))
        yield from zip(names, self._split(homeless, min(size, settings.flush_frequency or size)), strict=False)

    def _split(self, samples: Sequence[Sample], most: int) -> Iterator[list[Sample]]:
        shard: list[Sample] = []
        size, limit = 0, self._settings.max_shard_mb * 1e6
        for sample in samples:
            row = self._recipe.row_bytes(sample)
            if shard and (len(shard) == most or size + row > limit):
                yield shard
                shard, size = [], 0
            shard.append(sample)
            size += row
        if shard:
            yield shard

    def keep(self, name: str, samples: Sequence[Sample], recipe: Recipe) -> bool:
        """Keep a stored version of the shard, if one holds exactly these samples' rows."""
        if name not in self._versions or not all(sample.is_identified for sample in samples):
            return False
        is_filtered = (self._settings.reject_blank or self._settings.reject_static) and name != layout.VALIDATION_SHARD
        if is_filtered and any(sample.clip and sample.clip.measures is None for sample in samples):
            return False  # the facts that the filters need are lost
        arrange = list if name == layout.VALIDATION_SHARD else sorted
        keys = [recipe.keys(sample) for sample in samples]
        wanted = arrange(map(recipe.row_key, samples, keys))
        for version in self._versions[name]:
            if arrange(row.row_key for row in version.index.rows) == wanted:
                self.unchanged.append(version)
                if name != layout.VALIDATION_SHARD:
                    self.reused += len(samples)
                    self._wanted.update(key for each in keys for key in each.values())
                return True
        return False

    def job(self, name: str, samples: Sequence[Sample], recipe: Recipe) -> ShardJob:
        is_validation = name == layout.VALIDATION_SHARD
        donors: dict[str, Donor] = {}
        all_encoders = {part.counted_as for part in recipe.parts}
        for sample in samples:
            self.bytes_to_write += recipe.row_bytes(sample)
            encoders = all_encoders
            if self._donors:
                keys = recipe.keys(sample)
                found = {part: donor for part, key in keys.items() if (donor := self._donor(key))}
                donors |= {keys[part]: donor for part, donor in found.items()}
                encoders = {part.counted_as for part in recipe.parts if part.name not in found}
                self._wanted.update(keys[part].removesuffix(BFLOAT16_SUFFIX) for part in found)
                self._wanted.update(keys.values())
                if sample.is_identified and not is_validation:
                    self.reused += recipe.row_key(sample, keys) in self.sound_rows
            if not is_validation:
                self.to_encode.update(encoders)
        staged = self._stored.has_staged_parts or recipe.has("rollout")
        return ShardJob(name, recipe, samples, donors, staged, version=self._stored.last_version + 1)

    def _donor(self, key: str) -> Donor | None:
        return self._donors.get(key) or self._donors.get(key.removesuffix(BFLOAT16_SUFFIX))

    def losses(self, screened: Screened) -> Losses:
        committed, recovered = (
            {row.id: row for each in shards if not each.shard.is_validation for row in each.index.rows}
            for shards in (self._stored.committed, self._stored.recovered)
        )
        rows = (recovered | committed).values()  # a killed run's finished shards are work that can be lost too
        current = {sample.id: sample for sample in screened.samples} if rows else {}
        misread, corrected = misread_rows(screened.misread, recovered | committed), Counter[str]()
        dearest_first = [part.name for part in sorted(PARTS.builtin, key=lambda part: -part.cost)]
        removed = with_input = to_settings = 0
        for row in rows:
            sample = current.get(row.id)
            removed += sample is None and row.id in committed
            dearest = next(part for part in dearest_first if part in row.part_keys)
            if row.part_keys[dearest] in self._wanted:
                continue
            if why := correction_of(row, dearest, sample, self._recipe) if sample else misread.get(row.id):
                corrected[why] += 1
            else:
                with_input += sample is None
                to_settings += sample is not None and sample.input_key == row.input_key
        return Losses(len(rows), removed, with_input, to_settings, corrected)
