"""Reduces the four kinds of segment to two kinds of element: runs of token ids, and grids of visual tokens. Token
counts are worked out from shapes, so no tensor is read until a pack is built.
"""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.segments import Lazy, Segment, Text, TextTemplate, VaeVideo, Visual, VitVideo
from fastvideo_core.packing.settings import GeometrySettings, Grid, Modality, Mode, Token, TokenSettings

Form = Literal["pixels", "latent", "features"]


@dataclass(frozen=True)
class SpecialTokens:
    """The ids of the special tokens. The begin and end tokens around a segment are called its markers."""

    text_begin: int
    text_end: int
    vision_begin: int
    vision_end: int
    unconditional: int | None = None
    placeholders: tuple[int, ...] = ()


def open_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer  # takes seconds, and sources that bring their own ids do without

    try:
        return AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise RequestError(f"Cannot load the tokenizer {name} ({cause}). Give its folder or its Hub id.") from None


def resolve_special_tokens(tokens: TokenSettings, tokenizer: Any | None) -> SpecialTokens:
    """Look up the id of each special token that the settings give by name."""
    vocabulary: dict[str, int] = {} if tokenizer is None else tokenizer.get_vocab()

    def id_of(setting: str, token: Token) -> int:
        if isinstance(token, int):
            return token
        if token not in vocabulary:
            cause = "no tokenizer is named" if tokenizer is None else "the tokenizer has no such token"
            raise RequestError(f"tokens.{setting} is '{token}', but {cause}. Give an id, or a tokenizer that has it.")
        return vocabulary[token]

    return SpecialTokens(
        id_of("text_begin", tokens.text_begin),
        id_of("text_end", tokens.text_end),
        id_of("vision_begin", tokens.vision_begin),
        id_of("vision_end", tokens.vision_end),
        None if tokens.unconditional is None else id_of("unconditional", tokens.unconditional),
        tuple(id_of("placeholders", token) for token in tokens.placeholders),
    )


@dataclass(frozen=True, eq=False)
class TokenGrid:
    """A visual segment's size in tokens, and the data behind them."""

    size: Grid  # in tokens
    form: Form
    data: Tensor | Lazy
    covered: Grid | None = None  # the frames, rows and columns of pixels that the tokens stand for

    @property
    def tokens(self) -> int:
        return math.prod(self.size)

    def tensor(self) -> Tensor:
        """Load the data. Pixels are cut to whole tokens, so that an encoder gives exactly `tokens`."""
        tensor = self.data.load() if isinstance(self.data, Lazy) else self.data
        if tuple(tensor.shape) != tuple(self.data.shape):
            raise RequestError(
                f"A Lazy of shape {list(self.data.shape)} loaded a tensor of shape {list(tensor.shape)}. "
                "Declare the shape that it loads."
            )
        if self.covered:
            frames, height, width = self.covered
            tensor = tensor.expand(-1, frames, -1, -1) if tensor.shape[1] == 1 else tensor[:, :frames]
            tensor = tensor[:, :, :height, :width]
        # Copy, because a loader's worker that sends a view sends all of the underlying storage.
        return tensor.clone(memory_format=torch.contiguous_format)


