"""Finding the model that a user means by a run's folder."""

import logging
import re

from fastvideo_core.errors import RequestError
from fastvideo_core.families import TINY_MODELS, open_model
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_http, join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.model import EXPORT_NOTE, INDEX, Model
from fastvideo_core.models.repositories import HUB_ID

log = logging.getLogger(__name__)


def open_trained(model_path: str, cache: Cache) -> Model:
    """Open a model to sample from: a base model, an export, a snapshot, or the folder of a run or a pipeline."""
    is_folder = not (model_path in TINY_MODELS or HUB_ID.fullmatch(model_path) or is_http(model_path))
    names = Storage(model_path).children() if is_folder else []
    if INDEX in names or EXPORT_NOTE in names:
        return open_model(model_path, cache, with_lora=True)
    if inner := next((name for name in ("export", "train") if name in names), None):
        return open_trained(join(model_path, inner), cache)
    if steps := [int(match[1]) for name in names if (match := re.fullmatch(r"export-(\d+)", name))]:
        log.warning("The run is unfinished, so its newest snapshot is used, of step %d.", max(steps))
        return open_trained(join(model_path, f"export-{max(steps)}"), cache)
    if "train_settings.json" in names or "high" in names:
        raise RequestError(f"The run {model_path} has no export yet. Repeat its `fvflow train` command to finish it.")
    return open_model(model_path, cache, with_lora=True)
