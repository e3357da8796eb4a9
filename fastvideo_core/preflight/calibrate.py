"""Runs a few samples through the workers' own code on this machine, with a stopwatch."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.sample import Sample
from fastvideo_core.models.devices import default_device
from fastvideo_core.models.families import open_model
from fastvideo_core.preflight.calibration_file import Calibration, SolverTrial, conditions_of, model_calls
from fastvideo_core.preflight.settings import CalibrationSettings
from fastvideo_core.preprocess.parts.recipe import NEGATIVE_TEXT, PARTS, SAMPLE_NEEDS, Part, Recipe
from fastvideo_core.preprocess.screened_input import check_usable, list_input, resolve_request, screen_input
from fastvideo_core.preprocess.worker.clips import ClipReader, DecodedSample
from fastvideo_core.preprocess.worker.missing_parts import LoadedModels, compute_part, part_input
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.settings import RolloutSettings, Solver

Result = TypeVar("Result")


def calibrate(settings: CalibrationSettings, tick: Callable[[int], None] = lambda total: None) -> Calibration:
    """Measure on the input's first samples. `tick` is given the number of rollouts, after each."""
    if settings.output_file:
        _check_replaceable(settings.output_file)
    request = resolve_request(settings, open_model(settings.model_path, settings.cache))
    input = screen_input(list_input(request))
    check_usable(input)
    recipe = replace(input.recipe, on_cuda=default_device().type == "cuda")
    trial_recipes = dict(_trial_recipes(settings, recipe)) if recipe.has("rollout") else {}
    samples = _first_samples(input.screened.samples, settings)
    bench = _TimedParts(recipe)
    rollout = PARTS.load("rollout")

    errors = defaultdict[tuple[Solver, int], list[float]](list)
    seconds = defaultdict[tuple[Solver, int], list[float]](list)
    for decoded in samples:
        bench.encode(decoded)
        if not trial_recipes:
            continue
        reference = bench.compute(rollout, _solved_by(recipe, "multistep", settings.reference_steps), decoded)[0, -1]
        if not torch.isfinite(reference).all():
            raise WorkError("The teacher gave NaN or infinity. Try a higher --transformer-precision.")
        for key, trial_recipe in trial_recipes.items():
            states, took = _timed(bench.compute, rollout, trial_recipe, decoded)
            errors[key].append(float((states[0, -1] - reference).norm() / reference.norm()))
            seconds[key].append(took)
            tick(len(samples) * len(trial_recipes))

    trials = [
        SolverTrial(
            solver=solver,
            steps=steps,
            model_calls=model_calls(recipe, steps),
            error=fmean(each),
            worst_error=max(each),
            seconds=fmean(seconds[solver, steps]),
        )
        for (solver, steps), each in errors.items()
    ]
    per_sample = {name: total / len(samples) for name, total in bench.seconds.items()}
    if trials:
        per_sample["rollout"] = sum(each.seconds for each in trials) / sum(each.model_calls for each in trials)
    result = Calibration(
        device=torch.cuda.get_device_name() if recipe.on_cuda else f"CPU, {torch.get_num_threads()} threads",
        measured_on=conditions_of(recipe),
        samples=len(samples),
        seconds=per_sample,
        trials=trials,
        recommended=_recommended(trials, settings),
    )
    if settings.output_file:
        folder = Storage(parent(settings.output_file))
        folder.write(name_of(settings.output_file), result.model_dump_json(indent=2).encode())
    return result


def _recommended(trials: list[SolverTrial], settings: RolloutSettings) -> SolverTrial | None:
    """Return the cheapest that is as exact as what preprocess would do with these flags, on average and at worst."""
    for asked in (each for each in trials if (each.solver, each.steps) == (settings.solver, settings.rollout_steps)):
        good = (each for each in trials if each.error <= asked.error and each.worst_error <= asked.worst_error)
        return min(good, key=lambda each: (each.model_calls, each.error))
    return None


def _trial_recipes(settings: CalibrationSettings, recipe: Recipe) -> Iterator[tuple[tuple[Solver, int], Recipe]]:
    solvers: tuple[Solver, ...] = ("euler", "multistep")
    wanted = {(solver, steps) for solver in solvers for steps in settings.step_counts}
    wanted.add((settings.solver, settings.rollout_steps))
    if settings.reference_steps < 2 * (most := max(steps for _, steps in wanted)):
        raise RequestError(f"The reference must be much finer than what it judges. Give --reference-steps {2 * most}.")
    for solver, steps in sorted(wanted):
        with suppress(RequestError):  # Euler's grid may miss the student's timesteps
            yield (solver, steps), _solved_by(recipe, solver, steps)


def _solved_by(recipe: Recipe, solver: Solver, steps: int) -> Recipe:
    changed = {"solver": solver, "num_inference_steps": steps, "keep_states": "student"}
    settings = recipe.settings.model_copy(update=changed)
    Schedule.from_settings(settings, recipe.defaults.sampling_shift)  # refuses steps that do not suit
    return replace(recipe, settings=settings)


def _first_samples(samples: Sequence[Sample], settings: CalibrationSettings) -> list[DecodedSample]:
    if not samples[0].clip:
        return [DecodedSample(sample) for sample in samples[: settings.max_samples]]
    with closing(ClipReader(settings.cache, settings.decode_timeout, settings.dataloader_num_workers)) as clips:
        found = list(islice((each for each in clips.read(samples) if each.frames is not None), settings.max_samples))
    if not found:
        raise RequestError("None of the input's clips can be decoded. See `fvflow plan`.")
    return found


class _TimedParts:
    """Computes the parts of one sample after another, and adds up each encoder's time."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._models = recipe, LoadedModels(recipe)
        self.seconds = defaultdict[str, float](float)
        self._tensors: dict[str, Tensor] = {}  # of the latest sample

    def encode(self, decoded: DecodedSample) -> None:
        """Compute the parts that come before a rollout, or need none."""
        recipe = self._recipe
        for part in recipe.parts:
            if part.name == "rollout":
                if recipe.negative_prompt is not None:
                    negative = recipe.cleaned(recipe.negative_prompt)
                    self._tensors[NEGATIVE_TEXT] = self._models.text_encoder.encode([negative])[0]
            elif {*part.needs} <= SAMPLE_NEEDS | self._tensors.keys():
                if part.name not in self._tensors:  # the first call loads the model, and does not count
                    self.compute(part, recipe, decoded)
                self._tensors[part.name], took = _timed(self.compute, part, recipe, decoded)
                self.seconds[part.counted_as] += took

    def compute(self, part: Part, recipe: Recipe, decoded: DecodedSample) -> Tensor:
        given = part_input(part, recipe, decoded.sample, decoded.frames, self._tensors.get)
        return compute_part(part, [given], self._models)[0]


def _timed(function: Callable[..., Result], *given: object) -> tuple[Result, float]:
    """Results are on the CPU, so a GPU has finished when the call returns."""
    started = time.perf_counter()
    return function(*given), time.perf_counter() - started


def _check_replaceable(location: str) -> None:
    """Only an empty file or an earlier calibration may be written over."""
    file = stat(location)
    if not file or not file.size:
        return
    try:
        Calibration.read(location)
    except RequestError:
        raise RequestError(f"{location} exists, and is no calibration. Give --output-file another name.") from None
