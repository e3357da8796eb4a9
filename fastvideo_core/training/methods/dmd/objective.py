"""Distillation's examples: a prompt, a size, and a seed from which the trainer draws all noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.training.checks import check_blocks
from fastvideo_core.training.monitoring.settings import video_shape
from fastvideo_core.training.objective import Example, Objective, encoded_text
from fastvideo_core.training.settings import TrainSettings


@dataclass(frozen=True)
class SeededExample(Example):
    """An example whose `target` gives only its size, unless the student starts from its row's latents."""

    seed: int

    def random(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(seed_of(self.seed, purpose, "distillation"))


class Distillation(Objective):
    """The objective of DMD2 and Self-Forcing. Its own loss is the critic's."""

    student: Student
    negative_text: Tensor | None = None  # [L, D] once `prepared`, unless the teacher is unguided

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any] | None = None) -> None:
        super().__init__(settings, model, recipe)
        assert settings.flow_shift
        shift = settings.flow_shift if settings.warp_denoising_step else 1.0
        self.student = Student(settings.student_timesteps, shift, settings.causal_frames)
        height, width, frames, _ = model.geometry.native
        size = {"frames": frames, "height": height, "width": width}
        self._usual: Shape = model.geometry.latent_shape(*((recipe or {}).get(name) or size[name] for name in size))
        self._shapes = set[Shape]()

    def shape_for(self, stored: Shape | None) -> Shape:
        """A causal student has one size, since sharded ranks must sample equally many blocks."""
        if not self.settings.simulate_generator_forward:
            if not stored:
                raise RequestError("These rows have no latents to start from. Leave out --simulate-generator-forward.")
            return stored
        default = stored if stored and not self.student.block_frames else self._usual
        return video_shape(self.settings, self.model.geometry, default)

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        check_blocks(self.settings, {shape[1] for shape in shapes})
        self._shapes |= set(map(tuple, shapes))
        if self.student.block_frames:
            self.student = replace(self.student, window_frames=shapes[0][1])

    def prepared(self, device: torch.device) -> Self:
        if self.settings.guidance_scale != 1:
            negative = self.settings.negative_prompt or ""
            if self.cleans_text:
                negative = self.model.family.cleaned(negative)
            self.negative_text = encoded_text(negative, self.model, device, self.settings.cache)
        return self

    @property
    def export_fields(self) -> dict[str, Any]:
        teacher = self.settings.model_dump(include={"guidance_scale", "negative_prompt"})
        geometry, (_, frames, height, width) = self.model.geometry, max(self._shapes)
        size = (frames - 1) * geometry.temporal + 1, height * geometry.spatial, width * geometry.spatial
        return {
            "teacher": {"model_path": self.settings.teacher_path, **teacher},
            "init_lora": self.settings.init_lora,
            "size": dict(zip(("frames", "height", "width"), size, strict=True)),
        }

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> SeededExample:
        stored = row.get("vae_latent")
        if self.settings.simulate_generator_forward:
            latents = torch.zeros(self.shape_for(None if stored is None else tuple(stored.shape)))
        else:
            latents = normalized_latents(row, self.model.geometry)
        latents = latents[:, : self.settings.num_latent_t]
        example = self.conditioned(row, latents, torch.zeros(1), latents, captioned=True)
        return SeededExample(**vars(example), seed=int(torch.randint(2**62, (), generator=random)))

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        return (velocity - example.target).square().mean()
