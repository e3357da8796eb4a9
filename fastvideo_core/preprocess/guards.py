"""Reasons not to start, checked before any model loads."""

import heapq
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.locations import is_local
from fastvideo_core.parts.part import Part
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess.jobs import ShardJob
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.samples.screening import Screened


def check_usable(screening: Screened, summary: Callable[[], dict[str, Any]]) -> None:
    if screening.samples:
        return
    if not screening.left_out:
        raise RequestError(
            "The input has no samples. See docs/inputs.md for the layouts that --input takes.", summary()
        )
    reasons = Counter(verdict.reason for verdict in screening.left_out)
    example = next(each for each in screening.left_out if each.reason == reasons.most_common(1)[0][0])
    counted = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    error = WorkError if "failed" in reasons else RequestError
    raise error(
        f"Nothing in the input is usable ({counted}). For example, {example.file_name}: {example.detail}", summary()
    )


def check_blocks(recipe: Recipe, screening: Screened) -> None:
    """A trajectory that is not a whole number of blocks would be found useless only after its rollout."""
    if Part.ROLLOUT not in recipe.parts:
        return
    block, temporal = recipe.settings.block_frames, recipe.geometry.temporal
    for sample in screening.samples if screening.has_clips else screening.samples[:1]:
        if (length := recipe.latent_shape(sample)[1]) % block:
            fitting = [
                (blocks * block - 1) * temporal + 1 for blocks in (length // block, length // block + 1) if blocks
            ]
            raise RequestError(
                f"{(length - 1) * temporal + 1} frames ({sample.file_name}) make {length} latent frames, which a "
                f"causal student cannot cut into blocks of {block}. Use --num-frames {' or '.join(map(str, fitting))}, "
                "or --block-frames 1 if the student is not block-causal."
            )


def task_warning(recipe: Recipe) -> str | None:
    """Not an error: Wan's models share their VAE and text encoder, so the rows may be meant for another."""
    task, suited = recipe.settings.preprocess_task, recipe.geometry.task
    if task not in ("t2v", "i2v") or task == suited:
        return None
    return f"{recipe.model.name} cannot be trained on {task} rows. To train it, give --preprocess-task {suited}."


def trust_warning(plan: Plan) -> str | None:
    trusted = (each for each in plan.stored.committed if each.unindexed and not each.shard.is_validation)
    if not (names := [each.shard.name for each in trusted]) or Part.LATENT not in plan.recipe.parts:
        return None
    return (
        f"The index of {len(names)} shards, such as {names[0]}, was lost, and their files are too old to hold a copy. "
        "Their rows are matched to clips by name, length and frame rate. If a clip was replaced by one that is alike "
        "in these, take it out of the input for one run, and then put it back."
    )


def loss_objection(plan: Plan) -> str | None:
    lost = plan.lost_with_input + plan.lost_to_settings
    if plan.recipe.settings.force or lost * 2 <= plan.stored_rows or (lost == 1 and not plan.lost_to_settings):
        return None
    if plan.lost_with_input > plan.lost_to_settings:
        cause = "are no longer among the usable samples. Check that the input is whole and its disk is mounted"
    else:
        cause = f"would be made again with other settings ({_differences(plan)}). Use another --output-dir"
    return f"{lost} of the {plan.stored_rows} stored rows {cause}, or pass --force to go ahead."


def _differences(plan: Plan) -> str:
    stored = plan.stored
    request = stored.request if stored.unrecorded else stored.manifest.request or stored.request
    before, after = request.recipe if request else {}, plan.recipe.as_stored
    changed = [name for name in after if before.get(name) != after[name] and name != "model"]
    named = (
        name if isinstance(after[name], dict) else f"{name} {before.get(name)} -> {after[name]}" for name in changed
    )
    return ", ".join(text[:80] for text in named) or "other windows or buckets"


def disk_needed(plan: Plan) -> int:
    """Rollouts are staged one by one and then copied into their shard, so for a while they are there twice."""
    return plan.bytes_to_write * (2 if Part.ROLLOUT in plan.recipe.parts else 1)


def scratch_needed(job: ShardJob) -> int:
    """In a worker's $TMPDIR: the remote clips that it decodes at once, or the file for an object store."""
    settings = job.recipe.settings
    remote = {sample.clip.file for sample in job.samples if sample.clip and not is_local(sample.clip.file.url)}
    clips = sum(heapq.nlargest(settings.dataloader_num_workers + 1, (file.size for file in remote)))
    return max(clips, 0 if is_local(settings.output_dir) else job.file_bytes)


def free_bytes(location: str) -> int | None:
    if not is_local(location):
        return None
    return shutil.disk_usage(next(path for path in (Path(location), *Path(location).parents) if path.exists())).free


def disk_objection(plan: Plan) -> str | None:
    location = plan.recipe.settings.output_dir
    if (free := free_bytes(location)) is None or disk_needed(plan) <= free:
        return None
    return (
        f"This run needs about {decimal(disk_needed(plan))} and the disk of {location} has {decimal(free)} free. "
        "Free some space (`fvflow gc` may help), choose another --output-dir, or use --storage-dtype bfloat16."
    )


def check_plan(plan: Plan) -> None:
    if objection := loss_objection(plan) or disk_objection(plan):
        raise RequestError(objection)
