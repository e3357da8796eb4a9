"""The demo's clips, its settings, and the test of whether the tiny model has learned the clips.

Each clip shows a disc that crosses a drifting texture, whose strong contrast makes a flat image score poorly. The
demo's textures are kept out of `random_scene`, so the tiny transformer was not pretrained on them or on their names.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4

SIZE = 64
FRAMES = 17
FPS = 16
MARGIN = 0.2  # by how much a trained model's SSIM must beat that of the untrained model and of the wrong clip

Field = NDArray[np.float64]

COLOURS = {
    "red": (225, 45, 45),
    "green": (30, 140, 60),
    "blue": (35, 65, 200),
    "black": (20, 20, 25),
    "purple": (105, 35, 150),
    "yellow": (245, 220, 60),
    "white": (240, 240, 235),
    "cyan": (110, 230, 235),
    "orange": (250, 165, 60),
    "pink": (250, 175, 205),
}
DARK = list(COLOURS)[:5]
LIGHT = list(COLOURS)[5:]
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}

# Each maps coordinates, in radians of the texture's period, to a field whose sign picks the colour.
TEXTURES: dict[str, Callable[[Field, Field], Field]] = {
    "columns": lambda x, y: np.sin(x),
    "bands": lambda x, y: np.sin(y),
    "dots": lambda x, y: np.sin(x) + np.sin(y) - 0.5,
    "diamonds": lambda x, y: np.sin(x) + np.sin(y),
    "checks": lambda x, y: 2 * np.sin(x * 0.7) * np.sin(y * 0.7),
    "rings": lambda x, y: np.sin(np.hypot(x, y)),
    "waves": lambda x, y: np.sin(y + 1.5 * np.sin(x * 0.6)),
    "slopes": lambda x, y: np.sin((x + y) * 0.7),
}
PRETRAINING_TEXTURES = ("columns", "bands", "dots", "diamonds")


@dataclass(frozen=True)
class Scene:
    texture: str
    dark: str
    light: str
    disc: str
    direction: str
    period: float = 18.0
    offset: tuple[float, float] = (0.0, 0.0)

    @property
    def caption(self) -> str:
        return f"a {self.disc} disc moves {self.direction} over {self.dark} and {self.light} {self.texture}"

    def render(self, frames: int, size: int = 64) -> NDArray[np.uint8]:
        """Return RGB frames, [frames, size, size, 3]."""
        time, y, x = np.mgrid[:frames, :size, :size].astype(np.float64)
        x = x - size / 2 + self.offset[0]
        y = y - size / 2 + self.offset[1]
        step_x, step_y = DIRECTIONS[self.direction]
        radians = 2 * np.pi / self.period
        field = TEXTURES[self.texture]((x + 0.4 * step_x * time) * radians, (y + 0.4 * step_y * time) * radians)
        background = _blend(np.array(COLOURS[self.dark]), COLOURS[self.light], 2 * field)
        travelled = 1.5 * (time - 8)
        distance = np.hypot(x - step_x * travelled, y - step_y * travelled)
        return _blend(background, COLOURS[self.disc], (10 - distance) / 1.2).round().astype(np.uint8)


def _blend(under: NDArray[np.float64], colour: tuple[int, int, int], field: Field) -> Field:
    """Paint a colour over `under` where the field is positive, with a soft edge."""
    weight = (1 + np.tanh(field))[..., None] / 2
    return np.asarray(under * (1 - weight) + np.array(colour) * weight)


DEMO_SCENES = (
    Scene("checks", "blue", "white", "red", "right"),
    Scene("rings", "black", "yellow", "cyan", "down"),
    Scene("waves", "purple", "cyan", "orange", "left"),
    Scene("slopes", "green", "pink", "blue", "up"),
)


def random_scene(rng: np.random.Generator, textures: Sequence[str] = PRETRAINING_TEXTURES) -> Scene:
    dark = str(rng.choice(DARK))
    light = str(rng.choice(LIGHT))
    return Scene(
        texture=str(rng.choice(textures)),
        dark=dark,
        light=light,
        disc=str(rng.choice([colour for colour in COLOURS if colour not in (dark, light)])),
        direction=str(rng.choice(list(DIRECTIONS))),
        period=rng.uniform(15, 24),
        offset=(rng.uniform(-9, 9), rng.uniform(-9, 9)),
    )


def write_clips(location: str, scenes: Sequence[Scene] = DEMO_SCENES, frames: int = FRAMES) -> str:
    """Write each scene and its caption to a folder that holds nothing else, and return the folder."""
    storage = Storage(location)
    names = {f"{scene.texture}.{suffix}" for scene in scenes for suffix in ("mp4", "txt")}
    storage.check_is_ours("the demo", names.issuperset)
    for scene in scenes:
        storage.write(f"{scene.texture}.mp4", encode_mp4(scene.render(frames, SIZE), FPS))
        storage.write(f"{scene.texture}.txt", scene.caption.encode())
    return location


def config(clips: str) -> dict[str, Any]:
    """Return the settings with which the tiny model overfits the clips."""
    return {
        "model_path": "tiny",
        "preprocess": {
            "input": clips,
            "max_height": SIZE,
            "max_width": SIZE,
            "num_frames": FRAMES,
            "samples_per_file": 2,
        },
        "train": {
            "max_train_steps": 800,
            "train_batch_size": 4,
            "learning_rate": 6e-3,
            "flow_shift": 8,
            "lr_scheduler": "linear",
            "lr_warmup_steps": 20,
            "training_cfg_rate": 0,
            "mixed_precision": "no",
            "nproc_per_node": 1,
        },
        "validation": {
            "num_inference_steps": 20,
            "guidance_scale": 1,
            "min_ssim": 0.6,
            "compare_with_base": False,  # the demo does that itself, with the worker that scores its other controls
            "transformer_precision": "fp32",
        },
    }


def has_learned(ssim: float, controls: Mapping[str, float]) -> bool:
    """Tell whether the score is clearly above those that a model could get without learning the clips."""
    best_control = max(controls["ssim_untrained"], controls["ssim_wrong_clip"])
    return ssim >= best_control + MARGIN and ssim > controls["ssim_flat"]
