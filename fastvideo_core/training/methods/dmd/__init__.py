"""The declaration and the settings of DMD2 distillation.

A few-step student learns from the gap between a frozen teacher and a critic that is trained on the student's samples.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from fastvideo_core.config.settings import Settings
from fastvideo_core.errors import RequestError
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelPath
from fastvideo_core.models.geometry import Geometry, Shape
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.origins import Origins
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.settings import ROLLOUT_SHIFT, STUDENT_TIMESTEPS, GuidanceSettings
from fastvideo_core.training.common_settings import Betas, CommonSettings, Decay, Hyperparameters, video_shape
from fastvideo_core.training.memory.step import StepCounter, StepMemory
from fastvideo_core.training.method import EXPORTED, Method

log = logging.getLogger(__name__)

CRITIC = "critic"
TEACHER = "teacher"

_DEFAULT_BLOCK_FRAMES = CommonSettings.model_fields["block_frames"].default


class DistillationSettings(Settings):
    """How a student learns under --objective dmd and self_forcing."""

    heading = "Distillation"

    guidance_scale: NonNegativeFloat | None = None
    """The teacher's guidance, which the student absorbs. Default: 4.5, or 4 for self_forcing, or two experts' own."""
    guidance_scale_2: NonNegativeFloat | None = None
    """The guidance of a teacher's low-noise expert. Default: --guidance-scale if given, or the model's own."""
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


@dataclass(frozen=True, kw_only=True)
class DistillationMethod(Method[DistillationRun]):
    """DMD2, or with `causal` Self-Forcing."""

    guidance_scale: float  # the teacher's, as published
    critic_slowdown: float = 1  # the student's learning rate divided by the critic's

    locations = ("teacher_path", "critic_path")
    kept_defaults = ("guidance_scale", "guidance_scale_2", "negative_prompt", "flow_shift")
    follow_learning_rate = ("critic_learning_rate",)
    drops_captions = False
    shares_base = True
    masks_attention = False

    def check(self, settings: DistillationRun) -> None:
        if settings.min_timestep_ratio > settings.max_timestep_ratio:
            raise ValueError("--min-timestep-ratio is above --max-timestep-ratio")
        if max(settings.student_timesteps, default=1000) < 1000:
            raise ValueError("a student starts from noise, so its timesteps need 1000")
        if settings.training_cfg_rate:
            raise ValueError("a student always has its caption, so leave out --training-cfg-rate")
        if settings.timestep_sampling != "uniform":
            raise ValueError("distillation draws its levels evenly, so leave out --timestep-sampling")
        if self.causal and settings.first_frame_rate is not None:
            raise ValueError("a causal student learns from text alone, so leave out --first-frame-rate")
        if self.causal and settings.pack_tokens:
            raise ValueError("ranks must sample equally many videos, so leave out --pack-tokens")
        if self.causal and not settings.simulate_generator_forward:
            raise ValueError(
                "self_forcing always learns from its own samples, so leave out --simulate-generator-forward"
            )

    def defaults(self, settings: DistillationRun) -> dict[str, Any]:
        defaults = super().defaults(settings)
        rate = defaults["learning_rate"] if settings.learning_rate is None else settings.learning_rate
        critic_rate = 0.0 if self.critic_slowdown == 1 else rate / self.critic_slowdown  # 0 means the student's rate
        return defaults | {"critic_learning_rate": critic_rate, "critic_betas": defaults["betas"]}

    def model_defaults(self, settings: DistillationRun, model: Model, *, warns: bool) -> dict[str, Any]:
        """Resolve the teacher and the critic. A student inherits the timesteps and block size of its starting model."""
        if self.causal and model.geometry.conditions.required:
            raise RequestError(f"{model.name} needs a first frame, which a causal student cannot take. Use dmd.")
        base = _find_undistilled_base(model, settings)
        teacher = open_model(settings.teacher_path, settings.cache) if settings.teacher_path else base
        critic = open_model(settings.critic_path, settings.cache) if settings.critic_path else base
        _check_models(settings, model, {TEACHER: teacher, CRITIC: critic})
        start = Student.of(replace(model, loras=tuple(open_loras(settings.init_lora, settings.cache))))
        negative = settings.negative_prompt
        timesteps = set(settings.student_timesteps or STUDENT_TIMESTEPS)
        # Wan2.2's own shift of 12 would leave the low-noise expert only one of four steps.
        default_shift = ROLLOUT_SHIFT if len(model.transformers) > 1 else teacher.defaults.sampling_shift
        defaults: dict[str, Any] = {
            "teacher_path": teacher.name,
            "critic_path": critic.name,
            **self._guidance(settings, teacher),
            "negative_prompt": teacher.family.negative_prompt_of(teacher) if negative is None else negative,
            "flow_shift": settings.flow_shift or default_shift,
            "student_timesteps": tuple(sorted(map(float, timesteps), reverse=True)),
            "warp_denoising_step": settings.warp_denoising_step is not False,
        }
        if start and not settings.student_timesteps:
            defaults |= {"student_timesteps": start.timesteps, "warp_denoising_step": start.flow_shift != 1}
        if start and not settings.flow_shift and start.flow_shift != 1:
            defaults["flow_shift"] = start.flow_shift
        if self.causal and start and start.block_frames:
            if settings.block_frames not in (_DEFAULT_BLOCK_FRAMES, start.block_frames):
                raise RequestError(f"The student starts with blocks of {start.block_frames}. Leave out --block-frames.")
            defaults["block_frames"] = start.block_frames
        elif self.causal and warns:
            log.warning("The student does not start from an export of --objective ode_init, so it may learn poorly.")
        if warns and settings.max_train_steps < settings.student_every and not settings.max_train_epochs:
            first_step = settings.student_every
            log.warning("The student is first trained in step %d, which this run does not reach.", first_step)
        if len(model.transformers) > 1:
            _check_both_experts_learn(settings.model_copy(update=defaults), model)
        return defaults

    def _guidance(self, settings: DistillationRun, teacher: Model) -> dict[str, float]:
        """Resolve the teacher's guidance. Two experts keep the scales that are published for each."""
        given = GuidanceSettings(guidance_scale=settings.guidance_scale, guidance_scale_2=settings.guidance_scale_2)
        guidance = given.guidance(teacher.defaults, len(teacher.transformers))  # refuses scales that do not suit it
        if len(teacher.transformers) > 1:
            return {"guidance_scale": guidance.scale, "guidance_scale_2": guidance.low_noise_scale}
        return {"guidance_scale": self.guidance_scale if settings.guidance_scale is None else guidance.scale}

    def starting_paths(self, settings: DistillationRun) -> dict[str, str]:
        paths = {TEACHER: settings.teacher_path, CRITIC: settings.critic_path}
        return {network: path for network, path in paths.items() if path}

    def generated_shape(self, settings: DistillationRun, geometry: Geometry, default: Shape) -> Shape:
        return video_shape(settings, geometry, default)

    def needs_text_encoder(self, settings: DistillationRun, model: Model) -> bool:
        return settings.guidance_scale != 1

    def update_interval(self, settings: DistillationRun) -> int:
        return settings.student_every

    def step_memory(self, settings: DistillationRun, counter: StepCounter) -> StepMemory:
        """The student and the critic take turns, and between their passes the critic and the teacher score a sample."""
        student = counter.cached_training_bytes(EXPORTED) if self.causal else counter.training_bytes(EXPORTED)
        activations, on_host = max(student, counter.training_bytes(CRITIC))
        scoring = max(counter.sampling_bytes(CRITIC), counter.sampling_bytes(TEACHER))
        if self.causal:
            scoring += counter.cache_bytes(EXPORTED)
        return StepMemory(max(counter.trained_bytes.values()), max(activations, scoring), on_host)

    def step_flops(self, settings: DistillationRun, training: float, forward: float) -> float:
        """Each step samples a video and trains the critic. A student update samples, trains, and scores three times."""
        sampling = (1 + len(settings.student_timesteps or STUDENT_TIMESTEPS)) / 2 + self.causal
        student_updates = 1 / settings.student_every
        return (1 + student_updates) * (training + sampling * forward) + 3 * student_updates * forward


