"""Lays out one occurrence of a sample as a token sequence: it applies condition dropout, and assigns attention splits,
positions and timesteps. A sample occurs once in each epoch, with new random draws. No tensor is read.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.elements import Element, SpecialTokens, TextElement, VisualElement, elements_of
from fastvideo_core.packing.segments import Sample
from fastvideo_core.packing.settings import DropoutSettings, GeometrySettings, Kind, Modality, Mode, Task, TokenCount


class PlacedElement(NamedTuple):
    element: Element
    position: int  # of its first token


class AttentionSplit(NamedTuple):
    """Neighbouring elements that share one attention mode."""

    mode: Mode
    elements: tuple[PlacedElement, ...]
    timestep: float  # of its target segments; a draw from the standard normal

    @property
    def tokens(self) -> int:
        return sum(placed.element.tokens for placed in self.elements)


@dataclass(frozen=True)
class Arrangement:
    """One occurrence of a sample, as the attention splits that remain after dropout."""

    id: str
    kind: Kind
    task: Task
    splits: tuple[AttentionSplit, ...]
    undropped_size: TokenCount

    @property
    def elements(self) -> list[Element]:
        return [placed.element for split in self.splits for placed in split.elements]

    @property
    def size(self) -> TokenCount:
        return _size_of(self.elements)


class _DropoutDraw(NamedTuple):
    element: Element
    is_dropped: bool


@dataclass(frozen=True)
class Arranger:
    """Turns samples into arrangements, drawing their dropout and timesteps from a seed."""

    markers: SpecialTokens
    geometry: GeometrySettings
    dropout: DropoutSettings

    def arrange(self, sample: Sample, kind: Kind, seed: int) -> Arrangement:
        generator = random.Random(seed)
        drawn: list[_DropoutDraw] = []
        for segment in sample.segments:
            text_draw = generator.random()  # one for all of a template's prompts
            for element in elements_of(segment, self.markers, self.geometry):
                draw = text_draw if isinstance(element, TextElement) else generator.random()
                drawn.append(_DropoutDraw(element, element.droppable and draw < self._dropout_rate(element)))
        splits = self._build_splits(drawn, generator)
        if not splits:  # dropout removed everything, so keep everything rather than lose the sample
            splits = self._build_splits([_DropoutDraw(element, is_dropped=False) for element, _ in drawn], generator)
        return Arrangement(sample.id, kind, sample.task, splits, _size_of([element for element, _ in drawn]))

    def _dropout_rate(self, element: Element) -> float:
        if isinstance(element, TextElement):
            return self.dropout.text
        return self.dropout.vit if element.modality == Modality.VIT else self.dropout.vae

    def _build_splits(self, drawn: Sequence[_DropoutDraw], generator: random.Random) -> tuple[AttentionSplit, ...]:
        splits: list[AttentionSplit] = []
        position = 0
        for members in _group_into_splits(drawn):
            mode = _mode_of([element for element, _ in members])
            placed: list[PlacedElement] = []
            for element, is_dropped in members:
                if isinstance(element, TextElement):
                    if is_dropped:
                        element = self._drop_text(element)
                    is_first = not splits and not placed
                    if is_first and element.predicted:  # a sample's first token cannot be a label: none precedes it
                        element = replace(element, predicted=min(element.predicted, element.tokens - 1))
                elif is_dropped:
                    if element.modality == Modality.VIT:  # a dropped ViT segment still takes up its position
                        position += 1
                    continue
                if element.tokens:
                    placed.append(PlacedElement(element, position))
                    position += element.tokens if isinstance(element, TextElement) else element.advance
            if placed:
                splits.append(AttentionSplit(mode, tuple(placed), generator.normalvariate(0, 1)))
        return tuple(splits)

    def _drop_text(self, text: TextElement) -> TextElement:
        """Return what is left of dropped text under the configured `text_mode`."""
        if self.dropout.text_mode == "unconditional":
            assert self.markers.unconditional is not None
            return replace(text, body=(self.markers.unconditional,) * len(text.body))
        if self.dropout.text_mode == "markers":
            return replace(text, body=())
        return replace(text, opening=(), body=(), closing=())


def _group_into_splits(drawn: Sequence[_DropoutDraw]) -> Iterator[Sequence[_DropoutDraw]]:
    if drawn and drawn[0].element.joins_previous:
        raise RequestError("The first segment has joins_previous, and nothing comes before it. Set it on the second.")
    starts = [index for index, (element, _) in enumerate(drawn) if not element.joins_previous]
    return (drawn[start:stop] for start, stop in zip(starts, [*starts[1:], len(drawn)], strict=False))


def _mode_of(elements: Sequence[Element]) -> Mode:
    """Return the attention mode of a split's first visual element, even if dropout removes that element."""
    mode: Mode = next((element.mode for element in elements if isinstance(element, VisualElement)), "causal")
    if mode != "causal" and any(isinstance(element, TextElement) and element.predicted for element in elements):
        raise RequestError("Text with a loss is joined to a visual, so it would see its own labels. Keep it apart.")
    return mode


def _size_of(elements: Sequence[Element]) -> TokenCount:
    predicted = sum(element.predicted for element in elements if isinstance(element, TextElement))
    closing = sum(element.closing_label is not None for element in elements)
    return TokenCount(sum(element.tokens for element in elements), predicted + closing)
