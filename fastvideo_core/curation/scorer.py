"""What a scorer is. Users' packages add theirs as entry points."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe

if TYPE_CHECKING:
    from fastvideo_core.media.frames import Pixels


class Scorer(ABC):
    """One more column of scores in a table of clips. A clip's is the median of its frames'."""

    version: ClassVar[int] = 1
    """Raise it when the same frames would give other scores."""

    @abstractmethod
    def score(self, frames: "Pixels") -> Iterable[float]:
        """Give a number to each of these RGB frames, a uint8 array [N, H, W, 3]."""


SCORERS: Extensions[Scorer] = Extensions("scorer", Scorer)  # type: ignore[type-abstract]


def checked_scores(name: str, scorer: Scorer, frames: "Pixels") -> list[float]:
    try:
        scores = [float(score) for score in scorer.score(frames)]
    except Exception as error:
        raise WorkError(f"The scorer '{name}' failed ({describe(error)}). Mend it, or leave it out.") from error
    if len(scores) != len(frames) or not all(map(math.isfinite, scores)):
        raise WorkError(f"The scorer '{name}' must give one finite number for each frame. Mend it, or leave it out.")
    return scores
