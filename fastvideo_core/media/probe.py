"""What is known about a clip: from its header, and from the frames of a window."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Probe:
    """A clip's size, length and rate, from its header."""

    width: int  # as a player shows it, after rotation and pixel aspect
    height: int
    frames: int = 1
    duration: float = 0.0
    fps: float = 0.0

    @property
    def is_image(self) -> bool:
        return self.fps == 0


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a clip that makes one sample, in output frames and output pixels."""

    start: int
    frames: int
    height: int
    width: int
    fps: float


@dataclass(frozen=True, slots=True)
class Measures:
    """How much a window's frames vary, in 8-bit levels."""

    contrast: float  # the largest standard deviation within a frame's colour channel
    motion: float  # the largest mean absolute difference from the first frame
