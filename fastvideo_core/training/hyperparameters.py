"""The optimiser's settings, and the defaults for them that a training method was published with."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)

from fastvideo_core.config.settings import CommaSeparated, Settings

Betas = Annotated[tuple[Annotated[float, Field(ge=0, lt=1)], ...], CommaSeparated, Field(min_length=2, max_length=2)]
Decay = Literal["constant", "constant_with_warmup", "linear", "cosine"]

LORA_LEARNING_RATE = 1e-4
"""Lightricks' for a LoRA of LTX-2, and FastVideo's for a DMD student. For Wan, published rates are 5e-5 to 2e-4."""


class OptimiserSettings(Settings):
    heading = "Optimiser"

    learning_rate: NonNegativeFloat | None = None
    """AdamW's peak learning rate. Default: 1e-4 for a LoRA. For all weights, 1e-5 to fine-tune, 2e-6 for a student."""
    lr_scheduler: Decay = "constant"
    """How the learning rate falls after the warm-up."""
    lr_warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to its peak."""
    betas: Betas | None = None
    """AdamW's decay rates for the gradient and its square. Default: 0.9,0.999; for self_forcing, 0,0.999."""
    weight_decay: NonNegativeFloat | None = None
    """AdamW's weight decay. Default: 1e-4; for dmd and self_forcing, 0.01."""
    max_grad_norm: PositiveFloat | None = None
    """Gradients are clipped to this norm. Default: 1; for self_forcing, 10."""
    ema_decay: float = Field(0, ge=0, lt=1)
    """Above 0, validate and export a moving average of the weights. Its decay warms up to this value."""
    ema_start_step: NonNegativeInt = 0
    """Until this step the average just follows the weights."""


@dataclass(frozen=True)
class Hyperparameters:
    """A method's values for the settings that a user leaves open. The defaults are FastVideo's for fine-tuning."""

    learning_rate: float = 1e-5
    lora_learning_rate: float = LORA_LEARNING_RATE
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 1e-4
    max_grad_norm: float = 1.0


RELEASED_DEFAULTS = {
    "learning_rate": 1e-5,
    "betas": [0.9, 0.999],
    "weight_decay": 1e-4,
    "max_grad_norm": 1.0,
    "critic_learning_rate": 0,
    "critic_betas": [0.9, 0.999],
}
"""What releases 0.1 and 0.2 gave to every method, as their records hold it."""
