"""The shard plan: which shards stay, which are rebuilt or merged, and what each can take from stored rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, groupby
from typing import NamedTuple

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Shard, StoredRequest
from fastvideo_core.dataset.metadata_files import Index, IndexedShard
from fastvideo_core.dataset.stored_dataset import StoredDataset
from fastvideo_core.inputs.samples.sample import Sample, Verdict
from fastvideo_core.inputs.samples.screening import ScreeningResult
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.models.families import DEFAULT_FAMILY
from fastvideo_core.preprocess.jobs import ReusablePart, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.legacy_rows import correction_of, misread_rows, reindexed
from fastvideo_core.preprocess.parts.recipe import BFLOAT16_SUFFIX, PARTS, Recipe, validation_recipe
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.settings import DatasetSettings

_MOST_ROWS = 256
_SMALL_SHARDS_LEFT_ALONE = 10
_MOST_MERGES = 4  # in one run, so that a small update stays short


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
    stored: StoredDataset
    unchanged: Sequence[IndexedShard]
    jobs: Sequence[ShardJob]
    to_encode: Mapping[str, int]  # samples, by encoder
    bytes_to_write: int
    reused: int
    sound_rows: Set[str]  # the keys of the intact stored rows, of the shards that do not stay as they are
    losses: Losses
    skipped: Sequence[ShardJob] = ()  # failed or damaged shards that the user leaves as they are
    checked: Mapping[str, str] = field(default_factory=dict)  # the shards that the user named: "sound", or the damage

    @property
    def settings(self) -> DatasetSettings:
        return self.input.settings

    def request(self, *, is_finished: bool) -> StoredRequest:
        """Return what the manifest records of this run. A finished run's --force must not apply to its reruns."""
        settings = self.settings.model_dump(mode="json") | {"model_path": self.recipe.model.name}
        return StoredRequest(
            settings=settings | ({"force": False} if is_finished else {}),
            recipe=self.recipe.as_stored,
            left_to_input=list(self.input.trainer.left_to_input),
            training_defaults=self.input.trainer.train,
        )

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
        others = {name for name, shard in stored.items() if shard.state != "done" and name not in names}
        skipped = [job for job in self.jobs if job.name in others]
        jobs = [job for job in self.jobs if job.name not in others and not job.replaces]
        checked = {name: stored[name].error or "sound" for name in names if name in stored}
        return replace(self, jobs=jobs, skipped=skipped, checked=checked)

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
        return [f"{self.settings.output_dir}/{paths.LEASES}", self.recipe.model.name, *clips[:1], *clips[-1:]]


def plan_shards(input: ScreenedInput, recipe: Recipe, stored: StoredDataset) -> Plan:
    """Rows keep their shard until it is merged, and new samples form new shards.

    The dataset keeps the defaults of its first build.
    """
    if stored.request:
        recipe = recipe.continuing(stored.request.recipe)
    if input.settings.negative_prompt is None and _keeps_english_negative_prompt(recipe, stored):
        input = input.with_negative_prompt(ENGLISH_NEGATIVE_PROMPT)
        recipe = recipe.with_negative_prompt(ENGLISH_NEGATIVE_PROMPT)
    samples, validation = input.screened.samples, input.validation
    if any(each.unindexed for each in stored.committed):
        by_id = {sample.id: sample for sample in (*samples, *validation)}
        committed = [reindexed(each, recipe, by_id, stored.committed_metadata_keys) for each in stored.committed]
        stored = replace(stored, committed=committed)
    planner = _Planner(input.settings, recipe, stored)
    work = [(name, members, recipe) for name, members in planner.grouped(samples)]
    if validation and not planner.keep(paths.VALIDATION_SHARD, validation, validation_recipe(recipe)):
        work.append((paths.VALIDATION_SHARD, list(validation), validation_recipe(recipe)))
    jobs = [planner.job(*each) for each in work]
    jobs += planner.merges() if jobs and stored.manifest.is_complete else ()
    jobs = planner.with_donors(jobs)
    counts = planner.to_encode, planner.bytes_to_write, planner.reused
    return Plan(
        input, recipe, stored, planner.unchanged, jobs, *counts, planner.sound_rows, planner.losses(input.screened)
    )


