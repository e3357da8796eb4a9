"""Gets the features of the videos in a video store, for the commands that decide something by the measures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastvideo_core.config.settings import flag
from fastvideo_core.executor import Pool
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import filter_concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.measures.features import FeatureStore, ModelSetting
from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.models.families import TINY_MODELS
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.video_store import VideoRequest

if TYPE_CHECKING:
    from fastvideo_core.evaluation.measuring_worker import MeasuringWorker

MEASURING_WORKER = "fastvideo_core.evaluation.measuring_worker:MeasuringWorker"


def open_features(folder: str, settings: MeasureSettings, base: Model, cache: Cache) -> FeatureStore:
    """Open the features of videos from `base` or its fine-tunes. The tiny models never download anything unasked."""
    settings_of_models: tuple[ModelSetting, ...] = ("picture_model", "text_model")
    unasked = [name for name in settings_of_models if getattr(settings, name) and not settings.is_given(name)]
    skipped = unasked if base.name in TINY_MODELS else []
    store = FeatureStore.open(join(folder, "features"), settings.model_copy(update=dict.fromkeys(skipped)), cache)
    reasons = {name: f"A tiny model is measured without downloads, unless you give {flag(name)}." for name in skipped}
    return replace(store, unavailable=store.unavailable | reasons)


def model_locations(features: FeatureStore) -> list[str]:
    """List where the measuring models are, which workers must be able to reach."""
    return [model.repository.pinned for model in features.models.values()]


def add_features(pool: Pool[Any], features: FeatureStore, requests: Sequence[VideoRequest], command: str) -> None:
    """Store the features that these finished videos lack. That is little work beside sampling, so it is one job."""

    def is_missing(request: VideoRequest) -> bool:
        return bool(features.missing(request.key)) or features.lacks_caption(request.case.caption)

    def measure(worker: "MeasuringWorker") -> None:
        worker.add_video_features(features, missing)

    distinct = list({request.key: request for request in requests}.values())
    missing = filter_concurrently(is_missing, distinct)
    if missing:
        pool.run(f"{command} measures", measure)
