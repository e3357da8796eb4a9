"""Self-Forcing: DMD2 for a block-causal student, which samples through its key-value cache in training too."""

from dataclasses import replace

from fastvideo_core.training.common_settings import Hyperparameters
from fastvideo_core.training.methods import dmd

# The authors' values. Their guidance of 3 is our 4: their scale starts at 0 for no guidance, and ours at 1.
_PUBLISHED = Hyperparameters(learning_rate=2e-6, betas=(0.0, 0.999), weight_decay=0.01, max_grad_norm=10.0)

METHOD = replace(
    dmd.METHOD,
    causal=True,
    schemas=lambda _: ("text_only", "t2v", "ode_trajectory_text_only", "ode_trajectory"),
    hyperparameters=_PUBLISHED,
    critic_slowdown=5,
    guidance_scale=4.0,
)
