"""The preprocessing worker. It turns shard jobs into parquet files, and knows nothing of what schedules it."""

import errno
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Shard
from fastvideo_core.dataset.metadata_files import Index, IndexRow, video_key
from fastvideo_core.dataset.parquet import ParquetRows, write_parquet
from fastvideo_core.dataset.recovery import Footer
from fastvideo_core.dataset.rows import checked_row
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage, free_disk_bytes
from fastvideo_core.inputs.samples.file_info import content_metadata
from fastvideo_core.keys import sha256_of
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.variants import convolutions_of
from fastvideo_core.preprocess.jobs import FreshRow, ShardJob, ShardResult, ShardStats
from fastvideo_core.preprocess.parts.builtin import ROLLOUT
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.plan_checks import scratch_needed
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.worker.clips import ClipReader
from fastvideo_core.preprocess.worker.missing_parts import WorkerState, compute_missing_parts, stored_inputs
from fastvideo_core.preprocess.worker.part_cache import PartCache, checksum
from fastvideo_core.preprocess.worker.previews import Previewer
from fastvideo_core.preprocess.worker.solver_trials import SolverTrials
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.sampling.results import Preview
from fastvideo_core.sampling.solver_choice import SolverChoice
from fastvideo_core.summary import format_bytes

_PREVIEW_FRAMES = 17


class Uploads:
    """A worker's uploads. They run one at a time, so it never has more than two files on its disk."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._thread = ThreadPoolExecutor(1)
        self._started: dict[str, Future[None]] = {}

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local path to write to. Unlike `Storage.writing`, upload the file in the background afterwards."""
        with ExitStack() as cleanup:
            path = cleanup.enter_context(ScratchFolder()) / "upload"
            yield path
            self.wait()
            self._started[name] = self._thread.submit(self._send, path, name, cleanup.pop_all())

    def wait(self) -> None:
        """Wait for all uploads. Keep the failed ones, so that `has_ended` can raise their errors."""
        wait(self._started.values())
        self._started = {name: upload for name, upload in self._started.items() if upload.exception()}

    def has_ended(self, name: str) -> bool:
        """Say whether the file's upload has ended. Raise the upload's error, if it failed."""
        upload = self._started.get(name)
        return upload is None or (upload.done() and upload.result() is None)

    def _send(self, path: Path, name: str, cleanup: ExitStack) -> None:
        with cleanup:
            self._storage.upload(path, name)


class ShardBuilder:
    """Turns shard jobs into parquet files in the staging area. It keeps its models from one job to the next."""

    def __init__(self, settings: DatasetSettings, samples: int = 0) -> None:
        """`samples` is how many samples this worker can expect. `settings` are also stored in each file's footer."""
        self._settings = settings
        self._samples = samples
        self._storage = Storage(settings.output_dir)
        self._clips = ClipReader(settings.cache, settings.decode_timeout, settings.dataloader_num_workers)
        self._uploads = Uploads(self._storage)
        self._state: WorkerState | None = None
        self._free_since: float | None = None

    @property
    def samples_done(self) -> int:
        """The number of samples whose costliest part this worker has computed. Any thread may read it."""
        return self._state.samples_done if self._state else 0

    def close(self) -> None:
        self._uploads.wait()
        self._clips.close()

    def state(self, recipe: Recipe) -> WorkerState:
        """Return the worker's models and caches. The first job's recipe sets them up, since a run has one model."""
        if self._state is None:
            self._state = WorkerState(self._settings, recipe, self._clips, self._samples)
        return self._state

    def precompute(self, job: ShardJob, rollouts: bool) -> ShardJob:
        """Stage the missing parts, and write no shard. Return the job without its failed and rejected samples."""
        started = self._start(job, overlap=False)
        job = replace(job, staged=True)
        with closing(PartCache(self._storage, job, stages_all=True)) as cache:
            job = compute_missing_parts(job, self.state(job.recipe), cache, rollouts=rollouts)
        return replace(job, stats=self._with_times(job.stats, started))

    def precompute_each(self, jobs: Sequence[ShardJob], rollouts: bool) -> list[ShardJob]:
        return [self.precompute(job, rollouts) for job in jobs]

    def choose_solver(self, jobs: Sequence[ShardJob]) -> SolverChoice:
        """Measure the rollout solvers on these jobs' samples, which are already encoded."""
        state = self.state(jobs[0].recipe)
        inputs = []
        for job in jobs:
            with closing(PartCache(self._storage, job, stages_all=True)) as cache:
                inputs += stored_inputs(ROLLOUT, job, state, cache)
        return SolverTrials(inputs, state.models).choose()

    def build(self, job: ShardJob, overlap: bool = False) -> ShardResult:
        """Compute the missing parts and write the shard's file to the staging area.

        With `overlap`, a file for an object store is uploaded in the background, and `has_uploaded` says when that has
        ended. Without it, earlier uploads end first, so that a crash in this shard cannot lose another shard's file.
        """
        state = self.state(job.recipe)
        started = self._start(job, overlap=overlap)
        with closing(PartCache(self._storage, job, stages_all=False)) as cache:
            job = compute_missing_parts(job, state, cache, rollouts=True)
        rows, index = _rows_and_index(job, cache, state)
        shard = Shard(name=job.name, rows=len(rows), failed=len(job.stats.failed))
        if job.stats.failed:
            first = job.stats.failed[0]
            shard = shard.model_copy(update={"state": "failed", "error": f"{first.file_name}: {first.detail}"})
        if rows:
            target = self._uploads if overlap and not self._storage.local else self._storage
            shard = shard.model_copy(update={"content": index.content} | self._write(job, rows, index, target))
        return ShardResult(shard, index, self._with_times(job.stats, started))

    def has_uploaded(self, file: str) -> bool:
        return self._uploads.has_ended(paths.staged_path(file))

    def previews(self, recipe: Recipe, rows: Sequence[FreshRow]) -> list[Preview]:
        models = self.state(recipe).models
        audio_codec = models.audio_codec if recipe.with_audio else None
        previewer = Previewer(models.decoder, recipe.geometry, self._clips, recipe.as_stored, audio_codec)
        previews = []
        for row in rows:
            with closing(ParquetRows(paths.open_data(self._storage, row.file), row.file)) as stored:
                previews.append(previewer.preview(stored[row.position], row.sample, row.input_key, _PREVIEW_FRAMES))
        return previews

    def _start(self, job: ShardJob, *, overlap: bool) -> float:
        """Return the job's start time, or raise if the output's disk or $TMPDIR has filled since the plan."""
        if not overlap:
            self._uploads.wait()
        output = self._settings.output_dir
        free = free_disk_bytes(output)
        if free is not None and job.file_bytes > free:
            needs = format_bytes(job.file_bytes)
            raise OSError(errno.ENOSPC, f"No space left on the disk of {output}: a shard needs {needs}")
        scratch = tempfile.gettempdir()
        needed = scratch_needed(job, output, self._settings.dataloader_num_workers)
        if needed > shutil.disk_usage(scratch).free:
            self._uploads.wait()  # finished uploads free their local files
            free = shutil.disk_usage(scratch).free
            if needed > free:
                raise RequestError(
                    f"A worker on {socket.gethostname()} needs {format_bytes(needed)} in {scratch} for {job.name}, and "
                    f"{format_bytes(free)} is free there. Set TMPDIR to a larger disk, on a cluster before Ray "
                    "starts; or lower --max-shard-mb."
                )
        return time.perf_counter()

    def _with_times(self, stats: ShardStats, started: float) -> ShardStats:
        idle = started - (self._free_since or started)
        self._free_since = time.perf_counter()
        return ShardStats.total(stats, ShardStats(actor_seconds={"idle": idle, "busy": self._free_since - started}))

    def _write(self, job: ShardJob, rows: Sequence[Row], index: Index, target: Storage | Uploads) -> dict[str, object]:
        """Write the parquet file, and return the fields of `Shard` that describe it."""
        recipe = job.recipe
        file = paths.new_file(job.name)
        variant = self.state(recipe).models.racer.chosen.get("vae")
        names = DatasetSettings.model_fields.keys() - {"output_dir", "cache_dir", "force"}
        settings = self._settings.model_dump(mode="json", include=names) | {"model_path": recipe.model.name}
        clips = (sample.clip for sample in job.samples if sample.clip)
        input_metadata = {key: value for clip in clips for key, value in content_metadata(clip).items()}
        stored_recipe = recipe.as_stored | ({"vae_convolutions": convolutions_of(variant)} if variant else {})
        footer = Footer(stored_recipe, job.version, settings, input_metadata, index)
        with target.writing(paths.staged_path(file)) as path:
            write_parquet(path, recipe.schema, rows, footer.recipe, footer.metadata())
            with path.open("rb") as stream:
                return {"file": file, "size": path.stat().st_size, "sha256": sha256_of(stream)}


