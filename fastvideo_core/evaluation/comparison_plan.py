"""Plans `fvflow compare`: the models, the cases, and the keys under which their videos and losses are stored."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.best_step import Losses
from fastvideo_core.evaluation.command_settings import ComparisonSettings
from fastvideo_core.evaluation.copies import Outline
from fastvideo_core.evaluation.output_folders import COMPARISON_FILE, COMPARISON_STORE, check_result_folder
from fastvideo_core.evaluation.row_cases import case_from_row
from fastvideo_core.evaluation.snapshots import Column, TrainedRun, as_steps, open_run, with_step
from fastvideo_core.evaluation.video_features import open_features
from fastvideo_core.files.locations import join
from fastvideo_core.inputs.prompts.prompt_file import read_listed_prompts
from fastvideo_core.keys import key_of
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.models.defaults import apply_shift
from fastvideo_core.models.lora.experts import EXPERTS, Expert
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.controls import with_control_of
from fastvideo_core.sampling.draft_requests import Drafts
from fastvideo_core.sampling.metrics import MeasuredVideo, VideoFeature
from fastvideo_core.sampling.prompts import prompt_cases, with_seeds
from fastvideo_core.sampling.row_checks import check_student_settings
from fastvideo_core.sampling.schedule import Student, expert_levels
from fastvideo_core.sampling.video_store import VideoRequest, VideoStore, key_of_video

DEFAULT_CAPTIONS = 4  # to use when no prompt is given. Up to half of them are held-out ones
_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the training's noise levels, at which the loss is measured
_FEW_STEPS = 12  # with extra LoRAs and at most this many sampling steps, the loss is measured at those steps
_CACHE_VERSION = 1  # of the stored losses and outlines (the small fingerprints that copies.py compares)
GridRequests = Mapping[tuple[Column, float, int], VideoRequest]  # by steps, strength and prompt


class _PagePreview(VideoFeature):
    """A small copy of a video for the report. It is stored, since a grid has dozens, and each is slow to encode."""

    def compute(self, video: MeasuredVideo) -> str:
        panes = [video.frames] if video.control is None else [video.frames, video.control]
        return PreviewVideo.from_frames(np.concatenate(panes, axis=2), video.fps, video.sound).video()


@dataclass(frozen=True)
class ComparisonPlan:
    """A run's models, and the cases that each generates. Losses and outlines are stored as KEY.json beside videos."""

    settings: ComparisonSettings
    output_dir: str
    store: VideoStore
    run: TrainedRun
    cases: list[Case]
    sigmas: list[list[float]]  # for each series of snapshots, the noise levels at which its held-out loss is measured
    loss_keys: list[dict[int, str]]  # for each series and by step, the store's key for the losses
    outline: Outline
    outlines_key: str | None  # the store's key for the training clips' outlines
    features: FeatureStore

    def requests(self, columns: Iterable[Column], drafts: Drafts | None = None) -> GridRequests:
        """Request the videos of these steps, in an order in which a worker seldom changes its model."""
        requests = {}
        for column, strength in product(sorted(columns), dict.fromkeys(self.settings.strengths)):
            model = self.run.model(column, strength)
            weights_hash = model.weights_key()
            for case in self.cases:
                key = key_of_video(self.settings, model, weights_hash, case)
                label = f"step {as_steps(column)}, prompt {case.number}"
                request = VideoRequest(key, label, self.settings, model, case)
                requests[column, strength, case.number] = drafts.applied_to(request) if drafts else request
        return requests

    def grid(self, series: int, steps: set[int], held: Column, drafts: Drafts) -> GridRequests:
        """Request the base model's videos, and those of one series' steps while any other expert stays as `held`."""
        return self.requests({self.run.untrained, *(with_step(held, series, step) for step in steps)}, drafts)

    def drafts(self, last: Column) -> Drafts:
        """Measure on the base model and on the snapshot furthest from it. Every model then skips the same steps."""
        if not self.settings.draft:
            return Drafts.of(self.store, [])
        strongest = max(self.settings.strengths, key=abs)
        requests = self.requests({self.run.untrained, last}).items()
        return Drafts.of(self.store, [request for (_, strength, _), request in requests if strength == strongest])

    def stored_losses(self) -> list[Losses]:
        """Return each series' losses, of those steps that have been measured."""
        stored = set(self.store.storage.children())
        return [
            {step: self.read(key) for step, key in keys.items() if f"{key}.json" in stored} for keys in self.loss_keys
        ]

    def read(self, key: str) -> Any:
        return json.loads(self.store.storage.read(f"{key}.json"))

    def write(self, key: str, value: Any) -> None:
        self.store.storage.write(f"{key}.json", json.dumps(value).encode())


