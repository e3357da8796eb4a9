"""Comparing the screened input with the stored dataset, to decide which shards stay and which are built or merged.

The plan also finds the stored tensors that each new shard can reuse, and counts the stored rows that would be lost.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, groupby
from operator import attrgetter
from typing import NamedTuple

from fastvideo_core.config.settings import REPORTING_KEYS
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Shard, StoredRequest
from fastvideo_core.dataset.metadata_files import Index, IndexedShard, IndexRow
from fastvideo_core.dataset.stored_dataset import StoredDataset
from fastvideo_core.files.cache import fill_batches
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.models.defaults import ENGLISH_NEGATIVE_PROMPT
from fastvideo_core.models.families import DEFAULT_FAMILY
from fastvideo_core.preprocess.jobs import ReusablePart, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.legacy_rows import correction_of, misread_rows, rebuild_index
from fastvideo_core.preprocess.parts.choosing import validation_recipe
from fastvideo_core.preprocess.parts.recipe import BFLOAT16_SUFFIX, PARTS, Recipe
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.settings import DatasetSettings

_MAX_SHARD_ROWS = 256
_MAX_SMALL_SHARDS = 10  # merging starts when a dataset has more
_MAX_MERGES = 4  # in one run, so that a small update stays short


class RowLosses(NamedTuple):
    """How many stored rows a plan discards. A row is lost when its most expensive part is no longer needed."""

    stored_rows: int
    removed: int  # committed rows that leave the dataset
    input_missing: int  # lost because their sample is no longer in the input
    settings_changed: int  # lost although their sample is unchanged
    corrected: Mapping[str, int]  # lost because the release that stored them misread their input, by correction


@dataclass(frozen=True)
class Plan:
    """The work that takes a stored dataset to the one that its input and settings call for."""

    input: ScreenedInput
    recipe: Recipe
    stored: StoredDataset
    unchanged: Sequence[IndexedShard]
    jobs: Sequence[ShardJob]
    to_encode: Mapping[str, int]  # samples, by encoder
    reused: int  # samples whose row is already stored
    intact_row_keys: Set[str]  # of the undamaged stored rows outside the `unchanged` shards
    losses: RowLosses
    skipped: Sequence[ShardJob] = ()  # failed or damaged shards that the user leaves as they are
    checked: Mapping[str, str] = field(default_factory=dict)  # the shards named in a rerun: "sound", or the damage

    @property
    def settings(self) -> DatasetSettings:
        return self.input.settings

    def request(self, *, is_finished: bool) -> StoredRequest:
        """Return what the manifest records of this run. A finished run's --force must not apply to its reruns."""
        settings = self.settings.model_dump(mode="json", exclude=set(REPORTING_KEYS))
        settings["model_path"] = self.recipe.model.name
        return StoredRequest(
            settings=settings | ({"force": False} if is_finished else {}),
            recipe=self.recipe.as_stored,
            left_to_input=list(self.input.trainer.left_to_input),
            given_folders=[folder.model_dump(mode="json") for folder in self.input.trainer.given_folders],
            training_defaults=self.input.trainer.train,
        )

    def on_device(self, *, cuda: bool) -> "Plan":
        """Resolve a new dataset's `auto` precisions for the workers' device. A stored dataset keeps its precisions."""
        if self.stored.request:
            return self
        recipes = {id(job.recipe): replace(job.recipe, on_cuda=cuda) for job in self.jobs}
        jobs = [replace(job, recipe=recipes[id(job.recipe)]) for job in self.jobs]
        return replace(self, recipe=replace(self.recipe, on_cuda=cuda), jobs=jobs)

    def retry_only(self, names: Collection[str]) -> "Plan":
        """Return a plan that skips merges, and every failed or damaged shard that is not in `names`."""
        stored = {indexed.shard.name: indexed.shard for indexed in self.stored.committed}
        others = {name for name, shard in stored.items() if shard.state != "done" and name not in names}
        skipped = [job for job in self.jobs if job.name in others]
        jobs = [job for job in self.jobs if job.name not in others and not job.replaces]
        checked = {name: stored[name].error or "sound" for name in names if name in stored}
        return replace(self, jobs=jobs, skipped=skipped, checked=checked)

    def failure_result(self, job: ShardJob, error: str) -> ShardResult:
        """Return the result of a job that failed entirely. The shard keeps its stored file if no row in it is stale."""
        row_keys = {job.recipe.row_key(sample, job.recipe.keys(sample)) for sample in job.samples if sample.is_hashed}
        base = IndexedShard(Shard(name=job.name), Index())
        for stored in self.stored.committed:
            is_intact_version = stored.shard.name == job.name and stored.shard.state != "damaged"
            if is_intact_version and all(row.row_key in row_keys for row in stored.index.rows):
                base = stored
                break
        stored_ids = {row.id for row in base.index.rows}
        missing = [sample for sample in job.samples if sample.id not in stored_ids]
        stats = ShardStats.total(job.stats, ShardStats.all_failed(missing, error))
        shard = base.shard.model_copy(update={"state": "failed", "failed": len(stats.failed), "error": error})
        return ShardResult(shard, replace(base.index, pending=[verdict.id for verdict in stats.failed]), stats)

    def shared_paths(self) -> list[str]:
        """List some locations that every worker must be able to see: the output, the model and up to two clips."""
        files = (sample.clip.file for job in self.jobs for sample in job.samples[:2] if sample.clip)
        clips = list(dict.fromkeys((file.archive or file).url for file in files))
        return [f"{self.settings.output_dir}/{paths.LEASES}", *self.recipe.model.locations, *clips[:1], *clips[-1:]]


