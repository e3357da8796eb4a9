"""From scratch: fine-tunes for T2V and I2V, a rollout and two students -> compare -> record -> notify."""

from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.evaluation.nightly.cases import DISTILLED, ROLLOUT, NightlyCase
from fastvideo_core.evaluation.nightly.folder import NightlyFolder, new_run
from fastvideo_core.evaluation.nightly.outcome import broken_off, failure_message
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.locations import join
from fastvideo_core.process.meter import timed
from flows.distill import distill
from flows.flow import Summary, flow
from flows.nightly_config import NightlyConfig
from flows.preprocess import preprocess
from flows.settings import NightlySettings
from flows.train import train
from flows.validate import validate
from tasks.notification import load_block, notify
from tasks.regression import compare, record_run, write_clips
from tasks.runtime.cluster import ray_cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import INSPECTOR


@flow(name="nightly")
def nightly(settings: NightlySettings) -> Summary:
    """Preprocess, overfit, roll out, distil and generate from scratch, and compare the results with a baseline."""
    folder, run = NightlyFolder(settings.output_dir), new_run()
    work = join(settings.output_dir, folder.work(run))
    config = NightlyConfig.of(settings, work)
    block = load_block(settings.notify) if settings.notify else None
    folder.claim()

    cases, cause, doing = list[NightlyCase](), None, "nightly"
    try:
        with ray_cluster(settings) as cluster:
            cluster.start()
            if config.reads(clips := join(work, "clips")):
                write_clips(clips)
            for doing in config.names:
                config.check(doing)
            for doing in config.names:
                cases.append(_run_case(doing, config))
            doing = "nightly"
            given = settings.output_dir, config.tolerances, settings.gate_throughput
            with ActorPool(cluster, settings, INSPECTOR, 1, [work], arguments=lambda _: given) as pool:
                result = compare(pool, run, cases)
    except Exception as error:  # noqa: BLE001 - a crash is the plainest regression, so it is recorded and notified
        result, cause = broken_off(run, doing, describe(error)), error

    result, entered = record_run(folder, result, accept=settings.accept, keep_runs=settings.keep_runs)
    summary: Summary = entered.model_dump(mode="json")
    if message := failure_message(result, settings.output_dir, settings.config):
        if block:
            summary["warnings"] += notify(block, f"fvflow nightly: {result.status}", message)
        raise (RequestError if isinstance(cause, RequestError) else WorkError)(message, summary) from cause
    return summary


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
