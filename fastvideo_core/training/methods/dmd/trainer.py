"""The objective and the training step of DMD2 and Self-Forcing.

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
    """An example with a seed for sampling. `target` is zeros of the size to sample, or the latents to start from."""

    seed: int

    def random(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(seed_of(self.seed, purpose, "distillation"))


class Distillation(Objective):
    """The objective of DMD2 and Self-Forcing. `loss` is the critic's loss; `Distiller` computes the student's."""

    student: Student
    negative_text: Tensor | None = None  # [L, D] once `prepared`, unless the teacher is unguided

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any] | None = None) -> None:
        super().__init__(settings, model, recipe)
        assert settings.flow_shift
        shift = settings.flow_shift if settings.warp_denoising_step else 1.0
        self.student = Student(settings.student_timesteps, shift, settings.causal_frames)
        height, width, frames, _ = model.geometry.native
        recipe = recipe or {}
        size = recipe.get("frames") or frames, recipe.get("height") or height, recipe.get("width") or width
        self._default_shape: Shape = model.geometry.latent_shape(*size)
        self._shapes = set[Shape]()

    def shape_for(self, stored: Shape | None) -> Shape:
        """Return the shape to sample. It is fixed for a causal student, as sharded ranks need equally many blocks."""
        if not self.settings.simulate_generator_forward:
            if not stored:
                raise RequestError("These rows have no latents to start from. Leave out --simulate-generator-forward.")
            return stored
        default = stored if stored and not self.student.block_frames else self._default_shape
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
        geometry = self.model.geometry
        _, frames, height, width = max(self._shapes)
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
    """Trains the critic on the student's samples, and the student to move its samples towards the teacher's."""

    objective: Distillation

    def optimiser_settings(self, network: str) -> TrainSettings:
        settings = super().optimiser_settings(network)
        rate = settings.critic_learning_rate or settings.learning_rate
        critic = {"learning_rate": rate, "betas": settings.critic_betas, "lr_scheduler": settings.critic_lr_scheduler}
        return settings.model_copy(update=critic) if network == CRITIC else settings

    def step(self, step: int, batches: Iterable[Batch]) -> dict[str, float]:
        metrics = {}
        if step % self.settings.student_every == 0:
            student_metrics = self.update(step, batches, partial(self.students_losses, step))
            metrics = {f"student_{name.removeprefix('train_')}": value for name, value in student_metrics.items()}
        return self.update(step, batches, partial(self.losses, step=step), CRITIC) | metrics

    def losses(self, examples: Sequence[Any], step: int = 0) -> Tensor:
        """Return the critic's flow-matching loss on a new sample for each example."""
        blocks, cache = self._sample_videos(examples, step, CRITIC)
        del cache  # gigabytes of keys and values, which the critic's pass has no room for
        noisy = list(map(partial(self._noisy_example, CRITIC), examples, _join_blocks(blocks)))
        return torch.stack(list(map(self.objective.loss, self.velocities(noisy, CRITIC), noisy)))

    def students_losses(self, step: int, examples: Sequence[Any]) -> list[LossTerm]:
        """Return one loss term per block. With g the DMD gradient, they sum to ½ mean(g²), with gradient g / numel."""
        blocks, past = self._sample_videos(examples, step, "student")
        gradients = self.gradients(examples, _join_blocks(blocks))
        return [partial(self._block_losses, block, past, gradients) for block in blocks]

    @torch.no_grad()
    def gradients(self, examples: Sequence[SeededExample], samples: Sequence[Tensor]) -> list[Tensor]:
        """Return each sample's DMD gradient g: the critic's clean prediction minus the teacher's, normalised."""
        noisy = list(map(partial(self._noisy_example, TEACHER), examples, samples))
        critic_predictions = self._predict_clean(noisy, CRITIC)
        teacher_predictions = self._predict_clean(noisy, TEACHER)
        if self.objective.negative_text is not None:  # classifier-free guidance
            text = self.objective.negative_text.to(self.world.device)
            negatives = [self._with_input(item, item.video.latents, item.video.timesteps, text) for item in noisy]
            pairs = zip(self._predict_clean(negatives, TEACHER), teacher_predictions, strict=True)
            scale = self.settings.guidance_scale or 0
            teacher_predictions = [torch.lerp(negative, positive, scale) for negative, positive in pairs]
        return [
            (critic - teacher) / (sample - teacher).abs().mean()
            for sample, critic, teacher in zip(samples, critic_predictions, teacher_predictions, strict=True)
        ]

    def _sample_videos(
        self, examples: Sequence[SeededExample], step: int, purpose: str
    ) -> tuple[list[Prediction], KVCache | None]:
        """Sample a video for each example without gradients. Return the blocks, and a causal student's cache."""
        student = self.objective.student
        randoms = [example.random(f"sample for the {purpose}") for example in examples]
        conditions = [Conditions(example.video.text) for example in examples]
        sampler = StudentSampler.of(self.objective.model, self.denoiser, student, conditions)
        frames = examples[0].target.shape[1]
        block_count = frames // (student.block_frames or frames)
        steps = [self._draw_step_count(step, purpose, block) for block in range(block_count)]
        pairs = list(zip((example.target for example in examples), randoms, strict=True))
        with self.acting_as(EXPORTED), autocast(self.settings, self.world.device):
            if not self.settings.simulate_generator_forward:
                sigma = student.sigmas[steps[0] - 1]
                return [sampler.predict([add_noise(clean, sigma, random) for clean, random in pairs], sigma)], None
            noises = [add_noise(target, 1, random) for target, random in pairs]
            return list(sampler.blocks(noises, randoms, steps)), sampler.past

    def _draw_step_count(self, step: int, purpose: str, block: int) -> int:
        """Draw how many steps the student takes. All ranks draw the same, as sharded ones make each call together."""
        settings = self.settings
        count = len(self.objective.student.timesteps)
        drawn = seed_of(settings.seed, f"{step} {0 if settings.same_step_across_blocks else block}", f"steps {purpose}")
        return count if settings.last_step_only or not step else 1 + drawn % count

    def _noisy_example(self, purpose: str, example: SeededExample, sample: Tensor) -> Example:
        """Add noise of one random level to a student's sample, and return it as a flow-matching example."""
        settings = self.settings
        random = example.random(f"noise for the {purpose}")
        sigma = apply_shift(uniform(example.seed, purpose, "level"), settings.flow_shift or 1)
        sigma = min(max(sigma, settings.min_timestep_ratio), settings.max_timestep_ratio)
        noise = add_noise(sample, 1, random)  # at level 1, this is pure noise
        noisy = self._with_input(example, torch.lerp(sample, noise, sigma), sample.new_full([1], 1000 * sigma))
        return replace(noisy, target=noise - sample)

    def _with_input(self, example: Example, state: Tensor, timesteps: Tensor, text: Tensor | None = None) -> Example:
        model = self.objective.model
        conditions = Conditions(example.video.text if text is None else text)
        return replace(example, video=model.family.condition(model, state, timesteps, conditions))

    def _predict_clean(self, examples: Sequence[Example], network: str) -> list[Tensor]:
        pairs = zip(examples, self.velocities(examples, network), strict=True)
        return [example.video.latents - example.video.timesteps / 1000 * velocity for example, velocity in pairs]

    def _block_losses(self, block: Prediction, past: KVCache | None, gradients: Sequence[Tensor]) -> Tensor:
        """Repeat the student's call for one block with gradients, and return that block's loss for each sample."""
        with autocast(self.settings, self.world.device):
            velocities = self.denoiser(block.inputs, past and past.before(block.first))
        losses = []
        for velocity, gradient in zip(velocities, gradients, strict=True):
            # `change` is zero in value, but has the gradient of the clean prediction, x - sigma * velocity.
            change = -block.sigma * (velocity - velocity.detach())
            block_gradient = gradient[:, block.first : block.first + velocity.shape[1]]
            losses.append((change + block_gradient).square().sum() / (2 * gradient.numel()))
        return torch.stack(losses)


def _join_blocks(blocks: Sequence[Prediction]) -> list[Tensor]:
    return [torch.cat(frames, dim=1) for frames in zip(*(block.clean for block in blocks), strict=True)]
