"""The settings that follow from a run's data: the defaults that a dataset brings, and lengths in epochs."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from fastvideo_core.config.settings import flag
from fastvideo_core.dataset.manifest import surviving_manifest
from fastvideo_core.dataset.paths import root_of
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.training.settings import TrainSettings

AnySettings = TypeVar("AnySettings", bound=TrainSettings)


def with_dataset_defaults(settings: AnySettings) -> AnySettings:
    """Fill in the batch size and caption dropout that the run's datasets record."""
    defaults: dict[str, Any] = {}
    for location, _ in settings.datasets:
        manifest = surviving_manifest(Storage(root_of(location)))
        recorded = manifest.request.training_defaults if manifest and manifest.request else {}
        for name, value in recorded.items():
            if defaults.setdefault(name, value) != value and not settings.is_given(name):
                raise RequestError(f"The datasets' files ask for different values of {flag(name)}. Give that flag.")
    return with_defaults(settings, defaults)


def with_defaults(settings: AnySettings, defaults: Mapping[str, Any]) -> AnySettings:
    """Take each of these values unless the user gave that setting, or one that stands in its place."""
    values = {name: value for name, value in defaults.items() if not settings.is_given(name)}
    if settings.pack_tokens:
        values.pop("train_batch_size", None)
    if not settings.method.drops_captions:
        values.pop("training_cfg_rate", None)
    return settings.model_copy(update=values)


def in_steps(settings: TrainSettings, samples: int, tokens: int, ranks: int) -> TrainSettings:
    """Fill in the steps, for an epoch of so many samples and tokens. Packs count as full."""
    passes = settings.gradient_accumulation_steps * ranks // settings.sp_size
    epoch = (tokens / settings.pack_tokens if settings.pack_tokens else samples / settings.train_batch_size) / passes
    steps = {}
    for name, epochs in (("max_train_steps", settings.max_train_epochs), ("snapshot_steps", settings.snapshot_epochs)):
        if epochs:
            steps[name] = max(1, math.ceil(round(epochs * epoch, 6)))
    return settings.model_copy(update=steps)
