"""The kept states of the teacher's ODE from seeded noise to a clean sample, [1, S, C, t, h, w]."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastvideo_core.errors import RequestError
from fastvideo_core.preprocess.parts.part import NEGATIVE_TEXT, Part, PartInput
from fastvideo_core.sampling.schedule import Student

if TYPE_CHECKING:
    from torch import Tensor

    from fastvideo_core.inputs.samples.sample import Sample
    from fastvideo_core.preprocess.parts.loaded_models import LoadedModels
    from fastvideo_core.preprocess.parts.recipe import Recipe


class _Rollout(Part):
    name, needs, encoder, cost = "rollout", ("text", NEGATIVE_TEXT, "condition", "clip"), "rollout", 6
    columns = ("trajectory_latents",)

    def shared_key(self, recipe: Recipe) -> list[Any]:
        schedule, model = recipe.schedule, recipe.model
        if Student.of(model):
            raise RequestError(
                f"{model.name} is a few-step model, so it has no ODE to roll out. Give the model that it was "
                "distilled from as --model-path."
            )
        of_the_model = model.family.boundary(model), recipe.geometry.patch
        return [schedule.sigmas, schedule.kept, schedule.solver, *_scales(recipe).values(), *of_the_model]

    def sample_key(self, recipe: Recipe, sample: Sample, keys: Mapping[str, str]) -> list[Any]:
        conditions = [keys.get(name) for name in ("text", "condition", "clip")]
        negative = recipe.negative_prompt and recipe.text_in_key(recipe.negative_prompt)
        return [conditions, negative, (recipe.noise_seed(sample), recipe.latent_shape(sample))]

    def elements(self, recipe: Recipe, sample: Sample) -> int:
        return math.prod(recipe.latent_shape(sample)) * len(recipe.schedule.kept)

    def recorded(self, recipe: Recipe) -> dict[str, Any]:
        settings, names = recipe.settings, {"solver", "negative_prompt", "student_timesteps", "keep_states"}
        shift = settings.flow_shift or recipe.defaults.sampling_shift
        settled = {"flow_shift": shift, "num_inference_steps": settings.rollout_steps}
        return settings.model_dump(mode="json", include=names) | _scales(recipe) | settled

    def other_columns(self, recipe: Recipe) -> dict[str, Any]:
        return {"trajectory_timesteps": recipe.schedule.timesteps}  # always float32: bfloat16 would round 937.5 to 936

    def compute(self, batch: Sequence[PartInput], models: LoadedModels) -> Iterable[Tensor]:
        from fastvideo_core.models.denoiser import Conditions
        from fastvideo_core.preprocess.parts.loaded_models import seeded_noise

        for each in batch:
            recipe, conditions = each.recipe, Conditions(*(each[need] for need in self.needs))
            noise = seeded_noise(recipe.latent_shape(each.sample), recipe.noise_seed(each.sample))
            yield models.teacher.roll_out(noise, conditions, recipe.schedule, recipe.guidance)[None]


def _scales(recipe: Recipe) -> dict[str, float]:
    """Give the second scale only where it differs, so that one scale has the same key however it is given."""
    first, second = recipe.guidance.scale, recipe.guidance.low_noise_scale
    return {"guidance_scale": first} | ({} if second == first else {"guidance_scale_2": second})


PART = _Rollout()
