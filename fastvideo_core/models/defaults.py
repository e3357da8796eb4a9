"""The shift and guidance that a model is meant to be used with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Defaults:
    """A model's own values for the settings that a user leaves open."""

    sampling_shift: float
    guidance: float
    low_noise_guidance: float  # the second expert's, if there is one
    training_shift: float


FORMAT_1 = Defaults(5.0, 6.0, 6.0, 3.0)
"""The first release gave these to every model, and what it stored keeps them."""
