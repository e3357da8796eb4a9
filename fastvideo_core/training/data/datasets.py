"""Opening a run's datasets, checking that they suit the model, and splitting their rows into training and held-out."""

import logging
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.dataset.lease import pin, unpin
from fastvideo_core.dataset.manifest import read_manifest
from fastvideo_core.dataset.metadata_files import footage_of, join_keys
from fastvideo_core.dataset.paths import root_of
from fastvideo_core.dataset.reader import Dataset, open_dataset
from fastvideo_core.dataset.schemas import LOSS_MASK, has_extra_column, task_of
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.conditions import FIRST_FRAME
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.geometry import AUDIO_LATENT, Shape
from fastvideo_core.models.model import Model
from fastvideo_core.training.checks import check_dataset, open_newest
from fastvideo_core.training.data import held_out
from fastvideo_core.training.data.controls import longest_control, run_control_format
from fastvideo_core.training.data.held_out import RowPosition, RowsByPosition, excluded_rows, identify_rows
from fastvideo_core.training.objective import Objective
from fastvideo_core.training.saving.history import CheckpointMetadata
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

_MAX_KEYS_IN_EXPORT = 100_000  # with more, only the run's folder has the footage keys
_ENCODERS = {
    "vae": ("latents", "VAE"),
    "text": ("text embeddings", "text encoder"),
    "clip": ("image features", "image encoder"),
    "audio": ("audio latents", "audio VAE"),
}


@dataclass(frozen=True)
class RunDataset:
    location: str
    dataset: Dataset
    repeats: int  # as --data-path gives them
    key: str  # the dataset's content key
    tokens: NDArray[np.int64]  # each row's token count
    training: NDArray[np.int64]  # the rows that are not held out
    row_repeats: NDArray[np.int64]  # how many times an epoch uses each row, `repeats` included
    is_reg: NDArray[np.bool_]  # whether each row is for regularisation

    def training_rows(self, *, is_reg: bool) -> NDArray[np.int64]:
        """Return the training rows that are for regularisation, or the others."""
        rows: NDArray[np.int64] = self.training[self.is_reg[self.training] == is_reg]
        return rows

    @property
    def version(self) -> int | None:
        return self.dataset.version

    @property
    def label(self) -> str:
        version = f"version {self.version}, " if self.version else ""
        repeats = f" x {self.repeats}" if self.repeats > 1 else ""
        return f"{self.location} ({version}{len(self.dataset):,} rows){repeats}"


@dataclass(frozen=True)
class EarlierTraining:
    """The earlier training that decides which dataset versions a run reads, and which rows it can hold out."""

    preferred_attempts: Sequence[CheckpointMetadata] = ()  # whose dataset versions to read, best first
    resumed: CheckpointMetadata | None = None  # the attempt that the run resumes from
    seen: Set[str] = frozenset()  # keys of the footage that the starting weights have been trained on