def plan_comparison(settings: ComparisonSettings) -> ComparisonPlan:
    run = open_run(settings.run, settings.cache, settings.model_path)
    is_own_lora = bool(settings.lora)
    settings = settings.with_sampling_of(run.settings).model_copy(update={"model_path": run.base.name})
    try:
        extra_loras = open_loras(settings.lora, settings.cache)
    except RequestError as error:
        if is_own_lora:
            raise
        remedy = "The run sampled with it. Give its new place as --lora, or give --inherit-sampling false."
        raise RequestError(f"{error} {remedy}") from None
    run = run.sampled_with(extra_loras, settings.VSA_sparsity, settings.cache)
    run = replace(run, base=run.base.with_audio_as_trained(settings.with_audio))
    output_dir = settings.output_folder
    check_result_folder(output_dir, "`fvflow compare`", COMPARISON_STORE, COMPARISON_FILE)
    _check_steps(settings.steps, run)
    if not run.settings.lora_training and settings.strengths != (1,):
        raise RequestError("Only a LoRA has a strength. Leave out --strengths.")
    run = replace(run, base=with_control_of(run.base, run.model(run.untrained)))  # an extra LoRA may take one
    cases = with_seeds(_cases(settings, run), settings.seed)
    sigmas = [_noise_levels(settings, run, series.expert, cases[0]) for series in run.series]
    outline = Outline(run.base.starts_from_image)
    required = {"preview": _PagePreview(), outline.name: outline}
    store = VideoStore.of(settings, join(output_dir, COMPARISON_STORE), required)
    loss_keys = []
    for number, series in enumerate(run.series):
        steps = (0, *series.models) if run.held_out else ()
        weights = {step: run.model_for_loss(number, step).weights_key() for step in steps}
        loss_keys.append({step: _key_of_losses(settings, run, weights[step], sigmas[number]) for step in steps})
    outlines_key = key_of(_CACHE_VERSION, outline.name, [row.key for row in run.trained]) if run.trained else None
    features = open_features(store.root, settings, run.base, settings.cache)
    return ComparisonPlan(settings, output_dir, store, run, cases, sigmas, loss_keys, outline, outlines_key, features)


def _check_steps(steps: Sequence[int], run: TrainedRun) -> None:
    """Refuse a step that no expert has, and steps of which an expert has none."""
    unknown = set(steps).difference(*(series.models for series in run.series))
    for series in run.series:
        if steps and (unknown or series.models.keys().isdisjoint(steps)):
            available = ", ".join(map(str, series.models))
            scope = f" of the {series.expert}-noise expert" if run.is_pair else ""
            raise RequestError(f"There is no snapshot{scope} of step {min(unknown or steps)}. Choose from {available}.")


def _noise_levels(settings: ComparisonSettings, run: TrainedRun, expert: Expert | None, case: Case) -> list[float]:
    """Return the noise levels of an expert's losses, from low to high.

    A LoRA for few steps knows only the levels of those steps, so they are used. Otherwise they spread as in training.
    """
    base = run.base
    stepping = case.stepping(settings, base)
    if run.extra_loras and stepping.steps <= _FEW_STEPS and stepping.solver != "scheduler":
        components = [base.transformers[EXPERTS.index(expert)]] if expert else base.transformers
        if levels := [sigma for sigma in stepping.levels(base) if base.expert_at(sigma) in components]:
            return sorted(levels)
    shift = run.settings.flow_shift or base.defaults.training_shift or base.defaults.sampling_shift
    low, high = expert_levels(base, expert, shift)
    return [apply_shift(low + (high - low) * quantile, shift) for quantile in _QUANTILES]


def _key_of_losses(settings: ComparisonSettings, run: TrainedRun, weights_hash: str, sigmas: list[float]) -> str:
    inputs = [weights_hash, [row.key for row in run.held_out], sigmas, settings.transformer_precision, settings.seed]
    if run.keeps_first_frame:
        inputs.append("given the first frame")
    if settings.base_precision:
        inputs.append(settings.base_precision)
    return key_of(_CACHE_VERSION, *inputs)


def _cases(settings: ComparisonSettings, run: TrainedRun) -> list[Case]:
    """Build the cases. Without prompts, held-out captions test new content, and trained captions test for copying."""
    if settings.has_prompts:
        return [replace(case, origin="your prompt") for case in prompt_cases(settings, run.base)]
    if listed := settings.inherited_prompts(run.settings):
        cases = prompt_cases(settings, run.base, read_listed_prompts(listed))
        return [replace(case, origin="a prompt of the run") for case in cases]
    if not run.trained:
        raise RequestError("The run's dataset is gone, so it has no captions to offer. Give --prompt or --prompt-file.")
    if settings.images:
        raise RequestError(
            "--image is the first frame of your own prompts, and --last-image and --keyframe "
            "are later ones. Give --prompt too, or leave them out."
        )
    if settings.control or settings.compute_control:
        raise RequestError("--control and --compute-control are for your own prompts. Give --prompt too, or neither.")
    settings.guidance_for(run.base)  # refuses guidance scales that do not suit the model
    if student := Student.of(run.base):
        check_student_settings(settings, run.base, student)
    held_out = evenly_spaced(run.held_out, DEFAULT_CAPTIONS // 2)
    trained = evenly_spaced(run.trained, DEFAULT_CAPTIONS - len(held_out))
    cases = [case_from_row(row, "a held-out caption", settings, run.base) for row in held_out]
    return cases + [case_from_row(row, "a training caption", settings, run.base) for row in trained]