def _rows_and_index(job: ShardJob, cache: PartCache, state: WorkerState) -> tuple[list[Row], Index]:
    recipe = job.recipe
    rows = []
    index_rows = []
    for sample in job.samples:
        keys = recipe.keys(sample)
        fields = recipe.values(sample)
        for part in recipe.parts:
            if part.name in keys:
                fields |= dict.fromkeys(recipe.schema.names.intersection(part.columns), cache[keys[part.name]])
                fields |= part.other_columns(recipe)
        rows.append(checked_row(recipe.schema, fields))
        checksums = {name: checksum(cache[key]) for name, key in keys.items()}
        index_rows.append(IndexRow(sample.id, recipe.row_key(sample, keys), sample.input_key, keys, checksums))
    full_length = [row["caption"] for row in rows if len(row["text_embedding"]) == recipe.geometry.text_length]
    shapes = list(map(recipe.latent_shape, job.samples)) if recipe.has("latent") or recipe.has("rollout") else []
    distinct_shapes = list(dict.fromkeys(shapes))
    index = Index(
        rows=index_rows,
        pending=[verdict.id for verdict in job.stats.failed],
        truncated_captions=sum(state.models.text_encoder.is_truncated(recipe.cleaned(text)) for text in full_length),
        shapes=[list(shape) for shape in distinct_shapes],
        shape_of_row=[distinct_shapes.index(shape) for shape in shapes],
        video_of_row=[video_key(sample.file_name) for sample in job.samples if sample.clip],
        digest_of_row=[sample.clip.digest[:12] for sample in job.samples if sample.clip and sample.clip.digest],
    )
    if any(sample.repeats > 1 or sample.is_reg for sample in job.samples):
        index = replace(index, use_of_row=[(sample.repeats, sample.is_reg) for sample in job.samples])
    return rows, _with_latent_sums(index, recipe, rows)


def _with_latent_sums(index: Index, recipe: Recipe, rows: Sequence[Row]) -> Index:
    """Add each channel's sums of the normalised latents, from which the dataset's statistics are computed."""
    if not recipe.has("latent") or not rows:
        return index
    count = 0
    sums, squares = torch.zeros(2, recipe.geometry.channels, dtype=torch.float64)
    for row in rows:
        latent = row["vae_latent"].double()
        values = (latent if recipe.normalizes else normalize(latent, recipe.geometry)).flatten(1)
        count += values.shape[1]
        sums = sums + values.sum(1)
        squares = squares + values.square().sum(1)
    return replace(index, latent_count=count, latent_sums=sums.tolist(), latent_squares=squares.tolist())
