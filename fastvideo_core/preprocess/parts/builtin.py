"""The built-in parts (tensors of a row). The driver imports this module, so torch is imported only to compute.

A part's `cost` is only a rank: the higher, the more expensive to compute. As the name of an encoder or a part, "clip"
is the CLIP image encoder, while `sample.clip` is a video clip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastvideo_core.dataset import schemas
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.keys import seed_of
from fastvideo_core.models import conditions
from fastvideo_core.models.control import CONTROL_LATENT as CONTROL_COLUMN
from fastvideo_core.preprocess.parts.audio import AudioLatent, AudioText
from fastvideo_core.preprocess.parts.recipe import (
    CONTROL_FRAMES,
    MASK_FRAMES,
    NEGATIVE_TEXT,
    Part,
    PartInput,
    PartModels,
    Recipe,
)
from fastvideo_core.sampling.schedule import Schedule, Student

if TYPE_CHECKING:
    from torch import Tensor

_AUTOMATIC = "auto"  # stands for the solver in keys and stored recipes, if the flags leave it to be chosen


class _Text(Part):
    """A caption's embedding, [L, D], without padding."""

    name = "text"
    needs = ("caption",)
    encoder = "text"
    cost = 3
    columns = ("text_embedding",)

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        return [recipe.text_in_key(sample.caption)]  # the caption, marked if text clean-up changes it

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        geometry = recipe.geometry
        # An estimate that needs no tokenizer: three bytes to a token, and two tokens to spare.
        tokens = geometry.text_length if geometry.fills_text else len(sample.caption.encode()) // 3 + 2
        return min(geometry.text_length, tokens) * geometry.text_dim

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        return models.text_encoder.encode([item.recipe.cleaned(item["caption"]) for item in batch])


class _Latent(Part):
    """A clip's latents, [C, t, h, w]: the mean of the VAE's posterior, or a seeded sample from it."""

    name = "latent"
    needs = ("frames",)
    encoder = "vae"
    cost = 5
    columns = ("vae_latent",)

    def shared_key(self, recipe: Recipe) -> list[Any]:
        return [recipe.normalizes, recipe.settings.latent_sampling]

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        return [sample.key_of("frames"), _posterior_seed(recipe, sample)]

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        return math.prod(recipe.latent_shape(sample))

    def recorded(self, recipe: Recipe) -> dict[str, Any]:
        return {
            "latents_normalized": recipe.normalizes,
            "latent_sampling": recipe.settings.latent_sampling,
            "vae_convolutions": "auto",  # each parquet file records the convolutions that its worker chose
        }

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        from fastvideo_core.models.encoders import normalize

        means, deviations = models.vae.encode(_stack(batch, "frames"))
        for item, latents, deviation in zip(batch, means, deviations, strict=True):
            recipe = item.recipe
            seed = _posterior_seed(recipe, item.sample)
            if seed is not None:
                latents = latents + deviation * seeded_noise(latents.shape, seed)
            yield normalize(latents, recipe.geometry) if recipe.normalizes else latents


def _posterior_seed(recipe: Recipe, sample: InputSample) -> int | None:
    """Return the seed for sampling the VAE's posterior, or None if its mean is stored."""
    is_sampled = recipe.settings.latent_sampling == "sample"
    return seed_of(recipe.settings.seed, sample.key_of("frames"), "posterior") if is_sampled else None


class _ConditionPart(Part):
    """A stored condition: latents [C, t, h, w], or image features [tokens, D] for each of its sources."""

    def __init__(self, condition: conditions.Condition) -> None:
        assert condition.part
        self._condition = condition
        self.name = condition.part
        self.needs = ("first_frame",) if condition.sources == (conditions.FIRST_FRAME,) else ("frames",)
        self.encoder = "clip" if condition.role == "features" else "vae"
        self.cost = 2 if condition.role == "features" else 4

    @property
    def columns(self) -> tuple[str, ...]:
        return self._condition.columns

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        key = super().sample_key(recipe, sample, keys)
        if self.encoder == "vae" and "frames" not in self.needs:  # latents have the length of the whole clip
            key.append(recipe.size_of(sample).frames)
        return key

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        if self.encoder == "clip":
            return recipe.geometry.image_tokens * recipe.geometry.image_dim
        return math.prod(recipe.latent_shape(sample))

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        import torch

        from fastvideo_core.models.encoders import encode_images

        if "frames" in self.needs:
            indices = [source.frame for source in self._condition.sources]
            pictures = torch.stack([item["frames"][indices] for item in batch])
        else:
            pictures = _stack(batch, "first_frame")[:, None]
        recipe = batch[0].recipe
        frames = recipe.size_of(batch[0].sample).frames
        return encode_images(self._condition, pictures, frames, models, recipe.geometry)


