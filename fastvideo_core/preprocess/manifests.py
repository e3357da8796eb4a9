"""Building the manifests that preprocessing commits: interim ones while it runs, and a final one at its end."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from fastvideo_core.dataset.cleanup import committed_part_keys, find_leftovers
from fastvideo_core.dataset.manifest import Counts, LatentStatistics, Manifest, Shard, Timing
from fastvideo_core.dataset.metadata_files import Index, IndexedShard, write_input_metadata, write_metadata_file
from fastvideo_core.files.rejections import Reason
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.jobs import ShardStats
from fastvideo_core.preprocess.plan import Plan, training_shards
from fastvideo_core.preprocess.summaries import count_buckets, summarise_left_out
from fastvideo_core.summary import format_count

_MIN_ROWS_OF_VARIED_DATASET = 200
_CLIP_IS_NOT_AT_FAULT = ("failed", Reason.BAD_MASK, Reason.BAD_CONTROL, Reason.BAD_SOUND)  # reasons of verdicts


def final_manifest(
    storage: Storage,
    previous: Manifest,
    plan: Plan,
    shards: Sequence[IndexedShard],
    stats: ShardStats,
    stage_seconds: Mapping[str, float],
) -> Manifest:
    """Return the manifest that accounts for every sample, and write the metadata files that it refers to."""
    shards = [_finalize(storage, indexed) for indexed in shards if indexed.shard.rows or indexed.shard.failed]
    left_out = stats.sorted_left_out
    left_out_ids = {verdict.id for verdict in left_out}
    summary = summarise_left_out(left_out)
    counts = Counts(
        inputs=plan.input.screened.inputs,
        **_count_rows(shards),
        buckets=count_buckets(sample for sample in plan.input.screened.samples if sample.id not in left_out_ids),
        **{name: summary[name] for name in ("rejected", "failed", "rejections")},
    )
    assert counts.inputs == counts.rows + counts.rejected + counts.failed, counts

    verdicts_file = None
    if left_out:
        verdicts_file = write_metadata_file(storage, "verdicts", map(asdict, left_out), unless=previous.verdicts)
    timing = Timing(stages=dict(stage_seconds), models=dict(stats.seconds), encoded=dict(stats.encoded))
    spares = _spare_files(storage, plan, shards, stats)
    update = {
        "unfinished": None,
        "partial": False,
        "stands_in_from": None,
        "spares": spares,
        "counts": counts,
        "timing": timing if stats.encoded else previous.timing,
        "verdicts": verdicts_file,
        # After a failure, keep unused input metadata, so that an unreadable file is still recognised by its size.
        **_common_fields(storage, previous, plan, shards, keep_unused_metadata=bool(counts.failed or spares)),
    }
    manifest = previous.model_copy(update=update)
    leftovers = find_leftovers(storage, manifest, plan.stored.unrecorded, committed_part_keys(storage, shards))
    return manifest.model_copy(update={"leftovers": leftovers})


def interim_manifest(
    storage: Storage, previous: Manifest, plan: Plan, finished: Sequence[IndexedShard]
) -> Manifest | None:
    """Return the manifest of an unfinished run, or None if no new shard can be committed yet.

    It lists the finished shards and the other stored ones, and is `partial` unless the previous version had all its
    rows. Replaced files stay as `spares`, since unfinished shards may reuse their tensors.
    """
    shards = [_with_index_file(storage, indexed) for indexed in _interim_shards(plan, finished)]
    if not shards:
        return None
    training = training_shards(shards)
    row_ids = {row.id for indexed in training for row in indexed.index.rows}
    failed = previous.counts.failed + sum(indexed.shard.failed for indexed in training)
    failed -= sum(shard.failed for shard in previous.shards if not shard.is_validation)
    counts = _count_rows(shards)
    counts["failed"] = failed
    counts["inputs"] = counts["rows"] + previous.counts.rejected + failed
    counts["buckets"] = count_buckets(sample for sample in plan.input.screened.samples if sample.id in row_ids)
    files = {indexed.shard.file for indexed in shards}
    update = {
        "unfinished": plan.request(is_finished=False),
        "partial": not previous.is_whole,
        "spares": [*previous.spares, *(shard for file, shard in previous.files.items() if file not in files)],
        "counts": previous.counts.model_copy(update=counts),
        **_common_fields(storage, previous, plan, shards, keep_unused_metadata=True),
    }
    return previous.model_copy(update=update)


def _interim_shards(plan: Plan, finished: Sequence[IndexedShard]) -> list[IndexedShard]:
    """List an interim version's shards, or none if nothing can be committed. Shards left out stay staged."""
    stored = {indexed.shard.name: indexed for indexed in plan.stored.committed}
    request = plan.stored.manifest.request
    mixes_recipes = stored and request and _row_settings(request.recipe) != _row_settings(plan.recipe.as_stored)
    if mixes_recipes or plan.stored.has_lost_records:
        return []
    shard_of_row = {row.id: name for name, indexed in stored.items() for row in indexed.index.rows}
    new_shards = {}
    for indexed in finished:
        name = indexed.shard.name
        is_new = indexed.shard.state == "done" and indexed.shard.rows and indexed is not stored.get(name)
        # Hold back a shard with a row that another stored shard still has, or the dataset would have that row twice.
        if is_new and all(shard_of_row.get(row.id, name) == name for row in indexed.index.rows):
            new_shards[name] = indexed
    return [indexed for _, indexed in sorted((stored | new_shards).items())] if new_shards else []


