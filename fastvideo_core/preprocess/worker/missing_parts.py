"""Gets every part of a shard's samples on a worker. A part is one tensor of a row, such as its latents.

A part is looked up in `PartCache` by its content key first. A model runs only for the parts that are stored nowhere.
"""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor

from fastvideo_core.dataset import paths
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.sample import InputSample, Verdict
from fastvideo_core.inputs.samples.settings import content_rejection
from fastvideo_core.models.checked_vae import load_vae
from fastvideo_core.models.devices import default_device, is_out_of_memory
from fastvideo_core.models.encoders import AudioCodec, ImageEncoder, TextEncoder, Vae
from fastvideo_core.models.precision_check import Fp16Findings
from fastvideo_core.models.racing import Racer
from fastvideo_core.preprocess.jobs import ShardJob, ShardStats
from fastvideo_core.preprocess.parts.builtin import AUDIO_TEXT_EMBEDDING, TEXT
from fastvideo_core.preprocess.parts.recipe import NEGATIVE_TEXT, PAIRED_NEEDS, SOUND, Part, PartInput, Recipe
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.worker.clips import ClipReader, DecodedSample
from fastvideo_core.preprocess.worker.part_cache import PartCache
from fastvideo_core.process.meter import timed

if TYPE_CHECKING:
    from fastvideo_core.sampling.teacher import Teacher

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Output = TypeVar("Output")

_RECENT_TEXT_BYTES = 256 << 20


class LoadedModels:
    """The encoders and the teacher of one worker, as parts use them. Each model is loaded when it is first used."""

    def __init__(self, recipe: Recipe, samples: int = 0) -> None:
        """`samples` is the worker's expected load, which decides whether benchmarking kernels is worth its time."""
        self._recipe = recipe
        self._model = recipe.model
        self._samples = samples
        self.device = default_device()
        self.racer = Racer(recipe.settings.variants, recipe.settings.cache, self.device)
        self.fp16_findings = Fp16Findings()

    @cached_property
    def text_encoder(self) -> TextEncoder:
        return self._model.family.text_encoder(self._model, self._recipe.precision("text"), self.device)

    @cached_property
    def image_encoder(self) -> ImageEncoder:
        family = self._model.family
        load = family.image_encoder if self._recipe.uses_original_preprocessing else family.stock_image_encoder
        return load(self._model, self._recipe.precision("clip"), self.device)

    @cached_property
    def vae(self) -> Vae:
        precision = self._recipe.precision("vae")
        cache = self._recipe.settings.cache
        return load_vae(self._model, precision, self.device, cache, self.racer, self._samples, self.fp16_findings)

    @cached_property
    def decoder(self) -> Vae:
        """The VAE for decoding a few rows. On CUDA, `vae` would race its decoder as if for all the worker's samples."""
        if self.device.type != "cuda":
            return self.vae
        return load_vae(self._model, self._recipe.precision("vae"), self.device, self._recipe.settings.cache)

    @cached_property
    def audio_codec(self) -> AudioCodec:
        return self._model.family.audio_codec(self._model, self.device)

    @cached_property
    def teacher(self) -> "Teacher":
        from fastvideo_core.sampling.teacher import Teacher  # diffusers' solvers import much of scipy

        calls = self._samples * self._recipe.schedule.steps
        geometry = self._recipe.geometry
        framing = self._recipe.framing
        tokens = geometry.tokens(geometry.latent_shape(framing.frames, framing.height, framing.width))
        return Teacher(self._model, self._recipe.precision("rollout"), self.racer, calls, tokens=tokens)


def part_input(
    part: Part, recipe: Recipe, sample: InputSample, frames: Tensor | None, get_part: Callable[[str], Tensor | None]
) -> PartInput:
    """Collect what a part needs. `get_part` returns another part of the sample, or None if the recipe has none."""
    from_sample = {"caption": sample.caption, "frames": frames, "first_frame": None if frames is None else frames[0]}
    needed = {need: from_sample[need] if need in from_sample else get_part(need) for need in part.needs}
    # A part without an `encoder` may be a user's. It gets copies, lest it change the rows' tensors in place.
    return PartInput(needed if part.encoder else copy.deepcopy(needed), sample, recipe)


