"""Defines what a source of a packed dataset yields: a `Sample`, which is an ordered list of text and visual segments.
Each class checks its arguments, since users construct them.

A split is one segment, or several joined segments, with one attention mode: causal, full or noise. `pack.py` defines
the modes. Positions restart at 0 in each sample. The sizes below are those of the default `GeometrySettings`.
"""

import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.settings import Task

Role = Literal["target", "reference", "edit_source"]
Span = tuple[int, int]  # start and stop, as in a slice


@dataclass(frozen=True)
class Lazy:
    """A tensor that is read only when its pack is built, so that waiting samples take no memory."""

    shape: Sequence[int]
    load: Callable[[], Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Segment:
    droppable: bool = False
    """Whether the segment is a condition that dropout may remove. If that would empty the sample, nothing is."""
    joins_previous: bool = False
    """Whether the segment shares an attention split with the one before it. A split has its first visual's mode."""
    closing_label: int | None = None
    """The token that the segment's closing marker learns to predict, with a loss weight of 1."""

    def __post_init__(self) -> None:
        _check_count("closing_label", self.closing_label)


@dataclass(frozen=True, eq=False)
class Text(_Segment):
    """A text segment: token ids, by default between a begin and an end marker.

    Its attention is causal, and each token has its own position.
    """

    ids: Sequence[int]
    _: KW_ONLY
    loss: bool = False
    """Whether each token predicts the next, up to the end marker. Each of n predictions has the weight 1 / sqrt(n)."""
    begin_marker: bool = True
    end_marker: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "ids", _token_ids(self.ids))
        if self.droppable and (self.loss or self.closing_label is not None):
            raise RequestError("Text with a loss is not a condition, so it cannot be droppable. Choose one.")
        if self.closing_label is not None and not self.end_marker:
            raise RequestError("closing_label is the label of the end marker, so it needs end_marker=True.")


@dataclass(frozen=True, eq=False, kw_only=True)
class VaeVideo(_Segment):
    """A clip for the VAE, as pixels or as a latent. A still is a clip of one frame.

    It has two markers and t x h x w tokens. For pixels, those are (T - 1) // 4 + 1, H // 16 and W // 16. For a latent,
    they are its axes divided by the patch. All its tokens share one position.

    A target has noise attention, and does not advance the position, unless it has a `frame_delta`. Otherwise the
    attention is full, and the position advances by `frame_delta`, or by 1.
    """

    pixels: Tensor | Lazy | None = None  # [C, T, H, W]
    latent: Tensor | Lazy | None = None  # [C, t, h, w]
    role: Role = "reference"
    """A target is denoised. A reference and an edit source are clean inputs."""
    frame_delta: int | None = None
    """How far the sequence position moves on after this segment. If set, later segments can attend to a target."""
    frame_condition_idx: Sequence[int] = ()
    """The latent frames of a target that stay clean and leave the loss. -1 is the last."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("frame_delta", self.frame_delta)
        _check_data("VaeVideo", pixels=(self.pixels, "C, T, H, W"), latent=(self.latent, "C, t, h, w"))
        _check_choice("role", self.role, Role)
        object.__setattr__(self, "frame_condition_idx", _integers("frame_condition_idx", self.frame_condition_idx))
        if self.role == "target" and self.droppable:
            raise RequestError("A target is not a condition, so it cannot be droppable. Choose one.")
        if self.role != "target" and self.frame_condition_idx:
            raise RequestError("A reference is clean throughout. frame_condition_idx needs role='target'.")


@dataclass(frozen=True, eq=False, kw_only=True)
class VitVideo(_Segment):
    """A clip or a still as a ViT sees it: its pixels, or stored features.

    It has two markers, and a token for each feature, or for each 2 frames of 28x28 pixels. Its attention is full.
    All its tokens share one position, which then advances by 1, even if dropout removes the segment.
    """

    pixels: Tensor | Lazy | None = None  # [C, T, H, W]
    features: Tensor | Lazy | None = None  # [tokens, D]
    grid: tuple[int, int, int] | None = None
    """The frames, rows and columns of stored features. By default, they are one row."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_data("VitVideo", pixels=(self.pixels, "C, T, H, W"), features=(self.features, "tokens, D"))
        if self.grid is not None and self.features is None:
            raise RequestError("grid describes stored features. Leave it out with pixels.")


Visual = VaeVideo | VitVideo


@dataclass(frozen=True, eq=False)
class TextTemplate:
    """Rendered chat ids. Each run of placeholders in them is filled by the next of `visuals`.

    The text is causal, and has a position for each token. A visual keeps its own attention mode, and advances the
    position by at least 1.
    """

    ids: Sequence[int]
    visuals: Sequence[Visual] = ()
    _: KW_ONLY
    prompts: Sequence[Span] = ()
    """Where `ids` has the user's text, as opposed to the template's."""
    answers: Sequence[Span] = ()
    """Where `ids` has text to predict, its end marker included."""
    droppable: bool = False
    """Dropout may take away the prompts, all together."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", _token_ids(self.ids))
        if not all(isinstance(visual, Visual) for visual in self.visuals):
            raise RequestError("A template's visuals must each be a VaeVideo or a VitVideo.")
        if self.droppable and not self.prompts:
            raise RequestError("Dropout takes away a template's prompts, and this one has none. Mark them in prompts.")
        previous_stop = 0
        for start, stop in sorted(tuple(span) for span in (*self.prompts, *self.answers)):
            if not previous_stop <= start < stop <= len(self.ids):
                raise RequestError(
                    f"The span ({start}, {stop}) is empty, overlaps another, or is not within the template's "
                    f"{len(self.ids)} ids. Give (start, stop) as for a slice."
                )
            previous_stop = stop


Segment = Text | Visual | TextTemplate


@dataclass(frozen=True, eq=False)
class Sample:
    """An ordered list of segments, which a pack keeps together."""

    id: str
    segments: Sequence[Segment]
    task: Task = "t2v"

    def __post_init__(self) -> None:
        _check_choice("task", self.task, Task)
        is_list = isinstance(self.segments, Sequence) and self.segments
        if not is_list or not all(isinstance(segment, Segment) for segment in self.segments):
            raise RequestError("segments must be a list of one or more of Text, VaeVideo, VitVideo and TextTemplate.")


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError:
        raise RequestError(f"{name} must be a flat list of integers, and is {values!r:.60}.") from None


def _token_ids(values: Any) -> tuple[int, ...]:
    ids = _integers("ids", values)
    if min(ids, default=0) < 0:
        raise RequestError(f"ids holds {min(ids)}, which is no token. Give the ids without padding or ignored labels.")
    return ids


def _check_count(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= 0):
        raise RequestError(f"{name} is {value!r}; it must be an integer, and not negative.")


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise RequestError(f"There is no {name} {value!r}. Choose from {', '.join(get_args(choices))}.")


def _check_data(segment: str, **forms: tuple[Any, str]) -> None:
    """Check that exactly one of the keyword arguments, each (data, dimension names), has data of the right rank."""
    present = {name: form for name, form in forms.items() if form[0] is not None}
    if len(present) != 1:
        raise RequestError(f"A {segment} takes either {' or '.join(forms)}. Give exactly one.")
    ((name, (data, dims)),) = present.items()
    if not isinstance(data, Tensor | Lazy):
        raise RequestError(f"{name} is of type {type(data).__name__}; it must be a torch tensor, or a Lazy one.")
    if len(data.shape) != len(dims.split(",")) or min(data.shape) < 1:
        raise RequestError(f"{name} has shape {list(data.shape)}; it must be [{dims}], and not empty.")
