"""`fvflow calibrate`: times the encoders on a few samples, and measures each rollout solver's error and cost."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import get_args

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.models.devices import default_device
from fastvideo_core.models.families import open_model
from fastvideo_core.preflight.calibration_file import Calibration, timing_factors
from fastvideo_core.preflight.settings import CalibrationSettings
from fastvideo_core.preprocess.parts.builtin import ROLLOUT
from fastvideo_core.preprocess.parts.recipe import NEGATIVE_TEXT, SAMPLE_NEEDS, Part, PartInput, Recipe
from fastvideo_core.preprocess.screened_input import check_usable, list_input, resolve_request, screen_input
from fastvideo_core.preprocess.worker.clips import ClipReader, DecodedSample
from fastvideo_core.preprocess.worker.missing_parts import LoadedModels, compute_part, part_input
from fastvideo_core.preprocess.worker.solver_trials import SolverTrials
from fastvideo_core.sampling.settings import Solver, SolverSteps
from fastvideo_core.sampling.solver_choice import (
    CANDIDATES,
    MEASURED_SAMPLES,
    REFERENCE_STEPS,
    SolverChoice,
    SolverTrial,
)


def calibrate(settings: CalibrationSettings, tick: Callable[[int], None] = lambda total: None) -> Calibration:
    """Measure on the input's first samples. `tick` is called after each rollout, with the most that there can be."""
    if settings.output_file:
        _check_replaceable(settings.output_file)
    recipe, samples = _recipe_and_samples(settings)
    timer = _TimedParts(recipe)
    inputs = []
    for decoded in samples:
        timer.encode(decoded)
        if recipe.has("rollout"):
            inputs.append(timer.input_of(ROLLOUT, decoded))
    seconds = {name: total / len(samples) for name, total in timer.seconds.items()}
    trials: list[SolverTrial] = []
    choice = None
    if inputs:
        trials, choice = _try_solvers(settings, inputs, timer.models, tick)
        seconds["rollout"] = sum(trial.seconds for trial in trials) / sum(trial.model_calls for trial in trials)
    is_automatic = settings.has_automatic_solver and not settings.step_counts and len(inputs) >= MEASURED_SAMPLES
    if choice and is_automatic:  # this was the search that preprocess makes, so it need not make it again
        choice.remember(settings.cache)
    result = Calibration(
        device=torch.cuda.get_device_name() if recipe.on_cuda else f"CPU, {torch.get_num_threads()} threads",
        measured_on=timing_factors(recipe),
        samples=len(samples),
        seconds=seconds,
        trials=trials,
        recommended=choice.chosen if choice else None,
        is_automatic=is_automatic,
    )
    if settings.output_file:
        folder = Storage(parent(settings.output_file))
        folder.write(name_of(settings.output_file), result.model_dump_json(indent=2).encode())
    return result


def _try_solvers(
    settings: CalibrationSettings, inputs: Sequence[PartInput], models: LoadedModels, tick: Callable[[int], None]
) -> tuple[list[SolverTrial], SolverChoice]:
    candidates = _candidates(settings)
    most_rollouts = len(inputs) * (len({*candidates, settings.solver_steps}) + 1)  # one more is the reference
    trials = SolverTrials(inputs, models, _reference_steps(settings, candidates), lambda: tick(most_rollouts))
    if settings.step_counts:  # the user wants to see them all, and not only those up to the first that passes
        for candidate in candidates:
            trials.measure_if_usable(candidate)
    choice = trials.choose(candidates)
    return [trial for _, trial in sorted(trials.measured.items())], choice


def _recipe_and_samples(settings: CalibrationSettings) -> tuple[Recipe, list[DecodedSample]]:
    # Errors are measured at the student's states, which are the only ones that all solvers pass through.
    at_student_states = settings.model_copy(update={"keep_states": "student"})
    request = resolve_request(at_student_states, open_model(settings.model_path, settings.cache))
    screened_input = screen_input(list_input(request))
    check_usable(screened_input)
    recipe = replace(screened_input.recipe, on_cuda=default_device().type == "cuda")
    if recipe.has("rollout"):
        recipe = recipe.with_weight_hashes()  # they are in the key of the solver's choice
    return recipe, _decode_first_samples(screened_input.screened.samples, settings)


def _candidates(settings: CalibrationSettings) -> list[SolverSteps]:
    if not settings.step_counts:
        return [candidate for candidate in CANDIDATES if candidate.steps < settings.solver_steps.steps]
    return [SolverSteps(solver, steps) for solver in get_args(Solver) for steps in settings.step_counts]


def _reference_steps(settings: CalibrationSettings, candidates: Sequence[SolverSteps]) -> int:
    """Return steps enough for the reference to be much more exact than any trial. It is of higher order than Euler."""
    trials = [settings.solver_steps, *candidates]
    minimum = max(steps if solver == "euler" else 2 * steps for solver, steps in trials)
    if settings.reference_steps and settings.reference_steps < minimum:
        raise RequestError(f"The reference must be more exact than any trial. Give --reference-steps {minimum}.")
    return settings.reference_steps or max(minimum, REFERENCE_STEPS)


def _decode_first_samples(samples: Sequence[InputSample], settings: CalibrationSettings) -> list[DecodedSample]:
    if not samples[0].clip:
        return [DecodedSample(sample) for sample in samples[: settings.max_samples]]
    with closing(ClipReader(settings.cache, settings.decode_timeout, settings.dataloader_num_workers)) as clips:
        decodable = (clip for clip in clips.read(samples) if clip.frames is not None)
        found = list(islice(decodable, settings.max_samples))
    if not found:
        raise RequestError("None of the input's clips can be decoded. See `fvflow plan`.")
    return found


class _TimedParts:
    """Computes each sample's tensors (its parts, such as the latents), and adds up each encoder's time."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.models = LoadedModels(recipe)
        self.seconds = defaultdict[str, float](float)
        self._tensors: dict[str, Tensor] = {}  # of the latest sample

    def encode(self, decoded: DecodedSample) -> None:
        """Compute and time every part but the rollout, if the part's inputs are available."""
        recipe = self._recipe
        for part in recipe.parts:
            if part.name == "rollout":
                if recipe.negative_prompt is not None:
                    negative = recipe.cleaned(recipe.negative_prompt)
                    self._tensors[NEGATIVE_TEXT] = self.models.text_encoder.encode([negative])[0]
            elif {*part.needs} <= SAMPLE_NEEDS | self._tensors.keys():
                if part.name not in self._tensors:  # the first call loads the model, and does not count
                    self._compute(part, decoded)
                self._tensors[part.name], took = self._compute(part, decoded)
                self.seconds[part.counted_as] += took

    def input_of(self, part: Part, decoded: DecodedSample) -> PartInput:
        """Collect what a part needs, of the sample that was encoded last."""
        return part_input(part, self._recipe, decoded.sample, decoded.frames, self._tensors.get)

    def _compute(self, part: Part, decoded: DecodedSample) -> tuple[Tensor, float]:
        """Return a part's tensor and the seconds it took. The tensor is on the CPU, so the GPU has finished."""
        started = time.perf_counter()
        return compute_part(part, [self.input_of(part, decoded)], self.models)[0], time.perf_counter() - started


def _check_replaceable(location: str) -> None:
    """Refuse to overwrite anything but an empty file or an earlier calibration."""
    file = stat(location)
    try:
        if file and file.size:
            Calibration.read(location)
    except RequestError:
        raise RequestError(f"{location} exists, and is no calibration. Give --output-file another name.") from None
