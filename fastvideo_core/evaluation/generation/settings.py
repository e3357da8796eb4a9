"""The settings of `fvflow generate`."""

from typing import Self

from pydantic import Field, model_validator

from fastvideo_core.config.settings import Location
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
