"""The worker: it builds shards one after another, and knows nothing of what schedules it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from fastvideo_core.evaluation.preview import Preview
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import sha256_of
from fastvideo_core.models.latents import normalize
from fastvideo_core.parts.loaded_models import LoadedModels
from fastvideo_core.parts.part import COLUMNS, Part
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess.jobs import BuiltShard, FreshRow, ShardJob, ShardStats
from fastvideo_core.preprocess.worker.batches import Batcher
from fastvideo_core.preprocess.worker.clips import ClipReader
from fastvideo_core.preprocess.worker.missing_parts import Gathering, WorkerState
from fastvideo_core.preprocess.worker.part_cache import PartCache, RecentParts, checksum
from fastvideo_core.preprocess.worker.previews import Previewer
from fastvideo_core.preprocess.worker.room import check_room
from fastvideo_core.preprocess.worker.uploads import Uploads
from fastvideo_core.records.parquet import ParquetRows, write_parquet
from fastvideo_core.records.rows import build_row
from fastvideo_core.records.schemas import Row
from fastvideo_core.samples.file_info import content_facts
from fastvideo_core.samples.sample import Sample
from fastvideo_core.store import layout
from fastvideo_core.store.footer import Footer
from fastvideo_core.store.manifest import Shard
from fastvideo_core.store.notes import Index, IndexRow

_PREVIEW_FRAMES = 17
_RECENT_TEXT_BYTES = 256 << 20


class ShardBuilder:
    def __init__(self, recipe: Recipe, samples: int = 0) -> None:
        """`samples` is this worker's likely share of the job."""
        settings = recipe.settings
        self._recipe, self._storage = recipe, Storage(settings.output_dir)
        batchers = Batcher(settings.preprocess_video_batch_size), Batcher(settings.text_batch_size)
        self.models = LoadedModels(recipe, samples)
        self._tools = WorkerState(self.models, ClipReader(settings), *batchers, RecentParts(_RECENT_TEXT_BYTES))
        self._uploads = Uploads(self._storage)
        self._free_since: float | None = None

    def close(self) -> None:
        self._uploads.wait()
        self._tools.clips.close()

    def stage(self, job: ShardJob, rollouts: bool) -> ShardJob:
        """Make the missing parts and store each by itself. The job that comes back has the samples that are ready."""
        job = replace(job, staged=True)
        self._uploads.wait()
        check_room(job, self._uploads.wait)
        with self._clocked() as times, closing(PartCache(self._storage, job, durable=True)) as cache:
            job = self._gathered(job, cache, rollouts=rollouts)
        job.stats.add(times)
        return job

    def build(self, job: ShardJob, overlap: bool = False) -> BuiltShard:
        """Make the missing parts and write the shard's file to the staging area.

        With `overlap`, a file for an object store is still on its way on return; see `has_uploaded`. Without, this
        shard is kept apart from any upload, so that it and another cannot fail because of each other.
        """
        if not overlap:
            self._uploads.wait()
        check_room(job, self._uploads.wait)
        with self._clocked() as times:
            built = self._built(job, self._uploads if overlap and not self._storage.local else self._storage)
        built.stats.add(times)
        return built

    def has_uploaded(self, file: str) -> bool:
        return self._uploads.has_ended(layout.staged(file))

    def previews(self, rows: Sequence[FreshRow]) -> list[Preview]:
        recipe, previews = self._recipe, []
        previewer = Previewer(self._tools.models.vae, recipe.geometry, self._tools.clips, recipe.as_stored)
        for row in rows:
            with closing(ParquetRows(layout.open_data(self._storage, row.file), row.file)) as stored:
                previews.append(previewer.preview(stored[row.position], row.sample, row.input_key, _PREVIEW_FRAMES))
        return previews

    @contextmanager
    def _clocked(self) -> Iterator[ShardStats]:
        times, started = ShardStats(), time.perf_counter()
        yield times
        times.actor_seconds["idle"], self._free_since = started - (self._free_since or started), time.perf_counter()
        times.actor_seconds["busy"] = self._free_since - started

    def _built(self, job: ShardJob, target: Storage | Uploads) -> BuiltShard:
        with closing(PartCache(self._storage, job, durable=False)) as cache:
            job = self._gathered(job, cache, rollouts=True)
        recipe = job.recipe
        keys = [recipe.keys(sample) for sample in job.samples]
        rows = [_row(recipe, sample, each, cache) for sample, each in zip(job.samples, keys, strict=True)]
        failed = [verdict for verdict in job.stats.left_out if verdict.verdict == "failed"]
        index = Index(
            rows=[_index_row(recipe, sample, each, cache) for sample, each in zip(job.samples, keys, strict=True)],
            pending=[verdict.id for verdict in failed],
            truncated_captions=sum(
                self._tools.models.is_truncated(row["caption"], row["text_embedding"]) for row in rows
            ),
        )
        shard = Shard(name=job.name, rows=len(rows), failed=len(failed))
        if failed:
            shard = shard.model_copy(update={"state": "failed", "error": f"{failed[0].file_name}: {failed[0].detail}"})
        index = _with_latent_sums(index, recipe, rows)
        if rows:
            shard = shard.model_copy(update={"content": index.content})
            shard = self._write(shard, recipe, rows, _footer(job, index), target)
        return BuiltShard(shard, index, job.stats)

    def _gathered(self, job: ShardJob, cache: PartCache, *, rollouts: bool) -> ShardJob:
        samples, latest = Gathering(job, self._tools, cache).run(rollouts=rollouts)
        stats = ShardStats()
        stats.add(job.stats)
        stats.add(latest)
        stats.convolutions.update(filter(None, [self.models.convolutions]))
        stats.variants.update(self.models.racer.chosen.items())
        return replace(job, samples=samples, stats=stats)

    def _write(
        self, shard: Shard, recipe: Recipe, rows: Sequence[Row], footer: Footer, target: Storage | Uploads
    ) -> Shard:
        file = layout.new_file(shard.name)
        used = self._tools.models.convolutions
        with target.writing(layout.staged(file)) as path:
            recorded = footer.recipe | ({"vae_convolutions": used} if used else {})
            write_parquet(path, recipe.schema, rows, recorded, footer.metadata())
            with path.open("rb") as stream:
                written = {"file": file, "size": path.stat().st_size, "sha256": sha256_of(stream)}
        return shard.model_copy(update=written)


