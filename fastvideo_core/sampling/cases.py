"""A case describes one video to generate: its prompt, size, steps, given frames and reference."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.prompts.options import PromptOptions
from fastvideo_core.inputs.samples.sample import Clip
from fastvideo_core.media.probe import Window
from fastvideo_core.models.conditions import FIRST_FRAME, ConditionSource
from fastvideo_core.models.control import CONTROL_LATENT, ControlFormat
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.controls import ControlClip, recorded_control
from fastvideo_core.sampling.schedule import Stepping, Student
from fastvideo_core.sampling.video_settings import SamplingSettings


class DatasetRow(NamedTuple):
    """The address of one row in a dataset."""

    dataset: str
    version: int | None
    position: int
    key: str  # a hash of the dataset's content and the row's id
    take: int | None = None  # if known, a number that it shares with the rows of the same source video


@dataclass(frozen=True)
class Case:
    number: int
    caption: str
    steps: int
    window: Window  # the size, length and rate of the video
    reference: Clip | None = None  # the real clip that the video is scored against
    # The frames that the model is given, in their order. Each image is the final frame of its `Clip`.
    sources: Mapping[ConditionSource, Clip] = field(default_factory=dict, hash=False)
    rollout: tuple[str, int] | None = None  # a teacher's trajectory (dataset, row), for the noise and the reference
    first_row: DatasetRow | None = None  # a dataset row that supplies the given frames, instead of `sources`
    row_frames: tuple[ConditionSource, ...] = ()  # which those are. Default: the first
    seed: int | None = None  # seeds torch's generator directly, as in diffusers. Default: derived from the caption
    origin: str = "a row of the validation file"  # for the summary: where the prompt came from
    size_origin: str = "the validation parquet's"  # for the summary: where the size came from
    options: PromptOptions = field(default_factory=PromptOptions)  # the prompt's own, which outrank the settings
    control: ControlClip | None = None  # what an in-context LoRA follows
    control_row: DatasetRow | None = None  # a dataset row that supplies the control's latents instead

    @property
    def first_frame(self) -> Clip | None:
        return self.sources.get(FIRST_FRAME)

    @property
    def clips(self) -> list[Clip]:
        """The clips that are read to generate or to score the video."""
        control = self.control.clip if self.control else None
        return [clip for clip in (self.reference, control, *self.sources.values()) if clip]

    @property
    def has_control(self) -> bool:
        return bool(self.control or self.control_row)

    def tokens(self, geometry: Geometry) -> int:
        """Count the tokens of the video and its keyframes, and at most those of its control."""
        shape = self.latent_shape(geometry)
        own = geometry.tokens(shape)
        keyframes = [source for source in self.given_frames if source.frame and geometry.conditions.takes_keyframes]
        control_format = self.control.format if self.control else ControlFormat()
        return own + len(keyframes) * own // shape[1] + (control_format.tokens(own) if self.has_control else 0)

    def latent_shape(self, geometry: Geometry) -> tuple[int, int, int, int]:
        return geometry.latent_shape(self.window.frames, self.window.height, self.window.width)

    def stepping(self, settings: SamplingSettings, model: Model) -> Stepping:
        return settings.with_options(self.options).stepping(model, self.steps, self.window.height, self.window.width)

    @property
    def given_frames(self) -> tuple[ConditionSource, ...]:
        return tuple(self.sources) or self.row_frames or ((FIRST_FRAME,) if self.first_row else ())

    @property
    def has_pictures(self) -> bool:
        return bool(self.sources or self.first_row)


def adapt_to_student(case: Case, model: Model, student: Student | None) -> Case:
    """Set the case's steps to the student's. Without a student, drop the rollout, which only a student is scored on."""
    if not student:
        return replace(case, rollout=None)
    check_blocks(case.window, model.geometry, student)
    if not model.accepts(FIRST_FRAME, is_student=True):  # the student has learned from text alone
        case = replace(case, sources={}, first_row=None, row_frames=())
    return replace(case, steps=len(student.timesteps))


def check_blocks(window: Window, geometry: Geometry, student: Student | None) -> None:
    """Refuse a length that a causal student cannot generate in whole blocks."""
    frames = geometry.latent_shape(window.frames, window.height, window.width)[1]
    if student and student.block_frames and frames % student.block_frames:
        valid_frames = geometry.video_frames(frames - frames % student.block_frames + student.block_frames)
        raise RequestError(
            f"{window.frames} frames are no whole number of the student's blocks. Give --num-frames {valid_frames}."
        )


def with_control_of_row(case: Case, row: DatasetRow, model: Model) -> Case:
    """Give the case of a dataset's row that row's stored control, if the model follows one."""
    if not recorded_control(model):
        return case
    from fastvideo_core.dataset.reader import open_dataset  # which imports torch

    remedy = "Give --prompt and --control"
    with closing(open_dataset(row.dataset, version=row.version)) as dataset:
        if CONTROL_LATENT not in dataset.schema.names:
            raise RequestError(f"An in-context LoRA needs a control, and the run's rows have none. {remedy}.")
        shape, fps = (dataset.cell(row.position, name) for name in ("vae_latent_shape", "fps"))
    if (tuple(shape), fps) != (case.latent_shape(model.geometry), case.window.fps):
        raise RequestError(
            f"A row's control has that row's size and rate. {remedy}, or leave out --height, --width, --num-frames and "
            "--fps."
        )
    return replace(case, control_row=row)
