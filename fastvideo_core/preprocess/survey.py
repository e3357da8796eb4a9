"""Everything that is decided without weights or workers. `plan` stops here; `preprocess` goes on from here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.model import Model
from fastvideo_core.parts.part import ENCODERS, Part
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.reindexing import reindexed
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.rollout.schedule import Schedule
from fastvideo_core.samples.file_info import FileInfoCache
from fastvideo_core.samples.sample import Sample, Verdict
from fastvideo_core.samples.screening import OnFile, screen
from fastvideo_core.samples.validation_set import validation_samples
from fastvideo_core.samples.windows import Framing
from fastvideo_core.sources.entry import Entry
from fastvideo_core.sources.validation_file import read_validation_file
from fastvideo_core.store.manifest import Manifest, surviving_manifest
from fastvideo_core.store.snapshot import Snapshot
from fastvideo_core.store.writer import check_writable


def check_settings(settings: DatasetSettings, model: Model) -> Framing:
    """Refuse settings that do not suit the model or each other."""
    if settings.preprocess_task == "ode_trajectory":
        Schedule.from_settings(settings)
    return Framing(settings, model.geometry, settings.seed)


class Survey:
    """Reads the input's headers and the output's manifest. Writes only to the user's cache."""

    def __init__(
        self, settings: DatasetSettings, model: Model, entries: Sequence[Entry], on_file: OnFile = lambda _: None
    ) -> None:
        framing = check_settings(settings, model)
        self.storage = Storage(settings.output_dir)
        self.stored = Snapshot(self.storage, surviving_manifest(self.storage))
        self.facts = FileInfoCache(
            settings.cache,
            self.stored.facts,
            decode_timeout=settings.decode_timeout,
            retries=settings.retries,
            lost=not self.stored.knows_its_inputs,
        )
        self.screening = screen(entries, settings, framing, self.facts, on_file)
        self.recipe = Recipe.for_task(settings, model, framing, has_clips=self.screening.has_clips)
        guards.check_blocks(self.recipe, self.screening)
        self.validation: list[Sample] = []
        if settings.validation_dataset_file:
            rows = read_validation_file(settings.validation_dataset_file, settings.cache, settings.charset)
            i2v = Part.CONDITION in self.recipe.parts
            self.validation = validation_samples(
                rows, settings.negative_prompt, framing, model.geometry, self.facts, i2v=i2v
            )

    def catch_up(self, manifest: Manifest) -> None:
        """Read the dataset again if it changed between this survey and taking the lease."""
        if manifest.version != self.stored.manifest.version:
            self.stored = Snapshot(self.storage, manifest)

    def plan(self, recipe: Recipe) -> Plan:
        """A dataset keeps the automatic precisions and defaults of its first build, wherever it is updated."""
        stored = copy(self.stored)
        if stored.request:
            recipe = recipe.continuing(stored.request.recipe)
        if any(each.unindexed for each in stored.committed):
            samples = {sample.id: sample for sample in (*self.screening.samples, *self.validation)}
            stored.committed = [reindexed(each, recipe, samples, stored.committed_facts) for each in stored.committed]
        return Plan(recipe, self.screening.samples, self.validation, stored)

    def summary(self) -> dict[str, Any]:
        samples, left_out = self.screening.samples, self.screening.left_out
        return {
            "inputs": self.screening.inputs,
            "kept": len(samples),
            "provisional": sum(map(_is_provisional, samples)),
            **summarise_left_out(left_out),
            "buckets": count_buckets(samples),
            "validation_rows": len(self.validation),
        }

    def forecast(self) -> dict[str, Any]:
        """What `preprocess` would do. Weights are hashed only if there are stored rows to compare them with."""
        plan = self.plan(self.recipe.identified() if self.stored.shards else self.recipe)
        objections = [guards.loss_objection(plan), guards.disk_objection(plan)]
        try:
            check_writable(self.storage)
        except RequestError as error:
            objections.append(str(error))
        refusals = [f"preprocess would refuse: {objection}" for objection in objections if objection]
        return self.summary() | {
            "schema": self.recipe.schema.name,
            "reused": plan.reused,
            "to_write": len(self.screening.samples) - plan.reused,
            "removed": plan.removed,
            "to_encode": {encoder: plan.to_encode[encoder] for encoder in ENCODERS},
            "shards_to_write": len(plan.jobs),
            "disk_bytes": guards.disk_needed(plan),
            "scratch_bytes": max(map(guards.scratch_needed, plan.jobs), default=0),
            "free_bytes": guards.free_bytes(self.storage.root),
            "warnings": list(filter(None, [*refusals, guards.task_warning(self.recipe), guards.trust_warning(plan)])),
        }

    def verdict_lines(self) -> Iterator[dict[str, Any]]:
        for sample in self.screening.samples:
            window = sample.clip and sample.clip.window
            detail = ""
            if window:
                length = f"{window.frames} frames" if window.frames > 1 else "One frame"
                detail = f"{length} of {window.width}x{window.height} from {window.start / window.fps:.2f} s."
            yield _line(sample, "keep", "ok", detail, provisional=_is_provisional(sample))
        for each in self.screening.left_out:
            # A failure is no verdict on the sample, which `preprocess` will try again.
            failed = each.verdict == "failed"
            yield _line(each, "keep" if failed else "reject", each.reason, each.detail, provisional=failed)


def count_buckets(samples: Iterable[Sample]) -> dict[str, int]:
    windows = (sample.clip.window for sample in samples if sample.clip)
    return dict(Counter(f"{each.width}x{each.height}x{each.frames}" for each in windows).most_common())


def _is_provisional(sample: Sample) -> bool:
    return sample.clip is not None and sample.clip.measures is None


def _line(subject: Sample | Verdict, verdict: str, reason: str, detail: str, *, provisional: bool) -> dict[str, Any]:
    about = {"id": subject.id, "file_name": subject.file_name, "caption": subject.caption}
    return about | {"verdict": verdict, "reason": reason, "detail": detail, "provisional": provisional}


def summarise_left_out(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Counts, and one example for each reason."""
    reasons = Counter(verdict.reason for verdict in verdicts)
    failed = reasons.pop("failed", 0)
    examples = {verdict.reason: verdict for verdict in reversed(verdicts)}
    return {
        "rejected": reasons.total(),
        "failed": failed,
        "rejections": dict(reasons.most_common()),
        "examples": {reason: f"{each.file_name}: {each.detail}" for reason, each in examples.items()},
    }
