"""Chooses the parts of a dataset's rows from the task and the samples, and refuses those that cannot work."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from fastvideo_core.dataset.schemas import LOSS_MASK, SCHEMAS, Schema
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.screening import ScreeningResult
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.models.conditions import FIRST_FRAME_LATENTS
from fastvideo_core.models.control import CONTROL_LATENT
from fastvideo_core.models.geometry import AUDIO_LATENT, AUDIO_TEXT
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.parts.recipe import PARTS, SAMPLE_NEEDS, Part, Recipe
from fastvideo_core.preprocess.settings import DatasetSettings, RecipeSettings


def check_preprocess_task(task: str, model: Model) -> None:
    """Refuse a task for which the model's family makes no rows."""
    if task == "ode_trajectory":
        model.family.require("rollouts", "Use --preprocess-task t2v.")
    involves_flf2v = "flf2v" in (task, model.geometry.task)
    if involves_flf2v and task not in (*model.geometry.tasks, "t2v", "text_only"):
        raise RequestError(f"{model.name} makes no {task} rows. Use --preprocess-task {model.geometry.task}.")
    if task == "i2v":
        model.family.require("first frames", "Use --preprocess-task t2v.")


def make_recipe(settings: DatasetSettings, model: Model, framing: Framing, screened: ScreeningResult) -> Recipe:
    """Return the recipe of --preprocess-task, without weight hashes. Refuse what does not suit the model."""
    task = settings.preprocess_task
    schema = SCHEMAS["ode_trajectory_text_only" if task == "ode_trajectory" and not screened.has_clips else task]
    names = ["text"]
    if task == "ode_trajectory":
        if screened.has_clips:
            names += model.family.parts(model, model.geometry.task)
        elif model.geometry.conditions.required:
            raise RequestError(f"{model.name} needs a first frame. Give videos as --input, or use a T2V teacher.")
        names.append("rollout")
    elif task != "text_only":
        names += model.family.parts(model, task)
        stored = {column for name in names for column in PARTS.load(name).columns}
        if stored.isdisjoint(FIRST_FRAME_LATENTS.columns):  # training cuts any first frame from the row's latents
            schema = SCHEMAS["t2v"]
    if any(sample.has_sound for sample in screened.samples):
        names += [AUDIO_TEXT, AUDIO_LATENT]
    if any(sample.mask for sample in screened.samples):
        names.append(LOSS_MASK)
    if screened.control:
        names.append(CONTROL_LATENT)
    for name in dict.fromkeys(settings.extra_parts):
        if name not in names:
            _check_extra_part(PARTS.load(name), name, names, schema, has_clips=screened.has_clips)
            names.append(name)
    settings.guidance(model.defaults, len(model.transformers))  # raises if the guidance scales do not suit the model
    is_original = settings.encode_like != "fastvideo"
    recipe_settings = RecipeSettings.extract_from(settings)
    recipe = Recipe(
        recipe_settings, model, framing, schema, {}, model.defaults, weights={}, uses_original_preprocessing=is_original
    )
    recipe = replace(recipe, control=screened.control, requested_task=task)
    recipe = recipe.with_negative_prompt(settings.negative_prompt_for(model))
    return recipe.with_parts(schema.extended(kept=screened.kept_columns), list(map(PARTS.load, names)))


def validation_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe of the rows in validation_parquet_dataset/."""
    if not recipe.has("condition"):
        return recipe.with_parts(SCHEMAS["t2v_validation"], [PARTS.load("text")])
    names = [*filter(recipe.has, ("text", "clip")), "image"]
    return recipe.with_parts(SCHEMAS["i2v_validation"], list(map(PARTS.load, names)))


def _check_extra_part(part: Part, name: str, earlier: Sequence[str], schema: Schema, *, has_clips: bool) -> None:
    """Refuse a part of --extra-parts whose name or `needs` cannot work. `earlier` names the parts before it."""
    if part in PARTS.builtin:
        raise RequestError(f"--preprocess-task decides whether rows have the part '{name}'. Take it off --extra-parts.")
    if getattr(part, "name", None) != name or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise RequestError(
            f"The part '{name}' must have its entry point's name as its `name`, in lower-case letters, digits and _."
        )
    if name in SAMPLE_NEEDS | schema.names | {"latents_normalized", "text_attention_mask", "vae"}:
        raise RequestError(f"The name of the part '{name}' is taken in {schema.name} rows. Give it another.")
    needs = getattr(part, "needs", None)
    if not isinstance(needs, tuple) or not needs or not {*needs} <= {*SAMPLE_NEEDS, *earlier}:
        raise RequestError(
            f"The part '{name}' needs {needs!r}, and must have a tuple of some of these: "
            f"{', '.join([*sorted(SAMPLE_NEEDS), *earlier])}. In --extra-parts, put a part after those that it needs."
        )
    if part.needs_pixels and not has_clips:
        raise RequestError(f"The part '{name}' needs frames, and {schema.name} rows have none. Leave it out.")
    if part.needs_pixels and not SAMPLE_NEEDS.issuperset(needs):
        raise RequestError(f"The part '{name}' needs both frames and other parts. Split it into two parts.")
