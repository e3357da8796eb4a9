"""The optimiser's settings and the teacher's guidance that a training method was published with."""

from dataclasses import dataclass

LORA_LEARNING_RATE = 1e-4
"""Lightricks' for a LoRA of LTX-2, and FastVideo's for a DMD student. For Wan, published rates are 5e-5 to 2e-4."""


@dataclass(frozen=True)
class Hyperparameters:
    """A method's values for the settings that a user leaves open. The defaults are FastVideo's for fine-tuning."""

    learning_rate: float = 1e-5
    lora_learning_rate: float = LORA_LEARNING_RATE
    betas: tuple[float, float] = (0.9, 0.999)  # the critic's too
    weight_decay: float = 1e-4
    max_grad_norm: float = 1.0
    critic_slowdown: float = 1  # the student's learning rate over the critic's
    guidance_scale: float | None = None  # the teacher's. None stands for the one that it is usually sampled with


RELEASED_DEFAULTS = {
    "learning_rate": 1e-5,
    "betas": [0.9, 0.999],
    "weight_decay": 1e-4,
    "max_grad_norm": 1.0,
    "critic_learning_rate": 0,
    "critic_betas": [0.9, 0.999],
}
"""What releases 0.1 and 0.2 gave to every method, as their records hold it."""
