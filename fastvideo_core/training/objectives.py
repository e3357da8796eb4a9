"""What the transformer is trained to do. An objective turns a batch into one loss for each sample."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fastvideo_core.keys import seed_of
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.latents import normalize, with_mask
from fastvideo_core.rollout.schedule import shifted
from fastvideo_core.training.settings import TrainSettings


class Objective(Protocol):
    @property
    def schema(self) -> str:
        """The rows that it needs."""

    def losses(self, transformer: Any, batch: dict[str, Any], device: torch.device) -> Tensor:
        """float32 [B]. Besides its rows' columns, the batch has each sample's `epoch`."""


class FlowMatching:
    """x_t = (1 - sigma) x0 + sigma noise, and the target is noise - x0."""

    def __init__(self, settings: TrainSettings, geometry: Geometry) -> None:
        self._settings, self._geometry = settings, geometry
        self.schema = "i2v" if geometry.takes_first_frame else "t2v"

    def losses(self, transformer: Any, batch: dict[str, Any], device: torch.device) -> Tensor:
        stored = batch["vae_latent"].to(device, torch.float32)
        already = torch.tensor(batch["latents_normalized"], device=device).view(-1, 1, 1, 1, 1)
        clean = torch.where(already, stored, normalize(stored, self._geometry))
        draws = [self._draw(id, epoch, clean.shape[1:]) for id, epoch in zip(batch["id"], batch["epoch"], strict=True)]
        noise, sigma, captioned = (torch.stack(each).to(device) for each in zip(*draws, strict=True))

        inputs, image = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1)), None
        if self._geometry.takes_first_frame:
            inputs = torch.cat([inputs, with_mask(batch["first_frame_latent"].to(inputs), self._geometry)], dim=1)
        if self._geometry.image_tokens:
            image = batch["clip_feature"].to(inputs)
        text = batch["text_embedding"].to(inputs) * captioned.view(-1, 1, 1)
        prediction: Tensor = transformer(inputs, 1000 * sigma, text, image, return_dict=False)[0]
        return (prediction.float() - (noise - clean)).square().flatten(1).mean(1)

    def _draw(self, id: str, epoch: int, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The noise, the sigma and whether the caption stays, for one occurrence of a sample on any rank."""
        settings = self._settings
        generator = torch.Generator().manual_seed(seed_of(settings.seed, id, f"training {epoch}"))
        if settings.timestep_sampling == "uniform":
            level = torch.rand((), generator=generator)
        else:
            level = torch.randn((), generator=generator).sigmoid()
        captioned = torch.rand((), generator=generator) >= settings.training_cfg_rate
        return torch.randn(tuple(shape), generator=generator), shifted(level, settings.flow_shift), captioned