def _schemas(geometry: Geometry) -> tuple[str, ...]:
    if geometry.conditions.required:
        return geometry.task, "ode_trajectory"
    return "text_only", *geometry.tasks, "ode_trajectory_text_only", "ode_trajectory"


METHOD = DistillationMethod(
    f"{__name__}.trainer:Distillation",
    f"{__name__}.trainer:Distiller",
    {CRITIC: "trained", TEACHER: "frozen"},
    settings=DistillationSettings,
    schemas=_schemas,
    few_step=True,
    takes_model_shift=False,
    # FastVideo's values for FastWan. Its guidance of 3.5 is our 4.5: its scale starts at 0 for none, and ours at 1.
    hyperparameters=Hyperparameters(learning_rate=2e-6, weight_decay=0.01),
    guidance_scale=4.5,
)


def _find_undistilled_base(model: Model, settings: DistillationRun) -> Model:
    """Return the default teacher and critic: the nearest of the model's ancestors that is not a student."""
    while Student.of(model) and not (settings.teacher_path and settings.critic_path):
        if not model.metadata.base_model:
            raise RequestError(
                f"{model.name} is a few-step student, and does not say which model it was distilled from. Give "
                "--teacher-path and --critic-path."
            )
        model = Origins.of(model, settings.cache).base("give --teacher-path and --critic-path")
    return model


def _check_models(settings: DistillationRun, student: Model, others: Mapping[str, Model]) -> None:
    has_experts = len(student.transformers) > 1
    for name, model in others.items():
        heads = model.family.transformer_size(model).heads
        boundary = model.family.boundary(model)
        obstacles = {
            "has another VAE, text encoder or task than the student": model.geometry != student.geometry,
            "is a few-step student itself": Student.of(model),
            "has another number of experts than the student": model.transformers != student.transformers,
            "changes experts at another noise level": has_experts and boundary != student.family.boundary(student),
            f"has {heads} attention heads, which --sp-size must divide": heads % settings.sp_size,
        }
        for obstacle, applies in obstacles.items():
            if applies:
                raise RequestError(f"The {name} {model.name} {obstacle}. Give another --{name}-path.")
        model.family.check_trainable(model, settings.transformer_of(model))


def _check_both_experts_learn(settings: DistillationRun, model: Model) -> None:
    """Refuse noise levels that leave one of two experts without a step, or without levels to be scored at."""
    boundary = model.family.boundary(model) or 0
    lowest = student_of(settings).sigmas[-1]
    if model.expert_at(lowest) == model.transformers[0]:
        raise RequestError(
            f"The student's last step is at noise level {lowest:.3g}, so the low-noise expert, which works below "
            f"{boundary:g}, would take none. Add a lower one to --student-timesteps, or lower --flow-shift."
        )
    if not settings.min_timestep_ratio < boundary < settings.max_timestep_ratio:
        raise RequestError(
            f"The experts change over at noise level {boundary:g}. Give a --min-timestep-ratio below that, and a "
            "--max-timestep-ratio above."
        )


def student_of(settings: DistillationRun) -> Student:
    """Return how a run's student is sampled. The settings must have their `model_defaults`."""
    assert settings.flow_shift
    shift = settings.flow_shift if settings.warp_denoising_step else 1.0
    return Student(settings.student_timesteps, shift)
