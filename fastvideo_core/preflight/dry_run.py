"""Estimates the disk, memory and hours of a whole job, for `fvflow run --dry-run` and `fvflow distill --dry-run`.

The hours are rough: they divide a count of floating-point operations by the device's speed.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

import torch
from pydantic import Field

from fastvideo_core.evaluation.command_settings import ComparisonSettings
from fastvideo_core.evaluation.comparison import DEFAULT_SNAPSHOTS
from fastvideo_core.evaluation.comparison_plan import DEFAULT_CAPTIONS
from fastvideo_core.inputs.prompts.prompt_file import read_validation_file
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.devices import default_device, device_name
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import forward_flops
from fastvideo_core.preprocess.plan_checks import summarise_plan
from fastvideo_core.preprocess.screened_input import (
    ScreenedInput,
    check_usable,
    list_input,
    resolve_request,
    screen_input,
)
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.summaries import PlanSummary
from fastvideo_core.sampling.case_planner import DEFAULT_CLIPS
from fastvideo_core.sampling.video_settings import SamplingSettings, ValidationSettings
from fastvideo_core.summary import Block, Heading, Summary, format_bytes, format_duration
from fastvideo_core.training.audio import with_audio_default
from fastvideo_core.training.experts import split_into_runs
from fastvideo_core.training.forecast import forecast_for
from fastvideo_core.training.monitoring.tracking import peak_flops
from fastvideo_core.training.network.sparsity import sparsity_at
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings, with_defaults
from fastvideo_core.training.summaries import Forecast

_SHARE_OF_PEAK = 0.4  # the share of the data sheet's rate that the transformer reached on an H100
_VAE_SHARE = 0.17  # the share of the transformer's rate that the VAE reached there
_SHARE_OF_MATMUL = 0.6  # the share of a plain matrix product's rate that the transformer is assumed to reach
_CAPTION_TOKENS = 64
_RECOMPUTED_SHARE = {"full": 1.0, "block_skip": 0.5}  # of the forward pass, by kind of activation checkpointing


class PipelineForecast(Summary):
    """What `fvflow run` would do, and the disk, memory and hours that it would take."""

    dry_run: Literal[True] = True
    plan: PlanSummary | None  # of preprocessing. None until curation has cut the clips
    train: Forecast
    disk_bytes: int
    memory_bytes: int
    fits: bool | None
    hours: float
    stage_hours: dict[str, float]
    hours_basis: str
    warnings: list[str]

    def describe(self) -> Iterator[Block]:
        if self.plan:
            yield from self.plan.describe()
        yield from self.train.describe()
        stages = ", ".join(f"{stage} {format_duration(3600 * hours)}" for stage, hours in self.stage_hours.items())
        yield f"In all: {format_bytes(self.disk_bytes)}, and roughly {format_duration(3600 * self.hours)} ({stages})."
        yield f"The times leave out downloads and loading, and are estimated from {self.hours_basis}."


class DistillationForecast(Summary):
    """The memory and disk that each training run of `fvflow distill` would take."""

    dry_run: Literal[True] = True
    ode_init: Forecast | None = Field(None, exclude_if=lambda run: run is None)
    train: Forecast

    def describe(self) -> Iterator[Block]:
        for name, run in (("ode_init", self.ode_init), ("train", self.train)):
            if run:
                yield Heading(name)
                yield from run.describe_needs()  # its samples are a guess, since the prompts are not read


def _device_speed(*, plans_for_a_gpu: bool) -> tuple[float, str]:
    """Return the operations per second that a transformer reaches on this machine's device, and the figure's basis."""
    device = default_device()
    name = "H100" if plans_for_a_gpu and device.type != "cuda" else device_name(device)  # assume an H100 without a GPU
    if peak := peak_flops(name):
        return _SHARE_OF_PEAK * peak, f"the data sheet of an {name}"
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (1024, torch.float32)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return _SHARE_OF_MATMUL * 2 * side**3 / min(seconds), f"a speed test of this {name}"


@dataclass(frozen=True)
class HourEstimator:
    """Estimates the hours of each stage. `shapes` counts the dataset's samples by the shape of their latents."""

    model: Model
    shapes: Mapping[Shape, float]
    flops_per_second: float

    def preprocessing(self, to_encode: Mapping[str, int], rollout_calls: int, devices: int) -> float:
        text = 2 * _CAPTION_TOKENS * self.model.family.text_encoder_weights(self.model)
        encoding, _ = self._vae_flops()
        per_sample = {"vae": encoding, "text": text, "rollout": rollout_calls * sum(self._forward_flops())}
        return self._hours(sum(to_encode.get(name, 0) * flops for name, flops in per_sample.items()) / devices)

    def training(self, settings: TrainSettings, forecast: Forecast) -> float:
        sparsity = sparsity_at(settings, forecast.steps // 2) if settings.VSA_sparsity else None  # about the mean
        matmul_flops, attention_flops = self._forward_flops(sparsity)
        recomputed = _RECOMPUTED_SHARE.get(forecast.plan.checkpointing or "", 0) * (matmul_flops + attention_flops)
        if forecast.plan.checkpointing == "attention":
            recomputed += matmul_flops
        # Forward plus backward, as multiples of the forward pass. A LoRA needs no gradients of the base weights.
        sample_flops = (2 if settings.lora_training else 3) * matmul_flops + 3.5 * attention_flops + recomputed
        sample_flops = settings.method.step_flops(settings, sample_flops, matmul_flops + attention_flops)
        tokens = fmean(map(self.model.geometry.tokens, self.shapes), list(self.shapes.values()))
        samples = forecast.global_batch or (forecast.packs or 1) * (settings.pack_tokens or 0) / tokens
        return self._hours(forecast.steps * samples * sample_flops / forecast.ranks)

    def sampling(self, settings: SamplingSettings, videos: int, devices: int) -> float:
        is_guided = settings.guidance_for(self.model).scale > 1
        has_sound = self.model.geometry.audio is not None and settings.with_audio is not False
        passes = self.model.family.guided_passes + has_sound if is_guided else 1  # sound has a pass of its own
        calls = settings.steps_for(self.model) * passes
        _, decoding = self._vae_flops()
        video_flops = calls * sum(self._forward_flops()) + decoding
        return self._hours(videos * video_flops / max(1, min(videos, devices)))

    def _forward_flops(self, sparsity: float | None = None) -> list[float]:
        """Return the operations of a mean sample's forward pass: in matrix products, and in attention."""
        size = self.model.family.transformer_size(self.model)
        sparsity = self.model.sparsity if sparsity is None else sparsity
        return self._weighted_means(
            [forward_flops(size, self.model.geometry, shape, sparsity) for shape in self.shapes]
        )

    def _vae_flops(self) -> list[float]:
        """Return the cost of encoding and of decoding a mean sample, in transformer operations that take as long."""
        geometry = self.model.geometry
        pixels = (geometry.video_frames(t) * h * w * geometry.spatial**2 for _, t, h, w in self.shapes)
        flops = [self.model.family.vae_flops(self.model, count) for count in pixels]
        return [mean / _VAE_SHARE for mean in self._weighted_means(flops)]

    def _weighted_means(self, by_shape: list[tuple[float, float]]) -> list[float]:
        return [fmean(values, list(self.shapes.values())) for values in zip(*by_shape, strict=True)]

    def _hours(self, flops: float) -> float:
        return flops / self.flops_per_second / 3600


def _measured_hours(run: str, trial: str, steps: int) -> float | None:
    """Return the hours of the remaining steps, if the run or its trial run has already timed some steps."""
    for folder in map(RunFolder, (run, trial)):
        if folder.has_started() and (step_times := folder.metrics().get("step_time")):
            return median(step_times.values) * max(0, steps - RunFolder(run).saved_step()) / 3600
    return None


def forecast_pipeline(
    dataset: DatasetSettings,
    train: TrainSettings,
    validation: ValidationSettings,
    compare: ComparisonSettings | None,
    *,
    trial: TrainSettings,
    workers: Mapping[str, int | None],
    full_shape: Shape,
    has_clips: bool,
    on_file: Callable[[int], None],
) -> PipelineForecast:
    """Estimate a job without loading weights. `workers` has the number of workers of each stage.

    Without `has_clips`, curation is yet to run, and every sample is assumed to have latents of `full_shape`.
    """
    model = open_model(train.model_path, train.cache)
    request = resolve_request(dataset, open_model(dataset.model_path, dataset.cache))
    plan = None
    rollout_calls = 0
    if has_clips:
        screened_input = screen_input(list_input(request), on_file)
        check_usable(screened_input)
        plan = summarise_plan(screened_input)
        rollout_calls = plan.rollout_solver.model_calls if plan.rollout_solver else 0
        warnings = list(plan.warnings)
        shapes = Counter[Shape](map(screened_input.recipe.latent_shape, screened_input.screened.samples))
        train = with_defaults(train, screened_input.trainer.train)
        has_sound = any(sample.has_sound for sample in screened_input.screened.samples)
        train = with_audio_default(train, model, has_sound=has_sound)
        uses = _uses_in_an_epoch(screened_input)
        control = screened_input.recipe.control
    else:
        warnings = ["The clips are not cut yet, so their encoding is not counted. `fvflow curate` cuts them."]
        shapes = Counter({full_shape: 1 + train.held_out_samples})
        train = with_audio_default(train, model, has_sound=dataset.with_audio is not False)  # most footage has some
        uses = {full_shape: shapes.total() * (dataset.num_repeats or 1)}
        control = dataset.control_format if dataset.compute_control else None
    repeats = sum(uses.values()) / shapes.total()
    planned = train
    if not (train.validation_prompts or train.validation_dataset_file):  # training then samples the dataset's prompts
        planned = train.model_copy(update=dataset.model_dump(include={"validation_dataset_file", "charset"}))
    run = _forecast_with_repeats(planned, model, shapes, repeats, dataset.preprocess_task, control)
    disk_bytes = run.disk_bytes + (plan.disk_bytes if plan else 0)
    if run.disk_free_bytes is not None and disk_bytes > run.disk_free_bytes:
        warnings.append("The disk has less room than the job needs.")

    speed, basis = _device_speed(plans_for_a_gpu=bool(train.gpu_memory))
    estimator = HourEstimator(model.with_audio(bool(train.with_audio)), _with_controls(uses, control), speed)
    devices = {stage: count or max(1, torch.cuda.device_count()) for stage, count in workers.items()}
    hours = {}
    if plan:
        hours["preprocess"] = HourEstimator(model, _with_controls(shapes, control), speed).preprocessing(
            plan.to_encode, rollout_calls, devices["preprocess"]
        )
    runs = zip(split_into_runs(train, model), split_into_runs(trial, model), strict=True)  # one for each expert
    measured = [_measured_hours(full.output_dir, short.output_dir, run.steps) for full, short in runs]
    hours["train"] = sum(estimator.training(train, run) if timed is None else timed for timed in measured)
    if train.log_validation and train.validation_prompts:
        videos = len(measured) * len(train.validation_prompts) * (1 + math.ceil(run.steps / train.validation_steps))
        sampling = ComparisonSettings(run=train.output_dir).with_sampling_of(train)
        hours["train"] += estimator.sampling(sampling, videos, run.ranks)
    videos = _count_validation_videos(validation, dataset)
    hours["validation"] = estimator.sampling(validation, videos, devices["validation"])
    if compare:
        videos = len(measured) * _count_comparison_videos(compare, train, run.disk.snapshots // len(measured))
        hours["compare"] = estimator.sampling(compare.with_sampling_of(train), videos, devices["compare"])
    is_timed = any(timed is not None for timed in measured)
    return PipelineForecast(
        plan=plan,
        train=run,
        disk_bytes=disk_bytes,
        memory_bytes=run.memory_bytes,
        fits=run.fits,
        hours=sum(hours.values()),
        stage_hours=hours,
        hours_basis=f"{basis}, and from the timed steps of this run" if is_timed else basis,
        warnings=warnings,
    )


def _with_controls(counts: Mapping[Shape, float], control: ControlFormat | None) -> Mapping[Shape, float]:
    """Count each sample's control as further frames, which take the encoder and the transformer as long."""
    if control is None:
        return counts
    return {(channels, t + control.tokens(t), h, w): count for (channels, t, h, w), count in counts.items()}


def _uses_in_an_epoch(input: ScreenedInput) -> dict[Shape, float]:
    """Count an epoch's samples by shape. Those for regularisation are as many as the others."""
    totals = Counter[bool]()
    for sample in input.screened.samples:
        totals[sample.is_reg] += sample.repeats
    uses = defaultdict[Shape, float](float)
    for sample in input.screened.samples:
        uses[input.recipe.latent_shape(sample)] += sample.repeats * totals[False] / totals[sample.is_reg]
    return uses


def _forecast_with_repeats(
    train: TrainSettings, model: Model, shapes: Counter[Shape], repeats: float, task: str, control: ControlFormat | None
) -> Forecast:
    """Forecast the training. `shapes` counts each row once, and an epoch uses a row `repeats` times on average."""
    epochs = train.model_dump(include={"max_train_epochs", "snapshot_epochs"}, exclude_none=True)
    train = train.model_copy(update={name: count * repeats for name, count in epochs.items()})
    run = forecast_for(train, model, shapes, planned_task=task, planned_control=control)
    return run.model_copy(update={"samples": round(run.samples * repeats)})


def _count_validation_videos(settings: ValidationSettings, dataset: DatasetSettings) -> int:
    file = settings.validation_dataset_file or dataset.validation_dataset_file
    listed = _count_prompts(file, settings, settings.charset or dataset.charset)
    cases = min(listed, settings.max_samples or listed) or settings.max_samples or DEFAULT_CLIPS
    return 2 * cases if settings.compare_with_base else cases


def _count_comparison_videos(settings: ComparisonSettings, train: TrainSettings, snapshots: int) -> int:
    """Count the videos of one expert's grid."""
    prompts = len(settings.prompt) + _count_prompts(settings.prompt_file, settings, settings.charset)
    prompts = prompts or len(settings.inherited_prompts(train)) or DEFAULT_CAPTIONS
    columns = 1 + len(settings.steps) if settings.steps else 1 + min(DEFAULT_SNAPSHOTS, max(1, snapshots))
    return prompts * len(settings.strengths) * columns


def _count_prompts(file: str | None, settings: SamplingSettings, charset: str | None) -> int:
    return len(read_validation_file(file, settings.cache, charset)) if file else 0
