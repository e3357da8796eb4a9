"""Gets every part of a shard's samples onto the shelf, running a model only for those that are nowhere."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from fastvideo_core.parts.loaded_models import LoadedModels
from fastvideo_core.parts.part import ENCODER, PIXEL_PARTS, Part
from fastvideo_core.preprocess.jobs import ShardJob, ShardStats
from fastvideo_core.preprocess.worker.batches import Batcher
from fastvideo_core.preprocess.worker.clips import ClipReader, Decoded
from fastvideo_core.preprocess.worker.part_cache import PartCache, RecentParts
from fastvideo_core.process.stopwatch import timed
from fastvideo_core.rollout.teacher import Conditions
from fastvideo_core.samples.content import content_rejection
from fastvideo_core.samples.sample import Sample, Verdict
from fastvideo_core.store.layout import VALIDATION_SHARD

Item = TypeVar("Item")


@dataclass(frozen=True)
class WorkerState:
    """What a worker keeps from one shard to the next."""

    models: LoadedModels
    clips: ClipReader
    video_batcher: Batcher
    text_batcher: Batcher
    recent_texts: RecentParts


class Gathering:
    def __init__(self, job: ShardJob, tools: WorkerState, cache: PartCache) -> None:
        self._job, self._recipe, self._tools, self._cache = job, job.recipe, tools, cache
        self._samples = {sample.id: sample for sample in job.samples}
        self._rejected: dict[str, Verdict] = {}
        self._errors: dict[str, str] = {}  # by part key, or by sample id for a clip that could not be read
        self._encoded: set[tuple[str, str]] = set()
        self._stats = ShardStats()

    def run(self, *, rollouts: bool) -> tuple[list[Sample], ShardStats]:
        """The samples that have all their parts, and what became of the others."""
        for _ in range(self._recipe.settings.retries + 1):
            self._errors.clear()
            self._pixel_parts()
            self._texts()
            if rollouts and Part.ROLLOUT in self._recipe.parts:
                self._rollouts()
            if not self._errors:
                break
        stats = self._stats
        stats.left_out += self._rejected.values()
        stats.left_out += (
            Verdict.failed(each, error) for each in self._samples.values() if (error := self._error(each))
        )
        if self._job.name != VALIDATION_SHARD:
            stats.encoded.update(encoder for encoder, _ in self._encoded)
        return self._sound(), stats

    def _error(self, sample: Sample) -> str | None:
        if not self._errors:
            return None
        keys = [sample.id, *self._recipe.keys(sample).values()]
        if self._needs_rollout(sample) and (negative := self._recipe.negative_prompt) is not None:
            keys.append(self._recipe.text_key(negative))
        return next((self._errors[key] for key in keys if key in self._errors), None)

    def _sound(self) -> list[Sample]:
        return [sample for sample in self._samples.values() if not self._error(sample)]

    def _lacks(self, sample: Sample, part: Part) -> bool:
        return self._cache.get(part, self._recipe.keys(sample)[part]) is None

    def _needs_rollout(self, sample: Sample) -> bool:
        return Part.ROLLOUT in self._recipe.parts and sample.is_identified and self._lacks(sample, Part.ROLLOUT)

    def _make(
        self, part: Part, batcher: Batcher, make: Callable[[Sequence[Item]], Iterable[Tensor]], items: dict[str, Item]
    ) -> None:
        """Make and shelve the part of each item, which are given by key."""
        with timed(self._stats.seconds, ENCODER.get(part, "pixels")):
            for key, output in batcher.map(lambda keys: make([items[key] for key in keys]), list(items)):
                if isinstance(output, MemoryError):
                    self._errors[key] = f"The {part} part ran {output}."
                elif not self._cache.put(part, key, output):
                    self._errors[key] = f"The {part} part came out with NaN or infinity. Try a higher precision."

    def _pixel_parts(self) -> None:
        parts = [part for part in self._recipe.parts if part in PIXEL_PARTS]
        unread = [
            sample
            for sample in self._samples.values()
            if sample.clip and (sample.clip.measures is None or any(self._lacks(sample, part) for part in parts))
        ]
        waiting: list[Decoded] = []
        for decoded in self._tools.clips.read(unread):
            if self._accept(decoded):
                if waiting and (
                    len(waiting) >= self._tools.video_batcher.size or _shape(waiting[0]) != _shape(decoded)
                ):
                    self._encode(parts, waiting)
                    waiting = []
                waiting.append(decoded)
        self._encode(parts, waiting)

    def _accept(self, decoded: Decoded) -> bool:
        sample, rejection = decoded.sample, decoded.rejection
        self._stats.facts |= decoded.facts
        self._samples[sample.id] = sample
        if self._job.name == VALIDATION_SHARD:  # it is never filtered, and must not shrink unnoticed
            error, rejection = decoded.error or (rejection and rejection.detail), None
        else:
            error = decoded.error
            if sample.clip and sample.clip.measures:
                rejection = rejection or content_rejection(
                    sample.clip.measures, sample.clip.window.frames, self._recipe.settings
                )
        if error:
            self._errors[sample.id] = error
        elif rejection:
            self._rejected[sample.id] = Verdict.rejected(self._samples.pop(sample.id), rejection)
        return not error and not rejection

    def _encode(self, parts: Sequence[Part], clips: Sequence[Decoded]) -> None:
        def make(part: Part, batch: Sequence[Decoded]) -> Iterable[Tensor]:
            frames = torch.stack([each.frames for each in batch if each.frames is not None])
            return self._tools.models.from_pixels(part, [each.sample for each in batch], frames)

        for part in parts:
            lacking = {self._recipe.keys(each.sample)[part]: each for each in clips if self._lacks(each.sample, part)}
            self._make(part, self._tools.video_batcher, partial(make, part), lacking)
            self._encoded.update((ENCODER[part], each.sample.id) for each in lacking.values() if part in ENCODER)

    def _texts(self) -> None:
        """Equal captions are encoded once, and in order of length, so that batches need little padding."""
        samples = self._sound()
        captions = {sample.caption for sample in samples}
        wanted = set(captions)
        if self._recipe.negative_prompt is not None and any(map(self._needs_rollout, samples)):
            wanted.add(self._recipe.negative_prompt)
        keyed = {self._recipe.text_key(text): text for text in sorted(wanted, key=lambda text: (-len(text), text))}
        lacking, recent = {}, self._tools.recent_texts
        for key, text in keyed.items():
            if self._cache.get(Part.TEXT, key) is None:
                if (tensor := recent.get(key)) is None:
                    lacking[key] = text
                else:
                    self._cache.put(Part.TEXT, key, tensor)
        self._make(Part.TEXT, self._tools.text_batcher, self._tools.models.texts, lacking)
        for key in lacking.keys() - self._errors.keys():
            recent.put(key, self._cache[key])
        self._encoded.update(("text", key) for key, text in lacking.items() if text in captions)

    def _rollouts(self) -> None:
        def make(batch: Sequence[Sample]) -> list[Tensor]:
            (sample,) = batch
            recipe, cache, keys = self._recipe, self._cache, self._recipe.keys(sample)
            conditions = Conditions(
                text=cache[keys[Part.TEXT]],
                negative_text=None
                if recipe.negative_prompt is None
                else cache[recipe.text_key(recipe.negative_prompt)],
                first_frame=cache[keys[Part.CONDITION]] if Part.CONDITION in keys else None,
                image_features=cache[keys[Part.CLIP]] if Part.CLIP in keys else None,
            )
            return [self._tools.models.rollout(sample, conditions)]

        lacking = {self._recipe.keys(each)[Part.ROLLOUT]: each for each in self._sound() if self._needs_rollout(each)}
        self._make(Part.ROLLOUT, Batcher(1), make, lacking)
        self._encoded.update(("rollout", key) for key in lacking)


def _shape(decoded: Decoded) -> torch.Size | None:
    return None if decoded.frames is None else decoded.frames.shape
