"""The work of `fvflow run` (from curate to evaluate), and the loop that runs a flow's stages."""

from fastvideo_core.curation.clip import CurationSummary
from fastvideo_core.errors import FvflowError
from fastvideo_core.models.families import open_model
from fastvideo_core.summary import StagedSummary
from flows.checks import check_prompt_files, check_stages
from flows.settings import PipelineSettings, PreprocessSettings
from flows.staged_settings import StagedSettings
from flows.work.dispatch import run_subflow
from flows.work.stages import summary_if_up_to_date
from tasks.executor import ray_executor

_FLOW_OF_STAGE = {"rollouts": "preprocess", "ode_init": "train"}  # any other stage has its flow's name


def pipeline(settings: PipelineSettings) -> StagedSummary:
    with ray_executor(settings) as executor:
        # Check every stage's settings first, so that a mistake does not show only after hours.
        model = executor.step("download model", lambda: open_model(settings.train.model_path, settings.train.cache))
        executor.step("check training", lambda: check_stages(settings, model))
        executor.step("check validation file", lambda: check_prompt_files(settings, model))
        return run_stages(settings, failure_at_top_level=True)


def run_stages(settings: StagedSettings, *, failure_at_top_level: bool = False) -> StagedSummary:
    """Run each stage as a subflow. An error carries the summaries of the stages so far.

    With `failure_at_top_level`, --json has the fields of a failed stage as that stage's own command would print them.
    """
    summary = StagedSummary(output_dir=settings.output_dir, top_level=("validate",))
    for name, stage in settings.stages_in_order.items():
        try:
            up_to_date = summary_if_up_to_date(stage) if isinstance(stage, PreprocessSettings) else None
            result = run_subflow(_FLOW_OF_STAGE.get(name, name), stage, run_name=name, known_result=up_to_date)
            summary.stages[name] = result
            if isinstance(result, CurationSummary):
                result.check_any_kept()
        except FvflowError as error:
            summary.failed_stage = name
            if error.result:
                summary.stages[name] = error.result
                if failure_at_top_level:
                    summary.top_level += (name,)
            error.result = summary
            raise
    return summary
