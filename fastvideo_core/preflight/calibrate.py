"""`fvflow calibrate`: times the encoders on a few samples, and measures each rollout solver's error and cost."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.samples.sample import Sample
from fastvideo_core.models.devices import default_device
from fastvideo_core.models.families import open_model
from fastvideo_core.preflight.calibration_file import Calibration, SolverTrial, model_calls, timing_factors
from fastvideo_core.preflight.settings import CalibrationSettings
from fastvideo_core.preprocess.parts.recipe import NEGATIVE_TEXT, PARTS, SAMPLE_NEEDS, Part, Recipe
from fastvideo_core.preprocess.screened_input import check_usable, list_input, resolve_request, screen_input
from fastvideo_core.preprocess.worker.clips import ClipReader, DecodedSample
from fastvideo_core.preprocess.worker.missing_parts import LoadedModels, compute_part, part_input
from fastvideo_core.sampling.schedule import Schedule
from fastvideo_core.sampling.settings import RolloutSettings, Solver

_SolverSteps = tuple[Solver, int]  # a solver and its number of steps


def calibrate(settings: CalibrationSettings, tick: Callable[[int], None] = lambda total: None) -> Calibration:
    """Measure on the input's first samples. `tick` is called after each rollout, with the number of rollouts."""
    if settings.output_file:
        _check_replaceable(settings.output_file)
    request = resolve_request(settings, open_model(settings.model_path, settings.cache))
    screened_input = screen_input(list_input(request))
    check_usable(screened_input)
    recipe = replace(screened_input.recipe, on_cuda=default_device().type == "cuda")
    trial_recipes = dict(_trial_recipes(settings, recipe)) if recipe.has("rollout") else {}
    samples = _decode_first_samples(screened_input.screened.samples, settings)
    timer = _TimedParts(recipe)
    rollout = PARTS.load("rollout")

    errors = defaultdict[_SolverSteps, list[float]](list)
    seconds = defaultdict[_SolverSteps, list[float]](list)
    for decoded in samples:
        timer.encode(decoded)
        if not trial_recipes:
            continue
        states, _ = timer.compute(rollout, _with_solver(recipe, "multistep", settings.reference_steps), decoded)
        reference = states[0, -1]  # the rollout's last state, which is the clean sample
        for key, trial_recipe in trial_recipes.items():
            states, elapsed = timer.compute(rollout, trial_recipe, decoded)
            error = (states[0, -1] - reference).norm() / reference.norm()
            if not error.isfinite():
                raise WorkError("The teacher gave NaN or infinity. Try a higher --transformer-precision.")
            errors[key].append(float(error))
            seconds[key].append(elapsed)
            tick(len(samples) * len(trial_recipes))

    trials = [
        SolverTrial(
            solver=solver,
            steps=steps,
            model_calls=model_calls(recipe, steps),
            error=fmean(sample_errors),
            worst_error=max(sample_errors),
            seconds=fmean(seconds[solver, steps]),
        )
        for (solver, steps), sample_errors in errors.items()
    ]
    per_sample = {name: total / len(samples) for name, total in timer.seconds.items()}
    if trials:
        per_sample["rollout"] = sum(trial.seconds for trial in trials) / sum(trial.model_calls for trial in trials)
    result = Calibration(
        device=torch.cuda.get_device_name() if recipe.on_cuda else f"CPU, {torch.get_num_threads()} threads",
        measured_on=timing_factors(recipe),
        samples=len(samples),
        seconds=per_sample,
        trials=trials,
        recommended=_recommend(trials, settings),
    )
    if settings.output_file:
        folder = Storage(parent(settings.output_file))
        folder.write(name_of(settings.output_file), result.model_dump_json(indent=2).encode())
    return result


def _recommend(trials: list[SolverTrial], settings: RolloutSettings) -> SolverTrial | None:
    """Return the cheapest trial that is as accurate, on average and at worst, as the solver in `settings`."""
    by_solver = {(trial.solver, trial.steps): trial for trial in trials}
    configured = by_solver.get((settings.solver, settings.rollout_steps))
    if configured is None:
        return None
    accurate = [
        trial for trial in trials if trial.error <= configured.error and trial.worst_error <= configured.worst_error
    ]
    return min(accurate, key=lambda trial: (trial.model_calls, trial.error))


def _trial_recipes(settings: CalibrationSettings, recipe: Recipe) -> Iterator[tuple[_SolverSteps, Recipe]]:
    """Yield a variant of the preprocessing `recipe` for each solver and step count that is to be measured."""
    solvers: tuple[Solver, ...] = ("euler", "multistep")
    wanted = {(solver, steps) for solver in solvers for steps in settings.step_counts}
    wanted.add((settings.solver, settings.rollout_steps))
    minimum = 2 * max(steps for _, steps in wanted)
    if settings.reference_steps < minimum:
        raise RequestError(f"The reference needs twice the steps of any trial. Give --reference-steps {minimum}.")
    for solver, steps in sorted(wanted):
        with suppress(RequestError):  # Euler's grid may miss the student's timesteps
            yield (solver, steps), _with_solver(recipe, solver, steps)


def _with_solver(recipe: Recipe, solver: Solver, steps: int) -> Recipe:
    changed = {"solver": solver, "num_inference_steps": steps, "keep_states": "student"}
    settings = recipe.settings.model_copy(update=changed)
    Schedule.from_settings(settings, recipe.defaults.sampling_shift)  # raises if the steps miss the student's timesteps
    return replace(recipe, settings=settings)


def _decode_first_samples(samples: Sequence[Sample], settings: CalibrationSettings) -> list[DecodedSample]:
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
        self._models = LoadedModels(recipe)
        self.seconds = defaultdict[str, float](float)
        self._tensors: dict[str, Tensor] = {}  # of the latest sample

    def encode(self, decoded: DecodedSample) -> None:
        """Compute and time every part but the rollout, if the part's inputs are available."""
        recipe = self._recipe
        for part in recipe.parts:
            if part.name == "rollout":
                if recipe.negative_prompt is not None:
                    negative = recipe.cleaned(recipe.negative_prompt)
                    self._tensors[NEGATIVE_TEXT] = self._models.text_encoder.encode([negative])[0]
            elif {*part.needs} <= SAMPLE_NEEDS | self._tensors.keys():
                if part.name not in self._tensors:  # the first call loads the model, and does not count
                    self.compute(part, recipe, decoded)
                self._tensors[part.name], took = self.compute(part, recipe, decoded)
                self.seconds[part.counted_as] += took

    def compute(self, part: Part, recipe: Recipe, decoded: DecodedSample) -> tuple[Tensor, float]:
        """Return a part's tensor and the seconds it took. The tensor is on the CPU, so the GPU has finished."""
        started = time.perf_counter()
        inputs = part_input(part, recipe, decoded.sample, decoded.frames, self._tensors.get)
        return compute_part(part, [inputs], self._models)[0], time.perf_counter() - started


def _check_replaceable(location: str) -> None:
    """Refuse to overwrite anything but an empty file or an earlier calibration."""
    file = stat(location)
    try:
        if file and file.size:
            Calibration.read(location)
    except RequestError:
        raise RequestError(f"{location} exists, and is no calibration. Give --output-file another name.") from None
