"""Reads every byte of a dataset and checks it against the manifest."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any

from pydantic import BaseModel

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import sha256_of
from fastvideo_core.records.parquet import ParquetRows
from fastvideo_core.records.rows import check_row
from fastvideo_core.records.schemas import Row
from fastvideo_core.store import layout
from fastvideo_core.store.manifest import Manifest, Shard, existing_manifest
from fastvideo_core.store.notes import DamagedNoteError, Index, read_note
from fastvideo_core.store.writer import Misalignment, open_writer


class _DamageError(Exception):
    pass


class Verification(BaseModel, frozen=True):
    """What `fvflow verify` found."""

    passed: bool
    version: int
    shards: int
    rows: int
    damaged: list[str]
    problems: list[str]


def verify_dataset(location: str, on_shard: Callable[[int], None] = lambda total: None) -> Verification:
    """Check every shard, and mark damaged ones in a new manifest for `rerun`. A sound dataset is only read."""
    storage = Storage(location)
    manifest = existing_manifest(storage)
    damage, ids = {}, Counter[str]()
    for shard in manifest.shards:
        try:
            found = _check_shard(storage, shard, manifest)
            if not shard.is_validation and (repeated := [id for id in found if _seen_again(ids, id)]):
                raise _DamageError(f"the id {repeated[0]} occurs more than once")
        except (_DamageError, DamagedNoteError, FileNotFoundError, RequestError) as error:
            damage[shard.name] = str(error)
        on_shard(len(manifest.shards))

    problems = [f"{name} is damaged: {error}. Run `fvflow rerun`." for name, error in damage.items()]
    problems += _dataset_problems(storage, manifest)
    if newly := {shard.name for shard in manifest.shards if shard.name in damage and shard.state != "damaged"}:
        try:
            _mark(storage, {shard.index: damage[shard.name] for shard in manifest.shards if shard.name in newly})
        except (RequestError, PermissionError) as error:
            problems.append(f"The damage could not be recorded, so verify again before a rerun: {error}")
    return Verification(
        passed=not problems,
        version=manifest.version,
        shards=len(manifest.shards),
        rows=manifest.counts.rows,
        damaged=sorted(damage),
        problems=problems,
    )


def _seen_again(ids: Counter[str], id: str) -> bool:
    ids[id] += 1
    return ids[id] > 1


@with_backoff
def _check_shard(storage: Storage, shard: Shard, manifest: Manifest) -> list[str]:
    """Return the ids of the shard's rows, if they are sound."""
    expected = [row.id for row in Index.read(storage, shard.index).rows]
    if shard.file is None:
        return []
    assert manifest.request is not None
    recipe = manifest.request.recipe
    with layout.open_data(storage, shard.file) as stream:
        if sha256_of(stream) != shard.sha256:
            raise _DamageError("its file does not match its checksum")
    with closing(ParquetRows(layout.open_data(storage, shard.file), shard.file)) as rows:
        if not shard.is_validation and rows.schema.name != recipe["schema"]:
            raise _DamageError(f"it has the schema {rows.schema.name}, not {recipe['schema']}")
        if len(rows) != shard.rows or rows.column("id") != expected:
            raise _DamageError(f"its {len(rows)} rows are not the {shard.rows} that were recorded")
        for position in range(len(rows)):
            row = rows[position]
            check_row(rows.schema, row)
            _check_geometry(row, recipe)
    return expected


def _check_geometry(row: Row, recipe: dict[str, Any]) -> None:
    if row["text_embedding"].shape[1] != recipe["text_dim"]:
        raise _DamageError(f"the text of row {row['id']} is not {recipe['text_dim']} wide")
    if (latent := row.get("vae_latent")) is not None:
        scale = recipe["spatial_compression"]
        expected = [recipe["latent_channels"], row["num_frames"], row["height"] // scale, row["width"] // scale]
        if list(latent.shape) != expected:
            raise _DamageError(f"the latent of row {row['id']} has shape {list(latent.shape)}, not {expected}")


def _dataset_problems(storage: Storage, manifest: Manifest) -> list[str]:
    counts, problems = manifest.counts, []
    rows = sum(shard.rows for shard in manifest.shards if not shard.is_validation)
    if rows != counts.rows or counts.inputs != rows + counts.rejected + counts.failed:
        problems.append(f"The shards' {rows} rows do not add up to the manifest's counts. Run `fvflow rerun`.")
    for note in filter(None, (manifest.verdicts, manifest.facts)):
        try:
            read_note(storage, note)
        except DamagedNoteError as error:
            problems.append(f"{error}. Run `fvflow rerun`.")
    has_failed = counts.failed or any(shard.state == "failed" for shard in manifest.shards)
    if has_failed or manifest.partial or manifest.request is None:
        problems.append("Some samples failed or were never finished, and have no row. Run `fvflow rerun`.")
    misalignment = Misalignment.of(storage, manifest)
    problems += filter(None, [misalignment.lost_manifest])
    problems += [f"{layout.live(file)} is not in place. Run `fvflow rerun`." for file in misalignment.absent]
    problems += [f"{layout.live(file)} is superseded. Run `fvflow rerun`." for file in misalignment.superseded]
    return problems + [f"{name} is not part of the dataset. Move it away." for name in misalignment.stray]


def _mark(storage: Storage, errors: dict[str, str]) -> None:
    """`errors` is keyed by index note, so a shard that was rebuilt with other rows in the meantime is left alone."""
    with open_writer(storage) as writer:
        shards = [
            shard.damaged(errors[shard.index]) if shard.index in errors else shard for shard in writer.manifest.shards
        ]
        writer.commit(writer.manifest.model_copy(update={"shards": shards}))
