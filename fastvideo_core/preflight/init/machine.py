"""The machine that `fvflow init` plans for, and the settings with which a LoRA fits it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.preflight.settings import InitSettings
from fastvideo_core.process.hardware import host_memory
from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import Forecast

_ASSUMED_GPU_GIB = 24
_ASSUMED_HOST_GIB = 32
# The settings that save memory but change the result a little, the least first.
_SAVINGS: list[dict[str, str]] = [{}, {"base_precision": "fp8"}, {"base_precision": "fp8", "optimizer": "adamw8bit"}]


@dataclass(frozen=True)
class Machine:
    gpus: int  # of this machine
    gpu_gib: float | None  # None stands for this machine's GPUs
    host_gib: float
    description: str

    @classmethod
    def of(cls, settings: InitSettings) -> "Machine":
        """Take what the flags leave open from this machine. If it has no GPU, assume a common home machine."""
        with imports_without_gc():
            import torch

        gpus = torch.cuda.device_count()
        gpu_gib = settings.gpu_memory or (None if gpus else _ASSUMED_GPU_GIB)
        host_gib = settings.host_memory or (host_memory() / 2**30 if gpus else _ASSUMED_HOST_GIB)
        cards = f"GPUs of {gpu_gib:g} GiB" if gpu_gib else f"{gpus} x {torch.cuda.get_device_name()}"
        description = f"{cards} and {host_gib:.0f} GiB of host memory"
        if not gpus and not settings.gpu_memory:
            description += ", since this machine has no GPU"
        return cls(gpus, gpu_gib, host_gib, description)

    def forecast(
        self, train: Mapping[str, Any], model: Model, shape: Shape, control: ControlFormat | None = None
    ) -> Forecast:
        """Forecast a run with these settings on this machine, for latents of this shape."""
        with imports_without_gc():
            from fastvideo_core.training.forecast import forecast_for

        settings = TrainSettings.parse({**train, "gpu_memory": self.gpu_gib, "host_memory": self.host_gib})
        return forecast_for(settings, model, {shape: 1}, planned_control=control, finds_remedies=False)

    def savings_for(
        self, train: Mapping[str, Any], model: Model, shape: Shape, control: ControlFormat | None = None
    ) -> dict[str, str] | None:
        """Return the settings to add to `train`, for latents of this shape, or None if training cannot fit.

        A saving is added only if the run needs it to fit, to keep its optimiser on the GPU, or to read less from disk.
        """
        best = None
        lowest_cost = None
        for savings in _SAVINGS:
            forecast = self.forecast({**train, **savings}, model, shape, control)
            cost = forecast.plan.cpu_offload, forecast.reread_bytes
            if forecast.fits and not any(cost):
                return savings
            if forecast.fits and (lowest_cost is None or cost < lowest_cost):
                best = savings
                lowest_cost = cost
        return best
