"""The shard plan: which shards stay as they are, which are rebuilt, and what each can take from stored rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from fastvideo_core.parts.part import ENCODER, Part
from fastvideo_core.parts.recipe import BFLOAT16_SUFFIX, Recipe
from fastvideo_core.preprocess.jobs import Donor, ShardJob
from fastvideo_core.samples.sample import Sample
from fastvideo_core.store import layout
from fastvideo_core.store.notes import IndexedShard
from fastvideo_core.store.snapshot import Snapshot

_DEAREST_FIRST = tuple(reversed(Part))


class Plan:
    """Rows keep their shard, and new samples form new shards."""

    def __init__(
        self, recipe: Recipe, samples: Sequence[Sample], validation: Sequence[Sample], stored: Snapshot
    ) -> None:
        self.recipe, self.stored = recipe, stored
        self.unchanged: list[IndexedShard] = []
        self.jobs: list[ShardJob] = []
        self.to_encode = Counter[str]()  # samples, by encoder
        self.bytes_to_write = 0
        self.reused = 0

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

        for name, members in self._grouped(samples):
            self._add(name, members, recipe)
        if validation:
            self._add(layout.VALIDATION_SHARD, list(validation), recipe.for_validation())
        self._count_losses(samples)

    def on_device(self, *, cuda: bool) -> None:
        """Settle the automatic precisions of a new dataset, which has no stored keys that they could affect."""
        self.recipe = replace(self.recipe, on_cuda=cuda)
        recipes = {id(job.recipe): replace(job.recipe, on_cuda=cuda) for job in self.jobs}
        self.jobs = [replace(job, recipe=recipes[id(job.recipe)]) for job in self.jobs]

    def _grouped(self, samples: Sequence[Sample]) -> Iterator[tuple[str, list[Sample]]]:
        homes: dict[str, str] = {}
        for each in (*self.stored.committed, *self.stored.recovered):
            if not each.shard.is_validation:
                for id in (*(row.id for row in each.index.rows), *each.index.pending):
                    homes.setdefault(id, each.shard.name)
        groups, homeless = defaultdict[str, list[Sample]](list), list[Sample]()
        for sample in samples:
            (groups[homes[sample.id]] if sample.id in homes else homeless).append(sample)
        for name in sorted(groups):
            members = groups[name]
            if self._unchanged_version(name, members, self.recipe):
                continue
            members, *overflow = self._split(members, len(members))  # other settings may have made its rows larger
            homeless += (sample for rest in overflow for sample in rest)
            yield name, members

        settings = self.recipe.settings
        size = settings.samples_per_file or min(256, max(8, math.ceil(len(homeless) / 64)))
        taken = [int(each.shard.name.rpartition("-")[2]) for each in self.stored.shards if not each.shard.is_validation]
        names = map(layout.shard_name, count(max(taken, default=-1) + 1))
        yield from zip(names, self._split(homeless, min(size, settings.flush_frequency or size)), strict=False)

    def _split(self, samples: Sequence[Sample], most: int) -> Iterator[list[Sample]]:
        shard: list[Sample] = []
        size, limit = 0, self.recipe.settings.max_shard_mb * 1e6
        for sample in samples:
            row = self.recipe.row_bytes(sample)
            if shard and (len(shard) == most or size + row > limit):
                yield shard
                shard, size = [], 0
            shard.append(sample)
            size += row
        if shard:
            yield shard

    def _unchanged_version(self, name: str, samples: Sequence[Sample], recipe: Recipe) -> bool:
        """Keep a stored version of the shard, if one holds exactly these samples' rows."""
        if name not in self._versions or not all(sample.is_identified for sample in samples):
            return False
        is_filtered = (
            recipe.settings.reject_blank or recipe.settings.reject_static
        ) and name != layout.VALIDATION_SHARD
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

    def _add(self, name: str, samples: list[Sample], recipe: Recipe) -> None:
        is_validation = name == layout.VALIDATION_SHARD
        if is_validation and self._unchanged_version(name, samples, recipe):
            return
        donors: dict[str, Donor] = {}
        all_encoders = set(recipe.components)
        for sample in samples:
            self.bytes_to_write += recipe.row_bytes(sample)
            encoders = all_encoders
            if self._donors:
                keys = recipe.keys(sample)
                found = {part: donor for part, key in keys.items() if (donor := self._donor(key))}
                donors |= {keys[part]: donor for part, donor in found.items()}
                encoders = {ENCODER[part] for part in recipe.parts if part in ENCODER and part not in found}
                self._wanted.update(keys[part].removesuffix(BFLOAT16_SUFFIX) for part in found)
                self._wanted.update(keys.values())
                if sample.is_identified and not is_validation:
                    self.reused += recipe.row_key(sample, keys) in self.sound_rows
            if not is_validation:
                self.to_encode.update(encoders)
        staged = self.stored.has_staged_parts or Part.ROLLOUT in recipe.parts
        self.jobs.append(ShardJob(name, recipe, samples, donors, staged, version=self.stored.last_version + 1))

    def _donor(self, key: str) -> Donor | None:
        return self._donors.get(key) or self._donors.get(key.removesuffix(BFLOAT16_SUFFIX))

    def _count_losses(self, samples: Sequence[Sample]) -> None:
        """Of the stored rows: how many leave, and how many lose their dearest part although nobody edited them."""
        committed, recovered = (
            {row.id: row for each in shards if not each.shard.is_validation for row in each.index.rows}
            for shards in (self.stored.committed, self.stored.recovered)
        )
        rows = (recovered | committed).values()  # a killed run's finished shards are work that can be lost too
        current = {sample.id: sample for sample in samples} if rows else {}
        self.stored_rows = len(rows)
        self.removed = self.lost_with_input = self.lost_to_settings = 0
        for row in rows:
            sample = current.get(row.id)
            self.removed += sample is None and row.id in committed
            dearest = next(row.part_keys[part] for part in _DEAREST_FIRST if part in row.part_keys)
            if dearest not in self._wanted:
                self.lost_with_input += sample is None
                self.lost_to_settings += sample is not None and sample.input_key == row.input_key
