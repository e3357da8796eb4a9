"""Conditions: what a video is generated from besides its prompt.

A family lists a model's conditions in its `Geometry`. Preprocessing, training and sampling read that list, and never
ask which kind of model they have. The tensors themselves travel in `denoiser.Conditions`. This module needs no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Role = Literal["channels", "features", "in_place", "appended"]
"""How a transformer takes a condition.

channels: normalised latents [C, t, h, w] of the video's size, which follow the channels of the noisy latents.
features: the image encoder's output [tokens, D], to which the transformer attends.
in_place: clean latent frames [C, n, h, w] that replace the first noisy ones. They have no loss.
appended: keyframes [C, n, h, w], each encoded by itself, whose tokens follow the video's. See `keyframes.py`.
"""

MAX_TRAINED_KEYFRAMES = 3  # for one sample, its last frame included


@dataclass(frozen=True)
class ConditionSource:
    """An image that conditions are made from. Training takes it from the clip, and for sampling the user names it."""

    name: str  # for messages
    frame: int  # its index among the clip's frames
    setting: str  # the setting that names its file. A row of prompts has the field `{setting}_path`
    kind_of_model: str  # for messages: the kind of model that takes the image
    refusal: str  # for messages: describes a model that does not take the image

    @property
    def flag(self) -> str:
        return "--" + self.setting.replace("_", "-")

    @property
    def row_field(self) -> str:
        return f"{self.setting}_path"


FIRST_FRAME = ConditionSource("first frame", 0, "image", "I2V", "generates from text alone")
LAST_FRAME = ConditionSource("last frame", -1, "last_image", "FLF2V", "takes no last frame")
SOURCES = (FIRST_FRAME, LAST_FRAME)


def keyframe_source(frame: int) -> ConditionSource:
    """Describe the picture of any frame after the first."""
    return ConditionSource(f"keyframe {frame}", frame, f"keyframe_{frame}", "LTX-2", "takes no keyframes")


@dataclass(frozen=True)
class Condition:
    """One tensor that a transformer is given: what it is made from, how it is taken, and where a row stores it."""

    sources: tuple[ConditionSource, ...]
    role: Role
    task: str  # the --preprocess-task whose rows serve it
    part: str | None = None  # the preprocessing part that encodes it. None if it is cut from the row's latents
    columns: tuple[str, ...] = ()  # the columns that may hold the tensor. A schema has at most one of them

    @property
    def masked_frames(self) -> int:
        """The number of latent frames, at the start of a video, that the condition leaves out of the loss."""
        return 1 if self.role == "in_place" else 0

    def column_in(self, row: Mapping[str, Any]) -> str:
        return next((column for column in self.columns if column in row), self.columns[0])


FIRST_FRAME_LATENTS = Condition(
    (FIRST_FRAME,), "channels", "i2v", "condition", ("first_frame_latent", "image_condition_latents")
)
FIRST_FRAME_FEATURES = Condition((FIRST_FRAME,), "features", "i2v", "clip", ("clip_feature",))
END_FRAMES_LATENTS = Condition(
    (FIRST_FRAME, LAST_FRAME), "channels", "flf2v", "ends_condition", ("first_frame_latent",)
)
END_FRAMES_FEATURES = Condition((FIRST_FRAME, LAST_FRAME), "features", "flf2v", "ends_clip", ("clip_feature",))
CLEAN_FIRST_FRAME = Condition((FIRST_FRAME,), "in_place", "i2v")
KEYFRAMES = Condition((LAST_FRAME,), "appended", "flf2v", "keyframes", ("keyframe_latents",))


@dataclass(frozen=True)
class ConditionSet:
    declared: tuple[Condition, ...] = ()  # all the conditions that one model takes

    @property
    def required(self) -> tuple[Condition, ...]:
        return tuple(condition for condition in self.declared if condition not in self.optional)

    @property
    def optional(self) -> tuple[Condition, ...]:
        """Those that the model can do without. Training gives them to some samples."""
        return tuple(condition for condition in self.declared if condition.role in ("in_place", "appended"))

    def requires(self, source: ConditionSource) -> bool:
        return any(source in condition.sources for condition in self.required)

    def accepts(self, source: ConditionSource, *, is_student: bool = False) -> bool:
        usable = self.required if is_student else self.declared
        return any(source in condition.sources for condition in usable)

    @property
    def takes_keyframes(self) -> bool:
        return KEYFRAMES in self.declared
