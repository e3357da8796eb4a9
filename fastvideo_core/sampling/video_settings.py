"""The settings shared by the commands that generate videos, and those of `fvflow validate`."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fastvideo_core.config.flags import ONE_VALUE_PER_FLAG
from fastvideo_core.config.settings import CommaSeparated, Location, Name, each_as_text
from fastvideo_core.files.locations import absolute
from fastvideo_core.inputs.prompts.options import PromptOptions
from fastvideo_core.inputs.settings import Charset
from fastvideo_core.models.defaults import SamplingSolver
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.sizes import BasePrecision
from fastvideo_core.sampling.schedule import Stepping, Student
from fastvideo_core.sampling.settings import Guidance, GuidanceSettings, Sigmas

MAX_VIDEOS_OF_A_PROMPT = 10_000
MAX_VIDEO_PIXELS = 2**32  # of all frames together: 500 frames of 4K


def _not_blank(prompt: str) -> str:
    if not prompt.strip():
        raise ValueError("it is empty. If it comes from a shell variable, check that the variable is set")
    return prompt.strip()


def _split_keyframe(keyframe: str) -> tuple[int, str]:
    location, _, frame = keyframe.rpartition(":")
    if not location or not frame.isdecimal():
        raise ValueError(f"'{keyframe}' is not FILE:FRAME. Add the number of its frame, as in middle.png:40")
    return int(frame), location


def _absolute_keyframe(keyframe: str) -> str:
    frame, location = _split_keyframe(keyframe)
    return f"{absolute(location)}:{frame}"


# One value for each flag, so that the words of an unquoted prompt do not become a prompt each.
Prompts = Annotated[tuple[str, ...], each_as_text(_not_blank), ONE_VALUE_PER_FLAG]


class SamplingSettings(GuidanceSettings, ModelSettings):
    """The size of generated videos, and how they are sampled."""

    heading = "Sampling"

    height: PositiveInt | None = None
    """Height of the videos, in pixels. Default: each prompt's own, or the dataset's, or the model's."""
    width: PositiveInt | None = None
    """Width of the videos, in pixels. Default: each prompt's own, or the dataset's, or the model's."""
    num_frames: PositiveInt | None = None
    """Length of the videos, in frames. Default: each prompt's own, or the dataset's, or the model's."""
    fps: PositiveFloat | None = None
    """Frame rate of the videos. Default: each prompt's own, or the dataset's, or the model's."""
    num_inference_steps: PositiveInt | None = None
    """Number of sampling steps. Default: each prompt's own, or the model's published one. A student has its own."""
    flow_shift: PositiveFloat | None = None
    """How far the sampling steps crowd towards high noise. Default: the model's published shift."""
    solver: SamplingSolver | None = None
    """The ODE solver; scheduler runs the model's scheduler file as diffusers does. Default: the published solver."""
    sigmas: Sigmas = ()
    """The noise level before each step, such as 1,0.94,0.83,0.62, in place of a number of steps and a flow shift."""
    with_audio: bool | None = None
    """Generate sound too. false saves time and memory. Default: if it can, or in validate and compare, as trained."""
    VSA_sparsity: float | None = Field(None, ge=0, lt=1)
    """For a model that was trained with VSA, the share of the video that attention skips. Default: the model's own."""
    base_precision: BasePrecision | None = None
    """Round the transformer's blocks to 8 bits (fp8) or 4 bits (nf4), so that more of them stay on a small GPU."""
    compute_control: Name | None = None
    """Turn each control's footage into edges, or use a part of your own, or none. Default: as the LoRA was trained."""
    vae_tiling: bool = False
    """Decode videos in tiles, to save memory. Default: only after decoding has run out of memory."""
    charset: Charset = None
    """Text encoding of the prompt file, if it is not Unicode, such as gbk. Default: the dataset's."""
    metrics: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Also measure each video with these metrics: detail, motion, or those of installed packages."""
    video_store: Location | None = None
    """The folder that keeps videos and their metrics for reuse. Commands may share one. Default: in --output-dir."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if (self.height or 1) * (self.width or 1) * (self.num_frames or 1) > MAX_VIDEO_PIXELS:
            raise ValueError(
                f"a video would be past the limit of {MAX_VIDEO_PIXELS:,} pixels. Lower --num-frames, --height or "
                "--width"
            )
        return self

    @model_validator(mode="after")
    def _check_sigmas_stand_alone(self) -> Self:
        if self.sigmas and self.num_inference_steps:
            raise ValueError("--sigmas has one level for each step. Leave out --num-inference-steps")
        if self.sigmas and self.flow_shift:
            raise ValueError("--sigmas are used as they are, without a shift. Leave out --flow-shift")
        if self.sigmas and self.solver == "scheduler":
            raise ValueError("--solver scheduler has noise levels of its own. Leave out --sigmas, or that solver")
        return self

    @property
    def given_steps(self) -> int | None:
        """The number of steps that the flags ask for, if any."""
        return len(self.sigmas) or self.num_inference_steps

    def steps_for(self, model: Model) -> int:
        return self.given_steps or model.defaults.steps

    def solver_for(self, model: Model) -> SamplingSolver:
        solver = self.solver or model.defaults.solver
        return "unipc" if self.sigmas and solver == "scheduler" else solver  # "scheduler" cannot take --sigmas

    def stepping(self, model: Model, steps: int, height: int, width: int) -> Stepping:
        """Return one video's solver and noise levels. Whatever is not set takes the model's published default."""
        solver = self.solver_for(model)
        if self.sigmas:
            return Stepping(solver, len(self.sigmas), sigmas=self.sigmas)
        if solver == "scheduler":
            return Stepping(solver, steps, self.flow_shift)
        if steps == len(model.defaults.sigmas) and not self.flow_shift:
            return Stepping(solver, steps, sigmas=model.defaults.sigmas)
        return Stepping(solver, steps, self.flow_shift or model.family.flow_shift(model, height, width))

    def adjusted(self, student: Student) -> Student:
        """Return the student with its noise levels or flow shift overridden by these settings."""
        if self.sigmas:
            return replace(student, timesteps=tuple(1000 * sigma for sigma in self.sigmas), flow_shift=1.0)
        return replace(student, flow_shift=self.flow_shift or student.flow_shift)

    def with_options(self, options: PromptOptions) -> Self:
        return self.model_copy(update=options.given())

    def guidance_for(self, model: Model) -> Guidance:
        """Complete the scales with the model's defaults, and refuse those that do not suit it."""
        return self.guidance(model.defaults, len(model.transformers))


