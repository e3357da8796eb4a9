"""What a preprocessing plan would cost, and the reasons to warn about it or refuse it before any model loads.

`fvflow plan` prints the same findings, and can write every sample's verdict to a file.
"""

import heapq
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from fastvideo_core.dataset.writer import check_writable
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute, is_local
from fastvideo_core.files.storage import Storage, free_disk_bytes
from fastvideo_core.preprocess.jobs import ShardJob, shared_videos
from fastvideo_core.preprocess.legacy_rows import CORRECTION_REASONS
from fastvideo_core.preprocess.plan import Plan, plan_shards
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.summaries import PlanSummary, by_encoder
from fastvideo_core.summary import format_bytes, format_command


def plan_warnings(plan: Plan) -> Iterator[str]:
    names = [shard.shard.name for shard in plan.stored.committed if shard.unindexed and not shard.shard.is_validation]
    if names and plan.recipe.has("latent"):
        yield (
            f"The index of {len(names)} shards, such as {names[0]}, was lost, and their files are too old to hold a "
            "copy. Their rows are matched to clips by name, length and frame rate. If a clip was replaced by one that "
            "is alike in these, take it out of the input for one run, and then put it back."
        )
    for correction, rows in plan.losses.corrected.items():
        subject = "stored rows are" if rows > 1 else "stored row is"
        yield f"{rows:,} {subject} rebuilt or removed, because {CORRECTION_REASONS[correction]}."
    yield from lasting_warnings(plan)


def lasting_warnings(plan: Plan) -> Iterator[str]:
    """Yield the warnings that would be repeated if the same command ran again."""
    task = plan.recipe.schema.name
    model = plan.recipe.model
    # A task that does not suit the model is only a warning: the rows may be for another model with the same encoders.
    if task in ("t2v", "i2v") and task not in model.geometry.tasks:
        model_task = model.geometry.task
        yield f"{model.name} cannot be trained on {task} rows. To train it, give --preprocess-task {model_task}."
    yield from plan.input.screened.warnings


def _lost_rows_refusal(plan: Plan) -> str | None:
    """Return an error message if the plan would discard most of the stored rows."""
    if plan.settings.force:
        return None
    losses = plan.losses
    max_samples = plan.settings.max_samples
    if max_samples and max_samples < losses.stored_rows:
        return (
            f"--max-samples {max_samples} would discard the rest of the {losses.stored_rows} stored rows. Leave it "
            "out, try it in another --output-dir, or pass --force to go ahead."
        )
    lost = losses.input_missing + losses.settings_changed
    if lost * 2 <= losses.stored_rows or (lost == 1 and not losses.settings_changed):  # one deleted input is fine
        return None
    if losses.input_missing > losses.settings_changed:
        cause = "are no longer among the usable samples. Check that the input is whole and its disk is mounted"
    else:
        cause = f"would be made again with other settings ({_describe_changes(plan)}). Use another --output-dir"
    return f"{lost} of the {losses.stored_rows} stored rows {cause}, or pass --force to go ahead."


def _describe_changes(plan: Plan) -> str:
    """List the settings in which the plan's recipe differs from the stored one."""
    request = plan.stored.committed_request
    previous = request.recipe if request else {}
    changes = []
    for name, value in plan.recipe.as_stored.items():
        if name != "model" and previous.get(name) != value:
            changes.append(name if isinstance(value, dict) else f"{name} {previous.get(name)} -> {value}"[:80])
    return ", ".join(changes) or "other windows or buckets"


def _disk_needed(plan: Plan) -> int:
    """Return the peak bytes. Tensors that are first staged count twice: rollouts, and videos that span shards."""
    staged = plan.jobs if plan.recipe.has("rollout") else chain.from_iterable(shared_videos(plan.jobs).values())
    return sum(job.file_bytes for job in chain(plan.jobs, staged))


def scratch_needed(job: ShardJob, output_dir: str, clips_ahead: int) -> int:
    """Return the bytes needed in a worker's $TMPDIR, for remote clips or for a file that awaits its upload."""
    remote = {sample.clip.file for sample in job.samples if sample.clip and not is_local(sample.clip.file.url)}
    clips = sum(heapq.nlargest(clips_ahead + 1, (file.size for file in remote)))
    return max(clips, 0 if is_local(output_dir) else job.file_bytes)


def _disk_refusal(plan: Plan) -> str | None:
    location = plan.settings.output_dir
    free = free_disk_bytes(location)
    if free is None or _disk_needed(plan) <= free:
        return None
    return (
        f"This run needs about {format_bytes(_disk_needed(plan))} and the disk of {location} has {format_bytes(free)} "
        f"free. Free some space ({format_command('gc', location)} may help), choose another --output-dir, or use "
        "--storage-dtype bfloat16."
    )


def check_plan(plan: Plan) -> None:
    if message := _lost_rows_refusal(plan) or _disk_refusal(plan):
        raise RequestError(message)


def summarise_plan(input: ScreenedInput) -> PlanSummary:
    """Say what preprocessing would do, without taking the lease. Weights are hashed only if rows are stored."""
    settings = input.settings
    recipe = input.recipe.with_weight_hashes() if input.stored.shards else input.recipe
    plan = plan_shards(input, recipe, input.stored)
    refusals = [_lost_rows_refusal(plan), _disk_refusal(plan)]
    try:
        check_writable(Storage(settings.output_dir))
    except RequestError as error:
        refusals.append(str(error))
    scratch = (scratch_needed(job, settings.output_dir, settings.dataloader_num_workers) for job in plan.jobs)
    return PlanSummary(
        **input.summary().model_dump(exclude={"warnings"}),
        row_schema=plan.recipe.schema.name,
        reused=plan.reused,
        to_write=len(input.screened.samples) - plan.reused,
        removed=plan.losses.removed,
        to_encode=by_encoder(plan.to_encode, settings.extra_parts),
        rollout_solver=plan.recipe.solver_summary(),
        shards_to_write=len(plan.jobs),
        disk_bytes=_disk_needed(plan),
        scratch_bytes=max(scratch, default=0),
        free_bytes=free_disk_bytes(settings.output_dir),
        unused_files=dict(input.screened.unused_files.names),
        corrected=dict(plan.losses.corrected),
        warnings=[*(f"preprocess would refuse: {message}" for message in refusals if message), *plan_warnings(plan)],
    )


def verdicts_path(argument: Path) -> Path:
    """Return where the verdicts go. Only an empty file, or the verdicts of an earlier plan, may be replaced."""
    path = Path(absolute(str(argument)))
    if path.is_dir() or (path.is_file() and path.stat().st_size and not _holds_verdicts(path)):
        raise RequestError(f"{path} exists, and is no file of verdicts. Give --verdicts another name.")
    return path


def _holds_verdicts(path: Path) -> bool:
    with suppress(ValueError, RecursionError), path.open("rb") as stream:
        fields = json.loads(stream.readline(1 << 20))  # at most 1 MiB, since the file may hold anything
        return isinstance(fields, dict) and {"verdict", "provisional"} <= fields.keys()
    return False


def write_verdicts(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
