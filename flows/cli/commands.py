"""The commands of `fvflow`. A function's name, signature and docstring are its command's name, flags and help.

Each command imports what it needs only when it runs, so that the others start quickly.
"""

import os
import time
from pathlib import Path
from typing import TypeVar

from pydantic import PositiveInt

from fastvideo_core.config.file import read_config
from fastvideo_core.config.settings import flag
from fastvideo_core.errors import WorkError
from fastvideo_core.files.listing import existing_file
from fastvideo_core.files.locations import absolute
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families import open_model
from fastvideo_core.preflight.settings import CalibrationSettings, DoctorSettings, InitSettings
from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.summary import Summary
from flows.cli.registry import command
from flows.cli.shipped import check_config_exists
from flows.distill_settings import DistillSettings
from flows.settings import (
    CalibrateCommandSettings,
    CompareSettings,
    CurateSettings,
    DemoSettings,
    DoctorCommandSettings,
    EvaluateSettings,
    ExportCommandSettings,
    GenerateSettings,
    JudgeSettings,
    NightlySettings,
    PipelineSettings,
    PreprocessSettings,
    ReportCommandSettings,
    RerunSettings,
    ServeSettings,
    TrainFlowSettings,
    ValidateSettings,
)
from flows.staged_settings import StagedSettings
from flows.work.dispatch import run_flow
from flows.work.jobs import run_job
from flows.work.notifications import run_and_notify
from flows.work.stages import summary_if_up_to_date
from tasks.settings import JobSettings, NotifySettings
from tasks.ui.progress import Bar, TerminalExecutor
from tasks.ui.terminal import console

_WATCH_SECONDS = 3

Stages = TypeVar("Stages", bound=StagedSettings)


@command
def demo(*, settings: DemoSettings) -> Summary:
    """Run the whole pipeline on the tiny model, offline."""
    return run_flow("demo", settings)


@command
def doctor(*, settings: DoctorCommandSettings) -> Summary:
    """Check this machine, a model and a storage location before a real run, and benchmark the kernel variants."""
    with imports_without_gc():
        from fastvideo_core.preflight.doctor import diagnose

    with Bar("doctor") as bar:
        diagnosis = diagnose(DoctorSettings.extract_from(settings), bar.meter.tick)
    if failed := [check.name for check in diagnosis.checks if not check.passed]:
        raise WorkError(f"These checks failed: {', '.join(failed)}.", diagnosis)
    return diagnosis


@command
def init(folder: str, /, *, settings: InitSettings) -> Summary:
    """Look at a folder of clips and at the GPUs, and write a short config for a LoRA or a student that fits them.

    Args:
        folder: The clips, as for --input. Another trainer's dataset file, here or at the folder's top, is followed.
    """
    from fastvideo_core.preflight.init.config import write_first_config

    return write_first_config(absolute(folder), settings)


@command
def run(
    config: Path, /, *, settings: JobSettings, dry_run: bool = False, max_samples: PositiveInt | None = None
) -> Summary:
    """Run the whole pipeline from one YAML file.

    Args:
        config: The file, with model_path, output_dir and a section for each stage.
        dry_run: Only check the whole config, and estimate its disk, memory and hours.
        max_samples: A trial: take this many samples through every stage, in trial/. The full run reuses their rows.
    """
    from flows import checks

    stages = _read_stages(PipelineSettings, config, settings)
    stages = stages.as_trial(max_samples) if max_samples else stages
    if dry_run:
        with Bar("filter") as bar:
            return checks.dry_run(stages, bar.meter.tick)

    def check_and_run() -> Summary:
        checks.check_pipeline(stages, open_model(stages.train.model_path, stages.train.cache))
        return run_flow("pipeline", stages)

    return run_and_notify("run", stages, check_and_run)


@command
def distill(config: Path, /, *, settings: JobSettings, dry_run: bool = False) -> Summary:
    """Go from prompts to a few-step student that is judged against its teacher, from one YAML file.

    Args:
        config: The file, with model_path, output_dir and a section for each stage.
        dry_run: Only check the whole config, and plan the memory and disk of its training.
    """
    from flows import checks

    stages = _read_stages(DistillSettings, config, settings)
    if dry_run:
        return checks.forecast_distillation(stages)

    def check_and_run() -> Summary:
        checked = checks.check_distillation(stages, open_model(stages.model_path, stages.cache))
        return run_flow("distill", checked)

    return run_and_notify("distill", stages, check_and_run)