def _keeps_english_negative_prompt(recipe: Recipe, stored: StoredDataset) -> bool:
    """Tell whether the stored rollouts or validation rows were made with what used to be Wan's default."""
    request = stored.request
    if request is None or recipe.model.family.name != DEFAULT_FAMILY.name:
        return False
    if recipe.settings.negative_prompt == ENGLISH_NEGATIVE_PROMPT:
        return False  # it is still this model's default
    if recipe.has("rollout"):
        is_same_teacher = request.recipe.get("weights", {}).get("rollout") == recipe.weights.get("rollout")
        return is_same_teacher and request.recipe.get("negative_prompt") == ENGLISH_NEGATIVE_PROMPT
    has_validation_rows = any(each.shard.is_validation for each in stored.shards)
    return has_validation_rows and request.settings.get("negative_prompt") == ENGLISH_NEGATIVE_PROMPT


class _Planner:
    """Goes through the samples once, and counts as it goes."""

    def __init__(self, settings: DatasetSettings, recipe: Recipe, stored: StoredDataset) -> None:
        self._settings, self._recipe, self._stored = settings, recipe, stored
        self.unchanged: list[IndexedShard] = []
        self.to_encode, self.bytes_to_write, self.reused = Counter[str](), 0, 0
        self._versions = defaultdict(list)
        for each in (*stored.committed, *stored.recovered):
            if each.shard.state != "damaged":
                self._versions[each.shard.name].append(each)
        self._kept: dict[str, Sequence[Sample]] = {}
        self._wanted: set[str] = set()
        taken = (int(each.shard.name.rpartition("-")[2]) for each in stored.shards if not each.shard.is_validation)
        self._new_names = map(paths.shard_name, count(max(taken, default=-1) + 1))

    @cached_property
    def sound_rows(self) -> set[str]:
        kept = set(map(id, self.unchanged))
        others = (each for versions in self._versions.values() for each in versions if id(each) not in kept)
        return {row.row_key for each in others for row in each.index.rows}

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

        for members in self._split(homeless, self._most_rows(min(_MOST_ROWS, max(8, math.ceil(len(homeless) / 64))))):
            yield next(self._new_names), members

    def _most_rows(self, default: int) -> int:
        most = self._settings.samples_per_file or default
        return min(most, self._settings.flush_frequency or most)

    def _split(self, samples: Sequence[Sample], most: int) -> Iterator[list[Sample]]:
        """The windows of a video share a shard, if one can hold them."""
        shard: list[Sample] = []
        size, limit = 0, self._settings.max_shard_mb * 1e6
        for _, of_one_video in groupby(samples, lambda sample: sample.clip.file if sample.clip else sample.id):
            windows = [(sample, self._recipe.row_bytes(sample)) for sample in of_one_video]
            are_few = len(windows) <= most and sum(row for _, row in windows) <= limit
            for together in [windows] if are_few else ([each] for each in windows):
                added = sum(row for _, row in together)
                if shard and (len(shard) + len(together) > most or size + added > limit):
                    yield shard
                    shard, size = [], 0
                shard += (sample for sample, _ in together)
                size += added
        if shard:
            yield shard

    def keep(self, name: str, samples: Sequence[Sample], recipe: Recipe) -> bool:
        """Keep a stored version of the shard, if one holds exactly these samples' rows."""
        if name not in self._versions or not all(sample.is_identified for sample in samples):
            return False
        is_filtered = (self._settings.reject_blank or self._settings.reject_static) and name != paths.VALIDATION_SHARD
        if is_filtered and any(sample.clip and sample.clip.measures is None for sample in samples):
            return False  # the metadata that the filters need is lost
        arrange = list if name == paths.VALIDATION_SHARD else sorted
        wanted = arrange(recipe.row_key(sample, recipe.keys(sample)) for sample in samples)
        for version in self._versions[name]:
            if arrange(row.row_key for row in version.index.rows) == wanted:
                self.unchanged.append(version)
                if name != paths.VALIDATION_SHARD:
                    self.reused += len(samples)
                    self._kept[name] = samples
                return True
        return False

    def job(self, name: str, samples: Sequence[Sample], recipe: Recipe) -> ShardJob:
        self.bytes_to_write += sum(map(recipe.row_bytes, samples))
        staged = self._stored.has_staged_parts or recipe.has("rollout")
        return ShardJob(name, recipe, samples, {}, staged, version=self._stored.last_version + 1)

    def merges(self) -> Iterator[ShardJob]:
        kept = (each.shard for each in self.unchanged if not each.shard.is_validation)
        for group in shards_to_merge(kept, self._most_rows(_MOST_ROWS), self._settings.max_shard_mb * 1e6):
            samples = [sample for shard in group for sample in self._kept[shard.name]]
            job = self.job(next(self._new_names), samples, self._recipe)
            yield replace(job, replaces=tuple(shard.name for shard in group))

    def with_donors(self, jobs: Sequence[ShardJob]) -> list[ShardJob]:
        """Find the stored rows that hold the jobs' parts, and count what is left to encode."""
        for job in jobs if self._stored.shards else ():
            self._wanted.update(key for sample in job.samples for key in job.recipe.keys(sample).values())
        self._wanted.update([key.removesuffix(BFLOAT16_SUFFIX) for key in self._wanted])
        reusable_parts = {
            key: ReusablePart(each.shard.file, position, row.part_checksums[part])
            for each in sorted(self._stored.shards, key=lambda each: each.shard.state != "damaged")
            if each.shard.file and jobs
            for position, row in enumerate(each.index.rows)
            for part, key in row.part_keys.items()
            if key in self._wanted
        }
        return [replace(job, reusable_parts=self._own_reusable_parts(job, reusable_parts)) for job in jobs]

    def _own_reusable_parts(self, job: ShardJob, stored: Mapping[str, ReusablePart]) -> dict[str, ReusablePart]:
        recipe, reusable_parts = job.recipe, dict[str, ReusablePart]()
        for sample in job.samples:
            keys = recipe.keys(sample) if stored else {}
            for key in keys.values():
                if reusable := stored.get(key) or stored.get(key.removesuffix(BFLOAT16_SUFFIX)):
                    reusable_parts[key] = reusable
            if job.name != paths.VALIDATION_SHARD and not job.replaces:
                self.to_encode.update(
                    {part.counted_as for part in recipe.parts if keys.get(part.name) not in reusable_parts}
                )
                self.reused += bool(keys) and sample.is_identified and recipe.row_key(sample, keys) in self.sound_rows
        return reusable_parts

    def losses(self, screened: ScreeningResult) -> Losses:
        kept = {id(each): each for each in self.unchanged if not each.shard.is_validation}
        committed, recovered = (
            {
                row.id: row
                for each in shards
                if not each.shard.is_validation and id(each) not in kept
                for row in each.index.rows
            }
            for shards in (self._stored.committed, self._stored.recovered)
        )
        rows = recovered | committed  # a killed run's finished shards are work that can be lost too
        stored_rows = len(rows) + sum(each.shard.rows for each in kept.values())
        doubtful, wanted = {key for row in rows.values() for key in row.part_keys.values()}, set(self._wanted)
        for row in (row for each in kept.values() if rows for row in each.index.rows):
            wanted.update(doubtful.intersection(row.part_keys.values()))
            stored_rows -= row.id in rows
        current = {sample.id: sample for sample in screened.samples if sample.id in rows}
        misread, corrected = misread_rows(screened.misread, rows), Counter[str]()
        dearest_first = [part.name for part in sorted(PARTS.builtin, key=lambda part: -part.cost)]
        removed = with_input = to_settings = 0
        for row in rows.values():
            sample = current.get(row.id)
            removed += sample is None and row.id in committed
            dearest = next(part for part in dearest_first if part in row.part_keys)
            if row.part_keys[dearest] in wanted:
                continue
            if why := correction_of(row, dearest, sample, self._recipe) if sample else misread.get(row.id):
                corrected[why] += 1
            else:
                with_input += sample is None
                to_settings += sample is not None and sample.input_key == row.input_key
        return Losses(stored_rows, removed, with_input, to_settings, corrected)


def shards_to_merge(shards: Iterable[Shard], most_rows: int, most_bytes: float) -> list[list[Shard]]:
    """Group shards that are at most half full, from the smallest. Their rows are copied, so merging takes no model.

    One joins only if it is no larger than those before it together, so a row is copied a few times in all.
    """
    small = [each for each in shards if 2 * each.rows <= most_rows and 2 * each.size <= most_bytes]
    if len(small) <= _SMALL_SHARDS_LEFT_ALONE:
        return []
    groups: list[list[Shard]] = [[]]
    rows = size = taken = 0
    for number, shard in enumerate(sorted(small, key=lambda each: (each.rows, each.name))):
        if shard.rows > taken and number > max(2, len(small) - _SMALL_SHARDS_LEFT_ALONE + len(groups)):
            break
        if rows + shard.rows > most_rows or size + shard.size > most_bytes:
            groups.append([])
            rows = size = 0
        groups[-1].append(shard)
        rows, size, taken = rows + shard.rows, size + shard.size, taken + shard.rows
    return [sorted(group, key=lambda each: each.name) for group in groups if len(group) > 1][:_MOST_MERGES]
