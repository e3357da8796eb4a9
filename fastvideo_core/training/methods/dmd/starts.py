"""The models that a run's networks start as, and what a student takes over from its start. It needs no torch."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Geometry, Shape
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.origins import Origins
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.settings import STUDENT_TIMESTEPS
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

CRITIC, TEACHER = "critic", "teacher"

_DEFAULT_BLOCK = TrainSettings.model_fields["block_frames"].default


class SharedBase(NamedTuple):
    """One copy of a transformer's weights, and the networks that compute with it."""

    model: Model
    networks: list[str]


def completed(settings: TrainSettings, model: Model, *, warns: bool = True) -> TrainSettings:
    """Pin the teacher and the critic, and fill in what the settings of a distillation leave open."""
    if not settings.method.distils:
        return settings
    base = _undistilled(model, settings)
    teacher, critic = (open_model(path, settings.cache) if path else base for path in _paths(settings).values())
    _check(settings, model, {TEACHER: teacher, CRITIC: critic})
    start = Student.of(replace(model, loras=tuple(open_loras(settings.init_lora, settings.cache))))
    defaults, negative = teacher.defaults, settings.negative_prompt
    guidance = settings.method.hyperparameters.guidance_scale or defaults.guidance
    found: dict[str, Any] = {
        "teacher_path": teacher.name,
        "critic_path": critic.name,
        "guidance_scale": guidance if settings.guidance_scale is None else settings.guidance_scale,
        "negative_prompt": teacher.family.negative_prompt_of(teacher) if negative is None else negative,
        "flow_shift": settings.flow_shift or defaults.sampling_shift,
        "student_timesteps": tuple(sorted(map(float, set(settings.student_timesteps or STUDENT_TIMESTEPS)))[::-1]),
        "warp_denoising_step": settings.warp_denoising_step is not False,
    }
    if start and not settings.student_timesteps:
        found |= {"student_timesteps": start.timesteps, "warp_denoising_step": start.flow_shift != 1}
    if start and not settings.flow_shift and start.flow_shift != 1:
        found["flow_shift"] = start.flow_shift
    if settings.method.causal and start and start.block_frames:
        if settings.block_frames not in (_DEFAULT_BLOCK, start.block_frames):
            raise RequestError(f"The student starts with blocks of {start.block_frames}. Leave out --block-frames.")
        found["block_frames"] = start.block_frames
    elif settings.method.causal and warns:
        log.warning("The student does not start from an export of --objective ode_init, so it may learn poorly.")
    if warns and settings.max_train_steps < settings.student_every and not settings.max_train_epochs:
        log.warning("The student is first trained in step %d, which this run does not reach.", settings.student_every)
    return settings.model_copy(update=found)


def starting_models(settings: TrainSettings, model: Model) -> dict[str, Model]:
    """Return, by network, the model that it starts as. The settings must be `completed`."""
    apart = {name: path for name, path in _paths(settings).items() if path and path != model.name}
    return {
        name: open_model(apart[name], settings.cache) if name in apart else model
        for name in (EXPORTED, *settings.method.networks)
    }


def shared_bases(settings: TrainSettings, starts: Mapping[str, Model]) -> list[SharedBase]:
    """Group the networks, the exported one first. In distillation, LoRAs and the teacher share what they start as."""
    groups: dict[str, SharedBase] = {}
    for name, model in starts.items():
        key = model.name if settings.method.distils and settings.lora_training else name
        groups.setdefault(key, SharedBase(model, [])).networks.append(name)
    return list(groups.values())


def video_shape(settings: TrainSettings, geometry: Geometry, default: Shape) -> Shape:
    """Return the latents' [C, t, h, w] that the flags ask for, with `default` for the sides that they leave open."""
    given = settings.num_frames, settings.num_height, settings.num_width
    geometry.check_frames("--num-frames", settings.num_frames or 1)
    geometry.check_side("--num-height", settings.num_height or 0)
    geometry.check_side("--num-width", settings.num_width or 0)
    channels, *asked = geometry.latent_shape(*(side or 1 for side in given))
    return channels, *(new if flag else old for flag, new, old in zip(given, asked, default[1:], strict=True))


def _paths(settings: TrainSettings) -> dict[str, str | None]:
    return {TEACHER: settings.teacher_path, CRITIC: settings.critic_path}


def _undistilled(model: Model, settings: TrainSettings) -> Model:
    while Student.of(model) and not all(_paths(settings).values()):
        if "base_model" not in model.note:
            raise RequestError(
                f"{model.name} is a few-step student, and does not say which model it was distilled from. Give "
                "--teacher-path and --critic-path."
            )
        model = Origins.of(model, settings.cache).base("give --teacher-path and --critic-path")
    return model


def _check(settings: TrainSettings, student: Model, others: Mapping[str, Model]) -> None:
    if student.geometry.takes_first_frame:
        raise RequestError(f"{student.name} needs a first frame, and distillation is from text. Use a T2V model.")
    for name, model in others.items():
        heads = model.family.transformer_size(model).heads
        obstacles = {
            "has another VAE, text encoder or task than the student": model.geometry != student.geometry,
            "is a few-step student itself": Student.of(model),
            "has two experts": len(model.transformers) > 1,
            f"has {heads} attention heads, which --sp-size must divide": heads % settings.sp_size,
        }
        for obstacle in (reason for reason, holds in obstacles.items() if holds):
            raise RequestError(f"The {name} {model.name} {obstacle}. Give another --{name}-path.")
        model.family.check_trainable(model, "transformer")
