"""The summaries that `fvflow plan` and `fvflow preprocess` print. Their fields are the commands' `--json` output."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from pydantic import Field

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import last_verification, mark_missing_or_resized
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.downsample import first_of_each_kind, shorten
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.sample import InputSample, Verdict
from fastvideo_core.models.precision_check import PrecisionCheck
from fastvideo_core.sampling.solver_choice import SolverSummary
from fastvideo_core.summary import (
    Block,
    Bullet,
    DataTable,
    Heading,
    Panel,
    RerunAdvice,
    Summary,
    format_bytes,
    format_count,
    format_counts,
    format_duration,
)

MAX_FILES_LISTED = 300
_MAX_FILES_PER_LINE = 20
_ENCODERS = ("vae", "text", "clip", "rollout")


class _SampleCounts(Summary, serialize_by_alias=True):
    """The fields that all these summaries share: how many samples there are, and why some have no row."""

    inputs: int
    rejected: int
    failed: int
    rejections: dict[str, int]  # by reason
    examples: dict[str, str]  # one for each reason
    left_out: dict[str, list[dict[str, str]]]  # by reason, the `file_name` and `detail` of the first samples
    validation_rows: int
    unused: dict[str, int]  # what the input holds beside its samples, by kind
    warnings: list[str]

    @property
    def _left_out_counts(self) -> dict[str, int]:
        return self.rejections | ({"failed": self.failed} if self.failed else {})

    def _describe_left_out(self) -> Iterator[Block]:
        for reason, count in self._left_out_counts.items():
            yield Bullet(f"{reason}: {count:,}, such as {self.examples[reason]}")
            others = [file["file_name"] for file in self.left_out[reason][1:_MAX_FILES_PER_LINE]]
            if others:
                unnamed = count - 1 - len(others)
                rest = f", and {unnamed:,} more" if unnamed else ""
                yield Bullet(f"  also {', '.join(others)}{rest}")

    def _left_out_panels(self, full_list: str) -> Iterator[Panel]:
        """Yield the tables of samples without a row. `full_list` is a sentence that says where all are listed."""
        if self.rejections:
            rows = [(reason, count, self.examples[reason]) for reason, count in self.rejections.items()]
            table = DataTable.of(("reason", "samples", "example"), rows)
            yield Panel("rejections", f"{self.rejected:,} of {self.inputs:,} samples were rejected.", table)
        blocks: list[Block] = []
        for reason, files in self.left_out.items():
            count = self._left_out_counts[reason]
            blocks.append(Heading(f"{reason}: {count:,}"))
            blocks += [Bullet(f"{file['file_name']}: {file['detail']}") for file in files]
            if count > len(files):
                blocks.append(Bullet(f"and {count - len(files):,} more"))
        if blocks:
            yield Panel("left out", f"The files without a row, by reason. {full_list}", [full_list, *blocks])


class ScreeningSummary(_SampleCounts):
    """What the input holds, as far as its files' headers tell."""

    kept: int
    provisional: int  # kept, and not yet decoded
    buckets: dict[str, int]

    def describe(self) -> Iterator[Block]:
        yield f"{format_count(self.inputs, 'sample')}: {self.kept:,} kept, {self.rejected:,} rejected."
        yield from self._describe_left_out()
        if self.provisional:
            yield f"Only the headers of {format_count(self.provisional, 'sample')} were read. Decoding may reject more."
        if self.buckets:
            yield f"Buckets (width x height x frames): {format_counts(self.buckets)}"

    def panels(self) -> Iterator[Panel]:
        return self._left_out_panels("To list them all, run fvflow plan with --verdicts FILE.")


