"""Gets every part of a shard's samples into its cache, running a model only for those that are nowhere."""

import copy
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

import safetensors.torch
import torch
from cachetools import LRUCache
from safetensors import SafetensorError
from torch import Tensor

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.parquet import ParquetRows
from fastvideo_core.dataset.paths import VALIDATION_SHARD
from fastvideo_core.dataset.recovery import is_damage
from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error, with_backoff
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.sample import Sample, Verdict
from fastvideo_core.inputs.samples.settings import ContentSettings, content_rejection
from fastvideo_core.models.devices import default_device, is_out_of_memory
from fastvideo_core.models.encoders import ImageEncoder, TextEncoder, Vae
from fastvideo_core.models.racing import Racer
from fastvideo_core.preprocess.jobs import ReusablePart, ShardJob, ShardStats
from fastvideo_core.preprocess.parts.recipe import NEGATIVE_TEXT, Part, PartInput, Recipe
from fastvideo_core.preprocess.worker.clips import ClipReader, DecodedSample
from fastvideo_core.process.meter import Meter, timed
from fastvideo_core.sampling.loop import Teacher


class LoadedModels:
    """The `PartModels` of a worker."""

    def __init__(self, recipe: Recipe, samples: int = 0) -> None:
        """About so many `samples` will come to this worker, which decides whether a race is worth its time."""
        self._recipe, self._model, self._samples = recipe, recipe.model, samples
        self.device = default_device()
        self.racer = Racer(recipe.settings.variants, recipe.settings.cache, self.device)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        return self._model.family.text_encoder(self._model, self._recipe.precision("text"), self.device)

    @cached_property
    def image_encoder(self) -> ImageEncoder:
        family = self._model.family
        load = family.image_encoder if self._recipe.like_makers else family.stock_image_encoder
        return load(self._model, self._recipe.precision("clip"), self.device)

    @cached_property
    def vae(self) -> Vae:
        precision = self._recipe.precision("vae")
        return self._model.family.vae(self._model, precision, self.device, self.racer, self._samples)

    @cached_property
    def teacher(self) -> Teacher:
        calls = self._samples * self._recipe.settings.rollout_steps
        geometry, framing = self._recipe.geometry, self._recipe.framing
        tokens = geometry.tokens(geometry.latent_shape(framing.frames, framing.height, framing.width))
        return Teacher(self._model, self._recipe.precision("rollout"), self.racer, calls, tokens=tokens)


def part_input(
    part: Part, recipe: Recipe, sample: Sample, frames: Tensor | None, tensor_of: Callable[[str], Tensor | None]
) -> PartInput:
    """`tensor_of` gives another part of this sample by its name, or None if the recipe has no such part."""
    own = {"caption": sample.caption, "frames": frames, "first_frame": None if frames is None else frames[0]}
    needed = {need: own[need] if need in own else tensor_of(need) for need in part.needs}
    # Copies for a user's part, since a change in place would reach the rows and the other parts.
    return PartInput(needed if part.encoder else copy.deepcopy(needed), sample, recipe)


@torch.no_grad()
def compute_part(part: Part, batch: Sequence[PartInput], models: LoadedModels) -> list[Tensor]:
    tensors = list(part.compute(batch, models))
    if len(tensors) != len(batch) or not all(isinstance(each, Tensor) and each.numel() for each in tensors):
        raise RequestError(f"The part '{part.name}' must return one tensor for each sample of its batch, none empty.")
    return [tensor.cpu() for tensor in tensors]


log = logging.getLogger(__name__)


class PartCache:
    """The tensors of one shard by content key, looked up in memory, in stored rows and then in the staging area."""

    def __init__(self, storage: Storage, job: ShardJob, *, durable: bool) -> None:
        self._storage, self._job, self._durable = storage, job, durable
        self._dtype = getattr(torch, job.recipe.settings.storage_dtype)
        self._parts: dict[str, Tensor | None] = {}
        self._open: tuple[str, ParquetRows] | None = None

    def get(self, part: Part, key: str) -> Tensor | None:
        if key not in self._parts:
            tensor = (
                self._read_reusable(part, self._job.reusable_parts[key]) if key in self._job.reusable_parts else None
            )
            if tensor is None and self._job.staged:
                tensor = self._staged(key)
            self._parts[key] = None if tensor is None else tensor.to(self._dtype)
        return self._parts[key]

    def __getitem__(self, key: str) -> Tensor:
        tensor = self._parts[key]
        assert tensor is not None
        return tensor

    def put(self, part: Part, key: str, tensor: Tensor) -> bool:
        """Keep a new part, unless it is not finite. A rollout is made durable at once."""
        tensor = tensor.to(self._dtype).contiguous()
        if not torch.isfinite(tensor).all():
            return False
        if self._durable or part.name == "rollout":
            self._storage.write(_staged_name(key), safetensors.torch.save({"part": tensor}))
        self._parts[key] = tensor
        return True

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _staged(self, key: str) -> Tensor | None:
        try:
            return safetensors.torch.load(self._storage.read(_staged_name(key)))["part"]
        except (FileNotFoundError, SafetensorError):
            return None

    @paths.retry_if_moved
    def _stored(self, part: Part, reusable: ReusablePart) -> dict[str, Tensor | None]:
        try:
            if not self._open or self._open[0] != reusable.file:
                self.close()
                self._open = reusable.file, ParquetRows(paths.open_data(self._storage, reusable.file), reusable.file)
            return self._open[1].tensors(reusable.position, part.columns)
        except BaseException:
            self.close()
            raise

    @with_backoff
    def _read_reusable(self, part: Part, reusable: ReusablePart) -> Tensor | None:
        """Return None if the stored part is gone or fails its checksum, so that only it is made again."""
        try:
            tensors = self._stored(part, reusable)
        except (OSError, ValueError, IndexError) as error:
            if not is_damage(error) and not isinstance(error, FileNotFoundError):
                raise
            log.warning("Cannot reuse row %d of %s (%s).", reusable.position, reusable.file, describe_error(error))
            return None
        return next(
            (each for each in tensors.values() if each is not None and checksum(each) == reusable.checksum), None
        )


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)


