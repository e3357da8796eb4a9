"""The stages as Python functions. Each runs in the caller's process what its command runs on Ray."""

from collections.abc import Mapping
from typing import Any

from fastvideo_core.curation.clip import CurationSummary
from fastvideo_core.curation.run import curate_footage
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.evaluation.command_settings import ComparisonSettings, GenerationSettings, JudgingSettings
from fastvideo_core.evaluation.comparison import compare_run
from fastvideo_core.evaluation.comparison_summary import ComparisonSummary
from fastvideo_core.evaluation.generation import GenerationSummary, generate_prompts
from fastvideo_core.evaluation.judging import JudgingSummary, judge_model
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.evaluation.scoring.stage import evaluate_sets
from fastvideo_core.evaluation.scoring.summary import EvaluationSummary
from fastvideo_core.evaluation.validation import validate_model
from fastvideo_core.executor import Executor, LocalExecutor, OnProgress
from fastvideo_core.files.locations import parent
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.stage import preprocess_dataset
from fastvideo_core.preprocess.summaries import BuildSummary
from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.report.refresh import refreshing_contact_sheet
from fastvideo_core.sampling.results import ValidationSummary
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.sharing.export import ExportSummary, export_step
from fastvideo_core.sharing.settings import ExportSettings
from fastvideo_core.training.checks import check_before_loading
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import Forecast, TrainSummary


def curate_clips(
    settings: CurationSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> CurationSummary:
    """Write or update a table of clips, as `fvflow curate` does. It decodes only what has no annotations yet."""
    settings = CurationSettings.coerce(settings)
    with refreshing_contact_sheet(settings.output_dir):
        return curate_footage(settings, LocalExecutor(on_progress))


def build_dataset(
    settings: DatasetSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> BuildSummary:
    """Build or update a dataset in this process, as `fvflow preprocess` does on actors.

    `on_progress(stage, done, total)` is called as files are screened and samples are finished. Raises a ValueError
    for a wrong request, and a RuntimeError if samples failed; finished shards are kept in either case.
    """
    return preprocess_dataset(DatasetSettings.coerce(settings), LocalExecutor(on_progress))


def train_model(settings: TrainSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None) -> TrainSummary:
    """Train in this process, as the only rank or as one rank of the caller's torchrun, and export the model.

    It resumes as `fvflow train` does. `on_progress` is called after each step with "train", the step and the last step.
    """
    settings = TrainSettings.coerce(settings)
    check_before_loading(settings)
    with imports_without_gc():
        from fastvideo_core.training import run

    return run.train_model(settings, on_progress=on_progress)


def forecast_training(settings: TrainSettings | Mapping[str, Any]) -> Forecast:
    """Check a run and estimate its needs, as `--dry-run` does. With `gpu_memory` set, no dataset has to exist yet."""
    settings = settings if isinstance(settings, TrainSettings) else TrainSettings.coerce(settings)
    check_before_loading(settings.model_copy(update={"dry_run": True}))
    with imports_without_gc():
        from fastvideo_core.training import forecast

    return forecast.forecast_training(settings)


def generate_videos(
    settings: ValidationSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> ValidationSummary:
    """Generate videos in this process, score them against their references, and write them beside ssim.json.

    `settings` has the keys of `fvflow validate`. `on_progress` is given the stage, which is "validate", the videos
    that are done and the total that was not stored. A wrong request raises a `ValueError`. A mean SSIM below
    `min_ssim` raises a `RuntimeError`, whose `summary` is what ssim.json holds.
    """
    return validate_model(ValidationSettings.coerce(settings), LocalExecutor(on_progress)).checked()


def generate_from_prompts(
    settings: GenerationSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> GenerationSummary:
    """Write a video for each prompt and seed in this process, with any LoRAs, unless it is there already.

    `settings` has the keys of `fvflow generate`. `on_progress` is given "generate", the videos that are done and
    their total.
    """
    return generate_prompts(GenerationSettings.coerce(settings), LocalExecutor(on_progress))


def compare_snapshots(
    settings: ComparisonSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> ComparisonSummary:
    """Compare a run's snapshots with its base model in this process, write the page, and name the best step.

    `settings` has the keys of `fvflow compare`, and `run`. `on_progress` is given "compare losses", "compare" or
    "compare measures", the jobs that are done and their total.
    """
    return compare_with_page(ComparisonSettings.coerce(settings), LocalExecutor(on_progress))


def judge_student(
    settings: JudgingSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> JudgingSummary:
    """Compare a student's videos with its teacher's in this process, and write judgement.json and the report.

    `settings` has the keys of `fvflow judge`. `on_progress` is given "judge", the videos that are done and their
    total. A student that does not pass raises a `RuntimeError`, whose `summary` is what judgement.json holds.
    """
    return judge_with_page(JudgingSettings.coerce(settings), LocalExecutor(on_progress))


def evaluate_videos(
    settings: EvaluationSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> EvaluationSummary:
    """Measure sets of videos, or models, in this process, and write the page and the tables.

    `settings` has the keys of `fvflow evaluate`, and `videos`. `on_progress` is given "generate", "evaluate" or
    "captions", the items that are done and the total that was not stored.
    """
    return evaluate_with_page(EvaluationSettings.coerce(settings), LocalExecutor(on_progress))


def export_run(settings: ExportSettings | Mapping[str, Any]) -> ExportSummary:
    """Write one step of a run as files to share: 16-bit weights, samples, a model card and a ComfyUI workflow.

    `settings` has the keys of `fvflow export`, and `run`. With `push_to`, the files are also uploaded to the Hub.
    """
    return export_step(ExportSettings.coerce(settings))


def compare_with_page(settings: ComparisonSettings, executor: Executor) -> ComparisonSummary:
    """Compare a run's snapshots, and write the report's page."""
    summary = compare_run(settings, executor)
    _write_page(parent(summary.report))
    return summary


def judge_with_page(settings: JudgingSettings, executor: Executor) -> JudgingSummary:
    """Judge a student and write the report's page. Raise if the student does not pass."""
    summary = judge_model(settings, executor)
    _write_page(summary.output_dir)
    return summary.checked()


def evaluate_with_page(settings: EvaluationSettings, executor: Executor) -> EvaluationSummary:
    """Evaluate videos or models, and write the report's page."""
    summary = evaluate_sets(settings, executor)
    _write_page(summary.output_dir)
    return summary


def _write_page(folder: str) -> None:
    from fastvideo_core.report.page import write_report  # imported here, since the other stages do not need it
    from fastvideo_core.report.settings import ModelFreeReportSettings

    write_report(folder, ModelFreeReportSettings())
