"""The datasets of a run: whether they suit the model, and what is in them."""

import logging
import math
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.dataset.integrity import mark_missing_or_resized
from fastvideo_core.dataset.lease import pin, unpin
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.dataset.metadata_files import footage_of, join_keys
from fastvideo_core.dataset.paths import root_of
from fastvideo_core.dataset.reader import Dataset, open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.conditions import FIRST_FRAME
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.families import DEFAULT_FAMILY
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.training.checks import task_for
from fastvideo_core.training.data.held_out import (
    RowPosition,
    RowsByPosition,
    choose_held_out,
    excluded_rows,
    footage_for_export,
    identify_rows,
    recorded_dataset,
)
from fastvideo_core.training.method import METHODS
from fastvideo_core.training.objective import Objective
from fastvideo_core.training.saving.history import CheckpointMetadata
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

_ENCODERS = {
    "vae": ("latents", "VAE"),
    "text": ("text embeddings", "text encoder"),
    "clip": ("image features", "image encoder"),
}


@dataclass(frozen=True)
class RunDataset:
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


@dataclass(frozen=True)
class EarlierTraining:
    """What came before an attempt, as far as that decides its rows."""

    stays_with: Sequence[
        CheckpointMetadata
    ] = ()  # attempts whose dataset versions it keeps, while the newest has their rows
    resumed: CheckpointMetadata | None = None  # the attempt that it goes on from
    seen: Set[str] = frozenset()  # the footage that its weights have been trained on


class TrainingData:
    """A run's checked datasets and its objective. One rank makes it for all, so that all read the same version."""

    def __init__(self, settings: TrainSettings, model: Model, past: EarlierTraining | None = None) -> None:
        past = past or EarlierTraining()
        datasets = [
            _checked(location, _opened(location, number, past, settings, model), settings, model)
            for number, (location, _) in enumerate(settings.datasets)
        ]
        # A file that an update had no need to rewrite still has the recipe of its time.
        request = datasets[0].manifest and datasets[0].manifest.request
        self.objective: Objective = settings.method.objective_class(settings, model, (request or datasets[0]).recipe)
        requests = (each.manifest.request for each in datasets if each.manifest and each.manifest.request)
        words = dict.fromkeys(filter(None, (each.settings.get("trigger_word") for each in requests)))
        self.trigger_word = ", ".join(words) or None

        usable = _usable_rows(datasets, settings, model)
        self.leaves_out_stills = len(usable) < sum(map(len, datasets))
        left_out = _left_out(datasets, usable, past, settings)
        training = usable.keys() - set(left_out)
        seen = footage_of(usable[place] for place in training).union(past.seen)
        self.trained_on = join_keys(seen)
        self.rows = [join_keys(row_contents(dataset, settings, model)) for dataset in datasets]
        self.held_out = [place for place in left_out if not usable[place].matches_footage(seen)]
        self.held_out_ids = [(place[0], usable[place].id) for place in self.held_out]
        self.unscored_ids = [(place[0], usable[place].id) for place in left_out if usable[place].matches_footage(seen)]

        self.sources: list[RunDataset] = []
        self.largest_shape: Shape = (0,)  # of the latents, before --num-latent-t
        for number, ((location, repeats), dataset) in enumerate(zip(settings.datasets, datasets, strict=True)):
            has_latents = settings.method.latents_column in dataset.schema.names
            own = _shapes(dataset, settings) if has_latents else [None] * len(dataset)
            stored = list(map(cache(self.objective.shape_for), own))
            self.largest_shape = max(self.largest_shape, *stored, key=math.prod)
            shapes = [(channels, min(t, settings.num_latent_t or t), h, w) for channels, t, h, w in stored]
            positions = sorted(position for source, position in training if source == number)
            if not positions:
                raise RequestError(f"Nothing of {location} is left to train on. Lower --held-out-samples.")
            _check_sizes(location, dataset, set(shapes), model)
            self.objective.check(
                dataset[0], list({shapes[position] for source, position in usable if source == number})
            )
            tokens = np.array(list(map(model.geometry.tokens, shapes)))
            own_request = dataset.manifest and dataset.manifest.request
            copies = repeats * ((own_request and own_request.settings.get("num_repeats")) or 1)
            self.sources.append(
                RunDataset(location, dataset, copies, dataset.content_key(), tokens, np.array(positions))
            )
            _check_fit(self.sources[-1], settings.pack_tokens)
            dataset.forget_identities()
        self.objective.check_all()

    def notices(self, settings: TrainSettings) -> list[str]:
        """Say which rows are used otherwise than the settings suggest."""
        notices = []
        rows = sum(len(source.dataset) - len(source.training) for source in self.sources)
        if stills := rows - len(self.held_out) - len(self.unscored_ids):
            notices.append(f"{stills:,} rows of one frame are left out, since this model is given that very frame.")
        if len(self.held_out) < settings.held_out_samples:
            notices.append(
                f"{len(self.held_out):,} samples are held out instead of {settings.held_out_samples:,}. Only whole "
                "source videos that the weights have never been trained on can be. Add other videos to get more."
            )
        return notices

    @property
    def samples(self) -> int:
        """The number of samples in an epoch."""
        return sum(len(source.training) * source.repeats for source in self.sources)

    @property
    def tokens(self) -> int:
        """The number of tokens in an epoch."""
        return sum(int(source.tokens[source.training].sum()) * source.repeats for source in self.sources)

    @property
    def origin(self) -> ExportMetadata:
        """What an export says of its training, so that validation can find the rows that it learned."""
        metadata = ExportMetadata(
            data_path=self.sources[0].location,
            data_version=self.sources[0].version or None,
            held_out=[id for source, id in self.held_out_ids if not source],
            trained_on=footage_for_export(self.trained_on),
            trigger_word=self.trigger_word or None,
        )
        return metadata.replace(**self.objective.export_fields)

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
        if encoder not in stored or components[-1] not in model.files:
            continue
        if stored[encoder] != model.identity(*components, recorded=stored[encoder]):
            what, by = _ENCODERS[encoder]
            raise RequestError(f"The {what} in {location} are from another {by}. Preprocess with this model.")


