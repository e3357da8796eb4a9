"""A rank's share of each step, as micro-batches; and whether the dataset suits the model."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from fastvideo_core.errors import RequestError
from fastvideo_core.loading.collate import collate
from fastvideo_core.loading.dataset import Dataset, open_dataset
from fastvideo_core.loading.stream import Occurrence, SampleStream
from fastvideo_core.models.model import Model
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

Batch = dict[str, Any]


def open_training_data(settings: TrainSettings, model: Model, schema: str) -> Dataset:
    dataset = open_dataset(settings.data_path, schema)
    if not len(dataset):
        raise RequestError(f"{settings.data_path} has no rows to train on.")
    row, geometry = dataset[0], model.geometry
    stored = dataset.conventions.get("weights", {})
    if len(row["vae_latent"]) != geometry.channels or ("vae" in stored and stored["vae"] != model.identity("vae")):
        raise RequestError(f"The latents in {settings.data_path} are from another VAE. Preprocess with this model.")
    if row["text_embedding"].shape[1] != geometry.text_dim:
        raise RequestError(f"The text in {settings.data_path} is from another encoder. Preprocess with this model.")
    if geometry.image_tokens and row["clip_feature"] is None:
        raise RequestError(f"{settings.data_path} has no clip_feature, which this model needs. Preprocess with it.")
    return dataset


class _Shares(TorchDataset[list[Batch]]):
    def __init__(self, dataset: Dataset, batch_size: int) -> None:
        self._dataset, self._batch_size = dataset, batch_size

    def __getitem__(self, share: list[Occurrence]) -> list[Batch]:
        by_shape = defaultdict(list)
        for position, epoch in share:
            row = self._dataset[position] | {"epoch": epoch}
            by_shape[row["vae_latent"].shape].append(row)
        size = self._batch_size
        return [collate(rows[at : at + size]) for rows in by_shape.values() for at in range(0, len(rows), size)]


def steps_of(dataset: Dataset, settings: TrainSettings, world: World) -> Iterator[list[Batch]]:
    """For each step, this rank's micro-batches. Rows of different sizes go into different micro-batches."""
    per_rank = settings.train_batch_size * settings.gradient_accumulation_steps
    stream = SampleStream(len(dataset), per_rank * world.size, settings.seed)
    on_cuda = world.device.type == "cuda"
    yield from DataLoader(
        _Shares(dataset, settings.train_batch_size),
        batch_size=None,
        sampler=stream.shares(range(settings.max_train_steps), world.rank, world.size),
        num_workers=int(on_cuda),  # on a CPU, a loader process would only compete with the model
        multiprocessing_context="spawn" if on_cuda else None,  # s3fs does not survive a fork
        pin_memory=on_cuda,
    )
