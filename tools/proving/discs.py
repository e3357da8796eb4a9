"""Generated clips for the small LTX-2: one disc that crosses a plain background, which may flash."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.models.tiny.demo import COLOURS, DARK, LIGHT

SIDE = 128
FRAMES = 33  # 5 latent frames of 4 x 4 tokens
FPS = 16
CAPTION = "a disc moves"  # of every clip, so that only a condition can tell a model which clip is wanted
RADIUS = 22
FLASH_FRAMES = 4


@dataclass(frozen=True)
class Disc:
    background: str
    colour: str
    start: tuple[float, float]  # the centre's x and y in the first frame
    end: tuple[float, float]  # and in the last
    flash: int | None = None  # the first of the frames in which the background is white

    @classmethod
    def random(cls, rng: np.random.Generator, *, flashes: bool = False) -> "Disc":
        start, end = map(tuple, rng.uniform(RADIUS, SIDE - RADIUS, (2, 2)))
        flash = int(rng.integers(1, FRAMES - FLASH_FRAMES + 1)) if flashes else None
        return cls(str(rng.choice(DARK)), str(rng.choice(LIGHT)), start, end, flash)

    def render(self) -> NDArray[np.uint8]:
        """Return RGB frames, [frames, side, side, 3]."""
        centres = np.linspace(self.start, self.end, FRAMES, dtype=np.float32)[..., None, None]
        y, x = np.indices((SIDE, SIDE), np.float32)
        distance = np.hypot(x - centres[:, 0], y - centres[:, 1])
        weight = np.clip(0.5 + (RADIUS - distance) / 4, 0, 1)[..., None]
        background = np.full((FRAMES, 1, 1, 3), COLOURS[self.background], np.float32)
        if self.flash is not None:
            background[self.flash : self.flash + FLASH_FRAMES] = 255
        return np.asarray(background + weight * (np.float32(COLOURS[self.colour]) - background), np.uint8)
