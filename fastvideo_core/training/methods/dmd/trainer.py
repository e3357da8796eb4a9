"""The objective and the training step of DMD2 and Self-Forcing.

The student samples without gradients. Once teacher and critic have scored a sample, the call that gave each block is
repeated and backpropagated by itself. So only one block's activations are ever held, and no other network runs between
a forward pass and its backward pass, which would leave the wrong adapter active.

Two experts are distilled one after the other, each on its own steps, and scored at its own noise levels. The run of the
low-noise expert also holds the finished high-noise student, which takes the steps before its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from fastvideo_core.dataset.schemas import Row, task_of
from fastvideo_core.errors import RequestError
from fastvideo_core.keys import seed_of, uniform
from fastvideo_core.models.conditions import Condition
from fastvideo_core.models.defaults import apply_shift
from fastvideo_core.models.denoiser import Conditions, KVCache, row_conditions
from fastvideo_core.models.encoders import normalized_latents
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student, expert_levels
from fastvideo_core.sampling.student import Prediction, StudentSampler, add_noise
from fastvideo_core.training.checks import check_blocks
from fastvideo_core.training.common_settings import video_shape
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.method import EXPORTED, HIGH_STUDENT
from fastvideo_core.training.methods.dmd import CRITIC, TEACHER, DistillationRun, student_of
from fastvideo_core.training.methods.flow_matching.objective import flow_loss
from fastvideo_core.training.network.sharding import autocast
from fastvideo_core.training.objective import Example, Objective, encode_text
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import LossTerm, Trainer

_FIRST_FRAME_SHARE = 0.5  # of a fine-tune's default rate, so that a TI2V student also learns to do without an image


@dataclass(frozen=True)
class SeededExample(Example):
    """An example with a seed for sampling. `target` is zeros of the size to sample, or the latents to start from."""

    seed: int
    given: Mapping[Condition, Tensor] = field(default_factory=dict)  # such as a first frame

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.video.text, None, self.given).to(self.target.device)

    @property
    def state(self) -> tuple[Tensor, Tensor]:
        """The noisy latents without the channels of conditions, and the timestep [1] of the generated frames."""
        return self.video.latents[: len(self.target)], self.video.timesteps[-1:]

    def random(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(seed_of(self.seed, purpose, "distillation"))


class Distillation(Objective):
    """The objective of DMD2 and Self-Forcing. `loss` is the critic's loss; `Distiller` computes the student's."""

    student: Student
    negative_text: Tensor | None = None  # [L, D] once `prepared`, unless the teacher is unguided

    def __init__(self, settings: TrainSettings, model: Model, recipe: Mapping[str, Any] | None = None) -> None:
        super().__init__(settings, model, recipe)
        self.student = replace(student_of(cast(DistillationRun, settings)), block_frames=settings.causal_frames)
        height, width, frames, _ = model.geometry.native
        recipe = recipe or {}
        size = recipe.get("frames") or frames, recipe.get("height") or height, recipe.get("width") or width
        self._default_shape: Shape = model.geometry.latent_shape(*size)
        self._shapes = set[Shape]()
        self._first_frame_rate = settings.first_frame_rate_for(model, task_of(recipe))
        if settings.first_frame_rate is None:
            self._first_frame_rate *= _FIRST_FRAME_SHARE

    def shape_for(self, stored: Shape | None) -> Shape:
        """Return the shape to sample. It is fixed for a causal student, as sharded ranks need equally many blocks."""
        if not self.settings.simulate_generator_forward:
            if not stored:
                raise RequestError("These rows have no latents to start from. Leave out --simulate-generator-forward.")
            return stored
        default = stored if stored and not self.student.block_frames else self._default_shape
        geometry = self.model.geometry
        shape = video_shape(self.settings, geometry, default)
        if self._first_frame_rate and not stored:
            raise RequestError("These rows have no first frames. Preprocess clips with --preprocess-task i2v.")
        if stored and (self._first_frame_rate or geometry.conditions.required) and shape[2:] != stored[2:]:
            raise RequestError(
                "The student's videos have the size of each row's first frame. Leave out --num-height and --num-width, "
                "or preprocess at that size."
            )
        if stored and geometry.conditions.required and shape[1] > stored[1] > 1:  # stills are left out
            frames = geometry.video_frames(stored[1])
            raise RequestError(f"A row's first frame is encoded for a video of {frames} frames. Lower --num-frames.")
        return shape

    def check(self, row: Row, shapes: Sequence[Sequence[int]]) -> None:
        if self.model.geometry.conditions.required:
            super().check(row, shapes)
        check_blocks(self.settings, {shape[1] for shape in shapes})
        self._shapes |= set(map(tuple, shapes))
        if self.student.block_frames:
            self.student = replace(self.student, window_frames=shapes[0][1])

    def check_all(self) -> None:
        takes_first_frames = self._first_frame_rate or self.model.geometry.conditions.required
        if takes_first_frames and all(shape[1] == 1 for shape in self._shapes):
            raise RequestError("The student's videos would only be their first frames. Give a --num-frames above 1.")

    def prepared(self, device: torch.device) -> Self:
        if self.settings.guidance_scale != 1:
            negative = self.settings.negative_prompt or ""
            if self.cleans_text:
                negative = self.model.family.cleaned(negative)
            self.negative_text = encode_text(negative, self.model, device, self.settings.cache)
        return self

    @property
    def export_fields(self) -> dict[str, Any]:
        teacher = self.settings.model_dump(include={"guidance_scale", "guidance_scale_2", "negative_prompt"})
        geometry = self.model.geometry
        _, frames, height, width = max(self._shapes)
        size = geometry.video_frames(frames), height * geometry.spatial, width * geometry.spatial
        return {
            "teacher": {"model_path": self.settings.teacher_path, **teacher},
            "init_lora": self.settings.init_lora,
            "first_frame_rate": self._first_frame_rate or None,
            "size": dict(zip(("frames", "height", "width"), size, strict=True)),
        }

    def example(self, row: Row, random: torch.Generator, *, held_out: bool = False) -> SeededExample:
        stored = row.get("vae_latent")
        if self.settings.simulate_generator_forward:
            latents = torch.zeros(self.shape_for(None if stored is None else tuple(stored.shape)))
        else:
            latents = normalized_latents(row, self.model.geometry)
        latents = latents[:, : self.settings.num_latent_t]
        seed = int(torch.randint(2**62, (), generator=random))
        geometry = self.model.geometry
        given = dict(row_conditions(row, geometry).tensors)
        if latents.shape[1] > 1 and uniform(seed, "first frame", "distillation") < self._first_frame_rate:
            clean = normalized_latents(row, geometry)  # of a clip, or of a still
            given |= {condition: clean[:, : condition.masked_frames] for condition in geometry.conditions.optional}
        example = self.conditioned(row, latents, torch.zeros(1), latents, captioned=True)
        example = replace(example, given_frames=sum(condition.masked_frames for condition in given))
        return SeededExample(**vars(example), seed=seed, given=given)

    def loss(self, velocity: Tensor, example: Example) -> Tensor:
        return flow_loss(velocity, example.target, example.given_frames)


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
        return [partial(self._block_losses, examples, block, past, gradients) for block in blocks]

    @torch.no_grad()
    def gradients(self, examples: Sequence[SeededExample], samples: Sequence[Tensor]) -> list[Tensor]:
        """Return each sample's DMD gradient g: the critic's clean prediction minus the teacher's, normalised.

        The gradient leaves out the frames that the student was given.
        """
        noisy = list(map(partial(self._noisy_example, TEACHER), examples, samples))
        critic_predictions = self._predict_clean(noisy, CRITIC)
        teacher_predictions = self._predict_clean(noisy, TEACHER)
        if self.objective.negative_text is not None:  # classifier-free guidance
            text = self.objective.negative_text.to(self.world.device)
            negatives = [self._with_text(example, text) for example in noisy]
            pairs = zip(self._predict_clean(negatives, TEACHER), teacher_predictions, strict=True)
            scale = self.settings.guidance_scale_2 if self.settings.expert == "low" else self.settings.guidance_scale
            assert scale is not None
            teacher_predictions = [torch.lerp(negative, positive, scale) for negative, positive in pairs]
        gradients = []
        for example, *videos in zip(examples, samples, critic_predictions, teacher_predictions, strict=True):
            sample, critic, teacher = (video[:, example.given_frames :] for video in videos)
            gradients.append((critic - teacher) / (sample - teacher).abs().mean())
        return gradients

    def _sample_videos(
        self, examples: Sequence[SeededExample], step: int, purpose: str
    ) -> tuple[list[Prediction], KVCache | None]:
        """Sample a video for each example without gradients. Return the blocks, and a causal student's cache."""
        student = self.objective.student
        randoms = [example.random(f"sample for the {purpose}") for example in examples]
        model = self.objective.model
        denoisers = {self.settings.transformer_of(model): self.denoiser}
        if HIGH_STUDENT in self.networks:
            denoisers[model.transformers[0]] = self.networks[HIGH_STUDENT]
        sampler = StudentSampler.of(model, denoisers, student, [example.conditions for example in examples])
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
        model = self.objective.model
        sigmas = enumerate(self.objective.student.sigmas, 1)
        counts = [count for count, sigma in sigmas if model.expert_at(sigma) == settings.transformer_of(model)]
        drawn = seed_of(settings.seed, f"{step} {0 if settings.same_step_across_blocks else block}", f"steps {purpose}")
        return counts[-1] if settings.last_step_only or not step else counts[drawn % len(counts)]

    def _noisy_example(self, purpose: str, example: SeededExample, sample: Tensor) -> SeededExample:
        """Add noise of one random level to a student's sample, and return it as a flow-matching example."""
        model = self.objective.model
        sigma = self._draw_sigma(example, purpose)
        noise = add_noise(sample, 1, example.random(f"noise for the {purpose}"))  # at level 1, this is pure noise
        timesteps = sample.new_full([1], 1000 * sigma)
        video = model.family.condition(model, torch.lerp(sample, noise, sigma), timesteps, example.conditions)
        return replace(example, video=video, target=noise - sample)

    def _with_text(self, example: SeededExample, text: Tensor) -> SeededExample:
        model = self.objective.model
        video = model.family.condition(model, *example.state, replace(example.conditions, text=text))
        return replace(example, video=video)

    def _draw_sigma(self, example: SeededExample, purpose: str) -> float:
        """Draw a noise level for the teacher and the critic. An expert's is on its side of the boundary."""
        settings = self.settings
        shift = settings.flow_shift or 1
        low, high = expert_levels(self.objective.model, settings.expert, shift)
        level = low + (high - low) * uniform(example.seed, purpose, "level")
        return min(max(apply_shift(level, shift), settings.min_timestep_ratio), settings.max_timestep_ratio)

    def _predict_clean(self, examples: Sequence[SeededExample], network: str) -> list[Tensor]:
        predictions = []
        for example, velocity in zip(examples, self.velocities(examples, network), strict=True):
            noisy, timestep = example.state
            predictions.append(noisy - timestep / 1000 * velocity)
        return predictions

    def _block_losses(
        self, examples: Sequence[Example], block: Prediction, past: KVCache | None, gradients: Sequence[Tensor]
    ) -> Tensor:
        """Repeat the student's call for one block with gradients, and return that block's loss for each sample."""
        with autocast(self.settings, self.world.device):
            velocities = self.denoiser(block.inputs, past and past.before(block.first))
        losses = []
        for example, velocity, gradient in zip(examples, velocities, gradients, strict=True):
            generated = velocity[:, example.given_frames :]
            # `change` is zero in value, but has the gradient of the clean prediction, x - sigma * velocity.
            change = -block.sigma * (generated - generated.detach())
            block_gradient = gradient[:, block.first : block.first + generated.shape[1]]
            losses.append((change + block_gradient).square().sum() / (2 * gradient.numel()))
        return torch.stack(losses)


def _join_blocks(blocks: Sequence[Prediction]) -> list[Tensor]:
    return [torch.cat(frames, dim=1) for frames in zip(*(block.clean for block in blocks), strict=True)]