def _footer(job: ShardJob, index: Index) -> Footer:
    recipe = job.recipe
    settings = recipe.settings.model_dump(mode="json", exclude={"output_dir", "cache_dir", "force"})
    clips = (sample.clip for sample in job.samples if sample.clip)
    facts = {key: fact for clip in clips for key, fact in content_facts(clip).items()}
    return Footer(recipe.as_stored, job.version, settings | {"model_path": recipe.model.name}, facts, index)


def _row(recipe: Recipe, sample: Sample, keys: dict[Part, str], cache: PartCache) -> Row:
    tensors = {name: cache[key] for part, key in keys.items() for name in COLUMNS[part] if name in recipe.schema.names}
    if Part.ROLLOUT in keys:  # always float32: bfloat16 would round 937.5 to 936
        tensors["trajectory_timesteps"] = torch.tensor(recipe.schedule.timesteps)
    return build_row(recipe.schema.name, **tensors, **recipe.values(sample))


def _index_row(recipe: Recipe, sample: Sample, keys: dict[Part, str], cache: PartCache) -> IndexRow:
    part_keys = {part.value: key for part, key in keys.items()}
    checksums = {part: checksum(cache[key]) for part, key in part_keys.items()}
    return IndexRow(sample.id, recipe.row_key(sample, keys), sample.input_key, part_keys, checksums)


def _with_latent_sums(index: Index, recipe: Recipe, rows: Sequence[Row]) -> Index:
    if Part.LATENT not in recipe.parts or not rows:
        return index
    count, (sums, squares) = 0, torch.zeros(2, recipe.geometry.channels, dtype=torch.float64)
    for row in rows:
        latent = row["vae_latent"].double()
        values = (latent if recipe.settings.normalize_latents else normalize(latent, recipe.geometry)).flatten(1)
        count, sums, squares = count + values.shape[1], sums + values.sum(1), squares + values.square().sum(1)
    return replace(index, latent_count=count, latent_sums=sums.tolist(), latent_squares=squares.tolist())
