"""The shift and guidance that each published Wan model is meant to be used with."""

import json
from dataclasses import dataclass

from fastvideo_core.models.model import Model

_HEADS_OF_14B = 40


@dataclass(frozen=True)
class Defaults:
    sampling_shift: float
    guidance: float
    low_noise_guidance: float  # the second expert's, if there is one
    training_shift: float


FORMAT_1 = Defaults(5.0, 6.0, 6.0, 3.0)
"""Wan2.1 1.3B's, as FastVideo uses it. The first release gave them to every model, and what it stored keeps them."""


def defaults_of(model: Model) -> Defaults:
    """Told by the architecture, so that an export has its base model's. Wan2.1 trains at shift 3, as in FastVideo."""
    geometry = model.geometry
    if len(model.transformers) > 1:
        return Defaults(5.0, 3.5, 3.5, 5.0) if geometry.takes_first_frame else Defaults(12.0, 4.0, 3.0, 12.0)
    if model.index.get("expand_timesteps"):
        return Defaults(5.0, 5.0, 5.0, 5.0)
    if model.configs["transformer"]["num_attention_heads"] != _HEADS_OF_14B:
        return FORMAT_1
    if not geometry.takes_first_frame:
        return Defaults(5.0, 5.0, 5.0, 3.0)
    # The I2V models for 480p and 720p differ only in their weights and in this.
    name = "scheduler/scheduler_config.json"
    is_there = name in model.files.get("scheduler", ())
    scheduler = json.loads((model.repository.fetch([name]) / name).read_bytes()) if is_there else {}
    return Defaults(scheduler.get("flow_shift", 5.0), 5.0, 5.0, 3.0)
