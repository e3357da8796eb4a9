"""The version that a run commits when it is stopped: its finished shards, and the stored ones that it did not reach."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.statistics import latent_statistics
from fastvideo_core.preprocess.survey import count_buckets
from fastvideo_core.samples.sample import Sample
from fastvideo_core.store.manifest import Manifest
from fastvideo_core.store.notes import IndexedShard


def interim_shards(plan: Plan, finished: Mapping[str, IndexedShard]) -> list[IndexedShard] | None:
    """None if there is nothing to publish. What is held back stays staged, and the next run takes it from there."""
    stored = {each.shard.name: each for each in plan.stored.committed}
    request = plan.stored.manifest.request
    mixes_recipes = stored and request and _decisive(request.recipe) != _decisive(plan.recipe.as_stored)
    if mixes_recipes or plan.stored.has_lost_records:
        return None
    homes = {row.id: name for name, each in stored.items() for row in each.index.rows}
    fresh = {
        name: each
        for name, each in finished.items()
        if each.shard.state == "done" and each.shard.rows and each is not stored.get(name)
        if all(homes.get(row.id, name) == name for row in each.index.rows)  # or a row would be there twice
    }
    return [each for _, each in sorted((stored | fresh).items())] if fresh else None


def interim_manifest(previous: Manifest, shards: Sequence[IndexedShard], samples: Sequence[Sample]) -> Manifest:
    """It is whole only if the version before was. Replaced files stay as spares: other shards may take from them."""
    training = [each for each in shards if not each.shard.is_validation]
    held = {row.id for each in training for row in each.index.rows}
    rows, counts = sum(each.shard.rows for each in training), previous.counts
    failed = counts.failed + sum(each.shard.failed for each in training)
    failed -= sum(shard.failed for shard in previous.shards if not shard.is_validation)
    new_counts = {
        "inputs": rows + counts.rejected + failed,
        "rows": rows,
        "failed": failed,
        "validation_rows": sum(each.shard.rows for each in shards if each.shard.is_validation),
        "truncated_captions": sum(each.index.truncated_captions for each in training),
        "buckets": count_buckets(sample for sample in samples if sample.id in held),
    }
    files = {each.shard.file for each in shards}
    return previous.model_copy(
        update={
            "partial": not previous.is_whole,
            "shards": [each.shard for each in shards],
            "spares": [*previous.spares, *(shard for file, shard in previous.files.items() if file not in files)],
            "counts": counts.model_copy(update=new_counts),
            "latent_statistics": latent_statistics([each.index for each in training]),
        }
    )


def _decisive(recipe: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in recipe.items() if name not in ("model", "vae_convolutions")}
