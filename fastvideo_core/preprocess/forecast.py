"""`fvflow plan`: what preprocessing would do."""

from fastvideo_core.dataset.writer import check_writable
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.plan import plan_shards
from fastvideo_core.preprocess.screened_input import ScreenedInput
from fastvideo_core.preprocess.summaries import PlanSummary, by_encoder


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
        **dict(input.summary()),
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