def _row_settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the fields of a stored recipe that must be equal for all rows of a dataset."""
    return {name: value for name, value in recipe.items() if name not in ("model", "vae_convolutions", "solver_choice")}


def _count_rows(shards: Sequence[IndexedShard]) -> dict[str, Any]:
    training = training_shards(shards)
    return {
        "rows": sum(indexed.shard.rows for indexed in training),
        "validation_rows": sum(indexed.shard.rows for indexed in shards if indexed.shard.is_validation),
        "truncated_captions": sum(indexed.index.truncated_captions for indexed in training),
    }


def _common_fields(
    storage: Storage, previous: Manifest, plan: Plan, shards: Sequence[IndexedShard], *, keep_unused_metadata: bool
) -> dict[str, Any]:
    """Write the input's metadata, and return the fields that interim and final manifests compute alike."""
    metadata_files = write_input_metadata(
        storage, plan.input.stored.input_metadata, previous.input_metadata_files, keep_unused=keep_unused_metadata
    )
    return {
        "request": plan.request(is_finished=True),
        "shards": [indexed.shard for indexed in shards],
        "latent_statistics": latent_statistics([indexed.index for indexed in training_shards(shards)]),
        "facts": next(iter(metadata_files), None),
        "later_facts": metadata_files[1:],
    }


def _spare_files(storage: Storage, plan: Plan, shards: Sequence[IndexedShard], stats: ShardStats) -> list[Shard]:
    """List the files that this version drops, but that hold parts of samples which are likely to come back."""
    failed_shards = {indexed.shard.name for indexed in shards if indexed.shard.failed}
    failed_jobs = (job for job in (*plan.jobs, *plan.skipped) if job.name in failed_shards)
    files = {part.file for job in failed_jobs for part in job.reusable_parts.values()}
    awaited_ids = {verdict.id for verdict in stats.left_out if verdict.reason in _CLIP_IS_NOT_AT_FAULT}
    for indexed in plan.stored.shards:
        if awaited_ids and indexed.shard.file and any(row.id in awaited_ids for row in indexed.index.rows):
            files.add(indexed.shard.file)
    files -= {indexed.shard.file for indexed in shards}
    return [_with_index_file(storage, indexed).shard for indexed in plan.stored.shards if indexed.shard.file in files]


def _finalize(storage: Storage, indexed: IndexedShard) -> IndexedShard:
    """Store the shard's index. A failed shard that has no pending samples any more is marked as done."""
    if indexed.shard.state != "done":
        update: dict[str, Any] = {} if indexed.index.pending else {"state": "done", "failed": 0, "error": ""}
        indexed = IndexedShard(indexed.shard.model_copy(update=update), indexed.index, has_index_file=False)
    return _with_index_file(storage, indexed)


def _with_index_file(storage: Storage, indexed: IndexedShard) -> IndexedShard:
    if indexed.has_index_file:
        return indexed
    return IndexedShard(indexed.shard.model_copy(update={"index": indexed.index.write(storage)}), indexed.index)


def latent_statistics(indexes: Sequence[Index]) -> LatentStatistics | None:
    """Combine the shards' sums into the mean and variance of each channel of the normalised latents."""
    indexes = [index for index in indexes if index.latent_count]
    count = sum(index.latent_count for index in indexes)
    if not count:
        return None
    means = [sum(channel) / count for channel in zip(*(index.latent_sums for index in indexes), strict=True)]
    squares = [sum(channel) / count for channel in zip(*(index.latent_squares for index in indexes), strict=True)]
    variances = [square - mean**2 for mean, square in zip(means, squares, strict=True)]
    return LatentStatistics(mean=[round(mean, 6) for mean in means], variance=[round(value, 6) for value in variances])


def latent_statistics_warning(statistics: LatentStatistics, rows: int) -> str | None:
    """Warn of latents that suggest a wrong VAE. A few clips may well be unusual, so they must be far off."""
    mean = fmean(statistics.mean)
    variance = fmean(statistics.variance) + fmean((value - mean) ** 2 for value in statistics.mean)
    outliers = sum(not 0.1 < value < 5 for value in statistics.variance)
    is_far_off = abs(mean) >= 2 or not 0.1 < variance < 5
    is_unusual = abs(mean) >= 0.2 or abs(variance - 1) > 0.2 or outliers > 0
    if not is_far_off and not (is_unusual and rows >= _MIN_ROWS_OF_VARIED_DATASET):
        return None
    channels = f", with {format_count(outliers, 'channel')} far off" if outliers and not is_far_off else ""
    harmless_cause = "are nearly blank" if is_far_off else "all look alike"
    return (
        f"The normalised latents have mean {mean:.2f} and variance {variance:.2f}{channels}, where 0 and 1 are usual. "
        f"Unless your clips {harmless_cause}, check the VAE: any --vae-path must be this model's, and the "
        "latents_mean and latents_std in its config must be as published."
    )
