"""Runs a few samples through the workers' own code on this machine, with a stopwatch."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from fastvideo_core.calibration.result import Calibration, Trial, conditions_of, model_calls
from fastvideo_core.calibration.settings import CalibrationSettings
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.model import open_model
from fastvideo_core.models.modules import default_device
from fastvideo_core.parts.loaded_models import LoadedModels
from fastvideo_core.parts.part import ENCODER, PIXEL_PARTS, Part
from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.preprocess.guards import check_usable
from fastvideo_core.preprocess.survey import Survey, check_settings
from fastvideo_core.preprocess.worker.clips import ClipReader, Decoded
from fastvideo_core.rollout.schedule import Schedule
from fastvideo_core.rollout.settings import RolloutSettings, Solver
from fastvideo_core.rollout.teacher import Conditions
from fastvideo_core.sources.detect import read_entries

Result = TypeVar("Result")


def calibrate(settings: CalibrationSettings, tick: Callable[[int], None] = lambda total: None) -> Calibration:
    model, device = open_model(settings.model_path, settings.cache), default_device()
    check_settings(settings, model)
    survey = Survey(settings, model, read_entries(settings, settings.cache))
    check_usable(survey.screening, survey.summary)
    recipe = replace(survey.recipe, on_cuda=device.type == "cuda")
    schedules = dict(_schedules(settings, recipe)) if Part.ROLLOUT in recipe.parts else {}
    samples, bench = _first_samples(survey, settings), _Bench(recipe)

    errors, seconds = (
        defaultdict[tuple[Solver, int], list[float]](list),
        defaultdict[tuple[Solver, int], list[float]](list),
    )
    for decoded in samples:
        conditions = bench.encode(decoded)
        if not schedules:
            continue
        fine = _schedule(recipe, "multistep", settings.reference_steps)
        reference = bench.models.rollout(decoded.sample, conditions, fine)[0, -1]
        if not torch.isfinite(reference).all():
            raise WorkError("The teacher gave NaN or infinity. Try a higher --transformer-precision.")
        for key, schedule in schedules.items():
            states, took = _timed(bench.models.rollout, decoded.sample, conditions, schedule)
            errors[key].append(float((states[0, -1] - reference).norm() / reference.norm()))
            seconds[key].append(took)
            tick(len(samples) * len(schedules))

    trials = [
        Trial(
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
        Storage(parent(settings.output_file)).write(
            name_of(settings.output_file), result.model_dump_json(indent=2).encode()
        )
    return result


def _recommended(trials: list[Trial], settings: RolloutSettings) -> Trial | None:
    """The cheapest that is as exact as what preprocess would do with these flags, on average and at worst."""
    for asked in (each for each in trials if (each.solver, each.steps) == (settings.solver, settings.rollout_steps)):
        good = (each for each in trials if each.error <= asked.error and each.worst_error <= asked.worst_error)
        return min(good, key=lambda each: (each.model_calls, each.error))
    return None


def _schedules(settings: CalibrationSettings, recipe: Recipe) -> Iterator[tuple[tuple[Solver, int], Schedule]]:
    solvers: tuple[Solver, ...] = ("euler", "multistep")
    wanted = {(solver, steps) for solver in solvers for steps in settings.step_counts}
    wanted.add((settings.solver, settings.rollout_steps))
    if settings.reference_steps < 2 * (most := max(steps for _, steps in wanted)):
        raise RequestError(f"The reference must be much finer than what it judges. Give --reference-steps {2 * most}.")
    for solver, steps in sorted(wanted):
        with suppress(RequestError):  # Euler's grid may miss the student's timesteps
            yield (solver, steps), _schedule(recipe, solver, steps)


def _schedule(recipe: Recipe, solver: Solver, steps: int) -> Schedule:
    changed = {"solver": solver, "num_inference_steps": steps, "keep_states": "student"}
    return replace(recipe, settings=recipe.settings.model_copy(update=changed)).schedule


def _first_samples(survey: Survey, settings: CalibrationSettings) -> list[Decoded]:
    samples = survey.screening.samples
    if not samples[0].clip:
        return [Decoded(sample) for sample in samples[: settings.max_samples]]
    with closing(ClipReader(settings)) as clips:
        found = list(islice((each for each in clips.read(samples) if each.frames is not None), settings.max_samples))
    if not found:
        raise RequestError("None of the input's clips can be decoded. See `fvflow plan`.")
    return found


class _Bench:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.models = recipe, LoadedModels(recipe)
        self.seconds = defaultdict[str, float](float)
        self._loaded: set[Part] = set()

    def encode(self, decoded: Decoded) -> Conditions:
        recipe, sample = self._recipe, decoded.sample
        parts = {Part.TEXT: self._make(Part.TEXT, lambda: self.models.texts([sample.caption])[0])}
        for part in set(recipe.parts).intersection(PIXEL_PARTS):
            assert decoded.frames is not None
            frames = decoded.frames[None]
            parts[part] = self._make(part, lambda: next(iter(self.models.from_pixels(part, [sample], frames))))  # noqa: B023
        negative = None if recipe.negative_prompt is None else self.models.texts([recipe.negative_prompt])[0]
        return Conditions(parts[Part.TEXT], negative, parts.get(Part.CONDITION), parts.get(Part.CLIP))

    def _make(self, part: Part, make: Callable[[], Tensor]) -> Tensor:
        if part not in self._loaded:  # the first call loads the model, and does not count
            self._loaded.add(part)
            make()
        tensor, took = _timed(make)
        self.seconds[ENCODER[part]] += took
        return tensor


def _timed(function: Callable[..., Result], *given: object) -> tuple[Result, float]:
    """Results are on the CPU, so a GPU has finished when the call returns."""
    started = time.perf_counter()
    return function(*given), time.perf_counter() - started