@torch.no_grad()
def compute_part(part: Part, batch: Sequence[PartInput], models: LoadedModels) -> list[Tensor]:
    tensors = list(part.compute(batch, models))
    if len(tensors) != len(batch) or not all(isinstance(tensor, Tensor) and tensor.numel() for tensor in tensors):
        raise RequestError(f"The part '{part.name}' must return one tensor for each sample of its batch, none empty.")
    return [tensor.cpu() for tensor in tensors]


@dataclass
class Batcher:
    """Runs a function in batches. It halves the size when memory runs out, and keeps that size for later shards."""

    size: int

    def map(
        self, function: Callable[[Sequence[Item]], Iterable[Output]], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Output | MemoryError]]:
        """Yield each item with its output, or with an error if it does not fit even alone."""
        start = 0
        while start < len(items):
            batch = items[start : start + self.size]
            outputs: list[Output | MemoryError] | None = None
            try:
                outputs = list(function(batch))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if outputs is None:  # handled here, since within `except` the traceback still holds the activations
                torch.cuda.empty_cache()
                if len(batch) > 1:
                    self.size = len(batch) // 2
                    log.warning("Out of memory; the batch size is now %d.", self.size)
                    continue
                outputs = [MemoryError("out of memory even alone; use a smaller size or a lower precision")]
            yield from zip(batch, outputs, strict=True)
            start += len(batch)


class WorkerState:
    """What a worker keeps from one shard to the next."""

    def __init__(self, settings: DatasetSettings, recipe: Recipe, clips: ClipReader, samples: int) -> None:
        self.settings = settings
        self.models = LoadedModels(recipe, samples)
        self.clips = clips
        self.video_batcher = Batcher(settings.preprocess_video_batch_size)
        self.text_batcher = Batcher(settings.text_batch_size)
        # Recent parts that need only a caption, by key. Captions recur across shards.
        self.recent: LRUCache[str, Tensor] = LRUCache(_RECENT_TEXT_BYTES, lambda tensor: tensor.nbytes)
        self.samples_done = 0  # samples whose costliest part is computed


def compute_missing_parts(job: ShardJob, worker: WorkerState, cache: PartCache, *, rollouts: bool) -> ShardJob:
    """Compute the missing parts. Return the job with only its usable samples; its stats account for the others.

    If `rollouts` is False, a later pass computes the rollout, and any part that follows it in the recipe. A part that
    needs pixels is always computed now, so that no clip is decoded twice.
    """
    parts = job.recipe.parts
    current_parts = parts if rollouts else tuple(takewhile(lambda part: part.name != "rollout", parts))
    shard = _ShardEncoder(job, worker, cache, max(current_parts, key=lambda part: part.cost))
    for _ in range(worker.settings.retries + 1):
        shard.errors.clear()
        shard.compute_from_pixels([part for part in parts if part.needs_pixels])
        shard.compute_captions_with_sound()
        for part in current_parts:
            if not part.needs_pixels:
                shard.compute_without_pixels(part)
        if not shard.errors:
            break
    return replace(job, samples=shard.usable_samples(), stats=ShardStats.total(job.stats, shard.stats()))


def stored_inputs(part: Part, job: ShardJob, worker: WorkerState, cache: PartCache) -> list[PartInput]:
    """Collect the inputs of a part of the rollout pass, for each of the job's usable samples."""
    job = compute_missing_parts(job, worker, cache, rollouts=False)
    shard = _ShardEncoder(job, worker, cache, part)
    negative = job.recipe.negative_prompt
    if negative is not None:  # it was not looked up if a killed run has staged these samples' rollouts
        shard.compute_captions(TEXT, [InputSample("", "", negative)])
    return [shard.input_of(part, DecodedSample(sample)) for sample in job.samples]


