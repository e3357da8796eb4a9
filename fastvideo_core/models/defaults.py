"""The shift, guidance and steps that a model is meant to be used with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Defaults:
    """A model's own values for the settings that a user leaves open."""

    sampling_shift: float
    guidance: float
    low_noise_guidance: float  # the second expert's, if there is one
    training_shift: float | None  # None if its family draws the levels in a way of its own
    steps: int = 50
    caption_dropout: float = 0.1


FORMAT_1 = Defaults(5.0, 6.0, 6.0, 3.0)
"""The first release gave these to every model, and what it stored keeps them."""
