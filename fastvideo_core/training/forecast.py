"""Dry runs: count a run's samples and steps, and estimate its memory and disk space, without loading any weights."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch

from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.conditions import KEYFRAMES, MAX_TRAINED_KEYFRAMES
from fastvideo_core.models.control import ControlFormat
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.sizes import stored_bytes_per_weight
from fastvideo_core.process.hardware import host_memory
from fastvideo_core.training.common_settings import mesh_shape
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.data.loader import make_sample_order
from fastvideo_core.training.experts import split_into_runs
from fastvideo_core.training.memory.estimate import GIB
from fastvideo_core.training.memory.planner import Hardware, Planner
from fastvideo_core.training.memory.step import OTHER_EXPERT, Workload
from fastvideo_core.training.method import EXPORTED
from fastvideo_core.training.monitoring.prompts import largest_sample_tokens
from fastvideo_core.training.network.sharding import uses_bf16
from fastvideo_core.training.network.sparsity import as_trained
from fastvideo_core.training.parallel import World
from fastvideo_core.training.resolve import find_earlier_training, open_request
from fastvideo_core.training.saving.disk import forecast_disk
from fastvideo_core.training.settings import TrainSettings, with_dataset_defaults, with_epochs_as_steps
from fastvideo_core.training.summaries import Forecast

log = logging.getLogger(__name__)

_MAX_PLANNED_SAMPLES = 200_000  # packing statistics are estimated from about this many samples at most


def forecast_training(settings: TrainSettings | Mapping[str, Any]) -> Forecast:
    """Check a run and estimate its needs, as `--dry-run` does. With `gpu_memory` set, no dataset has to exist yet."""
    settings = settings if isinstance(settings, TrainSettings) else TrainSettings.coerce(settings)
    return forecast_for(with_dataset_defaults(settings), open_model(settings.model_path, settings.cache))


def forecast_for(
    settings: TrainSettings,
    model: Model,
    planned: Mapping[Shape, int] | None = None,
    *,
    planned_task: str = "t2v",
    planned_control: ControlFormat | None = None,
    warns: bool = True,
    finds_remedies: bool = True,
) -> Forecast:
    """Forecast a request. For a pair of expert runs, the forecast gives the steps of one run.

    If the dataset has yet to be built, `planned` counts the expected latents by shape. Its task and the format of
    its controls are `planned_task` and `planned_control`.
    """
    runs = split_into_runs(settings, model)
    # A low-noise student's run needs the most memory, since it also holds the high-noise student.
    request = open_request(runs[-1] if runs[-1].follows_high_student else runs[0], model, warns=warns)
    settings = request.settings
    model = request.model
    ranks = (settings.ranks_per_node or torch.cuda.device_count() or 1) * (settings.nnodes or 1)
    mesh_shape(settings, ranks)  # raises if the ranks do not divide
    data = None
    height, width, frames, _ = model.geometry.native
    if planned:
        samples = sum(planned.values())
        held_out = min(settings.held_out_samples, samples)
        samples -= held_out
        tokens = sum(model.geometry.tokens(shape) * count for shape, count in planned.items())
        settings = with_epochs_as_steps(settings, samples, tokens * samples // (samples + held_out), ranks)
    elif settings.gpu_memory and not any(_exists(location) for location, _ in settings.datasets):
        log.warning("There is no dataset yet, so the plan is for %d frames of %dx%d.", frames, width, height)
        samples = held_out = 0
    else:
        data = TrainingData(settings, model, find_earlier_training(request, settings, history=None))
        samples = data.samples
        held_out = len(data.held_out)
        settings = with_epochs_as_steps(settings, samples, data.tokens, ranks)

    if data:
        shape = data.largest_shape
    else:
        shape = max(planned, key=math.prod) if planned else model.geometry.latent_shape(frames, height, width)
        shape = settings.method.generated_shape(settings, model.geometry, shape) or shape
    work = _largest_workload(settings, model, data, ranks, torch.device("cuda"), shape, planned_task, planned_control)
    passes = settings.gradient_accumulation_steps * ranks // settings.sp_size
    step_fields: dict[str, Any] = {"global_batch": passes * settings.train_batch_size}
    if settings.pack_tokens:
        fill, _ = _packing_statistics(data, settings) if data else (None, 0)
        step_fields = {"fill": fill, "packs": passes}
    return Forecast(
        samples=samples,
        steps=settings.max_train_steps,
        held_out=held_out,
        dropped=sum(len(source.dataset) - len(source.training) for source in data.sources) - held_out if data else 0,
        **step_fields,
        ranks=ranks,
        longest_tokens=work.longest,
        **Planner(settings, model, work, _planned_hardware(settings)).summary(finds_remedies=finds_remedies),
        **forecast_disk(settings, model, request.component, runs=len(runs)),
    )


def planner_for(settings: TrainSettings, model: Model, data: TrainingData, world: World) -> Planner:
    """Plan for the smallest GPU and node among the ranks. Every rank must call this, and all get the same plan."""
    on_cuda = world.device.type == "cuda"
    gpu_sizes, host_sizes = zip(*world.gather((_gpu_bytes(world.device) if on_cuda else 0, host_memory())), strict=True)
    gpu = _smallest_limit(min(gpu_sizes), settings.gpu_memory)
    hardware = Hardware(gpu, _smallest_limit(min(host_sizes), settings.host_memory), on_cuda)
    work = world.once(lambda: _largest_workload(settings, model, data, world.size, world.device, data.largest_shape))
    return Planner(settings, model, work, hardware)


def _planned_hardware(settings: TrainSettings) -> Hardware:
    """Take what the flags leave open from this machine, unless they describe a GPU that it does not have."""
    own_gpu = min(map(_gpu_bytes, range(torch.cuda.device_count())), default=0) if torch.cuda.is_available() else 0
    gpu = int(settings.gpu_memory * GIB) if settings.gpu_memory else own_gpu
    own_host = host_memory() if 0 < gpu <= own_gpu + GIB else None  # a card reports a little less than its name says
    return Hardware(gpu or None, int(settings.host_memory * GIB) if settings.host_memory else own_host)


def _smallest_limit(found_bytes: int, given_gib: float | None) -> int | None:
    return min(filter(None, [found_bytes, int((given_gib or 0) * GIB)]), default=None)


def _gpu_bytes(device: torch.device | int) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def _exists(location: str) -> bool:
    """Whether the location is a folder or a file, and is not empty."""
    return bool(Storage(location).children() or Storage(parent(location)).size(name_of(location)))


def _given_frames(
    settings: TrainSettings, model: Model, data: TrainingData | None, planned_task: str
) -> tuple[bool, int]:
    """Say whether a sample may get a clean first frame, and how many keyframes it gets at most."""
    if data:
        origin = data.origin
        return bool(origin.first_frame_rate), MAX_TRAINED_KEYFRAMES if origin.has_keyframes else 0
    conditions = model.geometry.conditions
    has_keyframes = conditions.takes_keyframes and planned_task == KEYFRAMES.task
    first_frame_rate = settings.first_frame_rate_for(model, planned_task)
    return bool(first_frame_rate), MAX_TRAINED_KEYFRAMES if has_keyframes else 0


def _largest_workload(
    settings: TrainSettings,
    model: Model,
    data: TrainingData | None,
    ranks: int,
    device: torch.device,
    shape: Shape,
    planned_task: str = "t2v",
    planned_control: ControlFormat | None = None,
) -> Workload:
    """Describe the largest forward pass. `shape` is that of the largest sample's latents."""
    geometry = model.geometry
    latent_frames = min(shape[1], settings.num_latent_t or shape[1])
    longest = geometry.tokens(shape) * latent_frames // shape[1]
    if data:
        longest = max(int(source.tokens.max()) for source in data.sources)
    keeps_first_frame, keyframes = _given_frames(settings, model, data, planned_task)
    control = data.control if data else planned_control
    control_tokens = 0
    if control:
        control_tokens = data.control_tokens if data else control.tokens(longest)
    longest += control_tokens + min(keyframes, latent_frames - 1) * longest // latent_frames
    videos = settings.train_batch_size
    if settings.pack_tokens:
        videos = _packing_statistics(data, settings)[1] if data else max(1, settings.pack_tokens // longest)

    validation_tokens = 0
    extra_lora_bytes = 0
    encodes_text = False
    if settings.log_validation:
        validation_tokens = largest_sample_tokens(settings, model, data, shape)
        validation_tokens += control.tokens(validation_tokens) if control else 0
        manifest = data and data.sources[0].dataset.manifest
        has_encoded_prompts = manifest and manifest.counts.validation_rows and not settings.validation_dataset_file
        encodes_text = not (settings.validation_preprocessed_path or has_encoded_prompts)
        encodes_text |= bool(settings.validation_prompts) or model.uses_audio
        extra_lora_bytes = sum(
            lora.path().stat().st_size for lora in open_loras(settings.validation_lora, settings.cache)
        )
    starts = settings.method.starting_models(settings, model) | {EXPORTED: as_trained(settings, model)}
    component = settings.transformer_of(model)
    stored_bytes = {name: stored_bytes_per_weight(start, component) for name, start in starts.items()}
    for other in set(model.transformers) - {component}:
        stored_bytes[OTHER_EXPERT] = stored_bytes_per_weight(model, other)
    return Workload(
        tokens=settings.pack_tokens or longest * videos,
        longest=longest,
        latent_frames=latent_frames,
        videos=videos,
        has_clean_tokens=keeps_first_frame or bool(keyframes or control),
        ranks=ranks,
        bf16=uses_bf16(settings, device),
        validation_tokens=validation_tokens,
        extra_lora_bytes=extra_lora_bytes,
        encodes_text=encodes_text or settings.method.needs_text_encoder(settings, model),
        starts=starts,
        stored_bytes=stored_bytes,
    )


def _packing_statistics(data: TrainingData, settings: TrainSettings) -> tuple[float, int]:
    """Return how full the run's first packs are, from 0 to 1, and the largest number of samples in a pack."""
    assert settings.pack_tokens
    order = make_sample_order(data, settings, data_ranks=1)
    packs = list[list[int]]()
    samples = 0
    while samples < min(_MAX_PLANNED_SAMPLES, data.samples) or len(packs) < 100:
        for pack in next(order):
            packs.append([order.weight(sample) for sample in pack])
            samples += len(pack)
    return sum(map(sum, packs)) / len(packs) / settings.pack_tokens, max(map(len, packs))
