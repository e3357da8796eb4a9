"""The solver and the noise levels of the videos that are sampled during training."""

import json
import re
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.training.run_folder import VALIDATION, RunFolder
from fastvideo_core.training.settings import TrainSettings

_FLAGS = {"validation_flow_shift", "validation_solver", "validation_sigmas"}


def sampling_settings(settings: TrainSettings, *, is_student: bool) -> dict[str, Any]:
    """Return them under the names that `fvflow validate` has, or refuse those that cannot take effect."""
    given = {name.removeprefix("validation_"): value for name, value in settings.model_dump(include=_FLAGS).items()}
    solver, sigmas = given.get("solver"), given.get("sigmas")
    if is_student and solver:
        raise RequestError("A few-step student has no solver. Leave out --validation-solver.")
    if sigmas and settings.validation_sampling_steps:
        raise RequestError("--validation-sigmas has one level for each step. Leave out --validation-sampling-steps.")
    if sigmas and given.get("flow_shift"):
        raise RequestError("--validation-sigmas are used as they are. Leave out --validation-flow-shift.")
    if sigmas and solver == "scheduler":
        raise RequestError("--validation-solver scheduler has noise levels of its own. Leave out --validation-sigmas.")
    if not (is_student or solver or sigmas) and steps_of_earlier_release(settings):
        given["solver"] = "scheduler"
    return given


def steps_of_earlier_release(settings: TrainSettings) -> dict[str, int]:
    """Return each caption's steps, if the run's first videos are from a release that named no solver.

    Such a run goes on with the model's scheduler file and those steps, so that its scores stay comparable.
    """
    storage = RunFolder(settings.output_dir).storage
    matches = (re.fullmatch(r"step_(\d+)\.json", name) for name in storage.children(VALIDATION))
    first = min((int(match[1]) for match in matches if match), default=None)
    if first is None:
        return {}
    scores = json.loads(storage.read(f"{VALIDATION}/step_{first}.json"))
    if "solver" in scores:
        return {}
    return {video["caption"]: video["inference_steps"] for video in scores["videos"]}
