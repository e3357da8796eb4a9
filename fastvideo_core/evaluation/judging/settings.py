"""The settings of `fvflow judge`."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from fastvideo_core.config.settings import Location
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.sampling.video_settings import MAX_VIDEOS_OF_A_PROMPT, PromptSettings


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
