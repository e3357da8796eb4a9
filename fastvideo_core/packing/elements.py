"""The four kinds of segment, reduced to two kinds of element: words and pictures."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.grids import TokenGrid, grid_of
from fastvideo_core.packing.segments import Segment, Text, TextTemplate, Visual, VitVideo
from fastvideo_core.packing.settings import GeometrySettings
from fastvideo_core.packing.tags import Modality, Mode
from fastvideo_core.packing.vocabulary import Markers

_MODALITIES = {"target": Modality.TARGET, "edit_source": Modality.EDIT_SOURCE, "reference": Modality.REFERENCE}


@dataclass(frozen=True, kw_only=True)
class _Element:
    modality: Modality
    opening: tuple[int, ...] = ()  # a marker, or none
    closing: tuple[int, ...] = ()
    closing_label: int | None = None
    droppable: bool = False
    joins_previous: bool = False


@dataclass(frozen=True, kw_only=True)
class Words(_Element):
    """A run of token ids."""

    body: tuple[int, ...]
    predicted: int = 0  # so many of its last tokens are each the label of the token before

    @property
    def tokens(self) -> int:
        return len(self.opening) + len(self.body) + len(self.closing)


@dataclass(frozen=True, kw_only=True)
class Picture(_Element):
    """A grid of visual tokens between two markers."""

    grid: TokenGrid
    mode: Mode = "full"
    advance: int = 1  # of the sequence position
    clean_frames: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return self.grid.tokens + 2


Element = Words | Picture


def elements_of(segment: Segment, markers: Markers, geometry: GeometrySettings) -> list[Element]:
    if isinstance(segment, Text):
        return [_words(segment, markers)]
    if isinstance(segment, TextTemplate):
        return list(_filled(segment, markers, geometry))
    return [_picture(segment, markers, geometry)]


def _words(text: Text, markers: Markers) -> Words:
    words = Words(
        modality=Modality.TEXT,
        opening=(markers.text_begin,) if text.begin_marker else (),
        body=tuple(text.ids),
        closing=(markers.text_end,) if text.end_marker else (),
        closing_label=text.closing_label,
        droppable=text.droppable,
        joins_previous=text.joins_previous,
    )
    return replace(words, predicted=max(words.tokens - 1, 0)) if text.loss else words


def _picture(visual: Visual, markers: Markers, geometry: GeometrySettings) -> Picture:
    picture = Picture(
        modality=Modality.VIT if isinstance(visual, VitVideo) else _MODALITIES[visual.role],
        opening=(markers.vision_begin,),
        grid=grid_of(visual, geometry),
        closing=(markers.vision_end,),
        closing_label=visual.closing_label,
        droppable=visual.droppable,
        joins_previous=visual.joins_previous,
    )
    if isinstance(visual, VitVideo):
        return picture
    picture = replace(picture, clean_frames=tuple(visual.frame_condition_idx))
    if visual.frame_delta is not None:
        return replace(picture, advance=visual.frame_delta)
    return replace(picture, mode="noise", advance=0) if visual.role == "target" else picture


def _filled(template: TextTemplate, markers: Markers, geometry: GeometrySettings) -> Iterator[Element]:
    """Yield a template's elements. A span stands for its visual with both markers, rendered or not."""
    ids = template.ids
    spans = list(_placeholder_spans(template, markers))
    if len(spans) != len(template.visuals):
        raise RequestError(
            f"The template has {len(spans)} runs of tokens.placeholders, {list(markers.placeholders)}, for "
            f"{len(template.visuals)} visuals. Give one for each."
        )
    reached = 0
    for (start, stop), visual in zip(spans, template.visuals, strict=True):
        picture = _picture(visual, markers, geometry)
        if stop - start not in (1, picture.grid.tokens):
            raise RequestError(
                f"The template has {stop - start} placeholders for a visual of {picture.grid.tokens} tokens. "
                "Render one, or one for each token."
            )
        start -= start > reached and ids[start - 1] == markers.vision_begin
        stop += stop < len(ids) and ids[stop] == markers.vision_end
        if any(first < stop and start < last for first, last in template.answers):
            raise RequestError("A template's answer covers a visual, which has no text to predict. End it before that.")
        yield from _template_words(template, reached, start)
        yield replace(picture, advance=max(picture.advance, 1))
        reached = stop
    yield from _template_words(template, reached, len(ids))


def _placeholder_spans(template: TextTemplate, markers: Markers) -> Iterator[tuple[int, int]]:
    start = 0
    for token, run in itertools.groupby(template.ids):
        stop = start + len(list(run))
        if token in markers.placeholders:
            yield start, stop
        start = stop


def _template_words(template: TextTemplate, start: int, stop: int) -> Iterator[Words]:
    edges = {edge for span in (*template.prompts, *template.answers) for edge in span if start < edge < stop}
    for first, last in itertools.pairwise(sorted({start, *edges, stop})):
        is_prompt = any(begin <= first < end for begin, end in template.prompts)
        is_answer = any(begin <= first < end for begin, end in template.answers)
        yield Words(
            modality=Modality.TEXT if is_prompt or is_answer else Modality.TEMPLATE,
            body=tuple(template.ids[first:last]),
            predicted=last - first if is_answer else 0,
            droppable=is_prompt and template.droppable,
            joins_previous=first > start,
        )
