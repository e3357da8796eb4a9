"""One occurrence of a sample as a sequence: what dropout left, its splits, positions and timesteps. Reads no tensor."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.budget import Size
from fastvideo_core.packing.pieces import Picture, Piece, Words, pieces_of
from fastvideo_core.packing.segments import Sample
from fastvideo_core.packing.settings import DropoutSettings, GeometrySettings
from fastvideo_core.packing.tags import Kind, Modality, Mode, Task
from fastvideo_core.packing.vocabulary import Markers


class Placed(NamedTuple):
    """A piece at its position in the sequence."""

    piece: Piece
    position: int  # of its first token


class Split(NamedTuple):
    """Neighbouring pieces that share one mode of attention."""

    mode: Mode
    pieces: tuple[Placed, ...]
    timestep: float  # of the targets in it

    @property
    def tokens(self) -> int:
        return sum(placed.piece.tokens for placed in self.pieces)


@dataclass(frozen=True)
class Arrangement:
    """One occurrence of a sample, as the splits that dropout left of it."""

    id: str
    kind: Kind
    task: Task
    splits: tuple[Split, ...]
    undropped_size: Size

    @property
    def pieces(self) -> list[Piece]:
        return [placed.piece for split in self.splits for placed in split.pieces]

    @property
    def size(self) -> Size:
        return _size_of(self.pieces)


class _Drawn(NamedTuple):
    piece: Piece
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
            for piece in pieces_of(segment, self.markers, self.geometry):
                draw = text_draw if isinstance(piece, Words) else draws.random()
                drawn.append(_Drawn(piece, piece.droppable and draw < self._dropout_rate(piece)))
        # A sample that is nothing but conditions keeps them, or it would be lost.
        splits = self._splits(drawn, draws) or self._splits([_Drawn(piece, False) for piece, _ in drawn], draws)
        return Arrangement(sample.id, kind, sample.task, splits, _size_of([piece for piece, _ in drawn]))

    def _dropout_rate(self, piece: Piece) -> float:
        if isinstance(piece, Words):
            return self.dropout.text
        return self.dropout.vit if piece.modality == Modality.VIT else self.dropout.vae

    def _splits(self, drawn: Sequence[_Drawn], draws: random.Random) -> tuple[Split, ...]:
        splits, position, is_first = [], 0, True
        for members in _joined(drawn):
            mode, placed = _mode_of([piece for piece, _ in members]), []
            for piece, is_dropped in members:
                if isinstance(piece, Words):
                    piece = self._dropped(piece) if is_dropped else piece
                    if is_first and piece.predicted:  # no token comes before the sample's first to predict it
                        piece = replace(piece, predicted=min(piece.predicted, piece.tokens - 1))
                elif is_dropped:
                    position += piece.modality == Modality.VIT
                    continue
                if piece.tokens:
                    placed.append(Placed(piece, position))
                    position += piece.tokens if isinstance(piece, Words) else piece.advance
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
    if drawn and drawn[0].piece.joins_previous:
        raise RequestError("The first segment has joins_previous, and nothing comes before it. Set it on the second.")
    starts = [at for at, (piece, _) in enumerate(drawn) if not piece.joins_previous]
    return (drawn[start:stop] for start, stop in zip(starts, [*starts[1:], len(drawn)], strict=False))


def _mode_of(pieces: Sequence[Piece]) -> Mode:
    """Return the attention mode of the first picture, whether or not dropout takes it."""
    mode: Mode = next((piece.mode for piece in pieces if isinstance(piece, Picture)), "causal")
    if mode != "causal" and any(isinstance(piece, Words) and piece.predicted for piece in pieces):
        raise RequestError("Text with a loss is joined to a visual, so it would see its own labels. Keep it apart.")
    return mode


def _size_of(pieces: Sequence[Piece]) -> Size:
    predicted = sum(piece.predicted for piece in pieces if isinstance(piece, Words))
    closing = sum(piece.closing_label is not None for piece in pieces)
    return Size(sum(piece.tokens for piece in pieces), predicted + closing)
