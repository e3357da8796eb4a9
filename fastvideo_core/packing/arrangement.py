"""One occurrence of a sample as a sequence: what dropout left, its splits, positions and timesteps. Reads no tensor."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.elements import Element, Markers, Picture, Words, elements_of
from fastvideo_core.packing.segments import Sample
from fastvideo_core.packing.settings import DropoutSettings, GeometrySettings, Kind, Modality, Mode, Task, TokenCount


class Placed(NamedTuple):
    """An element at its position in the sequence."""

    element: Element
    position: int  # of its first token


class Split(NamedTuple):
    """Neighbouring elements that share one mode of attention."""

    mode: Mode
    elements: tuple[Placed, ...]
    timestep: float  # of the targets in it

    @property
    def tokens(self) -> int:
        return sum(placed.element.tokens for placed in self.elements)


@dataclass(frozen=True)
class Arrangement:
    """One occurrence of a sample, as the splits that dropout left of it."""

    id: str
    kind: Kind
    task: Task
    splits: tuple[Split, ...]
    undropped_size: TokenCount

    @property
    def elements(self) -> list[Element]:
        return [placed.element for split in self.splits for placed in split.elements]

    @property
    def size(self) -> TokenCount:
        return _size_of(self.elements)


class _Drawn(NamedTuple):
    element: Element
    is_dropped: bool


@dataclass(frozen=True)
class Arranger:
    """Turns samples into arrangements, drawing their dropout and timesteps from a seed."""

    markers: Markers
    geometry: GeometrySettings
    dropout: DropoutSettings

    def arrange(self, sample: Sample, kind: Kind, seed: int) -> Arrangement:
        draws = random.Random(seed)
        drawn: list[_Drawn] = []
        for segment in sample.segments:
            text_draw = draws.random()  # one for all of a template's prompts
            for element in elements_of(segment, self.markers, self.geometry):
                draw = text_draw if isinstance(element, Words) else draws.random()
                drawn.append(_Drawn(element, element.droppable and draw < self._dropout_rate(element)))
        # A sample that is nothing but conditions keeps them, or it would be lost.
        splits = self._splits(drawn, draws) or self._splits([_Drawn(element, False) for element, _ in drawn], draws)
        return Arrangement(sample.id, kind, sample.task, splits, _size_of([element for element, _ in drawn]))

    def _dropout_rate(self, element: Element) -> float:
        if isinstance(element, Words):
            return self.dropout.text
        return self.dropout.vit if element.modality == Modality.VIT else self.dropout.vae

    def _splits(self, drawn: Sequence[_Drawn], draws: random.Random) -> tuple[Split, ...]:
        splits, position, is_first = [], 0, True
        for members in _joined(drawn):
            mode, placed = _mode_of([element for element, _ in members]), []
            for element, is_dropped in members:
                if isinstance(element, Words):
                    element = self._dropped(element) if is_dropped else element
                    if is_first and element.predicted:  # no token comes before the sample's first to predict it
                        element = replace(element, predicted=min(element.predicted, element.tokens - 1))
                elif is_dropped:
                    position += element.modality == Modality.VIT
                    continue
                if element.tokens:
                    placed.append(Placed(element, position))
                    position += element.tokens if isinstance(element, Words) else element.advance
                    is_first = False
            if placed:
                splits.append(Split(mode, tuple(placed), draws.normalvariate(0, 1)))
        return tuple(splits)

    def _dropped(self, words: Words) -> Words:
        if self.dropout.text_mode == "unconditional":
            assert self.markers.unconditional is not None
            return replace(words, body=(self.markers.unconditional,) * len(words.body))
        if self.dropout.text_mode == "markers":
            return replace(words, body=())
        return replace(words, opening=(), body=(), closing=())


def _joined(drawn: Sequence[_Drawn]) -> Iterator[Sequence[_Drawn]]:
    if drawn and drawn[0].element.joins_previous:
        raise RequestError("The first segment has joins_previous, and nothing comes before it. Set it on the second.")
    starts = [at for at, (element, _) in enumerate(drawn) if not element.joins_previous]
    return (drawn[start:stop] for start, stop in zip(starts, [*starts[1:], len(drawn)], strict=False))


def _mode_of(elements: Sequence[Element]) -> Mode:
    """Return the attention mode of the first picture, whether or not dropout takes it."""
    mode: Mode = next((element.mode for element in elements if isinstance(element, Picture)), "causal")
    if mode != "causal" and any(isinstance(element, Words) and element.predicted for element in elements):
        raise RequestError("Text with a loss is joined to a visual, so it would see its own labels. Keep it apart.")
    return mode


def _size_of(elements: Sequence[Element]) -> TokenCount:
    predicted = sum(element.predicted for element in elements if isinstance(element, Words))
    closing = sum(element.closing_label is not None for element in elements)
    return TokenCount(sum(element.tokens for element in elements), predicted + closing)