def plan_shards(input: ScreenedInput, recipe: Recipe, stored: StoredDataset) -> Plan:
    """Plan the next version of a dataset, which keeps the defaults of its first build.

    A row stays in its shard until that shard is merged, and new samples form new shards.
    """
    if stored.committed_request:
        recipe = recipe.with_defaults_of(stored.committed_request.recipe)
    if input.settings.negative_prompt is None and _keeps_english_negative_prompt(recipe, stored):
        input = input.with_negative_prompt(ENGLISH_NEGATIVE_PROMPT)
        recipe = recipe.with_negative_prompt(ENGLISH_NEGATIVE_PROMPT)
    recipe = _with_stored_solver(recipe, stored, input.screened.samples)
    if any(shard.unindexed for shard in stored.committed):
        samples = {sample.id: sample for sample in (*input.screened.samples, *input.validation)}
        committed = [rebuild_index(shard, recipe, samples, stored.metadata_keys) for shard in stored.committed]
        stored = replace(stored, committed=committed)
    return _Planner(input, recipe, stored).plan()


def training_shards(shards: Iterable[IndexedShard]) -> list[IndexedShard]:
    return [indexed for indexed in shards if not indexed.shard.is_validation]


def _with_stored_solver(recipe: Recipe, stored: StoredDataset, samples: Sequence[InputSample]) -> Recipe:
    """Settle a solver that the flags leave open, so that as many stored rollouts as possible stay.

    The latest run's solver is not enough to go by, since that run may have been an abandoned trial of another one.
    """
    if not stored.request or not recipe.has("rollout") or not recipe.settings.has_automatic_solver:
        return recipe
    requests = filter(None, (stored.request, stored.manifest.request))
    candidates = [*(recipe.with_solver_of(request.recipe) for request in requests), recipe, recipe.with_euler()]
    stored_keys = {row.part_keys.get("rollout", "") for indexed in stored.shards for row in indexed.index.rows}

    def kept_rollouts(candidate: Recipe) -> int:
        return sum(candidate.keys(sample).get("rollout") in stored_keys for sample in samples)

    return max(candidates, key=kept_rollouts)  # a tie goes to the first


