"""The tolerances of the nightly."""

from pydantic import Field, NonNegativeFloat

from fastvideo_core.config.settings import Settings


class Tolerances(Settings):
    """How far a run may be from its baseline. A distance is the norm of the difference over the baseline's norm."""

    latents: NonNegativeFloat = 0.01
    """The distance of each stored latent, text embedding and image feature."""
    trajectories: NonNegativeFloat = 0.02
    """The distance of each state of a trajectory."""
    loss: NonNegativeFloat = 0.15
    """The relative change of the mean loss in each fifth of the training."""
    video_ssim: float = Field(0.9, ge=-1, le=1)
    """The least SSIM between a generated video and the baseline's."""
    video_latents: NonNegativeFloat = 0.2
    """The distance between those two videos' latents."""
    motion: NonNegativeFloat = 0.5
    """The relative change of how much a generated video moves."""
    student: NonNegativeFloat = 0.5
    """The relative change of a distilled student's energy distance, detail, motion and diversity."""
    throughput: float = Field(0.3, ge=0, le=1)
    """The share of the baseline's speed that a stage may lose."""
