"""What is computed from a video before it can be scored, and the store that keeps it.

Each kind of feature is stored by itself, under the video's content and the model that made it. Another model or
another caption therefore costs only itself.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Literal, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fastvideo_core.config.settings import flag
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.measures import movement
from fastvideo_core.measures.movement import Movement
from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.models.hub import HubUnreachableError
from fastvideo_core.models.vision import Vectors, VisionModel

log = logging.getLogger(__name__)

EMBEDDED_FRAMES = 8  # evenly spaced over the video
_EMBEDDING_VERSION = 2  # raise it when the same model would give other vectors

Kind = Literal["movement", "pictures", "pictures_for_text", "caption"]
ModelSetting = Literal["picture_model", "text_model"]
_MODEL_OF_KIND: dict[Kind, ModelSetting] = {
    "pictures": "picture_model",
    "pictures_for_text": "text_model",
    "caption": "text_model",
}


@dataclass(frozen=True)
class VideoFeatures:
    """One video's features. Each is None if it was not computed, as when its model is unavailable."""

    movement: Movement | None = None  # also None for a still picture
    pictures: Vectors | None = None  # [frames, D], unit vectors from the picture model
    pictures_for_text: Vectors | None = None  # the same frames, from the text model
    caption: Vectors | None = None  # [D], from the text model


@dataclass(frozen=True)
class FeatureStore:
    """A folder of features, and the models that make them. A video's `key` is any hash of its content."""

    root: str
    models: dict[ModelSetting, VisionModel]
    unavailable: dict[ModelSetting, str]  # for each other model, a sentence that says why

    @classmethod
    def open(cls, root: str, settings: MeasureSettings, cache: Cache) -> Self:
        """Pin and download the models. Being offline is no error, and nor is any failure to get a default model."""
        models = dict[ModelSetting, VisionModel]()
        unavailable = dict[ModelSetting, str]()
        for setting in ("picture_model", "text_model"):
            path = getattr(settings, setting)
            if path is None:
                unavailable[setting] = f"{flag(setting)} is none."
                continue
            try:
                models[setting] = _downloaded(path, cache)
            except FvflowError as error:
                is_default = path == MeasureSettings.model_fields[setting].default
                if not is_default and not isinstance(error, HubUnreachableError):
                    raise
                unavailable[setting] = str(error)
                log.warning("Going on without %s. %s", flag(setting), error)
        return cls(root, models, unavailable)

    @property
    def kinds(self) -> list[Kind]:
        """The kinds of feature that these models can make from a video's frames."""
        embedded: list[Kind] = ["pictures", "pictures_for_text"]
        return ["movement", *(kind for kind in embedded if _MODEL_OF_KIND[kind] in self.models)]

    def model(self, kind: Kind) -> VisionModel:
        return self.models[_MODEL_OF_KIND[kind]]

    def missing(self, key: str, kinds: Sequence[Kind] = ()) -> list[Kind]:
        """List the kinds of feature that a video lacks. If `kinds` are given, only those are needed."""
        needed = [kind for kind in self.kinds if not kinds or kind in kinds]
        return [kind for kind in needed if self._load(kind, key) is None]

    def lacks_caption(self, caption: str) -> bool:
        return bool(caption) and "text_model" in self.models and self._load("caption", key_of(caption)) is None

    def read(self, key: str, caption: str = "") -> VideoFeatures:
        stored = {kind: self._load(kind, key) for kind in self.kinds}
        if caption and "text_model" in self.models:
            stored["caption"] = self._load("caption", key_of(caption))
        numbers = stored.pop("movement")
        return VideoFeatures(Movement(*numbers.tolist()) if numbers is not None and len(numbers) else None, **stored)

    def write_movement(self, key: str, measured: Movement | None) -> None:
        self._save("movement", key, np.array(astuple(measured) if measured else (), np.float64))

    def write_pictures(self, kind: Kind, key: str, vectors: Vectors) -> None:
        self._save(kind, key, vectors.astype(np.float16))

    def write_caption(self, caption: str, vector: Vectors) -> None:
        self._save("caption", key_of(caption), vector.astype(np.float16))

    def _save(self, kind: Kind, key: str, values: Vectors) -> None:
        Storage(self.root).write(self._name(kind, key), save({"values": values}))

    def _load(self, kind: Kind, key: str) -> Vectors | None:
        """Read one feature. A damaged file counts as absent, so that it is made again."""
        with suppress(FileNotFoundError, SafetensorError, KeyError):
            return load(Storage(self.root).read(self._name(kind, key)))["values"]
        return None

    def _name(self, kind: Kind, key: str) -> str:
        if kind == "movement":
            return f"movement-{movement.VERSION}/{key}.safetensors"
        return f"{kind}-{key_of(self.model(kind).key, EMBEDDED_FRAMES, _EMBEDDING_VERSION)}/{key}.safetensors"


def _downloaded(path: str, cache: Cache) -> VisionModel:
    """Pin a model and fetch its files, so that a missing network shows before any worker starts."""
    try:
        model = VisionModel.pinned(path, cache)
        log.info("Videos are measured with %s, which is downloaded unless it is on this machine.", model.name)
        model.repository.fetch(model.files)
    except storage_errors() as error:
        raise HubUnreachableError(
            f"Cannot download {path} ({describe_error(error)}). Check the network, or give a local folder."
        ) from None
    return model