class _Keyframes(Part):
    """The last frame of each latent frame but the first, encoded as a picture and normalised: [C, t - 1, h, w]."""

    name = "keyframes"
    needs = ("frames",)
    encoder = "vae"
    cost = 4
    columns = conditions.KEYFRAMES.columns

    def applies_to(self, sample: InputSample) -> bool:
        return sample.clip is not None and sample.clip.window.frames > 1

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        channels, frames, rows, columns = recipe.latent_shape(sample)
        return channels * (frames - 1) * rows * columns

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        from fastvideo_core.models.encoders import encode_images

        for item in batch:
            geometry = item.recipe.geometry
            pictures = item["frames"][geometry.temporal :: geometry.temporal]
            yield encode_images(conditions.KEYFRAMES, pictures[None], len(item["frames"]), models, geometry)[0]


class _Image(Part):
    """The first frame's pixels, [1, 3, H, W] from -1 to 1. Validation rows of I2V hold them."""

    name = "image"
    needs = ("first_frame",)
    cost = 1
    columns = ("pil_image",)

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        return 3 * sample.clip.window.height * sample.clip.window.width if sample.clip else 0

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        from fastvideo_core.media.pixels import to_signed

        return to_signed(_stack(batch, "first_frame")[:, None])


class _LossMask(Part):
    """The weight of each latent in the loss: [t, h, w], or [1, h, w] if the mask is a picture."""

    name = schemas.LOSS_MASK
    needs = (MASK_FRAMES,)

    def applies_to(self, sample: InputSample) -> bool:
        return sample.mask is not None

    def shared_key(self, recipe: Recipe) -> list[Any]:
        return [recipe.geometry.spatial, recipe.geometry.temporal]

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        assert sample.mask
        return [sample.mask.pixels_key, sample.mask.min_value]

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        return math.prod(recipe.latent_shape(sample)[1:]) if sample.mask else 0

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        from fastvideo_core.media.pixels import mask_weights

        for item in batch:
            assert item.sample.mask
            geometry = item.recipe.geometry
            min_value = item.sample.mask.min_value
            yield min_value + (1 - min_value) * mask_weights(item[MASK_FRAMES], geometry.spatial, geometry.temporal)


class _ControlLatent(Part):
    """The normalised latents of a sample's control, from the file that its row names, or else from its own frames."""

    name = CONTROL_COLUMN
    needs = ("frames", CONTROL_FRAMES)
    encoder = "vae"
    cost = 4

    def needs_of(self, sample: InputSample) -> tuple[str, ...]:
        return (CONTROL_FRAMES,) if sample.control else ("frames",)

    def shared_key(self, recipe: Recipe) -> list[Any]:
        assert recipe.control
        return recipe.control.key

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        return [sample.control.pixels_key if sample.control else sample.key_of("frames")]

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        assert recipe.control
        return math.prod(recipe.latent_shape(sample)) // recipe.control.downscale**2

    def recorded(self, recipe: Recipe) -> dict[str, Any]:
        assert recipe.control
        return {"control": recipe.control.model_dump()}

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        from fastvideo_core.models.encoders import encode_clean

        for item in batch:  # one by one, since pictures and videos may be among the controls
            recipe = item.recipe
            assert recipe.control
            (source,) = self.needs_of(item.sample)
            frames = item[source]
            yield encode_clean(recipe.control.pixels(frames)[None], models.vae, recipe.geometry)[0]


