"""Lengths in epochs, as steps."""

import math
from collections.abc import Mapping
from typing import Any

from fastvideo_core.training.settings import TrainSettings


def in_steps(settings: TrainSettings, samples: int, tokens: int, ranks: int) -> TrainSettings:
    """Fill in the steps, for an epoch of so many samples and tokens. Packs count as full."""
    passes = settings.gradient_accumulation_steps * ranks // settings.sp_size
    epoch = (tokens / settings.pack_tokens if settings.pack_tokens else samples / settings.train_batch_size) / passes
    steps = {}
    for name, epochs in (("max_train_steps", settings.max_train_epochs), ("snapshot_steps", settings.snapshot_epochs)):
        if epochs:
            steps[name] = max(1, math.ceil(round(epochs * epoch, 6)))
    return settings.model_copy(update=steps)


def as_before(settings: TrainSettings, stored: Mapping[str, Any]) -> TrainSettings:
    """Until the data is known, take the epochs to be as many steps as in the run's last attempt."""
    is_same = settings.max_train_epochs and stored.get("max_train_epochs") == settings.max_train_epochs
    return settings.model_copy(update={"max_train_steps": stored["max_train_steps"]}) if is_same else settings
