"""The worker: it builds shards one after another, and knows nothing of what schedules it."""

import errno
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from cachetools import LRUCache
from rich.filesize import decimal

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Shard
from fastvideo_core.dataset.metadata_files import Index, IndexRow, video_key
from fastvideo_core.dataset.parquet import ParquetRows, write_parquet
from fastvideo_core.dataset.recovery import Footer
from fastvideo_core.dataset.rows import checked_row
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.file_info import content_metadata
from fastvideo_core.inputs.samples.sample import Sample
from fastvideo_core.keys import sha256_of
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.variants import convolutions_of
from fastvideo_core.preprocess.jobs import FreshRow, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.plan_checks import free_bytes, scratch_needed
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.worker.clips import ClipReader
from fastvideo_core.preprocess.worker.missing_parts import (
    Batcher,
    LoadedModels,
    PartCache,
    WorkerState,
    checksum,
    compute_missing_parts,
)
from fastvideo_core.preprocess.worker.previews import Previewer
from fastvideo_core.process.meter import Meter
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.sampling.results import Preview

_PREVIEW_FRAMES = 17
_RECENT_TEXT_BYTES = 256 << 20


class Uploads:
    """A worker's uploads. They run one at a time, so it never has more than two files on its disk."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._thread = storage, ThreadPoolExecutor(1)
        self._started: dict[str, Future[None]] = {}

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """As `Storage.writing`, but the file arrives some time after the block."""
        with ExitStack() as cleanup:
            path = cleanup.enter_context(ScratchFolder()) / "upload"
            yield path
            self.wait()
            self._started[name] = self._thread.submit(self._send, path, name, cleanup.pop_all())

    def wait(self) -> None:
        wait(self._started.values())
        self._started = {name: upload for name, upload in self._started.items() if upload.exception()}

    def has_ended(self, name: str) -> bool:
        """Say whether it has, or raise the upload's error, if it had one."""
        upload = self._started.get(name)
        return upload is None or (upload.done() and upload.result() is None)

    def _send(self, path: Path, name: str, cleanup: ExitStack) -> None:
        with cleanup:
            self._storage.upload(path, name)


class ShardBuilder:
    """Turns shard jobs into parquet files in the staging area. It keeps its models from one job to the next."""

    def __init__(self, settings: DatasetSettings, samples: int = 0) -> None:
        """`samples` is this worker's likely share of the run. Each file records the settings, for recovery."""
        self._settings, self._samples, self._storage = settings, samples, Storage(settings.output_dir)
        self._clips = ClipReader(settings.cache, settings.decode_timeout, settings.dataloader_num_workers)
        self._uploads = Uploads(self._storage)
        self._state: WorkerState | None = None
        self._free_since: float | None = None

    @property
    def samples_done(self) -> int:
        """How many have had their dearest part computed here. Another thread may ask."""
        return self._state.done.reading().done if self._state else 0

    def close(self) -> None:
        self._uploads.wait()
        self._clips.close()

    def state(self, recipe: Recipe) -> WorkerState:
        """Return the worker's models and caches. They come from the first job, since all of a run's share a model."""
        settings = self._settings
        if self._state is None:
            batchers = Batcher(settings.preprocess_video_batch_size), Batcher(settings.text_batch_size)
            recent = LRUCache[str, torch.Tensor](_RECENT_TEXT_BYTES, lambda tensor: tensor.nbytes)
            models = LoadedModels(recipe, self._samples)
            self._state = WorkerState(
                models, self._clips, *batchers, recent, settings, settings.retries, Meter("samples")
            )
        return self._state

    def stage(self, job: ShardJob, rollouts: bool) -> ShardJob:
        """Make the missing parts and store each by itself. The job that comes back has the samples that are ready."""
        job, started = replace(job, staged=True), self._start(job, overlap=False)
        with closing(PartCache(self._storage, job, durable=True)) as cache:
            job = compute_missing_parts(job, self.state(job.recipe), cache, rollouts=rollouts)
        return replace(job, stats=self._with_times(job.stats, started))

    def stage_each(self, jobs: Sequence[ShardJob], rollouts: bool) -> list[ShardJob]:
        return [self.stage(job, rollouts) for job in jobs]

    def build(self, job: ShardJob, overlap: bool = False) -> ShardResult:
        """Make the missing parts and write the shard's file to the staging area.

        With `overlap`, a file for an object store is still on its way on return; see `has_uploaded`. Without, this
        shard is kept apart from any upload, so that it and another cannot fail because of each other.
        """
        recipe, state, started = job.recipe, self.state(job.recipe), self._start(job, overlap=overlap)
        with closing(PartCache(self._storage, job, durable=False)) as cache:
            job = compute_missing_parts(job, state, cache, rollouts=True)
        keyed, failed = [(sample, recipe.keys(sample)) for sample in job.samples], job.stats.failed
        rows = [_row(recipe, sample, keys, cache) for sample, keys in keyed]
        longest = [row["caption"] for row in rows if len(row["text_embedding"]) == recipe.geometry.text_length]
        shapes = [
            list(recipe.latent_shape(each)) for each in job.samples if recipe.has("latent") or recipe.has("rollout")
        ]
        distinct = [list(shape) for shape in dict.fromkeys(map(tuple, shapes))]
        index = Index(
            rows=[_index_row(recipe, sample, keys, cache) for sample, keys in keyed],
            pending=[verdict.id for verdict in failed],
            truncated_captions=sum(state.models.text_encoder.is_truncated(recipe.cleaned(each)) for each in longest),
            shapes=distinct,
            shape_of_row=list(map(distinct.index, shapes)),
            video_of_row=[video_key(each.file_name) for each in job.samples if each.clip],
            digest_of_row=[each.clip.digest[:12] for each in job.samples if each.clip and each.clip.digest],
        )
        shard = Shard(name=job.name, rows=len(rows), failed=len(failed))
        if failed:
            shard = shard.model_copy(update={"state": "failed", "error": f"{failed[0].file_name}: {failed[0].detail}"})
        index = _with_latent_sums(index, recipe, rows)
        if rows:
            target = self._uploads if overlap and not self._storage.local else self._storage
            shard = shard.model_copy(update={"content": index.content} | self._write(job, rows, index, target))
        return ShardResult(shard, index, self._with_times(job.stats, started))

    def has_uploaded(self, file: str) -> bool:
        return self._uploads.has_ended(paths.staged_path(file))

    def previews(self, recipe: Recipe, rows: Sequence[FreshRow]) -> list[Preview]:
        previewer = Previewer(self.state(recipe).models.vae, recipe.geometry, self._clips, recipe.as_stored)
        previews = []
        for row in rows:
            with closing(ParquetRows(paths.open_data(self._storage, row.file), row.file)) as stored:
                previews.append(previewer.preview(stored[row.position], row.sample, row.input_key, _PREVIEW_FRAMES))
        return previews

    def _start(self, job: ShardJob, *, overlap: bool) -> float:
        """Wait until there is room for the job, and return the time."""
        if not overlap:
            self._uploads.wait()
        check_room(job, self._settings.output_dir, self._settings.dataloader_num_workers, self._uploads.wait)
        return time.perf_counter()

    def _with_times(self, stats: ShardStats, started: float) -> ShardStats:
        idle, self._free_since = started - (self._free_since or started), time.perf_counter()
        return ShardStats.total(stats, ShardStats(actor_seconds={"idle": idle, "busy": self._free_since - started}))

    def _write(self, job: ShardJob, rows: Sequence[Row], index: Index, target: Storage | Uploads) -> dict[str, object]:
        """Write the file, and return what its `Shard` says of it."""
        recipe = job.recipe
        file = paths.new_file(job.name)
        variant = self.state(recipe).models.racer.chosen.get("vae")
        names = DatasetSettings.model_fields.keys() - {"output_dir", "cache_dir", "force"}
        settings = self._settings.model_dump(mode="json", include=names) | {"model_path": recipe.model.name}
        input_metadata = {
            key: value for each in job.samples if each.clip for key, value in content_metadata(each.clip).items()
        }
        footer = Footer(
            recipe.as_stored | ({"vae_convolutions": convolutions_of(variant)} if variant else {}),
            job.version,
            settings,
            input_metadata,
            index,
        )
        with target.writing(paths.staged_path(file)) as path:
            write_parquet(path, recipe.schema, rows, footer.recipe, footer.metadata())
            with path.open("rb") as stream:
                return {"file": file, "size": path.stat().st_size, "sha256": sha256_of(stream)}


