"""From a plan and its shards' results to the manifests that a run commits, with the latents' statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from fastvideo_core.dataset.cleanup import committed_part_keys, find_leftovers
from fastvideo_core.dataset.manifest import Counts, LatentStatistics, Manifest, Shard, Timing
from fastvideo_core.dataset.metadata_files import Index, IndexedShard, write_input_metadata, write_metadata_file
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.jobs import ShardStats
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.summaries import count_buckets, summarise_left_out


def final_manifest(
    storage: Storage,
    previous: Manifest,
    plan: Plan,
    shards: Sequence[IndexedShard],
    stats: ShardStats,
    stage_seconds: Mapping[str, float],
) -> Manifest:
    """Write the notes of the version that accounts for every sample, and return its manifest."""
    shards = [_settled(storage, each) for each in shards if each.shard.rows or each.shard.failed]
    training, screened = [each for each in shards if not each.shard.is_validation], plan.input.screened
    left_out = sorted(stats.left_out, key=lambda verdict: (verdict.file_name, verdict.id))
    summary, absent = summarise_left_out(left_out), {verdict.id for verdict in left_out}
    counts = Counts(
        inputs=screened.inputs,
        **_count_rows(shards),
        buckets=count_buckets(each for each in screened.samples if each.id not in absent),
        **{name: summary[name] for name in ("rejected", "failed", "rejections")},
    )
    assert counts.inputs == counts.rows + counts.rejected + counts.failed, counts

    timing = Timing(stages=dict(stage_seconds), models=dict(stats.seconds), encoded=dict(stats.encoded))
    manifest = previous.model_copy(
        update={
            "request": plan.request(is_finished=True),
            "unfinished": None,
            "partial": False,
            "stands_in_from": None,
            "shards": [each.shard for each in shards],
            "spares": _spares(storage, plan, shards),
            "counts": counts,
            "latent_statistics": latent_statistics([each.index for each in training]),
            "timing": timing if stats.encoded else previous.timing,
            "verdicts": write_metadata_file(storage, "verdicts", map(asdict, left_out), unless=previous.verdicts)
            if left_out
            else None,
            # After a failure all metadata stays, so that an unreadable file is still recognised by its size.
            **_fact_notes(storage, previous, plan, keep_unused=counts.failed > 0),
        }
    )
    given_up = find_leftovers(storage, manifest, plan.stored.unrecorded, committed_part_keys(storage, shards))
    return manifest.model_copy(update={"leftovers": given_up})


def interim_manifest(
    storage: Storage, previous: Manifest, plan: Plan, finished: Sequence[IndexedShard]
) -> Manifest | None:
    """Return the version of a run that is under way or stopped, with its finished shards and the other stored ones.

    It is whole only if the version before was. Replaced files stay as spares: other shards may take from them.
    """
    if not (shards := [_noted(storage, each) for each in _interim_shards(plan, finished)]):
        return None
    training = [each for each in shards if not each.shard.is_validation]
    held = {row.id for each in training for row in each.index.rows}
    counts, rows = previous.counts, _count_rows(shards)
    failed = counts.failed + sum(each.shard.failed for each in training)
    failed -= sum(shard.failed for shard in previous.shards if not shard.is_validation)
    buckets = count_buckets(sample for sample in plan.input.screened.samples if sample.id in held)
    new_counts = {**rows, "inputs": rows["rows"] + counts.rejected + failed, "failed": failed, "buckets": buckets}
    files = {each.shard.file for each in shards}
    return previous.model_copy(
        update={
            "request": plan.request(is_finished=True),
            "unfinished": plan.request(is_finished=False),
            "partial": not previous.is_whole,
            "shards": [each.shard for each in shards],
            "spares": [*previous.spares, *(shard for file, shard in previous.files.items() if file not in files)],
            "counts": counts.model_copy(update=new_counts),
            "latent_statistics": latent_statistics([each.index for each in training]),
            **_fact_notes(storage, previous, plan, keep_unused=True),
        }
    )


def _interim_shards(plan: Plan, finished: Sequence[IndexedShard]) -> list[IndexedShard]:
    """Return none if there is nothing to publish. What is held back stays staged, and the next run takes it up."""
    stored = {each.shard.name: each for each in plan.stored.committed}
    request = plan.stored.manifest.request
    mixes_recipes = stored and request and _decisive(request.recipe) != _decisive(plan.recipe.as_stored)
    if mixes_recipes or plan.stored.has_lost_records:
        return []
    homes = {row.id: name for name, each in stored.items() for row in each.index.rows}
    fresh = {
        name: each
        for name, each in ((each.shard.name, each) for each in finished)
        if each.shard.state == "done" and each.shard.rows and each is not stored.get(name)
        if all(homes.get(row.id, name) == name for row in each.index.rows)  # or a row would be there twice
    }
    return [each for _, each in sorted((stored | fresh).items())] if fresh else []


def _decisive(recipe: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in recipe.items() if name not in ("model", "vae_convolutions")}


def _count_rows(shards: Sequence[IndexedShard]) -> dict[str, Any]:
    training = [each for each in shards if not each.shard.is_validation]
    return {
        "rows": sum(each.shard.rows for each in training),
        "validation_rows": sum(each.shard.rows for each in shards if each.shard.is_validation),
        "truncated_captions": sum(each.index.truncated_captions for each in training),
    }


def _fact_notes(storage: Storage, previous: Manifest, plan: Plan, *, keep_unused: bool) -> dict[str, Any]:
    notes = write_input_metadata(
        storage, plan.input.stored.input_metadata, previous.input_metadata_files, keep_unused=keep_unused
    )
    return {"facts": next(iter(notes), None), "later_facts": notes[1:]}


def _spares(storage: Storage, plan: Plan, shards: Sequence[IndexedShard]) -> list[Shard]:
    """List the files that this version drops, but that hold parts of failed samples."""
    failed = {each.shard.name for each in shards if each.shard.failed}
    jobs = (job for job in (*plan.jobs, *plan.skipped) if job.name in failed)
    needed = {reusable.file for job in jobs for reusable in job.reusable_parts.values()}
    if unread := {each.id for each in plan.input.screened.left_out if each.verdict == "failed"}:
        holders = (each for each in plan.stored.shards if any(row.id in unread for row in each.index.rows))
        needed |= {each.shard.file for each in holders if each.shard.file}
    needed -= {each.shard.file for each in shards}
    return [_noted(storage, each).shard for each in plan.stored.shards if each.shard.file in needed]


def _settled(storage: Storage, each: IndexedShard) -> IndexedShard:
    """Give the shard a state and a stored index that match its pending samples."""
    if each.shard.state == "done":
        return _noted(storage, each)
    update: dict[str, Any] = {} if each.index.pending else {"state": "done", "failed": 0, "error": ""}
    return IndexedShard(each.shard.model_copy(update=update | {"index": each.index.write(storage)}), each.index)


def _noted(storage: Storage, each: IndexedShard) -> IndexedShard:
    if each.has_index_file:
        return each
    return IndexedShard(each.shard.model_copy(update={"index": each.index.write(storage)}), each.index)


def latent_statistics(indexes: Sequence[Index]) -> LatentStatistics | None:
    indexes = [index for index in indexes if index.latent_count]
    if not (count := sum(index.latent_count for index in indexes)):
        return None
    means = [sum(channel) / count for channel in zip(*(index.latent_sums for index in indexes), strict=True)]
    squares = [sum(channel) / count for channel in zip(*(index.latent_squares for index in indexes), strict=True)]
    variances = [square - mean**2 for mean, square in zip(means, squares, strict=True)]
    return LatentStatistics(mean=[round(mean, 6) for mean in means], variance=[round(each, 6) for each in variances])


def latent_statistics_warning(statistics: LatentStatistics) -> str | None:
    mean = fmean(statistics.mean)
    variance = fmean(statistics.variance) + fmean((each - mean) ** 2 for each in statistics.mean)
    outliers = [channel for channel, each in enumerate(statistics.variance) if not 0.1 < each < 5]
    if abs(mean) < 0.2 and abs(variance - 1) <= 0.2 and not outliers:
        return None
    channels = f", and the variance of channels {outliers} is outside (0.1, 5)" if outliers else ""
    return (
        f"The normalised latents have mean {mean:.2f} and variance {variance:.2f}{channels}; healthy ones are within "
        "0.2 of 0 and 1. A few similar clips can do that. In a varied dataset, check the VAE and its config."
    )
