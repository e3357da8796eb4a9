"""Telling whether a generated video is a copy of a training clip, by the correlation of their latents' outlines."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

_COPY = 0.8
_ABOVE_THE_BASE = 0.1  # a given first frame, or a plain scene, makes the base model's video alike too


def as_text(outline: Any) -> str:
    """Scale an outline to length 1, for JSON."""
    return base64.b64encode((outline / (np.linalg.norm(outline) or 1)).astype("<f2").tobytes()).decode()


def _vector(outline: str) -> Any:
    return np.frombuffer(base64.b64decode(outline), "<f2").astype(np.float32)


class TrainingClips:
    """The outlines of a run's rows, each with its file's name."""

    def __init__(self, clips: Sequence[Sequence[str]]) -> None:
        self._names, self._outlines = [name for name, _ in clips], np.stack([_vector(each) for _, each in clips])

    def nearest(self, outline: str, of_the_base: str) -> dict[str, Any]:
        """`of_the_base` is the base model's video from the same prompt and noise."""
        at = int((likeness := self._outlines @ _vector(outline)).argmax())
        limit = max(_COPY, self._outlines[at] @ _vector(of_the_base) + _ABOVE_THE_BASE)
        return {
            "nearest_clip": self._names[at],
            "likeness": float(likeness[at]),
            "is_copy": bool(likeness[at] >= limit),
        }