class _Rollout(Part):
    """The kept states of the teacher's ODE from seeded noise to a clean sample, [1, S, C, t, h, w]."""

    name = "rollout"
    needs = ("text", NEGATIVE_TEXT, "condition", "clip")
    encoder = "rollout"
    cost = 6
    columns = ("trajectory_latents",)

    def shared_key(self, recipe: Recipe) -> list[Any]:
        settings = recipe.settings
        # An automatic solver's key names the error that a row stays within, and not the solver that was chosen. So the
        # rows are planned before any measuring, and no later measurement makes them out of date.
        schedule = recipe.schedule_for(settings.solver_steps)
        solver = _AUTOMATIC if settings.has_automatic_solver else schedule.solver
        model = recipe.model
        if Student.of(model):
            raise RequestError(
                f"{model.name} is a few-step model, so it has no ODE to roll out. Give the model that it was "
                "distilled from as --model-path."
            )
        model_values = model.family.boundary(model), recipe.geometry.patch
        return [schedule.sigmas, schedule.kept, solver, *_guidance_scales(recipe).values(), *model_values]

    def sample_key(self, recipe: Recipe, sample: InputSample, keys: Mapping[str, str]) -> list[Any]:
        condition_keys = [keys.get(name) for name in ("text", "condition", "clip")]
        negative = recipe.negative_prompt and recipe.text_in_key(recipe.negative_prompt)
        return [condition_keys, negative, (recipe.noise_seed(sample), recipe.latent_shape(sample))]

    def elements(self, recipe: Recipe, sample: InputSample) -> int:
        return math.prod(recipe.latent_shape(sample)) * len(recipe.schedule.kept)

    def recorded(self, recipe: Recipe) -> dict[str, Any]:
        settings = recipe.settings
        names = {"negative_prompt", "student_timesteps", "keep_states"}
        solver, steps = settings.solver_steps
        resolved: dict[str, Any] = {"flow_shift": settings.flow_shift or recipe.defaults.sampling_shift}
        if settings.has_automatic_solver:
            resolved |= {"solver": _AUTOMATIC, "num_inference_steps": None}
        else:
            resolved |= {"solver": solver, "num_inference_steps": steps}
        if recipe.solver_choice:
            resolved["solver_choice"] = recipe.solver_choice.model_dump()
        return settings.model_dump(mode="json", include=names) | _guidance_scales(recipe) | resolved

    def other_columns(self, recipe: Recipe) -> dict[str, Any]:
        return {"trajectory_timesteps": recipe.schedule.timesteps}  # always float32: bfloat16 would round 937.5 to 936

    def compute(self, batch: Sequence[PartInput], models: PartModels) -> Iterable[Tensor]:
        return [roll_out(item, models, item.recipe.schedule)[None] for item in batch]


def roll_out(item: PartInput, models: PartModels, schedule: Schedule) -> Tensor:
    """Return the kept states [S, C, t, h, w] of one sample, from its own noise."""
    from fastvideo_core.models.denoiser import Conditions

    recipe = item.recipe
    required = recipe.geometry.conditions.required
    tensors = {condition: item[condition.part] for condition in required if condition.part}
    given = Conditions(item["text"], item[NEGATIVE_TEXT], tensors)
    noise = seeded_noise(recipe.latent_shape(item.sample), recipe.noise_seed(item.sample))
    return models.teacher.roll_out(noise, given, schedule, recipe.guidance)


def _guidance_scales(recipe: Recipe) -> dict[str, float]:
    """Return the guidance scales. A second scale that equals the first is left out, to hash as if it were unset."""
    first = recipe.guidance.scale
    second = recipe.guidance.low_noise_scale
    return {"guidance_scale": first} | ({} if second == first else {"guidance_scale_2": second})


def _stack(batch: Sequence[PartInput], need: str) -> Tensor:
    import torch

    return torch.stack([item[need] for item in batch])


def seeded_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Draw on the CPU, whose generator gives the same numbers whatever GPU the model is on."""
    import torch

    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))


TEXT = _Text()
LATENT = _Latent()
KEYFRAMES = _Keyframes()
AUDIO_TEXT_EMBEDDING = AudioText()
AUDIO_LATENT = AudioLatent()
IMAGE = _Image()
LOSS_MASK = _LossMask()
CONTROL_LATENT = _ControlLatent()
ROLLOUT = _Rollout()
CONDITION = _ConditionPart(conditions.FIRST_FRAME_LATENTS)
CLIP = _ConditionPart(conditions.FIRST_FRAME_FEATURES)
ENDS_CONDITION = _ConditionPart(conditions.END_FRAMES_LATENTS)
ENDS_CLIP = _ConditionPart(conditions.END_FRAMES_FEATURES)
