"""The settings of `fvflow generate`, `compare` and `judge`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from fastvideo_core.config.settings import CommaSeparated, Location
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.models.lora.files import LoraNames
from fastvideo_core.sampling.video_settings import MAX_VIDEOS_OF_A_PROMPT, PromptSettings


class GenerationSettings(PromptSettings):
    """Which videos to generate, and with which LoRAs."""

    heading = "Generating"

    model_path: ModelPath
    """A base model, as for `train`; an export or a snapshot; or the folder of a run."""
    output_dir: Location
    """Receives each mp4, and a .json of its settings beside it. A video that is there already is not made again."""
    lora: LoraNames = ()
    """A LoRA of any trainer, as FILE[:STRENGTH], a folder, or owner/name[/FILE] on the Hub. May be repeated."""
    num_videos: int = Field(1, gt=0, le=MAX_VIDEOS_OF_A_PROMPT)
    """Videos for each prompt, with the seeds from the prompt's own or from --seed upwards."""

    @model_validator(mode="after")
    def _has_a_prompt(self) -> Self:
        if not self.prompt and not self.prompt_file:
            raise ValueError("there is nothing to generate. Give --prompt or --prompt-file")
        return self


class GridSettings(PromptSettings):
    """Which of a run's snapshots to compare, and on what."""

    heading = "Comparing"

    output_dir: Location | None = None
    """Receives report.html and the videos, which a later comparison reuses. Default: comparison/ in the run."""
    strengths: Annotated[tuple[float, ...], CommaSeparated, Field(min_length=1)] = (1.0,)
    """Show a LoRA at each of these, such as 0.6,1."""
    steps: Annotated[tuple[PositiveInt, ...], CommaSeparated] = ()
    """The snapshots to show, such as 500,1000. Default: up to 8 that are evenly spaced, and the best."""
    model_path: ModelPath | None = None  # type: ignore[assignment]
    """The base model, if it has moved. Other weights are refused. Default: the one that the run was trained from."""


class ComparisonSettings(GridSettings):
    """The settings of `fvflow compare`, and its run."""

    run: Location
    """The --output-dir of `fvflow train` or `fvflow run`. It may still be training."""


class JudgingSettings(PromptSettings):
    """Which student to judge, on how many videos, and what it must reach."""

    heading = "Judging"

    model_path: ModelPath
    """A student's export or snapshot, or the folder of its run."""
    output_dir: Location
    """Receives judgement.json, report.html and the videos. The teacher's are reused for the next student."""
    teacher_path: ModelPath | None = None
    """Where the student's teacher is, if it has moved or the student names none. Other weights are refused."""
    max_prompts: PositiveInt = 8
    """Without prompts of your own, take so many of the dataset's: those that were held out, if any were."""
    num_videos: int = Field(8, ge=2, le=MAX_VIDEOS_OF_A_PROMPT)
    """Videos of each model for each prompt. The fewer, the more the scores owe to chance."""
    max_distance: NonNegativeFloat = 0.5
    """The student's energy distance must be under this share of the unguided teacher's at the same steps."""
    min_detail: NonNegativeFloat = 0.85
    """The least share of the teacher's high-frequency energy."""
    min_motion: NonNegativeFloat = 0.5
    """The least share of the teacher's change from frame to frame."""
    min_diversity: NonNegativeFloat = 0.5
    """The least share of the teacher's distance between seeds."""
