"""Which parts the rows of each --preprocess-task have."""

import re
from collections.abc import Mapping, Sequence

from fastvideo_core.dataset.schemas import SCHEMAS, Schema
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.parts.recipe import PARTS, SAMPLE_NEEDS, Part, Recipe
from fastvideo_core.preprocess.parts.settings import RecipeSettings


def check_task(task: str, model: Model) -> None:
    """Refuse a task for which the model's family makes no rows."""
    if task == "ode_trajectory":
        model.family.require("rollouts", "Use --preprocess-task t2v.")
    if (task == "flf2v") != (model.geometry.task == "flf2v") and task not in ("t2v", "text_only"):
        raise RequestError(f"{model.name} makes no {task} rows. Use --preprocess-task {model.geometry.task}.")
    if task == "i2v":
        model.family.require("first frames", "Use --preprocess-task t2v.")


def make_recipe(
    task: str,
    settings: RecipeSettings,
    model: Model,
    framing: Framing,
    kept: Mapping[str, str] | None = None,
    *,
    has_clips: bool,
) -> Recipe:
    """Return the recipe of the task's rows, not yet `identified`, or refuse what does not suit the model."""
    schema, names = task, ["text"]
    if task == "ode_trajectory":
        if model.geometry.conditions.required and not has_clips:
            raise RequestError(f"{model.name} needs a first frame. Give videos as --input, or use a T2V teacher.")
        schema = task if has_clips else "ode_trajectory_text_only"
        names += [*(model.family.parts(model, model.geometry.task) if has_clips else ()), "rollout"]
    elif task != "text_only":
        names += model.family.parts(model, task)
    for name in dict.fromkeys(settings.extra_parts):
        if name not in names:
            _check_extra(PARTS.load(name), name, names, SCHEMAS[schema], has_clips=has_clips)
            names.append(name)
    defaults = model.defaults
    settings.guidance(defaults, len(model.transformers))
    settings = settings.model_copy(update={"negative_prompt": settings.negative_prompt_for(model)})
    like_makers = settings.encode_like != "fastvideo"
    empty = Recipe(settings, model, framing, SCHEMAS[schema], {}, defaults, {}, like_makers=like_makers)
    return empty.with_parts(SCHEMAS[schema].extended(kept=kept), list(map(PARTS.load, names)))


def validation_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe of the rows in validation_parquet_dataset/."""
    if not recipe.has("condition"):
        return recipe.with_parts(SCHEMAS["t2v_validation"], [PARTS.load("text")])
    names = [*filter(recipe.has, ("text", "clip")), "image"]
    return recipe.with_parts(SCHEMAS["i2v_validation"], list(map(PARTS.load, names)))


def _check_extra(part: Part, name: str, earlier: Sequence[str], schema: Schema, *, has_clips: bool) -> None:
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
