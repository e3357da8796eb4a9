"""The way from noise to a video: a solver, and the noise levels that it steps through."""

from dataclasses import dataclass

from fastvideo_core.models.defaults import SamplingSolver
from fastvideo_core.models.model import Model


@dataclass(frozen=True)
class Stepping:
    """How one video is sampled, apart from its guidance."""

    solver: SamplingSolver
    steps: int
    flow_shift: float | None = None  # None beside `sigmas`, and where the model's scheduler file decides
    sigmas: tuple[float, ...] = ()  # the user's own levels

    def levels(self, model: Model) -> list[float]:
        """Return the noise level before each step. The solver "scheduler" has levels of its own instead."""
        if self.sigmas:
            return list(self.sigmas)
        assert self.flow_shift is not None
        return model.family.noise_levels(model, self.steps, self.flow_shift, self.solver)