def latent_positions(size: Grid, geometry: GeometrySettings) -> Tensor:
    """Return [tokens, 3]: the frame, row and column of each token, in the order of `flatten`."""
    axes = [torch.arange(side) for side in size]
    if geometry.latent_positions == "stretched":
        axes = [axis * largest // len(axis) for axis, largest in zip(axes, geometry.max_grid, strict=True)]
    return torch.cartesian_prod(*axes)


def _vae_grid(segment: VaeVideo, geometry: GeometrySettings) -> TokenGrid:
    stride_t, stride_h, stride_w = geometry.vae_stride
    patch_t, patch_h, patch_w = geometry.latent_patch
    if segment.latent is not None:
        _, t, h, w = segment.latent.shape
        if t % patch_t or h % patch_h or w % patch_w:
            raise RequestError(
                f"A latent of shape {list(segment.latent.shape)} does not divide into patches of "
                f"{list(geometry.latent_patch)}. Give it as [C, t, h, w], or change geometry.latent_patch."
            )
        grid = TokenGrid((t // patch_t, h // patch_h, w // patch_w), "latent", segment.latent)
    else:
        assert segment.pixels is not None
        _, frames, height, width = segment.pixels.shape
        t = ((frames - 1) // stride_t + 1) // patch_t
        h = height // stride_h // patch_h
        w = width // stride_w // patch_w
        covered = (t * patch_t - 1) * stride_t + 1, h * patch_h * stride_h, w * patch_w * stride_w
        grid = TokenGrid((t, h, w), "pixels", segment.pixels, covered)
    if any(side > largest for side, largest in zip(grid.size, geometry.max_grid, strict=True)):
        raise RequestError(
            f"A grid of {list(grid.size)} tokens is larger than geometry.max_grid, {list(geometry.max_grid)}, "
            "so its positions would collide. Raise geometry.max_grid."
        )
    for frame in segment.frame_condition_idx:
        if not -grid.size[0] <= frame < grid.size[0]:
            raise RequestError(
                f"frame_condition_idx has {frame}, but the target has {grid.size[0]} latent frames. "
                f"Use {-grid.size[0]} to {grid.size[0] - 1}."
            )
    return grid


def _vit_grid(segment: VitVideo, geometry: GeometrySettings) -> TokenGrid:
    if segment.features is not None:
        rows = segment.features.shape[0]
        size = segment.grid or (1, 1, rows)
        if len(size) != 3 or min(size) < 1 or math.prod(size) != rows:
            raise RequestError(f"grid is {list(size)}; it must be three sides whose product is the {rows} features.")
        return TokenGrid(size, "features", segment.features)
    assert segment.pixels is not None
    _, frames, height, width = segment.pixels.shape
    patch_t, patch_h, patch_w = geometry.vit_patch
    merge = geometry.vit_merge
    t = 1 if frames == 1 else frames // patch_t  # a still is repeated
    h = height // patch_h
    w = width // patch_w
    if h % merge or w % merge:
        raise RequestError(
            f"Pixels of shape {list(segment.pixels.shape)} are {h} x {w} ViT patches, which do not merge {merge} x "
            f"{merge}. Resize them to multiples of {patch_h * merge} x {patch_w * merge}."
        )
    return TokenGrid((t, h // merge, w // merge), "pixels", segment.pixels, (t * patch_t, h * patch_h, w * patch_w))


@dataclass(frozen=True, kw_only=True)
class _Element:
    modality: Modality
    opening: tuple[int, ...] = ()  # the begin marker's id, or empty
    closing: tuple[int, ...] = ()
    closing_label: int | None = None  # this field and the next two are copied from the segment
    droppable: bool = False
    joins_previous: bool = False


@dataclass(frozen=True, kw_only=True)
class TextElement(_Element):
    """A run of token ids."""

    body: tuple[int, ...]
    predicted: int = 0  # how many of its last tokens are labels, each for the token before it

    @property
    def tokens(self) -> int:
        return len(self.opening) + len(self.body) + len(self.closing)


@dataclass(frozen=True, kw_only=True)
class VisualElement(_Element):
    """A grid of visual tokens between two markers."""

    grid: TokenGrid
    mode: Mode = "full"
    advance: int = 1  # how far the sequence position moves on after it
    clean_frames: tuple[int, ...] = ()  # the latent frames of a target that get no noise and no loss

    @property
    def tokens(self) -> int:
        return self.grid.tokens + 2  # the two markers


Element = TextElement | VisualElement


def elements_of(segment: Segment, markers: SpecialTokens, geometry: GeometrySettings) -> list[Element]:
    if isinstance(segment, TextTemplate):
        return list(_template_elements(segment, markers, geometry))
    if not isinstance(segment, Text):
        return [_visual_element(segment, markers, geometry)]
    element = TextElement(
        modality=Modality.TEXT,
        opening=(markers.text_begin,) if segment.begin_marker else (),
        body=tuple(segment.ids),
        closing=(markers.text_end,) if segment.end_marker else (),
        closing_label=segment.closing_label,
        droppable=segment.droppable,
        joins_previous=segment.joins_previous,
    )
    return [replace(element, predicted=max(element.tokens - 1, 0)) if segment.loss else element]


def _visual_element(visual: Visual, markers: SpecialTokens, geometry: GeometrySettings) -> VisualElement:
    grid = _vae_grid(visual, geometry) if isinstance(visual, VaeVideo) else _vit_grid(visual, geometry)
    if not grid.tokens:
        raise RequestError(f"Pixels of shape {list(grid.data.shape)} are less than one token. Give [C, T, H, W].")
    element = VisualElement(
        modality=Modality.VIT if isinstance(visual, VitVideo) else Modality[visual.role.upper()],
        opening=(markers.vision_begin,),
        grid=grid,
        closing=(markers.vision_end,),
        closing_label=visual.closing_label,
        droppable=visual.droppable,
        joins_previous=visual.joins_previous,
    )
    if isinstance(visual, VitVideo):
        return element
    element = replace(element, clean_frames=tuple(visual.frame_condition_idx))
    if visual.frame_delta is not None:
        return replace(element, advance=visual.frame_delta)
    return replace(element, mode="noise", advance=0) if visual.role == "target" else element


def _template_elements(template: TextTemplate, markers: SpecialTokens, geometry: GeometrySettings) -> Iterator[Element]:
    """Yield a template's text and visuals. A run of placeholders stands for a visual with both of its markers."""
    ids = template.ids
    spans = list(_placeholder_spans(template, markers))
    if len(spans) != len(template.visuals):
        raise RequestError(
            f"The template has {len(spans)} runs of tokens.placeholders, {list(markers.placeholders)}, for "
            f"{len(template.visuals)} visuals. Give one for each."
        )
    consumed = 0
    for (start, stop), visual in zip(spans, template.visuals, strict=True):
        element = _visual_element(visual, markers, geometry)
        if stop - start not in (1, element.grid.tokens):
            raise RequestError(
                f"The template has {stop - start} placeholders for a visual of {element.grid.tokens} tokens. "
                "Render one, or one for each token."
            )
        # The visual element brings its own markers, so any that the template has rendered are skipped.
        if start > consumed and ids[start - 1] == markers.vision_begin:
            start -= 1
        if stop < len(ids) and ids[stop] == markers.vision_end:
            stop += 1
        if any(first < stop and start < last for first, last in template.answers):
            raise RequestError("A template's answer covers a visual, which has no text to predict. End it before that.")
        yield from _template_text(template, consumed, start)
        yield replace(element, advance=max(element.advance, 1))
        consumed = stop
    yield from _template_text(template, consumed, len(ids))


def _placeholder_spans(template: TextTemplate, markers: SpecialTokens) -> Iterator[tuple[int, int]]:
    start = 0
    for token, run in itertools.groupby(template.ids):
        stop = start + len(list(run))
        if token in markers.placeholders:
            yield start, stop
        start = stop


def _template_text(template: TextTemplate, start: int, stop: int) -> Iterator[TextElement]:
    """Yield the template's ids from `start` to `stop`, divided wherever a prompt or an answer begins or ends."""
    edges = {edge for span in (*template.prompts, *template.answers) for edge in span if start < edge < stop}
    for first, last in itertools.pairwise(sorted({start, *edges, stop})):
        is_prompt = any(begin <= first < end for begin, end in template.prompts)
        is_answer = any(begin <= first < end for begin, end in template.answers)
        yield TextElement(
            modality=Modality.TEXT if is_prompt or is_answer else Modality.TEMPLATE,
            body=tuple(template.ids[first:last]),
            predicted=last - first if is_answer else 0,
            droppable=is_prompt and template.droppable,
            joins_previous=first > start,
        )
