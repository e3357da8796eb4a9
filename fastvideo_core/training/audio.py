"""Decides whether a run trains sound together with the picture."""

from fastvideo_core.dataset.manifest import surviving_manifest
from fastvideo_core.dataset.paths import root_of
from fastvideo_core.dataset.schemas import has_extra_column
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.geometry import AUDIO_LATENT
from fastvideo_core.models.model import Model
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.saving.history import read_checkpoint
from fastvideo_core.training.settings import TrainSettings


def with_audio_default(settings: TrainSettings, model: Model, *, has_sound: bool | None = None) -> TrainSettings:
    """Turn --with-audio on if it is unset, and the run began with sound, or is new and has a dataset with sound.

    `has_sound` answers for a dataset that is yet to be built.
    """
    if settings.with_audio is not None or not model.family.audio_components or not settings.method.trains_audio:
        return settings
    earlier = RunFolder(settings.output_dir).settings() if settings.on_change != "restart" else {}
    origin = read_checkpoint(settings.resume_from_checkpoint)
    if origin:
        earlier = origin.identity
    if earlier:
        is_on = bool(earlier.get("with_audio"))
    elif has_sound is None:
        is_on = any(_has_sound(location) for location, _ in settings.datasets)
    else:
        is_on = has_sound and model.geometry.audio is not None
    return settings.model_copy(update={"with_audio": True}) if is_on else settings


def check_audio(settings: TrainSettings, model: Model) -> None:
    """Refuse --with-audio for a model or a method that has no sound."""
    if settings.with_audio:
        model.with_audio(True)  # raises if the model has none
        if not settings.method.trains_audio:
            raise RequestError(f"--objective {settings.objective} trains no sound. Leave out --with-audio.")


def _has_sound(location: str) -> bool:
    manifest = surviving_manifest(Storage(root_of(location)))
    return bool(manifest and has_extra_column(manifest.recipe, AUDIO_LATENT))
