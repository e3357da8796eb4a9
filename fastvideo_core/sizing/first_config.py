"""`fvflow init`: a LoRA's config that fits a folder's clips and the machine's GPUs."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
from pydantic import BaseModel

from fastvideo_core.downsample import spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.families import DEFAULT_FAMILY, open_model
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.facts import Facts
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.media.probe import Probe
from fastvideo_core.media.timing import retimed_count
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.models.model import Model
from fastvideo_core.samples.file_info import FileInfoCache
from fastvideo_core.samples.settings import ScreeningSettings
from fastvideo_core.sizing.settings import InitSettings
from fastvideo_core.sources.detect import read_entries
from fastvideo_core.training.forecast import forecast_for
from fastvideo_core.training.settings import TrainSettings

_PROBED = 200
_USUAL_GIB = 24
_RAW_SECONDS = 30  # most videos that are longer have cuts
_RANK = 32
_SNAPSHOTS = 8
_SHORTEST = 17  # frames, below which the size is lowered instead

Line = tuple[str, Any, str]  # a key, its value and a comment


class InitSummary(BaseModel, frozen=True):
    """What `init` saw, and where it wrote its config."""

    config: str
    clips: int
    without_captions: int
    gpus: int
    model_path: str
    size: str  # width x height x frames


@dataclass(frozen=True)
class _Size:
    frames: int
    height: int
    width: int


def write_first_config(folder: str, settings: InitSettings) -> InitSummary:
    target, name, cache = Storage(parent(settings.output_file)), name_of(settings.output_file), Cache()
    if target.size(name) is not None:
        raise RequestError(f"{settings.output_file} exists, and is never overwritten. Give another --output-file.")
    reading = ScreeningSettings.parse({"model_path": "tiny", "input": folder, "default_caption": "any"})
    entries = [each for each in read_entries(reading, cache) if each.file and not each.problem]
    files = spaced(list(dict.fromkeys(each.file for each in entries if each.file)), _PROBED)
    found = FileInfoCache(cache, Facts(), decode_timeout=DEFAULT_TIMEOUT, retries=2).probes(files, lambda _: None)
    if not (probes := [each for each in found if isinstance(each, Probe)]):
        raise RequestError(f"{folder} holds no video or picture that can be read. `fvflow plan` says why.")

    gpus, bare = torch.cuda.device_count(), sum(not each.captions for each in entries)
    gib = settings.gpu_memory or (None if gpus else _USUAL_GIB)
    model_path, model, size, uses_fp8 = _fitting(settings, cache, probes, gib)
    seconds = median([each.duration for each in probes if not each.is_image] or [0])
    is_raw = seconds > _RAW_SECONDS and not any(each.details.span for each in entries)
    steps = min(4000, max(1000, _SNAPSHOTS * 5 * len(entries) // 200 * 200))
    held_out = min(8, (len(entries) + 6) // 10)
    word = settings.trigger_word or (re.sub(r"\W+", "", name_of(folder)) or "subject" if bare else None)

    data: list[Line] = [] if is_raw else [("input", folder, "")]
    data += [("trigger_word", word, "goes before each caption; changing it encodes only text")] * bool(word)
    data += [("default_caption", "[trigger]", f"for the {bare:,} without a caption")] * bool(bare)
    data += [("preprocess_task", model.geometry.task, "")] * model.geometry.takes_first_frame
    data += _framing(probes, size, model.geometry)
    train: list[Line] = [
        ("lora_rank", _RANK, ""),
        ("learning_rate", 1e-4, ""),
        ("max_train_steps", steps, "or max_train_epochs"),
        ("checkpointing_steps", steps // _SNAPSHOTS, "each also leaves a snapshot of the LoRA"),
        ("held_out_samples", held_out, "their loss tells the best step"),
        ("export_adapter_only", True, "false also writes the merged model"),
    ]
    train += [("base_precision", "fp8", "so that the model fits")] * uses_fp8
    train += [("gpu_memory", settings.gpu_memory, "GiB")] * bool(settings.gpu_memory)
    cards = f"GPUs of {gib:g} GiB" if gib else f"{gpus} x {torch.cuda.get_device_name()}"
    cards += ", since this machine has none" * (not gpus and not settings.gpu_memory)
    lines = [
        f"# A LoRA from {len(entries):,} clips, fitted to {cards}.",
        "# `fvflow run` takes it: first with --dry-run to check it, and with --max-samples 4 for a trial.",
        *_yaml([("model_path", model_path, ""), ("output_dir", join(target.root, "runs", name_of(folder)), "")], ""),
        *(["", "curate:", *_yaml([("input", folder, f"most last {seconds:.0f} s, so they are cut first")])] * is_raw),
        *["", "preprocess:", *_yaml(data)],
        *["", "train:", *_yaml(train)],
        *["", "compare: true  # a page of the snapshots, which names the best"],
    ]
    target.write(name, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
    shape = f"{size.width}x{size.height}x{size.frames}"
    return InitSummary(
        config=settings.output_file,
        clips=len(entries),
        without_captions=bare,
        gpus=gpus,
        model_path=model_path,
        size=shape,
    )


def _fitting(
    settings: InitSettings, cache: Cache, probes: Sequence[Probe], gib: float | None
) -> tuple[str, Model, _Size, bool]:
    """Take the first model that fits as it is. The last may give up precision, frames and pixels for that."""
    if settings.model_path:
        models = {settings.model_path: open_model(settings.model_path, cache)}
    else:
        tiny = open_model(next(iter(DEFAULT_FAMILY.tiny_models)), cache)
        models = {
            name: replace(tiny, configs={part: {**tiny.configs[part], **changes[part]} for part in tiny.configs})
            for name, changes in DEFAULT_FAMILY.suggested_models.items()
        }
    for number, (name, model) in enumerate(models.items(), 1):
        is_last, sizes = number == len(models), list(_sizes(probes, model.geometry))
        for size in sizes if is_last else sizes[:1]:
            for fp8 in (False, True) if is_last else (False,):
                given: dict[str, Any] = {
                    "model_path": name,
                    "data_path": "data",
                    "output_dir": f"{settings.output_file}.run",
                }
                given |= {"lora_rank": _RANK, "gpu_memory": gib, "base_precision": "fp8" if fp8 else None}
                shape = model.geometry.latent_shape(size.frames, size.height, size.width)
                forecast = forecast_for(TrainSettings.parse(given), model, {shape: 1})
                is_quick = not (forecast.plan.cpu_offload or forecast.plan.inputs_on_host)
                if forecast.fits and (is_last or is_quick):
                    return name, model, size, fp8
    raise RequestError(f"No LoRA of {name} fits these GPUs. To plan for another machine, give its --gpu-memory.")


def _sizes(probes: Sequence[Probe], geometry: Geometry) -> Iterator[_Size]:
    """Yield ever smaller ones, from the model's own. None is needlessly larger or longer than half the clips."""
    height, width, frames, fps = geometry.native
    available = sorted(retimed_count(each.duration, fps) for each in probes if not each.is_image) or [1]
    frames = geometry.longest_within(max(1, min(frames, available[len(available) // 2])))
    area, aspect = min(height * width, median(each.height * each.width for each in probes)), _aspect(probes)
    least_area = geometry.least_side**2 * max(aspect, 1 / aspect)
    while True:
        area = max(area, least_area)
        sides = (math.sqrt(area / aspect), math.sqrt(area * aspect))
        yield (size := _Size(frames, *(max(1, round(side / geometry.multiple)) * geometry.multiple for side in sides)))
        if frames > _SHORTEST:
            frames = max(_SHORTEST, frames - 4 * geometry.temporal)
        elif min(size.height, size.width) < min(height, width) / 2 or area == least_area:
            return
        else:
            area *= 0.7


def _aspect(probes: Sequence[Probe]) -> float:
    return sorted(each.width / each.height for each in probes)[len(probes) // 2]


def _framing(probes: Sequence[Probe], size: _Size, geometry: Geometry) -> list[Line]:
    lines: list[Line] = [
        ("max_height", size.height, ""),
        ("max_width", size.width, ""),
        ("num_frames", size.frames, ""),
    ]
    if any(abs(math.log(each.width / each.height / _aspect(probes))) > 0.2 for each in probes):
        lines.append(("aspect_buckets", "auto", "the clips have several shapes"))
    counts = [retimed_count(each.duration, geometry.native[3]) for each in probes if not each.is_image]
    if short := sorted(geometry.longest_within(count) for count in counts if 0 < count < size.frames):
        lines.append(("frame_buckets", sorted({short[0], short[len(short) // 2]}), "for the shorter clips"))
    return lines


def _yaml(lines: Sequence[Line], indent: str = "  ") -> list[str]:
    """JSON's values are YAML's, and keep a user's text from being read as anything else."""
    return [
        f"{indent}{key}: {json.dumps(value, ensure_ascii=False)}" + f"  # {comment}" * bool(comment)
        for key, value, comment in lines
    ]
