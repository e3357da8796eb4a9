"""Reasons not to start, checked before any model loads."""

import heapq
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fastvideo_core.dataset.writer import check_writable
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute, is_local
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.jobs import ShardJob, shared_videos
from fastvideo_core.preprocess.legacy_rows import correction_notices
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.plan import Plan, plan_shards
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.summaries import PlanSummary, by_encoder


def plan_warnings(plan: Plan) -> list[str]:
    once = filter(None, [_trust_warning(plan)])
    return [*once, *correction_notices(plan.losses.corrected), *lasting_warnings(plan)]


def lasting_warnings(plan: Plan) -> list[str]:
    """List those that the same request would get again."""
    return [*filter(None, [_task_warning(plan.recipe)]), *plan.input.screened.warnings]


def _task_warning(recipe: Recipe) -> str | None:
    """It is no error: a family's models share their encoders, so the rows may be meant for another."""
    task, suited = recipe.schema.name, recipe.geometry.task
    if task not in ("t2v", "i2v") or task in recipe.geometry.tasks:
        return None
    return f"{recipe.model.name} cannot be trained on {task} rows. To train it, give --preprocess-task {suited}."


def _trust_warning(plan: Plan) -> str | None:
    trusted = (each for each in plan.stored.committed if each.unindexed and not each.shard.is_validation)
    if not (names := [each.shard.name for each in trusted]) or not plan.recipe.has("latent"):
        return None
    return (
        f"The index of {len(names)} shards, such as {names[0]}, was lost, and their files are too old to hold a copy. "
        "Their rows are matched to clips by name, length and frame rate. If a clip was replaced by one that is alike "
        "in these, take it out of the input for one run, and then put it back."
    )


def loss_objection(plan: Plan) -> str | None:
    """Object to a plan that would discard most of the stored work."""
    losses = plan.losses
    lost = losses.with_input + losses.to_settings
    if (trial := plan.settings.max_samples) and trial < losses.stored_rows and not plan.settings.force:
        return (
            f"--max-samples {trial} would discard the rest of the {losses.stored_rows} stored rows. Leave it out, try "
            "it in another --output-dir, or pass --force to go ahead."
        )
    if plan.settings.force or lost * 2 <= losses.stored_rows or (lost == 1 and not losses.to_settings):
        return None
    if losses.with_input > losses.to_settings:
        cause = "are no longer among the usable samples. Check that the input is whole and its disk is mounted"
    else:
        cause = f"would be made again with other settings ({_differences(plan)}). Use another --output-dir"
    return f"{lost} of the {losses.stored_rows} stored rows {cause}, or pass --force to go ahead."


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
    """Rollouts, and videos that span shards, are staged and then copied, so for a while they are there twice."""
    if plan.recipe.has("rollout"):
        return 2 * plan.bytes_to_write
    return plan.bytes_to_write + sum(
        share.file_bytes for shares in shared_videos(plan.jobs).values() for share in shares
    )


def scratch_needed(job: ShardJob, output_dir: str, clips_ahead: int) -> int:
    """Return the bytes of a worker's $TMPDIR: the remote clips that it decodes at once, or the file for a store."""
    remote = {sample.clip.file for sample in job.samples if sample.clip and not is_local(sample.clip.file.url)}
    clips = sum(heapq.nlargest(clips_ahead + 1, (file.size for file in remote)))
    return max(clips, 0 if is_local(output_dir) else job.file_bytes)


def free_bytes(location: str) -> int | None:
    if not is_local(location):
        return None
    return shutil.disk_usage(next(path for path in (Path(location), *Path(location).parents) if path.exists())).free


def disk_objection(plan: Plan) -> str | None:
    location = plan.settings.output_dir
    if (free := free_bytes(location)) is None or disk_needed(plan) <= free:
        return None
    return (
        f"This run needs about {decimal(disk_needed(plan))} and the disk of {location} has {decimal(free)} free. "
        "Free some space (`fvflow gc` may help), choose another --output-dir, or use --storage-dtype bfloat16."
    )


def check_plan(plan: Plan) -> None:
    if objection := loss_objection(plan) or disk_objection(plan):
        raise RequestError(objection)


_LONGEST_LINE = 1 << 20


def summarise_plan(input: ScreenedInput) -> PlanSummary:
    """Plan without the lease. Weights are hashed only if there are stored rows to compare them with."""
    settings = input.settings
    plan = plan_shards(input, input.recipe.identified() if input.stored.shards else input.recipe, input.stored)
    objections = [loss_objection(plan), disk_objection(plan)]
    try:
        check_writable(Storage(settings.output_dir))
    except RequestError as error:
        objections.append(str(error))
    scratch = (scratch_needed(job, settings.output_dir, settings.dataloader_num_workers) for job in plan.jobs)
    return PlanSummary(
        **input.summary().model_dump(exclude={"warnings"}),
        row_schema=plan.recipe.schema.name,
        reused=plan.reused,
        to_write=len(input.screened.samples) - plan.reused,
        removed=plan.losses.removed,
        to_encode=by_encoder(plan.to_encode, settings.extra_parts),
        shards_to_write=len(plan.jobs),
        disk_bytes=disk_needed(plan),
        scratch_bytes=max(scratch, default=0),
        free_bytes=free_bytes(settings.output_dir),
        unused_files=dict(input.screened.unused_files.names),
        corrected=dict(plan.losses.corrected),
        warnings=[*(f"preprocess would refuse: {each}" for each in objections if each), *plan_warnings(plan)],
    )


def verdicts_path(given: Path) -> Path:
    """Return where the verdicts go. Only an empty file, or the verdicts of an earlier plan, may be replaced."""
    path = Path(absolute(str(given)))
    if path.is_dir() or (path.is_file() and path.stat().st_size and not _holds_verdicts(path)):
        raise RequestError(f"{path} exists, and is no file of verdicts. Give --verdicts another name.")
    return path


def _holds_verdicts(path: Path) -> bool:
    with path.open("rb") as stream:
        first_line = stream.readline(_LONGEST_LINE)
    try:
        fields = json.loads(first_line)
    except (ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and {"verdict", "provisional"} <= fields.keys()


def write_verdicts(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
