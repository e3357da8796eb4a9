"""The ODE-initialisation objective, which trains a causal student to predict the ends of a teacher's trajectories."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.dataset.schemas import Row
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student, student_states
from fastvideo_core.sampling.settings import ROLLOUT_SHIFT, STUDENT_TIMESTEPS
from fastvideo_core.training.checks import check_blocks
from fastvideo_core.training.objective import Example, Objective
from fastvideo_core.training.settings import TrainSettings


class OdeInit(Objective):
    """CausVid's initialisation. Each block of frames takes a random state of the trajectory, and predicts its end."""

    student: Student

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any]) -> None:
        super().__init__(settings, model, recipe)
        timesteps = settings.student_timesteps or recipe.get("student_timesteps") or STUDENT_TIMESTEPS
        shift = settings.flow_shift or recipe.get("flow_shift") or ROLLOUT_SHIFT
        self.student = Student(tuple(sorted(map(float, timesteps), reverse=True)), shift, settings.block_frames)

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        super().check(row, shapes)
        self._state_indices(row)
        lengths = {shape[1] for shape in shapes}
        check_blocks(self.settings, lengths)
        self.student = replace(self.student, window_frames=max(*lengths, self.student.window_frames or 0))

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> Example:
        states = self._state_indices(row)
        block = self.settings.block_frames
        trajectory = row["trajectory_latents"][0, :, :, : self.settings.num_latent_t]  # [states, C, t, h, w]
        drawn = states[torch.randint(len(states), (trajectory.shape[2] // block,), generator=random)]
        blocks = [trajectory[state, :, index * block : (index + 1) * block] for index, state in enumerate(drawn)]
        noisy = torch.cat(blocks, dim=1)
        captioned = bool(torch.rand((), generator=random) >= (self.settings.training_cfg_rate or 0)) or held_out
        timesteps = row["trajectory_timesteps"][drawn].float()
        return self.conditioned(row, noisy.float(), timesteps, trajectory[states[-1]].float(), captioned=captioned)

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        sigma = example.video.timesteps.repeat_interleave(self.settings.block_frames) / 1000
        clean = example.video.latents[: len(velocity)] - sigma.view(-1, 1, 1) * velocity
        by_frame = (clean - example.target).square().mean(dim=(0, 2, 3))
        return (by_frame * (sigma > 0)).sum() / (sigma > 0).sum().clamp(min=1)  # the mean over noisy frames

    def _state_indices(self, row: Row) -> Tensor:
        """Return the positions in the row's trajectory of the student's timesteps, and of its clean end."""
        indices = student_states(row["trajectory_timesteps"], self.student.timesteps, self.student.flow_shift)
        return torch.tensor(indices)
