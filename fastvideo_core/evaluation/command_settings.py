"""The settings of `fvflow generate`, `compare` and `judge`."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from fastvideo_core.config.settings import CommaSeparated, Location
from fastvideo_core.files.locations import join
from fastvideo_core.inputs.prompts.listed import ListedPrompt
from fastvideo_core.measures.settings import PICTURE_MODEL, MeasureSettings, OptionalModel
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.models.lora.files import LoraNames
from fastvideo_core.sampling.video_settings import MAX_VIDEOS_OF_A_PROMPT, DraftSettings, PromptSettings
from fastvideo_core.training.common_settings import CommonSettings


class GenerationSettings(DraftSettings):
    """Which videos to generate, and with which LoRAs."""

    heading = "Generating"

    model_path: ModelPath
    """The model to sample: a base model as for `train`, an export, a snapshot, or the folder of a run."""
    output_dir: Location
    """The folder for each mp4 and a .json of its settings. A video that is already there is not generated again."""
    lora: LoraNames = ()
    """A LoRA of any trainer, as FILE[:STRENGTH], a folder, or owner/name[/FILE] on the Hub. May be repeated."""
    num_videos: int = Field(1, gt=0, le=MAX_VIDEOS_OF_A_PROMPT)
    """Number of videos for each prompt. Their seeds count up from the prompt's own seed, or from --seed."""

    @model_validator(mode="after")
    def _check_has_prompt(self) -> Self:
        if not self.has_prompts:
            raise ValueError("there is nothing to generate. Give --prompt or --prompt-file")
        return self


class ComparisonSettings(MeasureSettings, DraftSettings):
    """The settings of `fvflow compare`, and its run."""

    heading = "Comparing"

    output_dir: Location | None = None
    """The folder for report.html and the videos, which later comparisons reuse. Default: comparison/ in the run."""
    strengths: Annotated[tuple[float, ...], CommaSeparated, Field(min_length=1)] = (1.0,)
    """The strengths at which each LoRA snapshot is shown, such as 0.6,1."""
    steps: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """The training steps whose snapshots are shown, such as 500,1000. Default: up to 8, evenly spaced, and the best."""
    lora: LoraNames = ()
    """A LoRA to add to every snapshot, as in `generate`, such as a 4-step one. Default: the run's --validation-lora."""
    inherit_sampling: bool = True
    """Take whatever is not given from a run that has --validation-prompts or --validation-lora, to sample as it did."""
    model_path: ModelPath | None = None  # type: ignore[assignment]
    """The base model, if it has moved. Other weights are refused. Default: the one that the run was trained from."""
    run: Location
    """The run to compare: the --output-dir of `fvflow train` or `fvflow run`. It may still be training."""

    @property
    def output_folder(self) -> str:
        return self.output_dir or join(self.run, "comparison")

    def inherited_prompts(self, run: CommonSettings) -> tuple[ListedPrompt, ...]:
        return run.validation_prompts if self.inherit_sampling and not self.has_prompts else ()

    def with_sampling_of(self, run: CommonSettings) -> Self:
        """Fill in the settings that are not given with those of the run's validation."""
        if not self.inherit_sampling or not (run.validation_prompts or run.validation_lora):
            return self
        inherited: dict[str, Any] = {
            "lora": run.validation_lora,
            "guidance_scale": run.validation_guidance_scale,
            "solver": run.validation_solver,
            "height": run.num_height,
            "width": run.num_width,
            "num_frames": run.num_frames,
            "base_precision": run.base_precision,
            "seed": run.seed,
        }
        if run.validation_sigmas and not (self.num_inference_steps or self.flow_shift or self.solver == "scheduler"):
            inherited["sigmas"] = run.validation_sigmas
        elif not self.sigmas:
            steps = run.validation_sampling_steps or (len(run.validation_sigmas) or None,)
            inherited |= {"num_inference_steps": steps[0], "flow_shift": run.validation_flow_shift}
        return self.model_copy(update={name: value for name, value in inherited.items() if not self.is_given(name)})


class JudgingSettings(PromptSettings):
    """Which student to judge, on how many videos, and what it must reach."""

    heading = "Judging"

    model_path: ModelPath
    """The student to judge: an export, a snapshot, or the folder of its run."""
    output_dir: Location
    """The folder for judgement.json, report.html and the videos. The teacher's videos are reused for other students."""
    teacher_path: ModelPath | None = None
    """Where the student's teacher is, if it has moved or the student names none. Other weights are refused."""
    max_prompts: PositiveInt = 8
    """Number of the dataset's captions to use if you give no prompts. Held-out captions are preferred."""
    num_videos: int = Field(8, ge=2, le=MAX_VIDEOS_OF_A_PROMPT)
    """Number of videos from each model for each prompt. Fewer videos give noisier scores."""
    max_distance: NonNegativeFloat = 0.5
    """Limit on the student's energy distance, as a fraction of the unguided teacher's at the student's few steps."""
    min_detail: NonNegativeFloat = 0.85
    """Minimum detail (high-frequency energy) of the student's videos, as a share of the teacher's."""
    max_detail: NonNegativeFloat = 1.5
    """Maximum detail of the student's videos, as a multiple of the teacher's. More is grain or oversaturation."""
    min_motion: NonNegativeFloat = 0.5
    """Minimum motion (optical flow) of the student's videos, as a share of the teacher's."""
    min_diversity: NonNegativeFloat = 0.5
    """Minimum diversity (distance between seeds) of the student's videos, as a share of the teacher's."""
    picture_model: OptionalModel = PICTURE_MODEL
    """The image model that tells whether seeds differ in content, too: a Hub id, a folder, or none."""

    @model_validator(mode="after")
    def _check_detail_range(self) -> Self:
        if self.min_detail > self.max_detail:
            raise ValueError(f"no student could pass. Raise --max-detail to at least --min-detail, {self.min_detail:g}")
        return self
