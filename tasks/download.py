"""The download tasks."""

from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.trained import open_trained
from tasks.task import task


@task(name="download model")
def download_model(settings: ModelSettings, *, to_sample: bool = False) -> Model:
    """Pin the model and fetch its configs. Each machine fetches weights when it first needs them."""
    return (open_trained if to_sample else open_model)(settings.model_path, settings.cache)