def _keeps_english_negative_prompt(recipe: Recipe, stored: StoredDataset) -> bool:
    """Say whether the stored rollouts or validation rows used the English negative prompt, Wan's former default."""
    request = stored.committed_request
    if request is None or recipe.model.family.name != DEFAULT_FAMILY.name:
        return False
    if recipe.settings.negative_prompt == ENGLISH_NEGATIVE_PROMPT:
        return False  # it is still this model's default
    if recipe.has("rollout"):
        is_same_teacher = request.recipe.get("weights", {}).get("rollout") == recipe.weights.get("rollout")
        return is_same_teacher and request.recipe.get("negative_prompt") == ENGLISH_NEGATIVE_PROMPT
    has_validation_rows = any(indexed.shard.is_validation for indexed in stored.shards)
    return has_validation_rows and request.settings.get("negative_prompt") == ENGLISH_NEGATIVE_PROMPT


class _Planner:
    """Holds the running counts and lookup tables while one plan is made."""

    def __init__(self, input: ScreenedInput, recipe: Recipe, stored: StoredDataset) -> None:
        self._input = input
        self._settings = input.settings
        self._recipe = recipe
        self._stored = stored
        self._unchanged: list[IndexedShard] = []
        self._unchanged_samples: dict[str, Sequence[InputSample]] = {}  # by the name of their training shard
        self._needed_part_keys: set[str] = set()
        self._to_encode = Counter[str]()
        self._reused = 0
        self._intact_copies = defaultdict[str, list[IndexedShard]](list)  # committed or recovered, by shard name
        for indexed in (*stored.committed, *stored.recovered):
            if indexed.shard.state != "damaged":
                self._intact_copies[indexed.shard.name].append(indexed)
        numbers = (int(indexed.shard.name.rpartition("-")[2]) for indexed in training_shards(stored.shards))
        self._new_names = map(paths.shard_name, count(max(numbers, default=-1) + 1))

    def plan(self) -> Plan:
        jobs = list(self._training_jobs())
        if validation := self._input.validation:
            recipe = validation_recipe(self._recipe)
            if not self._keep_if_unchanged(paths.VALIDATION_SHARD, validation, recipe):
                jobs.append(self._job(paths.VALIDATION_SHARD, list(validation), recipe))
        if jobs and self._stored.manifest.is_complete:
            jobs += self._merge_jobs()
        stored_parts = self._find_stored_parts(jobs) if jobs and self._stored.shards else {}
        jobs = [self._with_reusable_parts(job, stored_parts) for job in jobs]
        return Plan(
            input=self._input,
            recipe=self._recipe,
            stored=self._stored,
            unchanged=self._unchanged,
            jobs=jobs,
            to_encode=self._to_encode,
            reused=self._reused,
            intact_row_keys=self._intact_row_keys,
            losses=self._count_losses(),
        )

    @cached_property
    def _intact_row_keys(self) -> set[str]:
        copies = chain.from_iterable(self._intact_copies.values())
        return {row.row_key for indexed in self._without_unchanged(copies) for row in indexed.index.rows}

    def _without_unchanged(self, shards: Iterable[IndexedShard]) -> list[IndexedShard]:
        unchanged = set(map(id, self._unchanged))
        return [indexed for indexed in shards if id(indexed) not in unchanged]

    def _training_jobs(self) -> Iterator[ShardJob]:
        """Assign each sample to its stored shard or to a new one, and yield a job for each shard that changes."""
        shard_of_sample: dict[str, str] = {}
        for indexed in training_shards((*self._stored.committed, *self._stored.recovered)):
            for sample_id in chain((row.id for row in indexed.index.rows), indexed.index.pending):
                shard_of_sample.setdefault(sample_id, indexed.shard.name)
        samples_by_shard = defaultdict[str, list[InputSample]](list)
        unassigned: list[InputSample] = []
        for sample in self._input.screened.samples:
            if sample.id in shard_of_sample:
                samples_by_shard[shard_of_sample[sample.id]].append(sample)
            else:
                unassigned.append(sample)
        for name, samples in sorted(samples_by_shard.items()):
            if not self._keep_if_unchanged(name, samples, self._recipe):
                fitting, *overflow = self._split(samples, len(samples))  # new settings may make the rows larger
                unassigned += chain.from_iterable(overflow)
                yield self._job(name, fitting, self._recipe)

        default_rows = min(_MAX_SHARD_ROWS, max(8, math.ceil(len(unassigned) / 64)))
        for samples in self._split(unassigned, self._max_rows(default_rows)):
            yield self._job(next(self._new_names), samples, self._recipe)

    def _max_rows(self, default: int) -> int:
        limit = self._settings.samples_per_file or default
        return min(limit, self._settings.flush_frequency or limit)

    def _split(self, samples: Sequence[InputSample], max_rows: int) -> Iterator[list[InputSample]]:
        """Split samples into shards. The windows of one video stay together, if a shard can hold them all."""
        max_bytes = self._settings.max_shard_mb * 1e6

        def groups() -> Iterator[tuple[list[InputSample], int]]:
            for _, same_video in groupby(samples, lambda sample: sample.clip.file if sample.clip else sample.id):
                windows = list(same_video)
                sizes = [self._recipe.row_bytes(window) for window in windows]
                if len(windows) <= max_rows and sum(sizes) <= max_bytes:
                    yield windows, sum(sizes)
                else:
                    yield from (([window], size) for window, size in zip(windows, sizes, strict=True))

        return fill_batches(groups(), max_bytes, max_rows)

    def _keep_if_unchanged(self, name: str, samples: Sequence[InputSample], recipe: Recipe) -> bool:
        """Keep a stored copy of the shard if it holds exactly these samples' rows, and say whether one was kept."""
        if name not in self._intact_copies or not all(sample.is_hashed for sample in samples):
            return False
        is_training = name != paths.VALIDATION_SHARD
        is_filtered = is_training and (self._settings.reject_blank or self._settings.reject_static)
        if is_filtered and any(sample.clip and sample.clip.measures is None for sample in samples):
            return False  # the clips must be decoded again, as the measures that the filters need are lost
        arrange = sorted if is_training else list  # only the order of validation rows matters
        row_keys = arrange(recipe.row_key(sample, recipe.keys(sample)) for sample in samples)
        for indexed in self._intact_copies[name]:
            if arrange(row.row_key for row in indexed.index.rows) == row_keys:
                self._unchanged.append(indexed)
                if is_training:
                    self._reused += len(samples)
                    self._unchanged_samples[name] = samples
                return True
        return False

    def _job(self, name: str, samples: Sequence[InputSample], recipe: Recipe) -> ShardJob:
        staged = self._stored.has_staged_parts or recipe.has("rollout")
        return ShardJob(name, recipe, samples, reusable_parts={}, staged=staged, version=self._stored.last_version + 1)

    def _merge_jobs(self) -> Iterator[ShardJob]:
        shards = (indexed.shard for indexed in training_shards(self._unchanged))
        for group in shards_to_merge(shards, self._max_rows(_MAX_SHARD_ROWS), self._settings.max_shard_mb * 1e6):
            samples = [sample for shard in group for sample in self._unchanged_samples[shard.name]]
            job = self._job(next(self._new_names), samples, self._recipe)
            yield replace(job, replaces=tuple(shard.name for shard in group))

    def _find_stored_parts(self, jobs: Sequence[ShardJob]) -> dict[str, ReusablePart]:
        """Locate, by part key, every stored tensor that one of the jobs needs."""
        needed = self._needed_part_keys
        for job in jobs:
            needed.update(key for sample in job.samples for key in job.recipe.keys(sample).values())
        # A stored float32 tensor can be cast, so it also serves for a bfloat16 part.
        needed.update([key.removesuffix(BFLOAT16_SUFFIX) for key in needed])
        parts = {}
        # Damaged shards come first, so that a copy in an intact shard replaces theirs.
        for indexed in sorted(self._stored.shards, key=lambda indexed: indexed.shard.state != "damaged"):
            for position, row in enumerate(indexed.index.rows):
                for part, key in row.part_keys.items():
                    if key in needed and indexed.shard.file:
                        parts[key] = ReusablePart(indexed.shard.file, position, row.part_checksums[part])
        return parts

    def _with_reusable_parts(self, job: ShardJob, stored_parts: Mapping[str, ReusablePart]) -> ShardJob:
        """Tell the job where its stored parts are, and count what is left for it to encode."""
        recipe = job.recipe
        reusable = {}
        for sample in job.samples:
            keys = recipe.keys(sample) if stored_parts else {}
            for key in keys.values():
                if location := stored_parts.get(key) or stored_parts.get(key.removesuffix(BFLOAT16_SUFFIX)):
                    reusable[key] = location
            if job.name != paths.VALIDATION_SHARD and not job.replaces:
                parts = (part for part in recipe.parts if part.applies_to(sample))
                encoders = {part.counted_as for part in parts if keys.get(part.name) not in reusable}
                self._to_encode.update(encoders)
                if keys and sample.is_hashed and recipe.row_key(sample, keys) in self._intact_row_keys:
                    self._reused += 1
        return replace(job, reusable_parts=reusable)

    def _changed_rows(self, shards: Iterable[IndexedShard]) -> dict[str, IndexRow]:
        changed = self._without_unchanged(training_shards(shards))
        return {row.id: row for indexed in changed for row in indexed.index.rows}

    def _count_losses(self) -> RowLosses:
        unchanged = training_shards(self._unchanged)
        committed = self._changed_rows(self._stored.committed)
        rows = self._changed_rows(self._stored.recovered) | committed  # a killed run's shards can be lost too
        stored_rows = len(rows) + sum(indexed.shard.rows for indexed in unchanged)
        needed_keys = set(self._needed_part_keys)
        if rows:
            keys_at_risk = {key for row in rows.values() for key in row.part_keys.values()}
            for row in chain.from_iterable(indexed.index.rows for indexed in unchanged):
                needed_keys.update(keys_at_risk.intersection(row.part_keys.values()))
                if row.id in rows:
                    stored_rows -= 1  # it was counted twice
        samples = {sample.id: sample for sample in self._input.screened.samples if sample.id in rows}
        misread = misread_rows(self._input.screened.misread, rows)
        parts_by_cost = [part.name for part in sorted(PARTS.builtin, key=lambda part: -part.cost)]
        corrected = Counter[str]()
        input_missing = settings_changed = 0
        for row in rows.values():
            costliest = next(part for part in parts_by_cost if part in row.part_keys)
            if row.part_keys[costliest] in needed_keys:
                continue
            sample = samples.get(row.id)
            correction = correction_of(row, costliest, sample, self._recipe) if sample else misread.get(row.id)
            if correction:
                corrected[correction] += 1
            elif sample is None:
                input_missing += 1
            elif sample.input_key == row.input_key:
                settings_changed += 1
        removed = len(committed.keys() - samples.keys())
        return RowLosses(stored_rows, removed, input_missing, settings_changed, corrected)


def shards_to_merge(shards: Iterable[Shard], max_rows: int, max_bytes: float) -> list[list[Shard]]:
    """Group shards that are at most half full, from the smallest. Their rows are copied, so merging needs no model.

    Once few enough small shards would remain, grouping stops at the first shard that is larger than all before it
    together. Each row is therefore copied only a few times over many runs.
    """
    small = [shard for shard in shards if 2 * shard.rows <= max_rows and 2 * shard.size <= max_bytes]
    if len(small) <= _MAX_SMALL_SHARDS:
        return []
    groups: list[list[Shard]] = [[]]
    group_rows = group_bytes = total_rows = 0
    for number, shard in enumerate(sorted(small, key=attrgetter("rows", "name"))):
        if shard.rows > total_rows and number > max(2, len(small) - _MAX_SMALL_SHARDS + len(groups)):
            break
        if group_rows + shard.rows > max_rows or group_bytes + shard.size > max_bytes:
            groups.append([])
            group_rows = group_bytes = 0
        groups[-1].append(shard)
        group_rows += shard.rows
        group_bytes += shard.size
        total_rows += shard.rows
    return [sorted(group, key=attrgetter("name")) for group in groups if len(group) > 1][:_MAX_MERGES]