class _ShardEncoder:
    """Computes the missing parts of one job's samples, and tracks which samples fail or are rejected."""

    def __init__(self, job: ShardJob, worker: WorkerState, cache: PartCache, costliest_part: Part) -> None:
        self._recipe = job.recipe
        self._worker = worker
        self._cache = cache
        self._costliest_part = costliest_part  # progress counts a sample when this part is computed
        self._is_validation = job.name == paths.VALIDATION_SHARD
        self._samples = {sample.id: sample for sample in job.samples}
        self._rejected: list[Verdict] = []
        self.errors: dict[str, str] = {}  # by part key, or by sample id for a clip that could not be read
        self._encoded: set[tuple[str, str]] = set()  # (encoder, sample id)
        self._seconds: dict[str, float] = {}
        self._input_metadata: dict[str, Any] = {}
        self._earlier_overflows = worker.models.fp16_findings.overflows

    def usable_samples(self) -> list[InputSample]:
        return [sample for sample in self._samples.values() if not self._error(sample)]

    def stats(self) -> ShardStats:
        errors = ((sample, self._error(sample)) for sample in self._samples.values())
        return ShardStats(
            left_out=self._rejected + [Verdict.failed(sample, error) for sample, error in errors if error],
            encoded=Counter(encoder for encoder, sample_id in self._encoded if sample_id),
            seconds=self._seconds,
            input_metadata=self._input_metadata,
            variants=frozenset(self._worker.models.racer.chosen.items()),
            vae_checks=frozenset(self._worker.models.fp16_findings.checks),
            vae_overflows=self._worker.models.fp16_findings.overflows - self._earlier_overflows,
        )

    def compute_from_pixels(self, parts: Sequence[Part]) -> None:
        """Decode each clip once for all these parts. Of its frames, sound, mask and control, read only those needed."""
        needs = {id: self._needs(sample, parts) for id, sample in self._samples.items()}
        to_decode = [sample for id, sample in self._samples.items() if needs[id]]
        waiting = list[DecodedSample]()
        batcher = self._worker.video_batcher
        for decoded in filter(self._accept, self._worker.clips.read(to_decode, needs)):
            if waiting and (len(waiting) >= batcher.size or _shape(waiting[0]) != _shape(decoded)):
                self._compute_parts(parts, waiting)
                waiting = []
            waiting.append(decoded)
        self._compute_parts(parts, waiting)

    def _needs(self, sample: InputSample, parts: Sequence[Part]) -> set[str]:
        """Return what the sample's missing parts are made from. The filters need frames that were never measured."""
        if sample.clip is None:
            return set()
        missing = (part for part in parts if not sample.is_hashed or self._is_missing(sample, part))
        needs = {need for part in missing for need in part.needs_of(sample)}
        return needs if sample.clip.measures else needs | {"frames"}

    def compute_captions_with_sound(self) -> None:
        """Compute both embeddings of a caption in turn, so that one pass of the text encoder serves both."""
        for sample in self.usable_samples():
            if sample.has_sound:
                self.compute_captions(TEXT, [sample])
                self.compute_captions(AUDIO_TEXT_EMBEDDING, [sample])

    def compute_without_pixels(self, part: Part) -> None:
        """Compute one part for all samples."""
        samples = self.usable_samples()
        if part.needs != ("caption",):
            return self._compute(part, Batcher(1), self._missing_by_key(part, map(DecodedSample, samples)))
        negative = self._recipe.negative_prompt
        if part.name == "text" and negative is not None and any(map(self._needs_negative, samples)):
            samples.insert(0, InputSample("", "", negative))  # a stand-in with no id, which `stats` does not count
        self.compute_captions(part, samples)

    def compute_captions(self, part: Part, samples: Iterable[InputSample]) -> None:
        """Compute a part that needs only a caption. Captions go in order of length, so batches need little padding."""
        recent = self._worker.recent
        samples = sorted(samples, key=lambda sample: (-len(sample.caption), sample.caption))
        missing = self._missing_by_key(part, map(DecodedSample, samples))
        for key in [key for key in missing if key in recent]:
            self._cache.put(part, key, recent[key])
            del missing[key]
        self._compute(part, self._worker.text_batcher, missing)
        for key in missing:
            if key not in self.errors and self._cache[key].nbytes <= recent.maxsize:
                recent[key] = self._cache[key]

    def _error(self, sample: InputSample) -> str | None:
        """Return the error of the sample's clip, of one of its parts, or of the negative prompt that it needs."""
        if not self.errors:
            return None
        keys = [sample.id, *self._recipe.keys(sample).values()]
        negative = self._recipe.negative_prompt
        if negative is not None and self._needs_negative(sample):
            keys.append(self._recipe.text_key(negative))
        return next((self.errors[key] for key in keys if key in self.errors), None)

    def _is_missing(self, sample: InputSample, part: Part) -> bool:
        return part.applies_to(sample) and self._cache.get(part, self._recipe.keys(sample)[part.name]) is None

    def _missing_by_key(self, part: Part, inputs: Iterable[DecodedSample]) -> dict[str, DecodedSample]:
        """Index the samples that lack the part by its content key, so that equal parts are computed once."""
        missing = (decoded for decoded in inputs if self._is_missing(decoded.sample, part))
        return {self._recipe.keys(decoded.sample)[part.name]: decoded for decoded in missing}

    def _needs_negative(self, sample: InputSample) -> bool:
        """Say whether the sample still lacks a part that is computed from the negative prompt's embedding."""
        guided = (part for part in self._recipe.parts if NEGATIVE_TEXT in part.needs and sample.is_hashed)
        return any(self._is_missing(sample, part) for part in guided)

    def _accept(self, decoded: DecodedSample) -> bool:
        """Record what decoding found out about a sample, and say whether the sample is still usable."""
        sample = decoded.sample
        self._input_metadata |= decoded.input_metadata
        self._samples[sample.id] = sample
        rejection = decoded.rejection
        if not rejection and not self._is_validation and sample.clip and sample.clip.measures:
            rejection = content_rejection(sample.clip.measures, sample.clip.window.frames, self._worker.settings)
        if decoded.error:
            self.errors[sample.id] = decoded.error
        elif rejection and self._is_validation:  # fail it, so that the validation set does not shrink unnoticed
            self.errors[sample.id] = rejection.detail
        elif rejection:
            self._rejected.append(Verdict.rejected(self._samples.pop(sample.id), rejection))
        return not decoded.error and not rejection

    def input_of(self, part: Part, decoded: DecodedSample) -> PartInput:
        recipe = self._recipe
        keys = recipe.keys(decoded.sample)
        parts = {other.name: other for other in recipe.parts}

        def get_part(name: str) -> Tensor | None:
            if name in PAIRED_NEEDS:
                return decoded.paired.get(PAIRED_NEEDS[name])
            if name == SOUND:
                return decoded.sound
            if name == NEGATIVE_TEXT:
                return None if recipe.negative_prompt is None else self._cache[recipe.text_key(recipe.negative_prompt)]
            return self._cache.get(parts[name], keys[name]) if name in keys else None

        return part_input(part, recipe, decoded.sample, decoded.frames, get_part)

    def _compute_parts(self, parts: Sequence[Part], clips: Sequence[DecodedSample]) -> None:
        for part in parts:
            self._compute(part, self._worker.video_batcher, self._missing_by_key(part, clips))

    def _compute(self, part: Part, batcher: Batcher, missing: Mapping[str, DecodedSample]) -> None:
        def compute_batch(keys: Sequence[str]) -> list[Tensor]:
            return compute_part(part, [self.input_of(part, missing[key]) for key in keys], self._worker.models)

        with timed(self._seconds, part.counted_as):
            for key, output in batcher.map(compute_batch, list(missing)):
                if isinstance(output, MemoryError):
                    self.errors[key] = f"The {part.name} part ran {output}."
                elif not self._cache.put(part, key, output):
                    self.errors[key] = f"The {part.name} part came out with NaN or infinity. Try a higher precision."
                if part is self._costliest_part:
                    self._worker.samples_done += 1
        self._encoded.update((part.counted_as, decoded.sample.id) for decoded in missing.values())


def _shape(decoded: DecodedSample) -> tuple[int, ...] | None:
    return None if decoded.frames is None else decoded.frames.shape