def _read_stages(settings_class: type[Stages], config: Path, flags: JobSettings) -> Stages:
    """Read a config. The command's flags replace its keys at the top level."""
    check_config_exists(config)
    return settings_class.parse(read_config(config, settings_class) | flags.model_dump(exclude_none=True))


@command
def curate(*, settings: CurateSettings) -> Summary:
    """Cut, score, deduplicate and caption raw footage, into a table of clips that you can edit."""
    from fastvideo_core.curation.run import refilter_from_cache
    from fastvideo_core.report.refresh import refresh_contact_sheet

    may_need_no_flow = not os.environ.get("PREFECT_API_URL") and Storage(settings.output_dir).children()
    summary = refilter_from_cache(settings) if may_need_no_flow else None
    if summary:
        refresh_contact_sheet(settings.output_dir)
    return run_flow("curate", settings, known_result=summary)


@command
def plan(*, settings: PreprocessSettings, verdicts: Path | None = None, calibration: str | None = None) -> Summary:
    """Say what preprocess would keep, reject and reuse, without loading weights or writing to the output.

    Args:
        verdicts: Write one JSON line for each sample to this file.
        calibration: Estimate the hours from this file, which `fvflow calibrate --output-file` wrote.
    """
    from fastvideo_core.preflight.calibration_file import Calibration
    from fastvideo_core.preprocess.plan_checks import summarise_plan, verdicts_path, write_verdicts
    from fastvideo_core.preprocess.screened_input import check_usable, list_input, resolve_request, screen_input

    verdicts = verdicts_path(verdicts) if verdicts else None
    measured = Calibration.read(absolute(calibration)) if calibration else None
    request = resolve_request(settings, open_model(settings.model_path, settings.cache))
    with Bar("list"):
        listed = list_input(request)
    with Bar("filter") as bar:
        screened_input = screen_input(listed, bar.meter.tick)
    del listed  # there may be a million entries
    if verdicts:
        write_verdicts(verdicts, screened_input.verdict_lines())
    check_usable(screened_input)
    summary = summarise_plan(screened_input)
    if not measured:
        return summary
    hours = measured.hours(screened_input.recipe, summary.to_encode, summary.rollout_solver)
    return summary.model_copy(update={"hours": hours, "hours_on": measured.device})


@command
def calibrate(*, settings: CalibrateCommandSettings) -> Summary:
    """Measure each solver's error and cost, and each encoder's speed, on a few samples and this machine."""
    from fastvideo_core.preprocess.screened_input import resolve_request
    from flows.checks import check_inputs_exist

    resolve_request(settings, open_model(settings.model_path, settings.cache))  # refuses before the slow imports
    check_inputs_exist(settings)
    with imports_without_gc():
        from fastvideo_core.preflight.calibrate import calibrate

    with Bar("calibrate") as bar:
        return calibrate(CalibrationSettings.extract_from(settings), bar.meter.tick)


@command
def preprocess(*, settings: PreprocessSettings) -> Summary:
    """Build or update a dataset, running a model only for what changed."""
    return run_flow("preprocess", settings, known_result=summary_if_up_to_date(settings))


@command
def status(output_dir: str, /, *, watch: bool = False, gpu_hour_price: float | None = None) -> Summary:
    """Show the state of a dataset or a training run: what goes on now, its time left, its cost, and any damage.

    Args:
        output_dir: The --output-dir of curate, preprocess, train, run or distill.
        watch: Follow the run that is under way until it ends.
        gpu_hour_price: What one GPU costs for an hour, in any currency.
    """
    from fastvideo_core.report.status import folder_costs, folder_status

    price = JobSettings.parse({"gpu_hour_price": gpu_hour_price}, flag).gpu_hour_price
    location = absolute(output_dir)
    current = folder_status(location)
    shown = None
    while watch and current.state == "running":
        position = current.activity and (current.activity.step, current.activity.done)
        if console.is_terminal or position != shown:
            console.print(" ".join(current.describe_activity()))
            shown = position
        time.sleep(_WATCH_SECONDS)
        current = folder_status(location)
    current.set_footer(folder_costs(location, current, price))
    return current


