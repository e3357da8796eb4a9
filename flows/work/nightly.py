"""The work of `fvflow nightly`, a regression test of the whole system, and the config of its cases.

It runs each case (fine-tunes, a rollout, distillations) from scratch, compares the results with the baseline, adds them
to the history, and fails if they regressed.
"""

from pathlib import Path
from typing import Any, Self

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import REPORTING_KEYS, Settings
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
from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.models.families import open_model
from fastvideo_core.preprocess.parts.choosing import check_preprocess_task
from fastvideo_core.process.meter import timed
from fastvideo_core.report.settings import ReportSettings
from flows.checks import check_distillation, check_pipeline
from flows.distill_settings import DistillSettings
from flows.settings import NightlySettings, PipelineSettings, PreprocessSettings
from flows.work.dispatch import run_subflow
from tasks.executor import ray_executor
from tasks.settings import ClusterSettings, JobSettings

_CASE_NAMES = (*TRAINED, ROLLOUT, *DISTILLED)
_RESERVED_KEYS = ("output_dir", "data_path", "video_store", "ray_address")
_INSPECTOR = "fastvideo_core.evaluation.nightly.inspector:Inspector"


class NightlyConfig(Settings):
    """The settings of each case that the nightly runs, and its tolerances."""

    t2v: PipelineSettings | None = None
    i2v: PipelineSettings | None = None
    rollout: PreprocessSettings | None = None
    dmd: DistillSettings | None = None
    self_forcing: DistillSettings | None = None
    tolerances: Tolerances = Tolerances()
    measures: MeasureSettings = MeasureSettings()  # for the videos of t2v and i2v

    @classmethod
    def of(cls, settings: NightlySettings, work: str) -> Self:
        """Read the user's config, or take the tiny cases. Output goes to the new folder `work`, so none is reused."""
        values = read_config(Path(settings.config), cls) if settings.config else {}
        if not values.keys() & _CASE_NAMES:
            values |= tiny_cases(join(work, "clips"))
        cluster = settings.model_dump(include=set(ClusterSettings.model_fields), exclude_none=True)
        for name in values.keys() & _CASE_NAMES:
            _check_case(name, values[name])
            values[name] = cluster | values[name] | _fixed_settings(name, values[name], join(work, name))
        return cls.parse(values)._with_fixed_solvers()

    def _with_fixed_solvers(self) -> Self:
        """Give rollouts Euler's steps by default. A measured solver could change between nights, like a regression."""

        def fixed(rollouts: PreprocessSettings | None) -> PreprocessSettings | None:
            return rollouts and rollouts.model_copy(update={"solver": rollouts.solver or "euler"})

        student = self.self_forcing
        student = student and student.model_copy(update={"rollouts": fixed(student.rollouts)})
        return self.model_copy(update={"rollout": fixed(self.rollout), "self_forcing": student})

    @property
    def names(self) -> list[str]:
        return [name for name in _CASE_NAMES if getattr(self, name)]

    def check(self, name: str) -> None:
        """Check a case's settings before any case runs, so that no time is spent in vain."""
        case = getattr(self, name)
        model_settings = case.train if name in TRAINED else case
        model = open_model(model_settings.model_path, model_settings.cache)
        if name == ROLLOUT:
            check_preprocess_task(case.preprocess_task, model)
        elif name in DISTILLED:
            check_distillation(case, model)
        else:
            check_pipeline(case, model)

    def has_input(self, location: str) -> bool:
        datasets = [self.rollout, *(getattr(self, name).preprocess for name in self.names if name in TRAINED)]
        return any(location in dataset.input for dataset in datasets if dataset)

    def case(self, name: str, validation_seconds: float | None = None) -> NightlyCase:
        """Describe a finished case for the comparison with the baseline."""
        stages = getattr(self, name)
        if name == ROLLOUT:
            return NightlyCase(name, _flatten(preprocess=stages))
        if name in DISTILLED:
            return NightlyCase(name, _flatten(**stages.stages_in_order))
        settings = _flatten(preprocess=stages.preprocess, train=stages.train, validation=stages.validation)
        return NightlyCase(name, settings, stages.validation.min_ssim, validation_seconds, self.measures)


def _check_case(name: str, case: Any) -> None:
    if not isinstance(case, dict):
        raise RequestError(f"'{name}' in the nightly's config must hold keys and values, indented below it.")
    for section in (case, *(value for value in case.values() if isinstance(value, dict))):
        if reserved := [key for key in section if Settings.field_name(str(key)) in _RESERVED_KEYS]:
            raise RequestError(
                f"Remove {reserved[0]} from '{name}' in the nightly's config. Every run starts from scratch in a new "
                "folder below --output-dir, on the Ray of --ray-address."
            )


