"""The sampler of a few-step student, in training and afterwards.

Each step predicts the clean video and adds fresh noise to it. A causal student does so one block of frames at a time.
With two experts, each step goes to the one that works at its noise level.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Self

import torch
from torch import Tensor

from fastvideo_core.models.denoiser import Conditions, DenoiserInput, KVCache
from fastvideo_core.models.model import Model
from fastvideo_core.models.velocities import for_one_video
from fastvideo_core.sampling.schedule import Student

Denoisers = Mapping[str, Callable[..., list[Tensor]]]  # by component. A causal student's also takes its cache


@dataclass(frozen=True)
class Prediction:
    """The clean latents predicted for one block of several videos, and the model's inputs that gave them."""

    first: int  # the index of the block's first latent frame
    sigma: float
    inputs: list[DenoiserInput]
    clean: list[Tensor]  # each [C, t, h, w]


def add_noise(clean: Tensor, sigma: float, random: torch.Generator) -> Tensor:
    return torch.lerp(clean, torch.randn(clean.shape, generator=random).to(clean.device), sigma)


@dataclass(frozen=True)
class StudentSampler:
    """Samples one video for each of the `conditions`, as one batch. Use it once: its cache fills as it samples."""

    model: Model
    denoisers: Denoisers
    student: Student
    conditions: Sequence[Conditions]
    past: KVCache | None  # a causal student's keys and values of the finished blocks

    @classmethod
    def of(cls, model: Model, denoisers: Denoisers, student: Student, conditions: Sequence[Conditions]) -> Self:
        past = None
        if student.block_frames:
            past = KVCache(student.window_frames - student.block_frames if student.window_frames else None)
        return cls(model, denoisers, student, conditions, past)

    def blocks(
        self, noises: Sequence[Tensor], randoms: Sequence[torch.Generator], steps: Sequence[int] | None = None
    ) -> Iterator[Prediction]:
        """Yield each finished block. If `steps` is given, block i stops after the first `steps[i]` steps."""
        block_frames = self.student.block_frames
        sigmas = self.student.sigmas
        blocks = list(zip(*(noise.split(block_frames or noise.shape[1], dim=1) for noise in noises), strict=True))
        for number, (states, count) in enumerate(zip(blocks, steps or repeat(None), strict=False), 1):
            prediction = self.predict(states, sigmas[0])
            for sigma in sigmas[1:count]:
                pairs = zip(prediction.clean, randoms, strict=True)
                prediction = self.predict([add_noise(clean, sigma, random) for clean, random in pairs], sigma)
            yield prediction
            if number < len(blocks):  # run the clean block once more, to cache its keys and values for later blocks
                self.predict(prediction.clean, 0, remember=True)

    @torch.no_grad()
    def predict(self, states: Sequence[Tensor], sigma: float, *, remember: bool = False) -> Prediction:
        """Predict the clean latents of the next block. With `remember`, the block is added to the cache."""
        first = self.past.frames if self.past else 0
        inputs = []
        for state, conditions in zip(states, self.conditions, strict=True):
            video = self.model.family.condition(self.model, state, state.new_full([1], 1000 * sigma), conditions, first)
            inputs.append(replace(video, text_cache=conditions.text_cache))
        denoiser = self.denoisers[self.model.expert_at(sigma)]
        velocities = denoiser(inputs, self.past, remember=remember) if self.past else denoiser(inputs)
        videos = zip(states, velocities, self.conditions, strict=True)
        clean = [conditions.put_in_place(state - sigma * velocity) for state, velocity, conditions in videos]
        return Prediction(first, sigma, inputs, clean)


def sample_student(
    model: Model, denoisers: Denoisers, conditions: Conditions, student: Student, noise: Tensor, random: torch.Generator
) -> Tensor:
    """Return the normalised latents of one video, from noise [C, t, h, w]."""
    cached_tokens = student.cached_tokens(noise.shape, model.geometry)
    sampler = StudentSampler.of(model, denoisers, student, [for_one_video(model, conditions, noise, cached_tokens)])
    return torch.cat([block.clean[0] for block in sampler.blocks([noise], [random])], dim=1)