@command
def rerun(output_dir: str, /, *, settings: RerunSettings) -> Summary:
    """Preprocess again with the stored settings: redo failed, damaged and unfinished shards, and changed inputs.

    Args:
        output_dir: The folder or URL of the dataset.
    """
    summary = None if settings.shard else summary_if_up_to_date(settings.merge_with_stored())
    return run_flow("rerun", settings, known_result=summary)


@command
def verify(output_dir: str, /, *, settings: JobSettings) -> Summary:
    """Check every byte of a dataset, and mark damaged shards for rerun.

    Args:
        output_dir: The folder or URL of the dataset.
    """
    from fastvideo_core.dataset.verify import verify_dataset

    return run_job("verify", settings, lambda: verify_dataset(absolute(output_dir), TerminalExecutor()).checked())


@command
def gc(output_dir: str, /, *, settings: NotifySettings, force: bool = False) -> Summary:
    """Remove a dataset's superseded and staged files. Readers of older versions lose their files.

    Args:
        output_dir: The folder or URL of the dataset.
        force: Also remove the staged work of an unfinished run.
    """
    from fastvideo_core.dataset.cleanup import collect_garbage

    return collect_garbage(absolute(output_dir), force=force)


@command
def train(*, settings: TrainFlowSettings) -> Summary:
    """Fine-tune a video transformer under torchrun, and export it in diffusers format."""
    if settings.dry_run:
        from fastvideo_core.api import forecast_training

        return forecast_training(settings)
    return run_flow("train", settings)


@command
def compare(run: str, /, *, settings: CompareSettings) -> Summary:
    """Put a run's snapshots beside its base model on one page, with their loss and measures, and name the best step.

    Args:
        run: The --output-dir of train or run. It may still be training.
    """
    return run_flow("compare", settings)


@command
def evaluate(videos: list[str], /, *, settings: EvaluateSettings) -> Summary:
    """Measure videos or models, with intervals, and say which differ beyond chance.

    Args:
        videos: One or more inputs as for --input, or models, exports and runs, which are sampled on the same prompts.
    """
    return run_flow("evaluate", settings)


@command
def generate(*, settings: GenerateSettings) -> Summary:
    """Generate videos from prompts, with a base model, an export or a run, and any LoRAs."""
    from fastvideo_core.evaluation.generation import generate_planned, plan_generation

    plan = plan_generation(settings)
    max_prompts_without_ray = 0 if settings.ray_address else 1
    if len({request.case.number for request in plan.pending}) > max_prompts_without_ray:
        return run_flow("generate", settings)
    return run_job("generate", settings, lambda: generate_planned(plan, TerminalExecutor()))


@command
def validate(*, settings: ValidateSettings) -> Summary:
    """Generate videos, score them against their references, and gate on the mean SSIM."""
    return run_flow("validate", settings)


@command
def judge(*, settings: JudgeSettings) -> Summary:
    """Compare a student's videos with its teacher's as distributions, and gate on that."""
    return run_flow("judge", settings)


@command
def ssim(first: str, second: str, /) -> Summary:
    """Compare two videos of the same length and size.

    Args:
        first: A video's path or URL.
        second: The video to compare it with.
    """
    for location in (first, second):
        existing_file(absolute(location))  # refuses before the slow imports
    with imports_without_gc():
        from fastvideo_core.sampling.ssim import compare_videos

    return compare_videos(absolute(first), absolute(second))


@command
def report(output_dir: str, /, *, settings: ReportCommandSettings) -> Summary:
    """Write report.html for a curation, a dataset, a training run, generated videos, a whole run or a nightly.

    Args:
        output_dir: The --output-dir of the command to report on.
    """
    from fastvideo_core.report.page import write_report

    return write_report(absolute(output_dir), settings)


@command
def export(run: str, /, *, settings: ExportCommandSettings) -> Summary:
    """Write one step of a run as 16-bit files to share, with samples, a model card and a ComfyUI workflow.

    Args:
        run: The --output-dir of train, run or distill. It may still be training.
    """
    from fastvideo_core.sharing.export import export_step

    return export_step(settings)


@command
def nightly(*, settings: NightlySettings) -> Summary:
    """Preprocess, overfit, roll out, distil and generate from scratch, and compare the results with a baseline."""
    return run_flow("nightly", settings)


@command
def serve(*, settings: ServeSettings) -> Summary:
    """Run a Prefect server with its UI, a worker and every deployment, until Ctrl-C."""
    from flows.cli.serve import serve

    return serve(settings)
