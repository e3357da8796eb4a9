"""A few-step student's sampler, for its training and for its use: predict the clean video, and noise it afresh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserInput, KVCache
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student


@dataclass(frozen=True)
class Prediction:
    """One block of several videos, or all their frames, and the call that gave it."""

    first: int  # its first latent frame
    sigma: float
    inputs: list[DenoiserInput]
    clean: list[Tensor]  # each [C, t, h, w]


def add_noise(clean: Tensor, sigma: float, random: torch.Generator) -> Tensor:
    return torch.lerp(clean, torch.randn(clean.shape, generator=random).to(clean.device), sigma)


@dataclass(frozen=True)
class StudentSampler:
    """Samples one video for each of the `conditions`, all in one pass. It is for a single use."""

    model: Model
    denoiser: Denoiser
    student: Student
    conditions: Sequence[Conditions]
    past: KVCache | None  # of a causal student

    @classmethod
    def of(
        cls, model: Model, denoiser: Denoiser, student: Student, conditions: Sequence[Conditions]
    ) -> "StudentSampler":
        block, window = student.block_frames, student.window_frames
        return cls(model, denoiser, student, conditions, KVCache(window and window - block) if block else None)

    def blocks(
        self, noises: Sequence[Tensor], randoms: Sequence[torch.Generator], steps: Sequence[int] | None = None
    ) -> Iterator[Prediction]:
        """Yield each block as it is finished, after all of the student's steps or after its number in `steps`."""
        size, sigmas = self.student.block_frames, self.student.sigmas
        blocks = list(zip(*(noise.split(size or noise.shape[1], dim=1) for noise in noises), strict=True))
        for number, (states, count) in enumerate(zip(blocks, steps or repeat(None), strict=False), 1):
            found = self.predict(states, sigmas[0])
            for sigma in sigmas[1:count]:
                pairs = zip(found.clean, randoms, strict=True)
                found = self.predict([add_noise(clean, sigma, random) for clean, random in pairs], sigma)
            yield found
            if number < len(blocks):
                self.predict(found.clean, 0, remember=True)

    @torch.no_grad()
    def predict(self, states: Sequence[Tensor], sigma: float, *, remember: bool = False) -> Prediction:
        model, first = self.model, self.past.frames if self.past else 0
        inputs = [
            model.family.condition(model, state, state.new_full([1], 1000 * sigma), conditions, first)
            for state, conditions in zip(states, self.conditions, strict=True)
        ]
        velocities = self.denoiser(inputs, self.past, remember=remember)
        clean = [state - sigma * velocity for state, velocity in zip(states, velocities, strict=True)]
        return Prediction(first, sigma, inputs, clean)


def sample_student(
    model: Model, denoiser: Denoiser, conditions: Conditions, student: Student, noise: Tensor, random: torch.Generator
) -> Tensor:
    """Return the normalised latents of one video, from noise [C, t, h, w]."""
    sampler = StudentSampler.of(model, denoiser, student, [conditions.to(noise.device)])
    return torch.cat([block.clean[0] for block in sampler.blocks([noise], [random])], dim=1)