def _staged_name(key: str) -> str:
    return f"{paths.STAGED_PARTS}/{key}.safetensors"


log = logging.getLogger(__name__)

Item = TypeVar("Item")
Output = TypeVar("Output")


class Batcher:
    """Runs a function in batches, and keeps the size that last fitted, so that later shards do not run out."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map(
        self, function: Callable[[Sequence[Item]], Iterable[Output]], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Output | MemoryError]]:
        """Yield each item with its output, or with an error if it does not fit even alone."""
        at = 0
        while at < len(items):
            batch = items[at : at + self.size]
            outputs: list[Output | MemoryError] | None = None
            try:
                outputs = list(function(batch))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if outputs is None:  # outside the handler, whose traceback still holds the activations
                torch.cuda.empty_cache()
                if len(batch) > 1:
                    self.size = len(batch) // 2
                    log.warning("Out of memory; the batch size is now %d.", self.size)
                    continue
                outputs = [MemoryError("out of memory even alone; use a smaller size or a lower precision")]
            yield from zip(batch, outputs, strict=True)
            at += len(batch)


@dataclass(frozen=True)
class WorkerState:
    """What a worker keeps from one shard to the next."""

    models: LoadedModels
    clips: ClipReader
    video_batcher: Batcher
    text_batcher: Batcher
    recent: LRUCache[str, Tensor]  # parts that need only a caption, since captions recur across shards
    filters: ContentSettings
    retries: int
    done: Meter


def compute_missing_parts(job: ShardJob, worker: WorkerState, cache: PartCache, *, rollouts: bool) -> ShardJob:
    """Return the job with the samples that now have all their parts. Its stats say what became of the others.

    Without `rollouts`, the rollout is left for a later stage, and so are the parts after it that need no pixels.
    """
    parts = job.recipe.parts
    in_turn = parts if rollouts else tuple(takewhile(lambda part: part.name != "rollout", parts))
    shard = _Shard(job, worker, cache, max(in_turn, key=lambda part: part.cost))
    for _ in range(worker.retries + 1):
        shard.errors.clear()
        shard.compute_from_pixels([part for part in parts if part.needs_pixels])
        for part in in_turn:
            if not part.needs_pixels:
                shard.compute_without_pixels(part)
        if not shard.errors:
            break
    return replace(job, samples=shard.sound(), stats=ShardStats.total(job.stats, shard.stats()))


class _Shard:
    def __init__(self, job: ShardJob, worker: WorkerState, cache: PartCache, dearest: Part) -> None:
        self._recipe, self._worker, self._cache, self._dearest = job.recipe, worker, cache, dearest
        self._is_validation = job.name == VALIDATION_SHARD
        self._samples = {sample.id: sample for sample in job.samples}
        self._rejected: list[Verdict] = []
        self.errors: dict[str, str] = {}  # by part key, or by sample id for a clip that could not be read
        self._encoded: set[tuple[str, str]] = set()
        self._seconds, self._input_metadata = dict[str, float](), dict[str, Any]()

    def sound(self) -> list[Sample]:
        return [sample for sample in self._samples.values() if not self._error(sample)]

    def stats(self) -> ShardStats:
        failed = [Verdict.failed(each, error) for each in self._samples.values() if (error := self._error(each))]
        encoded, models = Counter(name for name, id in self._encoded if id), self._worker.models
        variants = frozenset(models.racer.chosen.items())
        return ShardStats([*self._rejected, *failed], encoded, self._seconds, self._input_metadata, {}, variants)

    def compute_from_pixels(self, parts: Sequence[Part]) -> None:
        """Decode each clip once for all of them, and once in any case if nobody has judged its content yet."""
        unread = [
            sample
            for sample in self._samples.values()
            if sample.clip and (sample.clip.measures is None or any(self._lacks(sample, part) for part in parts))
        ]
        waiting, batcher = list[DecodedSample](), self._worker.video_batcher
        for decoded in filter(self._accept, self._worker.clips.read(unread)):
            if waiting and (len(waiting) >= batcher.size or _shape(waiting[0]) != _shape(decoded)):
                self._compute_each(parts, waiting)
                waiting = []
            waiting.append(decoded)
        self._compute_each(parts, waiting)

    def compute_without_pixels(self, part: Part) -> None:
        """Captions go in order of length, so that batches need little padding."""
        samples, recent = self.sound(), self._worker.recent
        if part.needs != ("caption",):
            return self._compute(part, Batcher(1), self._lacking(part, [DecodedSample(each) for each in samples]))
        negative = self._recipe.negative_prompt
        if part.name == "text" and negative is not None and any(map(self._needs_negative, samples)):
            samples.insert(0, Sample("", "", negative))  # without an id, it is not counted
        samples.sort(key=lambda sample: (-len(sample.caption), sample.caption))
        lacking = self._lacking(part, [DecodedSample(each) for each in samples])
        for key in [key for key in lacking if key in recent]:
            self._cache.put(part, key, recent[key])
            del lacking[key]
        self._compute(part, self._worker.text_batcher, lacking)
        made = ((key, self._cache[key]) for key in lacking if key not in self.errors)
        recent.update((key, tensor) for key, tensor in made if tensor.nbytes <= recent.maxsize)

    def _error(self, sample: Sample) -> str | None:
        if not self.errors:
            return None
        keys = [sample.id, *self._recipe.keys(sample).values()]
        negative = self._recipe.negative_prompt
        if negative is not None and self._needs_negative(sample):
            keys.append(self._recipe.text_key(negative))
        return next((self.errors[key] for key in keys if key in self.errors), None)

    def _lacks(self, sample: Sample, part: Part) -> bool:
        return self._cache.get(part, self._recipe.keys(sample)[part.name]) is None

    def _lacking(self, part: Part, samples: Sequence[DecodedSample]) -> dict[str, DecodedSample]:
        """Key those that lack the part, so that equal ones are computed once."""
        return {self._recipe.keys(each.sample)[part.name]: each for each in samples if self._lacks(each.sample, part)}

    def _needs_negative(self, sample: Sample) -> bool:
        guided = (part for part in self._recipe.parts if NEGATIVE_TEXT in part.needs and sample.is_identified)
        return any(self._lacks(sample, part) for part in guided)

    def _accept(self, decoded: DecodedSample) -> bool:
        sample, rejection = decoded.sample, decoded.rejection
        self._input_metadata |= decoded.input_metadata
        self._samples[sample.id] = sample
        if self._is_validation:  # it is never filtered, and must not shrink unnoticed
            error, rejection = decoded.error or (rejection and rejection.detail), None
        else:
            error = decoded.error
            if (clip := sample.clip) and clip.measures:
                rejection = rejection or content_rejection(clip.measures, clip.window.frames, self._worker.filters)
        if error:
            self.errors[sample.id] = error
        elif rejection:
            self._rejected.append(Verdict.rejected(self._samples.pop(sample.id), rejection))
        return not error and not rejection

    def _input(self, part: Part, decoded: DecodedSample) -> PartInput:
        recipe = self._recipe
        keys, parts = recipe.keys(decoded.sample), {each.name: each for each in recipe.parts}

        def tensor_of(name: str) -> Tensor | None:
            if name == NEGATIVE_TEXT:
                return None if recipe.negative_prompt is None else self._cache[recipe.text_key(recipe.negative_prompt)]
            return self._cache.get(parts[name], keys[name]) if name in keys else None

        return part_input(part, recipe, decoded.sample, decoded.frames, tensor_of)

    def _compute_each(self, parts: Sequence[Part], clips: Sequence[DecodedSample]) -> None:
        for part in parts:
            self._compute(part, self._worker.video_batcher, self._lacking(part, clips))

    def _compute(self, part: Part, batcher: Batcher, lacking: Mapping[str, DecodedSample]) -> None:
        def of_batch(keys: Sequence[str]) -> list[Tensor]:
            return compute_part(part, [self._input(part, lacking[key]) for key in keys], self._worker.models)

        with timed(self._seconds, part.counted_as):
            for key, output in batcher.map(of_batch, list(lacking)):
                if isinstance(output, MemoryError):
                    self.errors[key] = f"The {part.name} part ran {output}."
                elif not self._cache.put(part, key, output):
                    self.errors[key] = f"The {part.name} part came out with NaN or infinity. Try a higher precision."
                self._worker.done.advance(part is self._dearest)
        self._encoded.update((part.counted_as, each.sample.id) for each in lacking.values())


def _shape(decoded: DecodedSample) -> tuple[int, ...] | None:
    return None if decoded.frames is None else decoded.frames.shape
