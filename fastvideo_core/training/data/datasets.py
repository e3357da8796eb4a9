"""The datasets of a run: whether they suit the model, and what is in them."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.errors import RequestError
from fastvideo_core.families import DEFAULT_FAMILY
from fastvideo_core.files.storage import Storage
from fastvideo_core.loading.dataset import Dataset, open_dataset
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.store.damage import as_listed
from fastvideo_core.store.manifest import read_manifest
from fastvideo_core.store.paths import root_of
from fastvideo_core.store.pins import pin, unpin
from fastvideo_core.training.checks import task_for
from fastvideo_core.training.data.held_out import hold_out
from fastvideo_core.training.method import METHODS
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

_ENCODERS = {
    "vae": ("latents", "VAE"),
    "text": ("text embeddings", "text encoder"),
    "clip": ("image features", "image encoder"),
}


@dataclass(frozen=True)
class Source:
    """One dataset of a run."""

    location: str
    dataset: Dataset
    repeats: int
    key: str  # of its content
    tokens: NDArray[np.int64]  # of each row
    training: NDArray[np.int64]  # the rows that are not held out

    @property
    def version(self) -> int | None:
        return self.dataset.manifest.version if self.dataset.manifest else None

    @property
    def label(self) -> str:
        return f"{self.location} ({f'version {self.version}, ' if self.version else ''}{len(self.dataset):,} rows)"


class TrainingData:
    """A run's checked datasets and its objective. One rank makes it for all, so that all read the same version."""

    def __init__(
        self,
        settings: TrainSettings,
        model: Model,
        versions: Sequence[tuple[int | None, str]] = (),
        *,
        holds_out_videos: bool = True,
    ) -> None:
        """`versions` has, for a run that has begun, each dataset's version and content key. Default: the newest."""
        earlier = dict(enumerate(versions))
        datasets = [
            _checked(location, _opened(location, *earlier.get(at, (None, "")), settings), settings, model)
            for at, (location, _) in enumerate(settings.datasets)
        ]
        # A file that an update had no need to rewrite still has the recipe of its time.
        request = datasets[0].manifest and datasets[0].manifest.request
        self.objective = settings.method.objective_class(settings, model, (request or datasets[0]).recipe)
        held_out = hold_out(
            datasets, settings.held_out_samples, settings.seed, settings.cache, by_video=holds_out_videos
        )
        self.holds_out_videos = holds_out_videos
        self.held_out = [(each.source, each.row) for each in held_out]
        self.held_out_ids = [(each.source, each.id) for each in held_out]
        requests = (each.manifest.request for each in datasets if each.manifest and each.manifest.request)
        words = dict.fromkeys(filter(None, (each.settings.get("trigger_word") for each in requests)))
        self.trigger_word = ", ".join(words) or None
        self.sources: list[Source] = []
        self.largest_shape: Shape = (0,)  # of the latents, before --num-latent-t
        for number, ((location, repeats), dataset) in enumerate(zip(settings.datasets, datasets, strict=True)):
            key = dataset.content_key()
            has_latents = settings.method.latents_column in dataset.schema.names
            own = _shapes(dataset, key, settings) if has_latents else [None] * len(dataset)
            stored = list(map(cache(self.objective.shape_for), own))
            self.largest_shape = max(self.largest_shape, *stored, key=math.prod)
            shapes = [(channels, min(t, settings.num_latent_t or t), h, w) for channels, t, h, w in stored]
            _check_sizes(location, dataset, set(shapes), model)
            self.objective.check(dataset[0], list(set(shapes)))
            tokens = np.array(list(map(model.geometry.tokens, shapes)))
            training = np.delete(np.arange(len(dataset)), [row for at, row in self.held_out if at == number])
            if not len(training):
                raise RequestError(f"Nothing of {location} is left to train on. Lower --held-out-samples.")
            self.sources.append(Source(location, dataset, repeats, key, tokens, training))
            _check_fit(self.sources[-1], settings.pack_tokens)

    @property
    def samples(self) -> int:
        """The number of samples in an epoch."""
        return sum(len(source.training) * source.repeats for source in self.sources)

    @property
    def tokens(self) -> int:
        """The number of tokens in an epoch."""
        return sum(int(source.tokens[source.training].sum()) * source.repeats for source in self.sources)

    @property
    def origin(self) -> dict[str, Any]:
        """What an export's note says of its training, so that validation can find the rows that it learned."""
        first, held_out = self.sources[0], [id for source, id in self.held_out_ids if not source]
        known = {"data_version": first.version, "held_out": held_out, "trigger_word": self.trigger_word}
        known = {name: value for name, value in known.items() if value}
        return {"data_path": first.location} | known | self.objective.noted

    def pin(self, run: str, before: Sequence[str]) -> None:
        """Keep `gc` from the rows until `unpin`. The run lets go of the other datasets that it had `before`."""
        for location in before:
            if all(root_of(location) != source.dataset.root for source in self.sources):
                unpin(location, run)
        for source in self.sources:
            if source.version:
                pin(source.location, source.version, run)

    def unpin(self, run: str) -> None:
        for source in self.sources:
            if source.version:
                unpin(source.location, run)