class TrainingData:
    """A run's checked datasets and its objective. Rank 0 builds this for all ranks, so all read the same version."""

    def __init__(self, settings: TrainSettings, model: Model, earlier: EarlierTraining | None = None) -> None:
        earlier = earlier or EarlierTraining()
        datasets = []
        for number, (location, _) in enumerate(settings.datasets):
            datasets.append(_open_for_run(location, number, earlier, settings, model))
            check_dataset(location, datasets[-1], settings, model)
            if not settings.dry_run or model.has_weights:
                check_encoders(location, datasets[-1], model)
        has_sound = any(has_extra_column(dataset.newest_recipe, AUDIO_LATENT) for dataset in datasets)
        if model.uses_audio and not has_sound:
            raise RequestError(
                "No dataset has sound. Preprocess clips that have some with --with-audio, which keeps their video "
                "latents, or train with --with-audio false."
            )
        self._leaves_out_sound = has_sound and not model.uses_audio
        self.objective: Objective = settings.method.objective_class(settings, model, datasets[0].newest_recipe)
        requests = [dataset.manifest.request for dataset in datasets if dataset.manifest]
        trigger_words = (request.settings.get("trigger_word") for request in requests if request)
        self.trigger_word = ", ".join(dict.fromkeys(filter(None, trigger_words))) or None

        self.control = run_control_format(datasets, settings)
        self.control_tokens = longest_control(datasets, settings) if self.control else 0

        usable = _usable_rows(datasets, settings, model)
        self.leaves_out_stills = len(usable) < sum(map(len, datasets))
        excluded = _choose_excluded_rows(datasets, usable, earlier, settings)
        training = usable.keys() - set(excluded)
        seen = footage_of(usable[position] for position in training).union(earlier.seen)
        self.trained_on = join_keys(seen)  # the keys of all source videos and prompts that the weights will have seen
        self.rows = [join_keys(row_contents(dataset, settings, model)) for dataset in datasets]
        # An excluded row is scored only if the weights have never been trained on its footage.
        unscored = [position for position in excluded if usable[position].matches_footage(seen)]
        self.held_out = [position for position in excluded if not usable[position].matches_footage(seen)]
        self.held_out_ids = [(source, usable[source, row].id) for source, row in self.held_out]
        self.unscored_ids = [(source, usable[source, row].id) for source, row in unscored]

        self.sources: list[RunDataset] = []
        self.largest_shape: Shape = (0,)  # of the latents, before --num-latent-t
        for number, ((location, repeats), dataset) in enumerate(zip(settings.datasets, datasets, strict=True)):
            has_latents = settings.method.latents_column in dataset.schema.names
            row_shapes = _latent_shapes(dataset, settings) if has_latents else [None] * len(dataset)
            trained_shapes = list(map(cache(self.objective.shape_for), row_shapes))
            self.largest_shape = max(self.largest_shape, *trained_shapes, key=math.prod)
            shapes = [(channels, min(t, settings.num_latent_t or t), h, w) for channels, t, h, w in trained_shapes]
            positions = sorted(position for source, position in training if source == number)
            if not positions:
                raise RequestError(f"Nothing of {location} is left to train on. Lower --held-out-samples.")
            _check_sizes(location, dataset, set(shapes), model)
            usable_shapes = {shapes[position] for source, position in usable if source == number}
            self.objective.check(dataset[0], list(usable_shapes))
            tokens = np.array(list(map(model.geometry.tokens, shapes)))
            key = dataset.content_key()
            rows = dataset.identities(settings.cache)
            row_repeats = repeats * np.array([row.repeats for row in rows])
            is_reg = np.array([row.is_reg for row in rows])
            self.sources.append(
                RunDataset(location, dataset, repeats, key, tokens, np.array(positions), row_repeats, is_reg)
            )
            _check_pack_limit(self.sources[-1], settings.pack_tokens)
            dataset.forget_identities()
        self.objective.check_all()
        if not self.samples:
            raise RequestError(
                "Every row that is left to train on is for regularisation. Add clips of the subject, or lower "
                "--held-out-samples, or take is_reg off a folder."
            )
        self._has_masks = any(has_extra_column(dataset.newest_recipe, LOSS_MASK) for dataset in datasets)

    def notices(self, settings: TrainSettings) -> list[str]:
        """Return warnings about rows that are not used as the settings suggest."""
        notices = []
        rows = sum(len(source.dataset) - len(source.training) for source in self.sources)
        if stills := rows - len(self.held_out) - len(self.unscored_ids):
            notices.append(f"{stills:,} rows of one frame are left out, since this model is given that very frame.")
        if len(self.held_out) < settings.held_out_samples:
            notices.append(
                f"{len(self.held_out):,} samples are held out instead of {settings.held_out_samples:,}. Only whole "
                "source videos that the weights have never been trained on can be. Add other videos to get more."
            )
        if self._has_masks and not self.objective.uses_masks:
            notices.append(f"The dataset's masks have no effect on --objective {settings.objective}.")
        if self._leaves_out_sound and settings.with_audio is None:
            remedy = "To train it, give --with-audio and a new --output-dir." if settings.method.trains_audio else ""
            notices.append(f"This run leaves out the dataset's sound. {remedy}".strip())
        return notices

    @property
    def samples(self) -> int:
        """The number of samples in an epoch. With rows for regularisation, those make half of them."""
        samples, _ = self.totals(is_reg=False)
        reg_samples, _ = self.totals(is_reg=True)
        return 2 * samples if reg_samples else samples

    @property
    def tokens(self) -> int:
        """The number of tokens in an average epoch."""
        samples, tokens = self.totals(is_reg=False)
        reg_samples, reg_tokens = self.totals(is_reg=True)
        return tokens + (reg_tokens * samples // reg_samples if reg_samples else 0)

    def totals(self, *, is_reg: bool) -> tuple[int, int]:
        """Count the samples and the tokens of the regularisation rows, or of the others, with their repeats."""
        samples = tokens = 0
        for source in self.sources:
            rows = source.training_rows(is_reg=is_reg)
            samples += int(source.row_repeats[rows].sum())
            tokens += int(source.row_repeats[rows] @ source.tokens[rows])
        return samples, tokens

    @property
    def origin(self) -> ExportMetadata:
        """The export metadata about the training data, by which validation finds the rows that were learned."""
        metadata = ExportMetadata(
            data_path=self.sources[0].location,
            data_version=self.sources[0].version or None,
            held_out=[id for source, id in self.held_out_ids if source == 0],
            trained_on=self.trained_on if self.trained_on.count(" ") < _MAX_KEYS_IN_EXPORT else None,
            trigger_word=self.trigger_word,
            has_sound=self.objective.model.uses_audio,
            control=self.control,
        )
        return metadata.replace(**self.objective.export_fields)

    def pin(self, run: str, before: Sequence[str]) -> None:
        """Protect the run's dataset versions from `fvflow gc`. Unpin datasets in `before` that it no longer uses."""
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
    """Refuse a dataset that was not encoded by this model's encoders. This may have to hash the model's weights."""
    stored = dataset.recipe.get("weights", {})
    if model.uses_audio and has_extra_column(dataset.newest_recipe, AUDIO_LATENT):
        stored = stored | {"audio": dataset.newest_recipe["weights"]["audio"]}
    for encoder, components in model.family.encoder_components.items():
        if encoder not in stored or components[-1] not in model.files:
            continue
        if stored[encoder] != model.identity(*components, recorded=stored[encoder]):
            contents, part = _ENCODERS[encoder]
            raise RequestError(f"The {contents} in {location} are from another {part}. Preprocess with this model.")


def row_contents(dataset: Dataset, settings: TrainSettings, model: Model) -> set[str]:
    """Return the content keys of the rows that this model can learn from."""
    stills = _still_positions(dataset, settings, model)
    return {row.content for position, row in enumerate(dataset.identities(settings.cache)) if position not in stills}


def _still_positions(dataset: Dataset, settings: TrainSettings, model: Model) -> set[int]:
    """Return the positions of one-frame rows if the model is given the first frame, since it would only copy them."""
    has_latents = settings.method.latents_column in dataset.schema.names
    if not has_latents or not model.geometry.conditions.requires(FIRST_FRAME):
        return set()
    return {position for position, shape in enumerate(_latent_shapes(dataset, settings)) if shape[1] == 1}


def _usable_rows(datasets: Sequence[Dataset], settings: TrainSettings, model: Model) -> RowsByPosition:
    stills = [_still_positions(dataset, settings, model) for dataset in datasets]
    for (location, _), dataset, positions in zip(settings.datasets, datasets, stills, strict=True):
        if len(positions) == len(dataset):
            raise RequestError(
                f"{location} holds only stills, and {model.name} is given its first frame, so it would learn nothing "
                "from them. Train it on videos, or preprocess the stills for a text-to-video model."
            )
    rows = identify_rows(datasets, settings.cache)
    return {(source, position): row for (source, position), row in rows.items() if position not in stills[source]}


def _choose_excluded_rows(
    datasets: Sequence[Dataset], usable: RowsByPosition, earlier: EarlierTraining, settings: TrainSettings
) -> list[RowPosition]:
    """Return the rows to exclude from training. They stay the same while the datasets and --held-out-samples do."""
    resumed = earlier.resumed
    count = settings.held_out_samples
    has_same_count = resumed and resumed.identity["held_out_samples"] == count
    if resumed and has_same_count and resumed.dataset_keys == [dataset.content_key() for dataset in datasets]:
        excluded = excluded_rows(resumed, identify_rows(datasets, settings.cache))
        return [position for position in excluded if position in usable]
    return held_out.choose_held_out(usable, count, settings.seed, earlier.seen, resumed)


def _open_for_run(
    location: str, number: int, earlier: EarlierTraining, settings: TrainSettings, model: Model
) -> Dataset:
    """Open the version that an earlier attempt read, if it exists and the newest has all its rows; else the newest."""
    for attempt in earlier.preferred_attempts:
        recorded = held_out.recorded_dataset(attempt, number, [location])
        if recorded is None or not recorded.manifest:
            continue
        newest = read_manifest(Storage(recorded.root))
        if newest.files.keys() == recorded.manifest.files.keys():
            return recorded
        recorded_rows = row_contents(recorded, settings, model)
        newest_rows = row_contents(open_dataset(location), settings, model)
        tasks = {task_of(each.request.recipe) for each in (recorded.manifest, newest) if each.request}
        if recorded_rows < newest_rows or (recorded_rows == newest_rows and len(tasks) > 1):
            remedy = " Give --on-change continue to go on with the newest rows." if settings.on_change == "stop" else ""
            version = recorded.manifest.version
            log.warning("%s has new rows, and the run stays on its version %d.%s", location, version, remedy)
        if recorded_rows <= newest_rows:
            return recorded
    return open_newest(location)


def _latent_shapes(dataset: Dataset, settings: TrainSettings) -> list[Shape]:
    """Return each row's [C, t, h, w]."""
    latents = settings.method.latents_column
    indexed = dataset.indexed_shapes() if latents in ("vae_latent", "trajectory_latents") else None
    shapes = indexed or dataset.shapes(latents, settings.cache)
    if empty := sum(len(shape) < 4 for shape in shapes):
        raise RequestError(f"{empty} rows have no {latents} of four dimensions. Write them again.")
    return shapes


def _check_sizes(location: str, dataset: Dataset, shapes: set[Shape], model: Model) -> None:
    geometry = model.geometry
    for shape in shapes:
        fits_patches = all(side % step == 0 for side, step in zip(shape[1:], geometry.patch, strict=True))
        if shape[0] != geometry.channels or not fits_patches:
            raise RequestError(
                f"The latents in {location} have the shape {list(shape)}, so they are from another VAE or of a size "
                "that this model cannot take. Preprocess with this model."
            )
    if dataset[0]["text_embedding"].shape[1] != geometry.text_dim:
        raise RequestError(f"The text in {location} is from another text encoder. Preprocess with this model.")


def _check_pack_limit(source: RunDataset, limit: int | None) -> None:
    if limit and source.tokens.max() > limit:
        over = np.flatnonzero(source.tokens > limit)
        longest = int(source.tokens.argmax())
        row = source.dataset[longest]
        raise RequestError(
            f"{len(over):,} samples of {source.location} are over --pack-tokens {limit}. The longest is "
            f"{row.get('file_name') or row['id']}, with {source.tokens[longest]} tokens. Raise the limit, or shorten "
            "them with --num-latent-t."
        )
