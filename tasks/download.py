"""The download tasks."""

from prefect.utilities.annotations import quote

from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.parts.recipe import Recipe
from fastvideo_core.preprocess.screened_input import BuildRequest, list_input
from fastvideo_core.sampling.trained import open_trained
from tasks.task import task
from tasks.ui.progress import Bar


@task(name="download model")
def download_model(settings: ModelSettings, *, to_sample: bool = False) -> Model:
    """Pin the model and fetch its configs. Each machine fetches weights when it first needs them."""
    return (open_trained if to_sample else open_model)(settings.model_path, settings.cache)


@task(name="download data")
def download_data(request: BuildRequest) -> quote:
    """List the input, unpacking archives. Quoted, or Prefect would search a million entries for futures."""
    with Bar("list"):
        return quote(list_input(request))


@task(name="identify weights")
def identify_weights(recipe: Recipe) -> Recipe:
    with Bar("identify weights"):
        return recipe.identified()
