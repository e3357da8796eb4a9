"""The settings of DMD2 and Self-Forcing."""

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
)

from fastvideo_core.config.settings import Settings
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.training.common_settings import Betas, CommonSettings, Decay


class DistillationSettings(Settings):
    """How a student learns under --objective dmd and self_forcing."""

    heading = "Distillation"

    guidance_scale: NonNegativeFloat | None = None
    """The teacher's guidance, which the student learns to do without. Default: 4.5 for dmd, 4 for self_forcing."""
    negative_prompt: str | None = None
    """The prompt that the teacher's guidance steers away from. Default: the one published with the model."""
    student_every: PositiveInt = 5
    """Steps between updates of the student. The critic is updated in every step."""
    critic_learning_rate: NonNegativeFloat | None = None
    """The critic's peak learning rate. Default, or 0: the student's rate. self_forcing defaults to a fifth of that."""
    critic_betas: Betas | None = None
    """AdamW's decay rates for the critic. Default: 0.9,0.999; for self_forcing, 0,0.999."""
    critic_lr_scheduler: Decay = "constant"
    """The critic's --lr-scheduler."""
    min_timestep_ratio: float = Field(0.02, gt=0, le=1)
    """Lowest noise level shown to the teacher and the critic, after the shift."""
    max_timestep_ratio: float = Field(0.98, gt=0, le=1)
    """Highest noise level shown to the teacher and the critic, after the shift."""
    warp_denoising_step: bool | None = None
    """false takes the student's timesteps as shifted already. Default: false only for --dmd-denoising-steps."""
    simulate_generator_forward: bool = True
    """For dmd, false starts the student from a t2v row's noised latents, instead of from its own earlier steps."""
    same_step_across_blocks: bool = True
    """For self_forcing, false draws the scored sampling step separately for each block."""
    last_step_only: bool = False
    """Score only the student's last step, instead of one drawn from all."""
    teacher_path: ModelPath | None = None
    """The teacher, which may be larger. Default: --model-path, or its base model if it is a student's export."""
    critic_path: ModelPath | None = None
    """The critic's starting model. Default: --model-path, or its base model, even if the teacher is another."""


class DistillationRun(DistillationSettings, CommonSettings):
    """The type of a distillation run's settings: the common ones, and those above."""
