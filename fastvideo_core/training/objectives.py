"""What the transformer is trained to do. An objective makes an example of a row, and scores the model's answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Protocol

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.families.wan.defaults import FORMAT_1
from fastvideo_core.families.wan.denoiser import DenoiserInput
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.latents import normalize, pad_text, with_mask
from fastvideo_core.models.model import Model
from fastvideo_core.records.schemas import Row
from fastvideo_core.rollout.schedule import Student, shifted, student_states
from fastvideo_core.rollout.settings import ROLLOUT_SHIFT, STUDENT_TIMESTEPS
from fastvideo_core.training.settings import TrainSettings


@dataclass(frozen=True)
class Example:
    name: str  # for messages
    video: DenoiserInput
    target: Tensor  # [C, t, h, w]


class Objective(Protocol):
    @property
    def student(self) -> Student | None:
        """How the result is sampled, if not with the model's own scheduler."""

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        """Refuse a dataset, given its first row and the [C, t, h, w] that occur in it."""

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> Example:
        """On the CPU. It may draw only from `random`."""

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        """A float32 scalar."""


def objective_for(settings: TrainSettings, model: Model, recipe: Mapping[str, Any]) -> Objective:
    """`recipe` is the first dataset's."""
    return OdeInit(settings, model, recipe) if settings.objective == "ode_init" else FlowMatching(settings, model)


class FlowMatching:
    """x_t = (1 - sigma) x0 + sigma noise, and the target is noise - x0."""

    student = None

    def __init__(self, settings: TrainSettings, model: Model) -> None:
        self._settings, self._geometry = settings, model.geometry
        self._shift = settings.flow_shift or FORMAT_1.training_shift  # a run fills in its model's own
        self._dropout = 0.1 if settings.training_cfg_rate is None else settings.training_cfg_rate
        self._quantiles = 0.0, 1.0
        if settings.expert:
            level = shifted(model.index["boundary_ratio"], 1 / self._shift)
            uniform = settings.timestep_sampling == "uniform"
            edge = level if uniform else NormalDist().cdf(math.log(level / (1 - level)))
            self._quantiles = (edge, 1.0) if settings.expert == "high" else (0.0, edge)

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        _check_conditions(row, "first_frame_latent", self._geometry)

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> Example:
        clean = row["vae_latent"][:, : self._settings.num_latent_t].float()
        clean = clean if row["latents_normalized"] else normalize(clean, self._geometry)
        low, high = self._quantiles
        level = low + (high - low) * torch.rand((), generator=random)
        if self._settings.timestep_sampling == "logit_normal":
            level = torch.special.ndtri(level).sigmoid()
        sigma = shifted(level, self._shift)
        captioned = bool(torch.rand((), generator=random) >= self._dropout) or held_out
        noise = torch.randn(clean.shape, generator=random)
        noisy = torch.lerp(clean, noise, sigma)
        video = _video(row, noisy, 1000 * sigma[None], "first_frame_latent", self._geometry, captioned=captioned)
        return Example(_name(row), video, noise - clean)

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        return (velocity - example.target).square().mean()


class OdeInit:
    """CausVid's initialisation: from any of its states, each block of frames predicts where the teacher ended."""

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any]) -> None:
        self._settings, self._geometry = settings, model.geometry
        timesteps = settings.student_timesteps or recipe.get("student_timesteps") or STUDENT_TIMESTEPS
        shift = settings.flow_shift or recipe.get("flow_shift") or ROLLOUT_SHIFT
        self.student = Student(tuple(sorted(map(float, timesteps), reverse=True)), shift, settings.block_frames)

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        _check_conditions(row, "image_condition_latents", self._geometry)
        self._states(row)
        block = self.student.block_frames
        for frames in {shape[1] for shape in shapes if shape[1] % block}:
            remedy = f"--num-latent-t {frames - frames % block}, or " * (frames > block)
            raise RequestError(
                f"The trajectories have {frames} latent frames, which are no whole number of blocks of {block}. "
                f"Give {remedy}another --block-frames."
            )

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> Example:
        states, block = self._states(row), self.student.block_frames
        trajectory = row["trajectory_latents"][0, :, :, : self._settings.num_latent_t]
        drawn = states[torch.randint(len(states), (trajectory.shape[2] // block,), generator=random)]
        noisy = torch.cat(
            [trajectory[state, :, at * block : (at + 1) * block] for at, state in enumerate(drawn)], dim=1
        )
        captioned = bool(torch.rand((), generator=random) >= (self._settings.training_cfg_rate or 0)) or held_out
        timesteps = row["trajectory_timesteps"][drawn].float()
        video = _video(row, noisy.float(), timesteps, "image_condition_latents", self._geometry, captioned=captioned)
        return Example(_name(row), video, trajectory[states[-1]].float())

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        sigma = example.video.timesteps.repeat_interleave(self.student.block_frames) / 1000
        clean = example.video.latents[: len(velocity)] - sigma.view(-1, 1, 1) * velocity
        by_frame = (clean - example.target).square().mean(dim=(0, 2, 3))
        return (by_frame * (sigma > 0)).sum() / (sigma > 0).sum().clamp(min=1)

    def _states(self, row: Row) -> Tensor:
        return torch.tensor(
            student_states(row["trajectory_timesteps"], self.student.timesteps, self.student.flow_shift)
        )


def _check_conditions(row: Row, condition: str, geometry: Geometry) -> None:
    for column, needed in ((condition, geometry.takes_first_frame), ("clip_feature", geometry.image_tokens)):
        if needed and row.get(column) is None:
            raise RequestError(f"The rows have no {column}, which this model needs. Preprocess with it.")
    if row.get(condition) is not None and not geometry.takes_first_frame:
        raise RequestError("The trajectories follow a first frame, which this model cannot take. Train an I2V model.")


def _video(
    row: Row, noisy: Tensor, timesteps: Tensor, condition: str, geometry: Geometry, *, captioned: bool
) -> DenoiserInput:
    if geometry.takes_first_frame:
        noisy = torch.cat([noisy, with_mask(row[condition][None, :, : noisy.shape[1]].float(), geometry)[0]])
    image = row["clip_feature"].float().flatten(0, -2) if geometry.image_tokens else None
    return DenoiserInput(noisy, timesteps, pad_text(row["text_embedding"][: None if captioned else 0].float()), image)


def _name(row: Row) -> str:
    return str(row["file_name"] or row["id"])
