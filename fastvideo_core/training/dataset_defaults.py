"""The training settings that a dataset brings from another trainer's dataset file."""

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
    if settings.method.distils:
        values.pop("training_cfg_rate", None)
    return settings.model_copy(update=values)
