"""From scratch: fine-tunes for T2V and I2V, a rollout and two students -> compare -> record -> notify."""

from pathlib import Path
from typing import Any, Self, cast

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.utilities.annotations import quote
from prefect.utilities.asyncutils import run_coro_as_sync

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import Settings
from fastvideo_core.errors import FvflowError, RequestError, WorkError
from fastvideo_core.evaluation.nightly.cases import (
    DISTILLED,
    ROLLOUT,
    TRAINED,
    NightlyCase,
    tiny_cases,
    write_tiny_clips,
)
from fastvideo_core.evaluation.nightly.evidence import NightlyResult, Tolerances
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
from fastvideo_core.models.families import open_model
from fastvideo_core.preprocess.parts.recipe import check_task
from fastvideo_core.process.meter import timed
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from flows.checks import check_distillation, check_pipeline
from flows.distill import distill
from flows.distill_settings import DistillSettings
from flows.flow import flow
from flows.preprocess import preprocess
from flows.settings import NightlySettings, PipelineSettings, PreprocessSettings
from flows.train import train
from flows.validate import validate
from tasks.executor import ray_executor, task
from tasks.runtime.prefect_server import is_embedded
from tasks.settings import ClusterSettings

_TASKS = {"t2v": "t2v", "i2v": "i2v", ROLLOUT: "ode_trajectory"}
_NAMES = (*_TASKS, *DISTILLED)
_CHOSEN_FOR_THE_USER = ("output_dir", "data_path", "ray_address")
_INSPECTOR = "fastvideo_core.evaluation.nightly.inspector:Inspector"


class NightlyConfig(Settings):
    """The settings of each case that the nightly runs, and its tolerances."""

    t2v: PipelineSettings | None = None
    i2v: PipelineSettings | None = None
    rollout: PreprocessSettings | None = None
    dmd: DistillSettings | None = None
    self_forcing: DistillSettings | None = None
    tolerances: Tolerances = Tolerances()

    @classmethod
    def of(cls, settings: NightlySettings, work: str) -> Self:
        """Read the config, with every output below `work`, which is new, so that nothing is reused or resumed."""
        values = read_config(Path(settings.config), cls) if settings.config else {}
        if not values.keys() & _NAMES:
            values |= tiny_cases(join(work, "clips"))
        cluster = settings.model_dump(include=set(ClusterSettings.model_fields), exclude_none=True)
        for name in values.keys() & _NAMES:
            _check_case(name, values[name])
            values[name] = cluster | values[name] | _fixed_settings(name, values[name], join(work, name))
        return cls.parse(values)

    @property
    def names(self) -> list[str]:
        return [name for name in _NAMES if getattr(self, name)]

    @property
    def trained(self) -> dict[str, PipelineSettings]:
        return {name: stages for name in TRAINED if (stages := getattr(self, name))}

    def check(self, name: str) -> None:
        """Refuse what the case's config shows to be wrong, so that no other case runs in vain."""
        case = getattr(self, name)
        first = case.train if name in TRAINED else case
        model = open_model(first.model_path, first.cache)
        if name == ROLLOUT:
            check_task(case.preprocess_task, model)
        elif name in DISTILLED:
            check_distillation(case, model)
        else:
            check_pipeline(case, model)

    def reads(self, location: str) -> bool:
        datasets = [self.rollout, *(stages.preprocess for stages in self.trained.values())]
        return any(location in dataset.input for dataset in datasets if dataset)

    def case(self, name: str, validation_seconds: float | None = None) -> NightlyCase:
        stages = getattr(self, name)
        if name == ROLLOUT:
            return NightlyCase(name, _flat(preprocess=stages))
        if name in DISTILLED:
            return NightlyCase(name, _flat(**stages.datasets, **stages.runs, judge=stages.judge))
        settings = _flat(preprocess=stages.preprocess, train=stages.train, validation=stages.validation)
        return NightlyCase(name, settings, stages.validation.min_ssim, validation_seconds)


def _check_case(name: str, case: Any) -> None:
    if not isinstance(case, dict):
        raise RequestError(f"'{name}' in the nightly's config must hold keys and values, indented below it.")
    for section in (case, *(value for value in case.values() if isinstance(value, dict))):
        if chosen := [key for key in section if Settings.field_name(str(key)) in _CHOSEN_FOR_THE_USER]:
            raise RequestError(
                f"Remove {chosen[0]} from '{name}' in the nightly's config. Every run starts from scratch in a new "
                "folder below --output-dir, on the Ray of --ray-address."
            )


def _fixed_settings(name: str, case: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return what a case's name decides: its folder, and its task or its objective."""
    if name == ROLLOUT:
        return {"output_dir": join(folder, "dataset"), "preprocess_task": _TASKS[name]}
    fixed: dict[str, Any] = {"output_dir": folder}
    train = case.get("train") or {}
    preprocess = case.get("preprocess")
    if name in DISTILLED and isinstance(train, dict):
        fixed["train"] = train | {"objective": name}
    if name in TRAINED and isinstance(preprocess, dict):
        has_both_ends = name == "i2v" and preprocess.get("preprocess_task") == "flf2v"
        fixed["preprocess"] = preprocess | {"preprocess_task": "flf2v" if has_both_ends else _TASKS[name]}
    return fixed


def _flat(**stages: Settings) -> dict[str, Any]:
    dumps = {stage: settings.model_dump(mode="json", exclude={"ray_address"}) for stage, settings in stages.items()}
    return {f"{stage}.{name}": value for stage, dump in dumps.items() for name, value in dump.items()}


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


def load_block(slug: str) -> quote:
    """Before the work, so that a wrong name is not found on the one night that it matters."""
    if is_embedded():
        raise RequestError("--notify needs the Prefect server that holds the block. Set PREFECT_API_URL.")
    try:
        block = run_coro_as_sync(Block.aload(slug))
    except ValueError:
        raise RequestError(
            f"The Prefect server has no block {slug}. Create it under Blocks in the UI; `prefect block ls` lists them."
        ) from None
    if not isinstance(block, NotificationBlock):
        raise RequestError(f"The block {slug} cannot notify. Name a notification block, such as slack-webhook/NAME.")
    return quote(block)


@task(name="notify")
def notify(block: Any, subject: str, body: str) -> list[str]:
    """Returns warnings. They name only the error's type, since its text may hold the secret address."""
    try:
        with block.raise_on_failure():
            block.notify(body, subject)
    except Exception as error:  # noqa: BLE001 - each service has its own errors, and none may hide the regression
        return [f"The notification could not be sent ({type(error).__name__}). Check the block."]
    return []