def _row(recipe: Recipe, sample: Sample, keys: Mapping[str, str], cache: PartCache) -> Row:
    fields = recipe.values(sample)
    for part in (part for part in recipe.parts if part.name in keys):
        fields |= dict.fromkeys(recipe.schema.names.intersection(part.columns), cache[keys[part.name]])
        fields |= part.other_columns(recipe)
    return checked_row(recipe.schema, fields)


def _index_row(recipe: Recipe, sample: Sample, keys: dict[str, str], cache: PartCache) -> IndexRow:
    checksums = {part: checksum(cache[key]) for part, key in keys.items()}
    return IndexRow(sample.id, recipe.row_key(sample, keys), sample.input_key, keys, checksums)


def _with_latent_sums(index: Index, recipe: Recipe, rows: Sequence[Row]) -> Index:
    if not recipe.has("latent") or not rows:
        return index
    count, (sums, squares) = 0, torch.zeros(2, recipe.geometry.channels, dtype=torch.float64)
    for row in rows:
        latent = row["vae_latent"].double()
        values = (latent if recipe.normalizes else normalize(latent, recipe.geometry)).flatten(1)
        count, sums, squares = count + values.shape[1], sums + values.sum(1), squares + values.square().sum(1)
    return replace(index, latent_count=count, latent_sums=sums.tolist(), latent_squares=squares.tolist())


def check_room(job: ShardJob, output: str, clips_ahead: int, finish_uploads: Callable[[], None]) -> None:
    """The output's disk was checked for the whole run, but something else may have filled it since."""
    if (free := free_bytes(output)) is not None and job.file_bytes > free:
        raise OSError(errno.ENOSPC, f"No space left on the disk of {output}: a shard needs {decimal(job.file_bytes)}")
    scratch, needed = tempfile.gettempdir(), scratch_needed(job, output, clips_ahead)
    if needed > shutil.disk_usage(scratch).free:
        finish_uploads()
        if needed > (free := shutil.disk_usage(scratch).free):
            raise RequestError(
                f"A worker on {socket.gethostname()} needs {decimal(needed)} in {scratch} for {job.name}, and "
                f"{decimal(free)} is free there. Set TMPDIR to a larger disk, on a cluster before Ray starts; or "
                "lower --max-shard-mb."
            )