def check_encoders(location: str, dataset: Dataset, model: Model) -> None:
    """Compare the model's weights with those that made the rows, which may mean hashing them."""
    stored = dataset.recipe.get("weights", {})
    for encoder, components in model.family.encoder_components.items():
        if encoder in stored and components[-1] in model.files and stored[encoder] != model.identity(*components):
            what, by = _ENCODERS[encoder]
            raise RequestError(f"The {what} in {location} are from another {by}. Preprocess with this model.")


def _opened(location: str, version: int | None, key: str, settings: TrainSettings) -> Dataset:
    """Open the run's own version if it is still there, or else the newest, which is compared with the checkpoint."""
    with suppress(RequestError):
        if version and (own := open_dataset(location, version=version)).manifest and own.content_key() == key:
            if read_manifest(Storage(own.root)).files.keys() != own.manifest.files.keys():
                remedy = " Give --on-change continue to go on with the newest rows." * (settings.on_change == "stop")
                log.warning("%s has been updated, and the run stays on its version %d.%s", location, version, remedy)
            return own
    if (manifest := read_manifest(storage := Storage(root_of(location)))).version:
        listed = zip(manifest.shards, as_listed(storage, manifest).shards, strict=True)
        if damaged := [now for stored, now in listed if now != stored]:
            raise RequestError(
                f"{location} has {len(damaged)} damaged shards, such as {damaged[0].name}: {damaged[0].error}. "
                "`fvflow rerun` makes them again."
            )
    return open_dataset(location)


def _checked(location: str, dataset: Dataset, settings: TrainSettings, model: Model) -> Dataset:
    if (
        "weights" in dataset.recipe
        and (family := dataset.recipe.get("family", DEFAULT_FAMILY.name)) != model.family.name
    ):
        raise RequestError(
            f"{location} was made for {family}, and {model.name} is of the family {model.family.name}. Preprocess its "
            "input with this model, into another --output-dir."
        )
    wanted = settings.method.schemas(model.geometry)
    if (found := dataset.schema.name) not in wanted:
        raise RequestError(
            f"{location} holds {found} rows, and {settings.objective} on this model needs {wanted[0]}. Preprocess "
            f"with --preprocess-task {task_for(settings, model.geometry)}, or train with {_suiting(found, model)}."
        )
    if not len(dataset):
        raise RequestError(f"{location} has no rows to train on.")
    if dataset.manifest and not dataset.manifest.is_whole and not settings.allow_failed_shards:
        names = [shard.name for shard in dataset.manifest.shards if shard.state != "done"]
        what = f"{len(names)} failed or damaged shards, such as {names[0]}" if names else "failed or unfinished samples"
        raise RequestError(f"{location} has {what}. Finish it with `fvflow rerun`, or give --allow-failed-shards.")
    if not settings.dry_run or model.has_weights:
        check_encoders(location, dataset, model)
    return dataset


def _suiting(schema: str, model: Model) -> str:
    """Return what to train with on rows of this schema, for a message."""
    for name in sorted(METHODS.names, key=lambda name: name not in ("flow_matching", "ode_init")):
        with suppress(RequestError):  # someone's broken package
            if schema in METHODS.load(name).schemas(model.geometry):
                return f"--objective {name}"
    return "a model and an --objective that suit them"


def _shapes(dataset: Dataset, key: str, settings: TrainSettings) -> list[Shape]:
    """Return each row's [C, t, h, w]. Those from the files are cached, since in a store each takes a request."""
    column = f"{settings.method.latents_column}_shape"
    if column in ("vae_latent_shape", "trajectory_latents_shape") and (noted := dataset.noted_shapes()):
        return noted
    name = f"shapes:{key}:{column}"
    if (stored := settings.cache.recall([name]).get(name)) is None:
        stored = [shape[-4:] for shape in dataset.column(column)]
        settings.cache.remember({name: stored})
    if empty := sum(len(shape) < 4 for shape in stored):
        raise RequestError(
            f"{empty} rows have no {column.removesuffix('_shape')} of four dimensions. Write them again."
        )
    return list(map(tuple, stored))


def _check_sizes(location: str, dataset: Dataset, shapes: set[Shape], model: Model) -> None:
    geometry = model.geometry
    for shape in shapes:
        if shape[0] != geometry.channels or any(
            side % step for side, step in zip(shape[1:], geometry.patch, strict=True)
        ):
            raise RequestError(
                f"The latents in {location} have the shape {list(shape)}, so they are from another VAE or of a size "
                "that this model cannot take. Preprocess with this model."
            )
    if dataset[0]["text_embedding"].shape[1] != geometry.text_dim:
        raise RequestError(f"The text in {location} is from another text encoder. Preprocess with this model.")


def _check_fit(source: Source, limit: int | None) -> None:
    if limit and len(over := np.flatnonzero(source.tokens > limit)):
        longest = int(source.tokens.argmax())
        row: dict[str, Any] = source.dataset[longest]
        raise RequestError(
            f"{len(over):,} samples of {source.location} are over --pack-tokens {limit}. The longest is "
            f"{row.get('file_name') or row['id']}, with {source.tokens[longest]} tokens. Raise the limit, or shorten "
            "them with --num-latent-t."
        )
