"""Rough hours for each stage of a job, from counts of operations."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, median

import torch

from fastvideo_core.models.devices import default_device, device_name
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.training.monitoring.throughput import peak_flops
from fastvideo_core.training.run_folder import SETTINGS, RunFolder
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import Forecast

# On an H100, the transformer reached this share of the data sheet's rate, and the VAE this share of the transformer's.
_OF_THE_PEAK, _VAE_SHARE = 0.4, 0.17
_OF_A_PRODUCT = 0.6
_ASSUMED = "H100"
_CAPTION_TOKENS = 64
_RECOMPUTED = {"full": 1.0, "block_skip": 0.5}


@dataclass(frozen=True)
class Speed:
    """The operations a second that a transformer gets from one device, and how that is known."""

    flops: float
    basis: str

    @classmethod
    def here(cls, *, plans_for_a_gpu: bool) -> "Speed":
        device = default_device()
        name = _ASSUMED if plans_for_a_gpu and device.type != "cuda" else device_name(device)
        if peak := peak_flops(name):
            return cls(_OF_THE_PEAK * peak, f"the data sheet of an {name}")
        side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (1024, torch.float32)
        matrix, seconds = torch.randn(side, side, device=device, dtype=dtype), []
        for _ in range(5):
            started = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            seconds.append(time.perf_counter() - started)
        return cls(_OF_A_PRODUCT * 2 * side**3 / min(seconds), f"a matrix product on this {name}")


@dataclass(frozen=True)
class Hours:
    """Estimates for a model on latents of these `shapes`, each with its count."""

    model: Model
    shapes: Mapping[Shape, int]
    speed: Speed

    def preprocessing(self, to_encode: Mapping[str, int], rollout_calls: int, devices: int) -> float:
        text = 2 * _CAPTION_TOKENS * self.model.family.text_encoder_weights(self.model)
        each = {"vae": self._vae()[0], "text": text, "rollout": rollout_calls * sum(self._forward())}
        return self._hours(sum(to_encode.get(name, 0) * flops for name, flops in each.items()) / devices)

    def training(self, settings: TrainSettings, forecast: Forecast) -> float:
        (products, attention), plan = self._forward(), forecast.plan
        again = _RECOMPUTED.get(plan.checkpointing or "", 0) * (products + attention)
        again += products * (plan.checkpointing == "attention")
        sample = (2 if settings.lora_training else 3) * products + 3.5 * attention + again
        sample = settings.method.step_flops(settings, sample, products + attention)
        tokens = fmean(map(self.model.geometry.tokens, self.shapes), list(self.shapes.values()))
        samples = forecast.global_batch or (forecast.packs or 1) * (settings.pack_tokens or 0) / tokens
        return self._hours(forecast.steps * samples * sample / forecast.ranks)

    def sampling(self, videos: int, calls: int, devices: int) -> float:
        return self._hours(videos * (calls * sum(self._forward()) + self._vae()[1]) / max(1, min(videos, devices)))

    def _forward(self) -> list[float]:
        size, geometry = self.model.family.transformer_size(self.model), self.model.geometry
        return self._means([size.forward_flops(geometry.tokens(each), geometry.image_tokens) for each in self.shapes])

    def _vae(self) -> list[float]:
        geometry = self.model.geometry
        pixels = (((t - 1) * geometry.temporal + 1) * h * w * geometry.spatial**2 for _, t, h, w in self.shapes)
        return [each / _VAE_SHARE for each in self._means([self.model.family.vae_flops(self.model, n) for n in pixels])]

    def _means(self, by_shape: list[tuple[float, float]]) -> list[float]:
        return [fmean(values, list(self.shapes.values())) for values in zip(*by_shape, strict=True)]

    def _hours(self, flops: float) -> float:
        return flops / self.speed.flops / 3600


def measured_hours(run: str, trial: str, steps: int) -> float | None:
    """Return the hours of the steps that are left, if the run or its trial has taken some."""
    for folder in map(RunFolder, (run, trial)):
        if folder.storage.size(SETTINGS) and (seconds := folder.metrics().get("step_time")):
            return median(seconds[1]) * max(0, steps - RunFolder(run).saved_step()) / 3600
    return None
