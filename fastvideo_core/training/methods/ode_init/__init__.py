"""Initialising a block-causal student from a teacher's stored trajectories."""

from fastvideo_core.models.geometry import Geometry
from fastvideo_core.training.common_settings import CommonSettings, Hyperparameters
from fastvideo_core.training.method import Method


def _schemas(geometry: Geometry) -> tuple[str, ...]:
    return ("ode_trajectory",) if geometry.conditions.required else ("ode_trajectory_text_only", "ode_trajectory")


METHOD = Method[CommonSettings](
    f"{__name__}.objective:OdeInit",
    schemas=_schemas,
    latents_column="trajectory_latents",
    causal=True,
    takes_model_shift=False,
    hyperparameters=Hyperparameters(learning_rate=2e-6),  # FastVideo's, on 16,000 trajectories
)
