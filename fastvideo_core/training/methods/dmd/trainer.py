"""The step of DMD2 and Self-Forcing.

The student samples without gradients. Once teacher and critic have scored a sample, the call that gave each block is
repeated and backpropagated by itself. So only one block's activations are ever held, and no other network runs between
a forward pass and its backward pass, which would leave the wrong adapter active.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of, uniform
from fastvideo_core.models.defaults import apply_shift
from fastvideo_core.models.denoiser import Conditions, KVCache
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.student import Prediction, StudentSampler, add_noise
from fastvideo_core.training.checks import check_blocks
from fastvideo_core.training.common_settings import video_shape
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.methods.dmd import CRITIC, TEACHER
from fastvideo_core.training.network.sharding import autocast
from fastvideo_core.training.objective import Example, Objective, encode_text
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import LossTerm, Trainer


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
            self.negative_text = encode_text(negative, self.model, device, self.settings.cache)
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


class Distiller(Trainer):
    """Trains a critic on the student's samples, and moves those from the critic's prediction to the teacher's."""

    objective: Distillation

    def optimiser_settings(self, network: str) -> TrainSettings:
        settings = super().optimiser_settings(network)
        rate = settings.critic_learning_rate or settings.learning_rate
        own = {"learning_rate": rate, "betas": settings.critic_betas, "lr_scheduler": settings.critic_lr_scheduler}
        return settings.model_copy(update=own) if network == CRITIC else settings

    def step(self, step: int, batches: Iterable[Batch]) -> dict[str, float]:
        metrics = {}
        if step % self.settings.student_every == 0:
            found = self.update(step, batches, partial(self.students_losses, step))
            metrics = {f"student_{name.removeprefix('train_')}": value for name, value in found.items()}
        return self.update(step, batches, partial(self.losses, step=step), CRITIC) | metrics

    def losses(self, examples: Sequence[Any], step: int = 0) -> Tensor:
        """Return the critic's flow-matching loss on a new sample for each example."""
        samples = _joined(self._sampled(examples, step, CRITIC)[0])
        noisy = [self._noised(each, sample, CRITIC) for each, sample in zip(examples, samples, strict=True)]
        return torch.stack(list(map(self.objective.loss, self.velocities(noisy, CRITIC), noisy)))

    def students_losses(self, step: int, examples: Sequence[Any]) -> list[LossTerm]:
        """Return each block's part of the loss ½ mean(g²), whose gradient by the sample is g over its size."""
        blocks, past = self._sampled(examples, step, "student")
        gradients = self.gradients(examples, _joined(blocks))
        return [partial(self._repeated, block, past, gradients) for block in blocks]

    @torch.no_grad()
    def gradients(self, examples: Sequence[SeededExample], samples: Sequence[Tensor]) -> list[Tensor]:
        """Return for each sample the critic's clean prediction less the teacher's, over the teacher's mean change."""
        noisy = [self._noised(each, sample, TEACHER) for each, sample in zip(examples, samples, strict=True)]
        critics, teachers = self._clean(noisy, CRITIC), self._clean(noisy, TEACHER)
        if (negative := self.objective.negative_text) is not None:
            text, scale = negative.to(self.world.device), self.settings.guidance_scale
            against = self._clean(
                [self._with(each, each.video.latents, each.video.timesteps, text) for each in noisy], TEACHER
            )
            teachers = [torch.lerp(away, towards, scale or 0) for away, towards in zip(against, teachers, strict=True)]
        return [
            (critic - teacher) / (sample - teacher).abs().mean()
            for sample, critic, teacher in zip(samples, critics, teachers, strict=True)
        ]

    def _sampled(
        self, examples: Sequence[SeededExample], step: int, purpose: str
    ) -> tuple[list[Prediction], KVCache | None]:
        student, device = self.objective.student, self.world.device
        randoms = [each.random(f"sample for the {purpose}") for each in examples]
        conditions = [Conditions(each.video.text) for each in examples]
        sampler = StudentSampler.of(self.objective.model, self.denoiser, student, conditions)
        frames = examples[0].target.shape[1]
        steps = [self._steps(step, purpose, block) for block in range(frames // (student.block_frames or frames))]
        pairs = list(zip((each.target for each in examples), randoms, strict=True))
        with self.acting_as(EXPORTED), autocast(self.settings, device):
            if not self.settings.simulate_generator_forward:
                sigma = student.sigmas[steps[0] - 1]
                return [sampler.predict([add_noise(clean, sigma, random) for clean, random in pairs], sigma)], None
            return list(
                sampler.blocks([add_noise(like, 1, random) for like, random in pairs], randoms, steps)
            ), sampler.past

    def _steps(self, step: int, purpose: str, block: int) -> int:
        """Draw how many steps the student takes. All ranks draw the same, as sharded ones make each call together."""
        settings, count = self.settings, len(self.objective.student.timesteps)
        drawn = seed_of(settings.seed, f"{step} {0 if settings.same_step_across_blocks else block}", f"steps {purpose}")
        return count if settings.last_step_only or not step else 1 + drawn % count

    def _noised(self, example: SeededExample, sample: Tensor, purpose: str) -> Example:
        """Return flow matching's example of a sample, at one level for the whole video."""
        settings, random = self.settings, example.random(f"noise for the {purpose}")
        sigma = apply_shift(uniform(example.seed, purpose, "level"), settings.flow_shift or 1)
        sigma = min(max(sigma, settings.min_timestep_ratio), settings.max_timestep_ratio)
        noise = add_noise(sample, 1, random)
        noisy = self._with(example, torch.lerp(sample, noise, sigma), sample.new_full([1], 1000 * sigma))
        return replace(noisy, target=noise - sample)

    def _with(self, example: Example, state: Tensor, timesteps: Tensor, text: Tensor | None = None) -> Example:
        model, conditions = self.objective.model, Conditions(example.video.text if text is None else text)
        return replace(example, video=model.family.condition(model, state, timesteps, conditions))

    def _clean(self, examples: Sequence[Example], network: str) -> list[Tensor]:
        pairs = zip(examples, self.velocities(examples, network), strict=True)
        return [each.video.latents - each.video.timesteps / 1000 * velocity for each, velocity in pairs]

    def _repeated(self, block: Prediction, past: KVCache | None, gradients: Sequence[Tensor]) -> Tensor:
        with autocast(self.settings, self.world.device):
            velocities = self.denoiser(block.inputs, past and past.before(block.first))
        losses = []
        for velocity, whole in zip(velocities, gradients, strict=True):
            change = -block.sigma * (velocity - velocity.detach())  # zero, with the gradient of the clean prediction
            own = whole[:, block.first : block.first + velocity.shape[1]]
            losses.append((change + own).square().sum() / (2 * whole.numel()))
        return torch.stack(losses)


def _joined(blocks: Sequence[Prediction]) -> list[Tensor]:
    return [torch.cat(frames, dim=1) for frames in zip(*(block.clean for block in blocks), strict=True)]
