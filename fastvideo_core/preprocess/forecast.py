"""`fvflow plan`: what preprocessing would do, and the file of `--verdicts`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fastvideo_core.dataset.writer import check_writable
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import absolute
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.plan import plan_shards
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.summaries import PlanSummary, by_encoder

_LONGEST_LINE = 1 << 20


def forecast(input: ScreenedInput) -> PlanSummary:
    """Plan without the lease. Weights are hashed only if there are stored rows to compare them with."""
    settings = input.settings
    plan = plan_shards(input, input.recipe.identified() if input.stored.shards else input.recipe, input.stored)
    objections = [guards.loss_objection(plan), guards.disk_objection(plan)]
    try:
        check_writable(Storage(settings.output_dir))
    except RequestError as error:
        objections.append(str(error))
    scratch = (guards.scratch_needed(job, settings.output_dir, settings.dataloader_num_workers) for job in plan.jobs)
    return PlanSummary(
        **input.summary().model_dump(exclude={"warnings"}),
        row_schema=plan.recipe.schema.name,
        reused=plan.reused,
        to_write=len(input.screened.samples) - plan.reused,
        removed=plan.losses.removed,
        to_encode=by_encoder(plan.to_encode, settings.extra_parts),
        shards_to_write=len(plan.jobs),
        disk_bytes=guards.disk_needed(plan),
        scratch_bytes=max(scratch, default=0),
        free_bytes=guards.free_bytes(settings.output_dir),
        unused_files=dict(input.screened.unused_files.names),
        corrected=dict(plan.losses.corrected),
        warnings=[*(f"preprocess would refuse: {each}" for each in objections if each), *guards.warnings(plan)],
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
