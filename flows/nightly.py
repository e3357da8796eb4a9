"""From scratch: fine-tunes for T2V and I2V, a rollout and two students -> compare -> record -> notify."""

from typing import Any, cast

from fastvideo_core.errors import FvflowError, RequestError, WorkError
from fastvideo_core.evaluation.nightly.cases import DISTILLED, ROLLOUT, NightlyCase, write_tiny_clips
from fastvideo_core.evaluation.nightly.evidence import NightlyResult
from fastvideo_core.evaluation.nightly.folder import (
    NightlyFolder,
    NightlySummary,
    add_to_history,
    crashed_run_result,
    failure_message,
    new_run,
)
from fastvideo_core.executor import WorkerSpec
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.locations import join
from fastvideo_core.process.meter import timed
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from flows.distill import distill
from flows.flow import flow
from flows.nightly_config import NightlyConfig
from flows.preprocess import preprocess
from flows.settings import NightlySettings
from flows.train import train
from flows.validate import validate
from tasks.executor import ray_executor
from tasks.notification import load_block, notify
from tasks.task import task

_INSPECTOR = "fastvideo_core.evaluation.nightly.inspector:Inspector"


@flow(name="nightly")
def nightly(settings: NightlySettings) -> NightlySummary:
    """Preprocess, overfit, roll out, distil and generate from scratch, and compare the results with a baseline."""
    folder, run = NightlyFolder(settings.output_dir), new_run()
    work = join(settings.output_dir, folder.work(run))
    config = NightlyConfig.of(settings, work)
    block = load_block(settings.notify) if settings.notify else None
    folder.claim()

    cases, cause, doing = list[NightlyCase](), None, "nightly"
    try:
        with ray_executor(settings) as executor:
            executor.cluster.start()
            clips = join(work, "clips")
            if config.reads(clips):
                executor.step("generate clips", lambda: write_tiny_clips(clips))
            for doing in config.names:
                config.check(doing)
            for doing in config.names:
                cases.append(_run_case(doing, config))
            doing = "nightly"
            given = settings.output_dir, config.tolerances, settings.gate_throughput
            with executor.pool(WorkerSpec[Any](_INSPECTOR, lambda _: given, [work])) as pool:
                (result,) = pool.map(
                    lambda worker, job: worker.judge(run, job), [cases], label="compare", name=lambda _: "compare"
                )
    except Exception as error:  # noqa: BLE001 - a crash is the plainest regression, so it is recorded and notified
        result, cause = crashed_run_result(run, doing, describe_error(error)), error

    result, summary = _record_run(folder, result, settings)
    if message := failure_message(result, settings.output_dir, settings.config):
        if block:
            unsent = notify(block, f"fvflow nightly: {result.status}", message)
            summary = summary.model_copy(update={"warnings": [*summary.warnings, *unsent]})
        raise (RequestError if isinstance(cause, RequestError) else WorkError)(message, summary) from cause
    return cast(NightlySummary, summary)


@task(name="record")
def _record_run(
    folder: NightlyFolder, result: NightlyResult, settings: NightlySettings
) -> tuple[NightlyResult, NightlySummary]:
    """Return the result as it was entered, and the run's summary."""
    result = add_to_history(folder, result, accept=settings.accept)
    summary = NightlySummary.of(result, folder.storage.root)
    try:
        folder.prune(settings.keep_runs)
        return result, summary.model_copy(update={"report": write_report(folder.storage.root, ReportSettings()).report})
    except (FvflowError, OSError) as error:  # the status stands, and must still be notified
        warning = f"The report was not written ({describe_error(error)})."
        return result, summary.model_copy(update={"warnings": [*summary.warnings, warning]})


def _run_case(name: str, config: NightlyConfig) -> NightlyCase:
    def run(stage: Any, settings: Any) -> None:
        stage.with_options(flow_run_name=f"{name} {stage.name}")(settings)

    if name == ROLLOUT:
        run(preprocess, config.rollout)
        return config.case(name)
    if name in DISTILLED:
        try:
            run(distill, getattr(config, name))
        except WorkError as error:
            if "judge" not in error.summary:  # a failed gate becomes a check among the others
                raise
        return config.case(name)
    stages, seconds = config.trained[name], dict[str, float]()
    run(preprocess, stages.preprocess)
    run(train, stages.train)
    with timed(seconds, "validation"):  # the gate becomes one check among the others, which are all made
        run(validate, stages.validation.model_copy(update={"min_ssim": None}))
    return config.case(name, seconds["validation"])