def row_contents(dataset: Dataset, settings: TrainSettings, model: Model) -> set[str]:
    """Return the content keys of the rows that this model can learn from."""
    stills = _stills(dataset, settings, model)
    return {row.content for position, row in enumerate(dataset.identities(settings.cache)) if position not in stills}


def _stills(dataset: Dataset, settings: TrainSettings, model: Model) -> set[int]:
    """Return the positions of the rows whose only frame the model would be given, so that it learns to copy it."""
    if (
        not model.geometry.conditions.requires(FIRST_FRAME)
        or settings.method.latents_column not in dataset.schema.names
    ):
        return set()
    return {position for position, shape in enumerate(_shapes(dataset, settings)) if shape[1] == 1}


def _usable_rows(datasets: Sequence[Dataset], settings: TrainSettings, model: Model) -> RowsByPosition:
    stills = [_stills(dataset, settings, model) for dataset in datasets]
    for (location, _), dataset, positions in zip(settings.datasets, datasets, stills, strict=True):
        if len(positions) == len(dataset):
            raise RequestError(
                f"{location} holds only stills, and {model.name} is given its first frame, so it would learn nothing "
                "from them. Train it on videos, or preprocess the stills for a text-to-video model."
            )
    rows = identify_rows(datasets, settings.cache)
    return {(source, position): row for (source, position), row in rows.items() if position not in stills[source]}


def _left_out(
    datasets: Sequence[Dataset], usable: RowsByPosition, past: EarlierTraining, settings: TrainSettings
) -> list[RowPosition]:
    """Return the rows that are kept from training. While the datasets and their number stay, so do the rows."""
    resumed = past.resumed
    if (
        resumed
        and resumed.identity["held_out_samples"] == settings.held_out_samples
        and resumed.dataset_keys == [dataset.content_key() for dataset in datasets]
    ):
        return [place for place in excluded_rows(resumed, identify_rows(datasets, settings.cache)) if place in usable]
    return choose_held_out(usable, settings.held_out_samples, settings.seed, past.seen, resumed)


def _opened(location: str, number: int, past: EarlierTraining, settings: TrainSettings, model: Model) -> Dataset:
    """Open the run's own version of a dataset, unless that is gone or has rows that the newest no longer has."""
    for attempt in past.stays_with:
        own = recorded_dataset(attempt, number, [location])
        if own is None or not own.manifest:
            continue
        if read_manifest(Storage(own.root)).files.keys() == own.manifest.files.keys():
            return own
        own_rows = row_contents(own, settings, model)
        newest_rows = row_contents(open_dataset(location), settings, model)
        if own_rows < newest_rows:
            remedy = " Give --on-change continue to go on with the newest rows." if settings.on_change == "stop" else ""
            log.warning(
                "%s has new rows, and the run stays on its version %d.%s", location, own.manifest.version, remedy
            )
        if own_rows <= newest_rows:
            return own
    if (manifest := read_manifest(storage := Storage(root_of(location)))).version:
        listed = zip(manifest.shards, mark_missing_or_resized(storage, manifest).shards, strict=True)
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


def _shapes(dataset: Dataset, settings: TrainSettings) -> list[Shape]:
    """Return each row's [C, t, h, w]. Those from the files are cached, since in a store each takes a request."""
    column = f"{settings.method.latents_column}_shape"
    if column in ("vae_latent_shape", "trajectory_latents_shape") and (noted := dataset.indexed_shapes()):
        return noted
    name = f"shapes:{dataset.content_key()}:{column}"
    stored = settings.cache.get_or_compute(name, lambda: [shape[-4:] for shape in dataset.column(column)])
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


def _check_fit(source: RunDataset, limit: int | None) -> None:
    if limit and len(over := np.flatnonzero(source.tokens > limit)):
        longest = int(source.tokens.argmax())
        row: dict[str, Any] = source.dataset[longest]
        raise RequestError(
            f"{len(over):,} samples of {source.location} are over --pack-tokens {limit}. The longest is "
            f"{row.get('file_name') or row['id']}, with {source.tokens[longest]} tokens. Raise the limit, or shorten "
            "them with --num-latent-t."
        )
