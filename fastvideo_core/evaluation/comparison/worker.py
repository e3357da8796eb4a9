"""Doing a comparison's jobs, in this process or on an actor. The base model is loaded once for all of its LoRAs."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.dataset.reader import Dataset, open_dataset
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.evaluation.comparison.copies import as_text
from fastvideo_core.evaluation.comparison.plan import ComparisonPlan, Job
from fastvideo_core.keys import seed_of
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.models.denoiser import row_conditions
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.sampling.cases import DatasetRow
from fastvideo_core.sampling.sampler import Sampler, within_memory

_OUTLINE = (3, 8, 8)  # latent frames, rows and columns


class Comparer:
    """Does some of a plan's jobs, as one of so many `workers`."""

    def __init__(self, plan: ComparisonPlan, workers: int = 1) -> None:
        self._plan, self._geometry = plan, plan.run.base.geometry
        self._keeps_first_frame = plan.run.keeps_first_frame
        cases = [*plan.cases, *(job.case for job in plan.pending if job.case)]  # a second round may need any
        self._sampler = Sampler(plan.settings, plan.run.base, cases, workers)
        self._dataset: Callable[..., Dataset] = cache(open_dataset)

    def do(self, job: Job) -> None:
        if job.kind != "clips":
            self._sampler.change_to(self._plan.model(job))
        result = {"video": self._video, "losses": self._losses, "clips": self._clips}[job.kind](job)
        self._plan.results.write(f"{job.key}.json", json.dumps(result).encode())

    def _video(self, job: Job) -> Any:
        assert job.case
        with within_memory(job.case):
            latents = self._sampler.latents(job.case)
            self._sampler.scorer(self._plan.results.root).score(job.key, job.case, latents)
        preview = PreviewVideo.from_mp4(self._plan.results.read(f"{job.key}.mp4")).video()
        return {"preview": preview, "outline": self._outline(latents)}

    def _losses(self, job: Job) -> list[list[float]]:
        """Return flow matching's loss for each held-out row and noise level. Every model gets the same noise."""
        model, velocities, device = self._plan.model(job), self._sampler.velocities, self._sampler.device
        losses = list[list[float]]()
        for row in map(self._row, self._plan.run.held_out):
            clean = normalized_latents(row, self._geometry).to(device)
            conditions = row_conditions(row, self._geometry).to(device)
            given = int(self._keeps_first_frame and clean.shape[1] > 1)
            conditions = replace(conditions, first_frame=clean[:, :1]) if given else conditions
            random = torch.Generator().manual_seed(seed_of(self._plan.settings.seed, row["id"], "comparison"))
            losses.append([])
            for sigma in reversed(self._plan.sigmas):
                noise = torch.randn(clean.shape, generator=random).to(device)
                timestep = clean.new_full([1], 1000 * sigma)
                video = model.family.condition(model, torch.lerp(clean, noise, sigma), timestep, conditions)
                with torch.inference_mode(), without_tf32():
                    (velocity,) = velocities(model.expert_at(sigma), [video])
                losses[-1].insert(0, float((velocity - (noise - clean))[:, given:].square().mean()))
        return losses

    def _clips(self, _: Job) -> Any:
        rows = map(self._row, self._plan.run.trained)
        return [[row["file_name"] or row["id"], self._outline(normalized_latents(row, self._geometry))] for row in rows]

    def _row(self, place: DatasetRow) -> Row:
        row: Row = self._dataset(place.dataset, version=place.version)[place.position]
        return row

    def _outline(self, latents: Tensor) -> str:
        """Reduce normalised latents to one size, without each channel's mean, which only tells a style's colours."""
        given = int(self._plan.run.base.starts_from_pictures and latents.shape[1] > 1)
        pooled = F.adaptive_avg_pool3d(latents[:, given:].float().cpu(), _OUTLINE)
        return as_text((pooled - pooled.mean(dim=(1, 2, 3), keepdim=True)).numpy())
