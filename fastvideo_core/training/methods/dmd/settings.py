"""The settings of distillation, and FastVideo's ways to give them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, TypeAdapter

from fastvideo_core.config.settings import CommaSeparated, Location, Settings, notice_inert
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.sampling.settings import Timestep

Betas = Annotated[tuple[Annotated[float, Field(ge=0, lt=1)], ...], CommaSeparated, Field(min_length=2, max_length=2)]
Decay = Literal["constant", "constant_with_warmup", "linear", "cosine"]

ALIASES = {
    "real_score_model_path": "teacher_path",
    "fake_score_model_path": "critic_path",
    "generator_update_interval": "student_every",
    "dfake_gen_update_ratio": "student_every",
    "fake_score_learning_rate": "critic_learning_rate",
    "fake_score_betas": "critic_betas",
    "fake_score_lr_scheduler": "critic_lr_scheduler",
}
_EMA_DECAY = 0.999  # FastVideo's


class DistillationSettings(Settings):
    """How a student learns under --objective dmd and self_forcing."""

    heading = "Distillation"

    guidance_scale: NonNegativeFloat | None = None
    """The teacher's guidance, which the student learns to do without. Default: 4.5 for dmd, 4 for self_forcing."""
    negative_prompt: str | None = None
    """What that guidance steers away from. Default: the one published with the model."""
    student_every: PositiveInt = 5
    """Each step trains the critic. Every so many steps train the student first."""
    critic_learning_rate: NonNegativeFloat | None = None
    """The critic's peak learning rate; 0 stands for the student's. Default: that; for self_forcing, a fifth of it."""
    critic_betas: Betas | None = None
    """AdamW's decay rates for the critic. Default: 0.9,0.999; for self_forcing, 0,0.999."""
    critic_lr_scheduler: Decay = "constant"
    """The critic's --lr-scheduler."""
    min_timestep_ratio: float = Field(0.02, gt=0, le=1)
    """The least noise, after the shift, at which teacher and critic see a sample."""
    max_timestep_ratio: float = Field(0.98, gt=0, le=1)
    """The most noise, after the shift, at which teacher and critic see a sample."""
    warp_denoising_step: bool | None = None
    """false takes the student's timesteps as shifted already. Default: false only for --dmd-denoising-steps."""
    simulate_generator_forward: bool = True
    """For dmd, false starts the student from a t2v row's noised latents, instead of from its own earlier steps."""
    same_step_across_blocks: bool = True
    """For self_forcing, false draws for each block by itself the step at which it is scored."""
    last_step_only: bool = False
    """Score only the student's last step, instead of one drawn from all."""


class TeacherSettings(Settings):
    """Which models teach. A run goes by their weights, so they may move."""

    heading = "Distillation"

    teacher_path: ModelPath | None = None
    """The teacher, which may be larger. Default: --model-path, or its base model if it is a student's export."""
    critic_path: ModelPath | None = None
    """What the critic starts as. Default: --model-path, or its base model, even if the teacher is another."""


class FastVideoSettings(Settings):
    """Settings that stand for others, and are empty once `translated`."""

    heading = "As in FastVideo"

    dmd_denoising_steps: Annotated[tuple[Timestep, ...], CommaSeparated] = ()
    """--student-timesteps. In distillation they count as shifted already, unless --warp-denoising-step is given."""
    real_score_guidance_scale: NonNegativeFloat | None = None
    """--guidance-scale less 1."""
    init_weights_from_safetensors: Location | None = None
    """An export, or its transformer's file, for the student to start from. --model-path is then only the teacher."""
    use_ema: bool | None = None
    """Turns the moving average off, or on with a default --ema-decay of 0.999."""
    context_noise: int = Field(0, ge=0, le=0)
    """Only 0: finished blocks are cached clean."""
    independent_first_frame: bool = False
    """Only false: all blocks have one length."""


def translated(given: Mapping[str, Any], *, distils: bool) -> dict[str, Any]:
    """Replace `FastVideoSettings` by what they stand for."""
    values = dict(given)
    theirs = FastVideoSettings(**{name: values.pop(name) for name in values.keys() & FastVideoSettings.model_fields})

    def stands_for(spelled: str, name: str, value: Any) -> None:
        if values.get(name) not in (None, (), []):
            raise ValueError(f"{spelled} stands for {name}, so give only one of them")
        values[name] = value

    if theirs.independent_first_frame:
        raise ValueError("all blocks have one length. Leave out --independent-first-frame, or give --block-frames 1")
    if theirs.dmd_denoising_steps:
        stands_for("dmd_denoising_steps", "student_timesteps", theirs.dmd_denoising_steps)
        if distils and values.get("warp_denoising_step") is None:
            values["warp_denoising_step"] = False
    if not distils and values.pop("warp_denoising_step", None) is not None:
        notice_inert("warp_denoising_step")
    if theirs.real_score_guidance_scale is not None:
        stands_for("real_score_guidance_scale", "guidance_scale", theirs.real_score_guidance_scale + 1)
    if theirs.use_ema is not None:
        decay = TypeAdapter(float).validate_python(values.get("ema_decay") or 0)
        values["ema_decay"] = (decay or _EMA_DECAY) * theirs.use_ema
    if start := theirs.init_weights_from_safetensors:
        export = re.sub(r"/transformer(/[^/]+\.safetensors)?$", "", start)
        if not distils or export.endswith(".safetensors"):
            raise ValueError(
                "--init-weights-from-safetensors takes the export that a distilled student starts from. Otherwise, "
                "give a model in diffusers format as --model-path, or a LoRA as --init-lora"
            )
        values |= {name: values.get(name) or values.get("model_path") for name in TeacherSettings.model_fields}
        values["model_path"] = export
    return values