class PlanSummary(ScreeningSummary):
    """What preprocessing would do."""

    row_schema: str = Field(serialization_alias="schema")
    reused: int
    to_write: int
    removed: int
    to_encode: dict[str, int]
    rollout_solver: SolverSummary | None = Field(None, exclude_if=lambda solver: solver is None)
    shards_to_write: int
    disk_bytes: int
    scratch_bytes: int
    free_bytes: int | None
    unused_files: dict[str, list[str]]
    corrected: dict[str, int]  # counts of stored rows whose input was misread when they were stored, by correction
    hours: float | None = Field(None, exclude_if=lambda hours: hours is None)  # known only after a calibration
    hours_on: str | None = Field(None, exclude_if=lambda device: device is None)

    def describe(self) -> Iterator[Block]:
        yield from super().describe()
        yield f"Rows: {self.reused:,} reused, {self.to_write:,} to write, {self.removed:,} to remove."
        yield f"To encode: {_format_encodings(self.to_encode)}"
        if self.rollout_solver:
            yield self.rollout_solver.sentences
        free = "" if self.free_bytes is None else f", with {format_bytes(self.free_bytes)} free"
        yield f"Space needed: about {format_bytes(self.disk_bytes)}{free}."
        if self.hours is not None:
            yield f"Time in the models: about {format_duration(3600 * self.hours)} for one worker ({self.hours_on})."


