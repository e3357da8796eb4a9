"""The worker of `fvflow compare`. It loads the base model once for all of a run's LoRAs, videos and losses."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

import torch

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.evaluation.copies import Outline
from fastvideo_core.evaluation.measuring_worker import MeasuringWorker
from fastvideo_core.evaluation.training_clips import CLIP_FEATURES
from fastvideo_core.keys import seed_of
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.models.denoiser import row_conditions
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.models.keyframes import row_keyframes
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import DatasetRow
from fastvideo_core.sampling.video_settings import SamplingSettings
from fastvideo_core.training.methods.flow_matching.objective import example_loss, flow_example


class ComparisonWorker(MeasuringWorker):
    """Makes a comparison's videos, and also computes its losses, and what it needs of the training clips."""

    def losses(
        self,
        settings: SamplingSettings,
        model: Model,
        rows: Sequence[DatasetRow],
        sigmas: Sequence[float],
        keeps_first_frame: bool,
    ) -> list[list[float]]:
        """Return flow matching's loss for each row and noise level. Every model gets the same noise."""
        sampler = self.sampler(settings, model)
        velocities = sampler.velocities  # loads the weights, which must not happen in inference mode
        losses = list[list[float]]()
        for row, _ in _read_rows(rows):
            clean = normalized_latents(row, model.geometry).to(sampler.device)
            keyframes = row_keyframes(row, clean.shape[1], model.geometry)
            conditions = row_conditions(row, model.geometry).with_appended(*keyframes).to(sampler.device)
            if keeps_first_frame:
                conditions = conditions.with_clean_frames(clean, model.geometry)
            random = torch.Generator().manual_seed(seed_of(settings.seed, row["id"], "comparison"))
            falling = []
            for sigma in reversed(sigmas):  # this order decides which noise each level gets
                noise = torch.randn(clean.shape, generator=random).to(sampler.device)
                example = flow_example(row, model, clean, noise, sigma, conditions, random)
                with torch.inference_mode(), without_tf32():
                    (velocity,) = velocities(model.expert_at(sigma), [example.video])
                falling.append(float(example_loss(velocity, example)))
            losses.append(falling[::-1])
        return losses

    def outlines(self, model: Model, rows: Sequence[DatasetRow], outline: Outline) -> list[list[str]]:
        """Return each row's name and outline."""
        return [
            [row["file_name"] or row["id"], outline.of_latents(normalized_latents(row, model.geometry))]
            for row, _ in _read_rows(rows)
        ]

    def add_clip_features(
        self, features: FeatureStore, settings: SamplingSettings, model: Model, rows: Sequence[DatasetRow]
    ) -> None:
        """Measure rows as the VAE decodes them. That is how the model saw them, and their files may be gone."""
        extractor = self.extractor(features)
        renderer = self.sampler(settings, model).renderer()
        for address, (row, fps) in zip(rows, _read_rows(rows), strict=True):
            frames, _ = renderer.decode(normalized_latents(row, model.geometry), tiled=settings.vae_tiling)
            extractor.add_frames(address.key, as_pixels(frames), fps or model.geometry.native_fps, CLIP_FEATURES)


def _read_rows(rows: Sequence[DatasetRow]) -> Iterator[tuple[Row, float | None]]:
    """Yield each row with the rate of its frames. Its own column has the source's rate, before retiming."""
    for (location, version), group in groupby(rows, lambda row: (row.dataset, row.version)):
        with closing(open_dataset(location, version=version)) as dataset:
            for address in group:
                row = dataset[address.position]
                yield row, dataset.recipe.get("fps", row["fps"])