class PromptSettings(SamplingSettings):
    """The prompts and images that videos are generated from, for commands that use no reference videos."""

    heading = "Prompts"

    prompt: Prompts = ()
    """A text prompt. [trigger] stands for the model's trigger word. May be repeated."""
    prompt_file: Location | None = None
    """A file of prompts: lines, a table, JSON, YAML or TOML. Each may have its own size, seed, guidance and images."""
    image: Location | None = None
    """An image for the first frame, if the model takes one. Without --height and --width, it sets the aspect ratio."""
    control: Location | None = None
    """A video or picture for an in-context LoRA to follow. It sets the default aspect ratio and length."""
    last_image: Location | None = None
    """An image for the last frame, for LTX-2 or a first-and-last-frame (FLF2V) model."""
    keyframe: Annotated[tuple[str, ...], each_as_text(_absolute_keyframe)] = ()
    """For LTX-2, an image for any later frame, as FILE:FRAME. Frames count from 0. May be repeated."""

    @property
    def has_prompts(self) -> bool:
        return bool(self.prompt or self.prompt_file)

    @property
    def keyframe_images(self) -> list[tuple[int, str]]:
        """The frame and the location of each --keyframe."""
        return list(map(_split_keyframe, self.keyframe))

    @property
    def images(self) -> list[str]:
        """The locations of all the images that the flags give."""
        return [*filter(None, [self.image, self.last_image]), *(location for _, location in self.keyframe_images)]


class DraftSettings(PromptSettings):
    """The settings of the commands whose videos are only looked at, and so may be drafts."""

    heading = "Sampling"

    draft: bool = False
    """Make drafts, which skip as many steps as is measured to keep them close to the full videos."""


class ValidationSettings(SamplingSettings):
    """Which videos to generate, and the score that they must reach."""

    heading = "Validation"

    output_dir: Location
    """The folder for the generated videos and their scores, ssim.json."""
    validation_dataset_file: Location | None = None
    """A file of prompts and optional reference videos. Default: the dataset's validation file, or its first clips."""
    data_path: Location | None = None
    """The dataset whose size, length and rate the references take. Default: the one that the export was trained on."""
    max_samples: PositiveInt | None = None
    """Generate at most this many videos. Default: all of a validation file, or 4 of a dataset's clips."""
    min_ssim: float | None = Field(None, ge=-1, le=1)
    """Fail unless the mean SSIM against the references reaches this. Default: report without gating."""
    compare_with_base: bool | None = None
    """Also score the model that an export was trained from, on the same cases and noise. Default: in a pipeline."""
