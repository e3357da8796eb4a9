"""Finds out whether a run's rows have controls, which makes its result an in-context LoRA."""

import math
from collections.abc import Sequence

from fastvideo_core.dataset.reader import Dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.models.control import CONTROL_LATENT, ControlFormat, common_format
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.summary import format_command
from fastvideo_core.training.settings import TrainSettings


def run_control_format(datasets: Sequence[Dataset], settings: TrainSettings) -> ControlFormat | None:
    """Return the format of the datasets' controls. Refuse datasets or an --init-lora that disagree about it."""
    formats = {
        location: _format_of(dataset) for (location, _), dataset in zip(settings.datasets, datasets, strict=True)
    }
    first, expected = next(iter(formats.items()))
    loras = {lora.name: lora.metadata.control for lora in open_loras(settings.init_lora, settings.cache)}
    for name, found in formats.items():
        if _describe(found) != _describe(expected):
            raise RequestError(
                f"{first} has {_describe(expected)}, and {name} has {_describe(found)}. Preprocess them alike, or "
                "train on one."
            )
    for name, found in loras.items():
        if found and _describe(found) != _describe(expected):
            raise RequestError(
                f"{name} was trained with {_describe(found)}, and {first} has {_describe(expected)}. Preprocess with "
                f"controls and --control-downscale {found.downscale}, or leave out --init-lora."
            )
    return common_format(list(filter(None, formats.values())))


def longest_control(datasets: Sequence[Dataset], settings: TrainSettings) -> int:
    """Count the tokens of the largest control. Refuse rows that have none, as an unfinished update leaves them."""
    longest = 0
    for dataset in datasets:
        shapes = dataset.shapes(CONTROL_LATENT, settings.cache)
        if not all(shapes):
            rerun = format_command("rerun", dataset.root)
            raise RequestError(f"Some rows of {dataset.root} have no control yet. Finish it with {rerun}.")
        for _, frames, *sides in shapes:
            longest = max(longest, min(frames, settings.num_latent_t or frames) * math.prod(sides))
    return longest


def _format_of(dataset: Dataset) -> ControlFormat | None:
    stored = dataset.newest_recipe.get("control")
    return ControlFormat.model_validate(stored) if stored else None


def _describe(control: ControlFormat | None) -> str:
    return f"controls at 1/{control.downscale} of the clips' size" if control else "no controls"
