"""What `plan` and `preprocess` say of their work. These are also their `--json`."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from fastvideo_core.dataset import paths
from fastvideo_core.downsample import fairly, shortened
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.inputs.samples.sample import Sample, Verdict

FILES_NAMED = 300
_ENCODERS = ("vae", "text", "clip", "rollout")


class _Samples(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True)

    inputs: int
    rejected: int
    failed: int
    rejections: dict[str, int]  # by reason
    examples: dict[str, str]  # one for each reason
    left_out: dict[str, list[dict[str, str]]]  # by reason, the `file_name` and `detail` of a few hundred in all
    validation_rows: int
    unused: dict[str, int]  # what the input holds beside its samples, by kind


class ScreeningSummary(_Samples):
    """What the input holds, as far as its files' headers tell."""

    kept: int
    provisional: int  # kept, and not yet decoded
    buckets: dict[str, int]


class PlanSummary(ScreeningSummary):
    """What preprocessing would do."""

    row_schema: str = Field(serialization_alias="schema")
    reused: int
    to_write: int
    removed: int
    to_encode: dict[str, int]
    shards_to_write: int
    disk_bytes: int
    scratch_bytes: int
    free_bytes: int | None
    unused_files: dict[str, list[str]]
    corrected: dict[str, int]  # the stored rows that an earlier release misread, by why
    warnings: list[str]
    hours: float | None = Field(None, exclude_if=lambda hours: hours is None)  # with a calibration
    hours_on: str | None = Field(None, exclude_if=lambda device: device is None)


class BuildSummary(_Samples):
    """What preprocessing did. In samples, inputs = written + reused + rejected + failed."""

    written: int
    reused: int
    encoded: dict[str, int]  # the samples that went through each model
    rows: int
    removed: int
    truncated_captions: int
    shards: int
    failed_shards: dict[str, str]  # each with its error
    checked_shards: dict[str, str]  # those that a rerun named: "sound", or what was wrong
    merged_shards: int
    model_seconds: dict[str, float]
    actor_seconds: dict[str, float]
    vae_convolutions: list[str]
    variants: list[str]
    output_dir: str
    version: int
    verdicts: str | None  # the file that lists every sample without a row
    warnings: list[str]

    def of_a_repeat(self, warnings: list[str]) -> Self:
        """Return what a run would say that found nothing changed since this one."""
        nothing = {"written": 0, "removed": 0, "merged_shards": 0, "encoded": dict.fromkeys(self.encoded, 0)}
        empty: dict[str, Any] = {"checked_shards": {}, "model_seconds": {}, "actor_seconds": {}}
        empty |= {"vae_convolutions": [], "variants": []}
        return self.model_copy(update=nothing | empty | {"reused": self.rows, "warnings": warnings})

    def checked(self, max_failed: int) -> Self:
        """Return it, or raise if the run counts as failed."""
        if self.failed > max_failed or paths.VALIDATION_SHARD in self.failed_shards:
            what = f"{self.failed} samples failed" if self.failed else "The validation shard failed"
            cause = self.examples.get("failed") or self.failed_shards[paths.VALIDATION_SHARD]
            remedy = f"To try again: fvflow rerun {shlex.quote(self.output_dir)}"
            raise WorkError(f"{what} ({cause}). Everything else is saved. {remedy}", self.model_dump())
        if not self.rows:
            example = next(iter(self.examples.values()))
            raise RequestError(
                f"Nothing in the input turned out to be usable. For example, {example}", self.model_dump()
            )
        return self


def summarise_left_out(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """Count the verdicts, and name some files for each reason."""
    reasons = Counter(verdict.reason for verdict in verdicts)
    failed = reasons.pop("failed", 0)
    examples = {verdict.reason: verdict for verdict in reversed(verdicts)}
    return {
        "rejected": reasons.total(),
        "failed": failed,
        "rejections": dict(reasons.most_common()),
        "examples": {reason: f"{each.file_name}: {each.detail}" for reason, each in examples.items()},
        "left_out": {
            reason: [{"file_name": each.file_name, "detail": shortened(each.detail)} for each in some]
            for reason, some in fairly(verdicts, lambda verdict: verdict.reason, FILES_NAMED).items()
        },
    }


def count_buckets(samples: Iterable[Sample]) -> dict[str, int]:
    windows = (sample.clip.window for sample in samples if sample.clip)
    return dict(Counter(f"{each.width}x{each.height}x{each.frames}" for each in windows).most_common())


def by_encoder(counts: Mapping[str, int], extra_parts: Iterable[str]) -> dict[str, int]:
    """Give a count for each of the model's encoders and each of the user's parts, 0 included."""
    return {name: counts.get(name, 0) for name in (*_ENCODERS, *extra_parts)}