def _fixed_settings(name: str, case: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return what a case's name decides: its folder, and its task or its objective."""
    if name == ROLLOUT:
        return {"output_dir": join(folder, "dataset"), "preprocess_task": "ode_trajectory"}
    fixed: dict[str, Any] = {"output_dir": folder}
    train = case.get("train") or {}
    preprocess = case.get("preprocess")
    if name in DISTILLED and isinstance(train, dict):
        fixed["train"] = train | {"objective": name}
    if name in TRAINED and isinstance(preprocess, dict):
        has_both_ends = name == "i2v" and preprocess.get("preprocess_task") == "flf2v"
        fixed["preprocess"] = preprocess | {"preprocess_task": "flf2v" if has_both_ends else name}
    return fixed


def _flatten(**stages: Settings) -> dict[str, Any]:
    """Return the stages' settings as one dict, with keys such as `train.seed`."""
    ignored = {"ray_address", *REPORTING_KEYS}
    dumps = {stage: settings.model_dump(mode="json", exclude=ignored) for stage, settings in stages.items()}
    return {f"{stage}.{name}": value for stage, dump in dumps.items() for name, value in dump.items()}


def nightly(settings: NightlySettings) -> NightlySummary:
    folder = NightlyFolder(settings.output_dir)
    run = new_run()
    work = join(settings.output_dir, folder.work(run))
    config = NightlyConfig.of(settings, work)
    folder.claim()

    cause = None
    current_case = "nightly"  # the case to blame for a crash
    try:
        with ray_executor(settings) as executor:
            clips = join(work, "clips")
            if config.has_input(clips):
                executor.step("generate clips", lambda: write_tiny_clips(clips))
            for current_case in config.names:
                config.check(current_case)
            cases = []
            for current_case in config.names:
                cases.append(_run_case(current_case, config))
            current_case = "nightly"
            arguments = settings.output_dir, config.tolerances, settings.gate_throughput
            with executor.pool(WorkerSpec[Any](_INSPECTOR, lambda _: arguments, [work])) as pool:
                result = pool.run("compare", lambda worker: worker.judge(run, cases))
    except Exception as error:  # noqa: BLE001 - a crash is the plainest regression, so it is recorded and notified
        result = crashed_run_result(run, current_case, describe_error(error))
        cause = error

    with ray_executor(settings) as executor:
        recorded, summary = executor.step("record", lambda: _record_run(folder, result, settings))
    message = failure_message(recorded, settings.output_dir, settings.config)
    if message:
        error_class = RequestError if isinstance(cause, RequestError) else WorkError
        raise error_class(message, summary) from cause
    return summary


def _record_run(
    folder: NightlyFolder, result: NightlyResult, settings: NightlySettings
) -> tuple[NightlyResult, NightlySummary]:
    """Add the result to the history, prune old runs and write the report. Return the stored result and a summary."""
    from fastvideo_core.report.page import write_report  # slow, and a refused nightly does not need it

    result = add_to_history(folder, result, accept=settings.accept)
    summary = NightlySummary.of(result, folder.storage.root)
    try:
        folder.prune(settings.keep_runs)
        return result, summary.model_copy(update={"report": write_report(folder.storage.root, ReportSettings()).report})
    except (FvflowError, OSError) as error:  # the status stands, and must still be notified
        warning = f"The report was not written ({describe_error(error)})."
        return result, summary.model_copy(update={"warnings": [*summary.warnings, warning]})


def _run_case(name: str, config: NightlyConfig) -> NightlyCase:
    """Run a case's stages as subflows."""

    def run(flow: str, settings: JobSettings) -> None:
        run_subflow(flow, settings, run_name=f"{name} {flow}")

    stages = getattr(config, name)
    seconds: dict[str, float] = {}
    if name == ROLLOUT:
        run("preprocess", stages)
    elif name in DISTILLED:
        try:
            run("distill", stages)
        except WorkError as error:
            if "judge" not in error.summary:  # a failed judgement is reported later, along with all other checks
                raise
    else:
        run("preprocess", stages.preprocess)
        run("train", stages.train)
        with timed(seconds, "validation"):  # with no minimum SSIM, since the comparison with the baseline checks it
            run("validate", stages.validation.model_copy(update={"min_ssim": None}))
    return config.case(name, seconds.get("validation"))
