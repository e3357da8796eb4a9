"""Builds the report of `fvflow status` for a dataset, from its manifest and a few listings. No data file is read."""

import shlex
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Costs, FolderStatus
from fastvideo_core.dataset.integrity import LastVerification, last_verification, mark_missing_or_resized
from fastvideo_core.dataset.lease import Pin, current_holder, read_pins
from fastvideo_core.dataset.manifest import Counts, LatentStatistics, existing_manifest, read_manifest
from fastvideo_core.dataset.writer import FolderMismatch
from fastvideo_core.files.storage import Storage
from fastvideo_core.summary import (
    Block,
    Bullet,
    ShellCommand,
    format_bytes,
    format_command,
    format_count,
    format_counts,
)


class ShardStatus(BaseModel, frozen=True, from_attributes=True):
    name: str
    state: str
    rows: int
    failed: int
    error: str | None


class DatasetStatus(FolderStatus, Counts, Costs, LastVerification, serialize_by_alias=True):
    """What `fvflow status` says of a dataset. The rows of damaged shards are `damaged_rows`, and not among `rows`."""

    kind: Literal["dataset"] = "dataset"
    version: int
    committed_at: str | None
    unfinished: bool
    schema_name: str | None = Field(serialization_alias="schema")
    damaged_rows: int
    bytes: int
    shards: list[ShardStatus]
    staged_shards: int
    verdicts: str | None
    latent_statistics: LatentStatistics | None
    recipe: dict[str, Any]
    fastvideo_ready: bool
    pins: list[Pin]
    warnings: list[str]

    def describe(self) -> Iterator[Block]:
        version = f" (version {self.version}, {self.committed_at})" if self.version else ""
        yield f"{self.output_dir} is {self.state}{version}."
        yield from self.describe_activity()
        counts = f"{self.rows:,} rows, {self.rejected:,} rejected, {self.failed:,} failed"
        if self.damaged_rows:
            counts += f", {self.damaged_rows:,} in damaged shards"
        stored = f"{format_count(len(self.shards), 'shard')}, {format_bytes(self.bytes)}"
        yield f"{format_count(self.inputs, 'sample')}: {counts}; {stored}."
        if self.rejections:
            yield f"Rejected: {format_counts(self.rejections)}; see {self.verdicts}"
        for shard in self.shards:
            if shard.state != "done":
                yield Bullet(f"{shard.name} is {shard.state}: {shard.error}")
        if self.unfinished:
            yield f"A run has begun and not finished; {self.staged_shards:,} of its shards are done and kept."
        yield self.verification_sentence
        if self.state == "incomplete":
            yield ShellCommand("To finish it", f"fvflow rerun {shlex.quote(self.output_dir)}")


def dataset_status(location: str) -> DatasetStatus:
    storage = Storage(location)
    _, holder = current_holder(storage)
    is_running = holder.is_active
    activity = holder.activity if is_running else None
    manifest = read_manifest(storage) if is_running else existing_manifest(storage)
    manifest = mark_missing_or_resized(storage, manifest)
    mismatch = FolderMismatch.of(storage, manifest)
    damaged = [shard for shard in manifest.shards if shard.state == "damaged"]
    damaged_rows = sum(shard.rows for shard in damaged if not shard.is_validation)
    costs = activity.costs if activity and activity.costs else manifest.usage
    recipe = manifest.recipe
    absent = map(paths.live_path, mismatch.absent)
    superseded = map(paths.live_path, mismatch.superseded)
    remedy = f"Run {format_command('rerun', location)}."
    warnings = [f"FastVideo would miss {path}. {remedy}" for path in absent]
    warnings += [f"FastVideo would read the old {path}. {remedy}" for path in superseded]
    warnings += [f"FastVideo would read {name}, which is not ours. Move it away." for name in mismatch.stray]
    warnings += fastvideo_hazards(recipe)
    lost = [mismatch.lost_manifest] if mismatch.lost_manifest and not is_running else []
    fastvideo_ready = not warnings and not lost and not damaged
    if missing := sorted(manifest.metadata_files.difference(storage.children(paths.METADATA))):
        example = f"{paths.METADATA}/{missing[0]}"
        lost.append(f"{len(missing)} metadata files are missing, such as {example}. {remedy}")
    state: Literal["complete", "incomplete"] = "complete" if manifest.is_complete and not lost else "incomplete"
    return DatasetStatus(
        **manifest.counts.model_dump() | {"rows": manifest.counts.rows - damaged_rows},
        **costs.model_dump(include=set(Costs.model_fields)),
        activity=activity,
        damaged_rows=damaged_rows,
        **dict(last_verification(storage, manifest)),
        output_dir=location,
        state="running" if is_running else state,
        version=manifest.version,
        committed_at=manifest.committed_at,
        unfinished=manifest.unfinished is not None,
        schema_name=recipe.get("schema"),
        bytes=sum(shard.size for shard in manifest.shards),
        shards=[ShardStatus.model_validate(shard) for shard in manifest.shards],
        staged_shards=sum(name.endswith(".json") for name in storage.children(paths.RECEIPTS)),
        verdicts=manifest.verdicts and f"{location}/{paths.METADATA}/{manifest.verdicts}",
        latent_statistics=manifest.latent_statistics,
        recipe=recipe,
        fastvideo_ready=fastvideo_ready,
        pins=read_pins(storage),
        warnings=[*lost, *warnings][:20],
    )


def fastvideo_hazards(recipe: dict[str, Any]) -> list[str]:
    """List the conventions that FastVideo cannot see, and would silently get wrong."""
    hazards = []
    if recipe.get("storage_dtype") == "bfloat16":
        hazards.append("FastVideo reads only float32, and these tensors are bfloat16.")
    if recipe.get("latents_normalized") and "family" not in recipe:  # FastVideo normalises only Wan's latents
        hazards.append("FastVideo would normalise these latents a second time.")
    if recipe.get("keep_states") == "student":
        hazards.append("FastVideo's ODE trainer needs --keep-states all.")
    elif "solver" in recipe and (recipe["solver"], recipe["num_inference_steps"]) != ("euler", 48):
        hazards.append("FastVideo's ODE trainer indexes the states of 48 Euler steps.")
    return hazards