class BuildSummary(_SampleCounts):
    """What preprocessing did. In samples, inputs = written + reused + rejected + failed."""

    written: int
    reused: int
    encoded: dict[str, int]  # the samples that went through each model
    rows: int
    removed: int
    truncated_captions: int
    shards: int
    failed_shards: dict[str, str]  # the error of each
    checked_shards: dict[str, str]  # the shards that a rerun named: "sound", or what was wrong
    merged_shards: int
    model_seconds: dict[str, float]
    actor_seconds: dict[str, float]
    vae_convolutions: list[str]
    variants: list[str]
    rollout_solver: SolverSummary | None = Field(None, exclude_if=lambda solver: solver is None)
    vae_checks: list[PrecisionCheck] = []  # of fp16, on CUDA
    vae_overflows: int = 0  # batches that overflowed in fp16, and were encoded again in fp32
    output_dir: str
    version: int
    verdicts: str | None  # the file that lists every sample without a row

    @property
    def _outcomes(self) -> str:
        return f"{self.written:,} written, {self.reused:,} reused, {self.rejected:,} rejected, {self.failed:,} failed"

    def describe(self) -> Iterator[Block]:
        yield f"{format_count(self.inputs, 'sample')}: {self._outcomes}."
        yield from self._describe_left_out()
        for name, finding in self.checked_shards.items():
            yield Bullet(f"{name} is sound." if finding == "sound" else f"{name} had to be redone: {finding}")
        if self.merged_shards:
            yield f"Merged {self.merged_shards:,} small shards."
        yield f"Encoded: {_format_encodings(self.encoded)}"
        if self.rollout_solver:
            yield self.rollout_solver.sentences
        # Workers that start together each measure on their own first clip. Show one check for each outcome.
        for check in {(check.work, check.passed): check for check in self.vae_checks}.values():
            yield Bullet(f"VAE: {check}")
        if self.vae_overflows:
            yield Bullet(f"VAE: {format_count(self.vae_overflows, 'result')} overflowed in fp16, and got fp32 instead")
        sizes = [format_count(self.rows, "row")]
        if self.removed:
            sizes.append(f"{self.removed:,} removed")
        if self.validation_rows:
            sizes.append(f"{self.validation_rows:,} validation rows")
        yield f"Dataset: {self.output_dir} ({', '.join(sizes)})"
        if self.verdicts:
            yield f"Every sample that was left out: {self.verdicts}"

    def panels(self) -> Iterator[Panel]:
        storage = Storage(self.output_dir)
        manifest = mark_missing_or_resized(storage, read_manifest(storage))
        shards = sorted(manifest.shards, key=lambda shard: shard.state == "done")
        done = sum(shard.state == "done" for shard in shards)
        verified = last_verification(storage, manifest).verification_sentence
        rows = [(shard.name, shard.state, shard.rows, shard.failed, shard.error) for shard in shards]
        description = f"{done:,} of {len(shards):,} shards are done. Samples: {self._outcomes}. {verified}"
        yield Panel("shards", description, DataTable.of(("shard", "state", "rows", "failed", "error"), rows))
        if self.checked_shards:
            yield self._named_shards_panel()
        yield from self._left_out_panels(f"All are in {self.verdicts}." if self.verdicts else "")

    def _named_shards_panel(self) -> Panel:
        rows = []
        for name, finding in self.checked_shards.items():
            outcome = "left alone" if finding == "sound" else "rebuilt"
            rows.append((name, finding, "failed again" if name in self.failed_shards else outcome))
        sound = list(self.checked_shards.values()).count("sound")
        description = f"Of the named shards, {sound:,} were sound and {len(rows) - sound:,} failed or damaged."
        return Panel("named shards", description, DataTable.of(("shard", "found", "now"), rows))

    def rerun_advice(self) -> RerunAdvice:
        return RerunAdvice(dataset=self.output_dir if self.failed_shards else None, shards=list(self.failed_shards))

    def for_unchanged_rerun(self, warnings: list[str]) -> Self:
        """Return the summary of a later run that finds nothing changed."""
        update: dict[str, Any] = {"reused": self.rows, "written": 0, "removed": 0, "merged_shards": 0}
        update |= {"encoded": dict.fromkeys(self.encoded, 0), "model_seconds": {}, "actor_seconds": {}}
        update |= {"checked_shards": {}, "vae_convolutions": [], "variants": [], "warnings": warnings}
        update |= {"vae_checks": [], "vae_overflows": 0}
        return self.model_copy(update=update)

    def checked(self, max_failed: int) -> Self:
        """Return this summary, or raise if too many samples failed or the dataset has no rows."""
        if self.failed > max_failed or paths.VALIDATION_SHARD in self.failed_shards:
            what = f"{format_count(self.failed, 'sample')} failed" if self.failed else "The validation shard failed"
            cause = self.examples.get("failed") or self.failed_shards[paths.VALIDATION_SHARD]
            remedy = f"To try again: fvflow rerun {shlex.quote(self.output_dir)}"
            raise WorkError(f"{what} ({cause}). Everything else is saved. {remedy}", self)
        if not self.rows:
            example = next(iter(self.examples.values()))
            raise RequestError(f"Nothing in the input turned out to be usable. For example, {example}", self)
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
        "examples": {reason: f"{verdict.file_name}: {verdict.detail}" for reason, verdict in examples.items()},
        "left_out": {
            reason: [{"file_name": verdict.file_name, "detail": shorten(verdict.detail)} for verdict in listed]
            for reason, listed in first_of_each_kind(verdicts, lambda verdict: verdict.reason, MAX_FILES_LISTED).items()
        },
    }


def count_buckets(samples: Iterable[InputSample]) -> dict[str, int]:
    """Count the samples of each size, as width x height x frames."""
    windows = (sample.clip.window for sample in samples if sample.clip)
    return dict(Counter(f"{window.width}x{window.height}x{window.frames}" for window in windows).most_common())


def by_encoder(counts: Mapping[str, int], extra_parts: Iterable[str]) -> dict[str, int]:
    """Return a count for each of the model's encoders and each of the user's parts, even if it is 0.

    Audio, which most models lack, is listed only if some was counted.
    """
    audio = ["audio"] if "audio" in counts else []
    return {name: counts.get(name, 0) for name in (*_ENCODERS, *extra_parts, *audio)}


def _format_encodings(counts: dict[str, int]) -> str:
    """Leave out the encoders that had no work, except the two that most datasets use. "clip 0" reads as no clips."""
    return format_counts({name: count for name, count in counts.items() if count or name in ("vae", "text")})
