"""Gathering a run's evidence: what each case's stages stored, and what this worker computes on and with."""

import json
import platform
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from importlib import metadata
from statistics import median
from typing import Any

import torch
from diffusers.utils.constants import DIFFUSERS_ATTN_BACKEND
from safetensors.torch import save

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.downsample import binned
from fastvideo_core.evaluation.nightly.cases import DISTILLED, ROLLOUT, NightlyCase
from fastvideo_core.evaluation.nightly.evidence import CaseEvidence, Environment, Video
from fastvideo_core.evaluation.output_folders import JUDGEMENT, SCORES
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.defaults import resolve_precision
from fastvideo_core.models.devices import default_device, device_name
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.version import package_version

_ROWS = 16
_LOSS_POINTS = 100
_STUDENT = ("energy_distance", "detail", "motion", "diversity")
_RATES = {"vae": "clips encoded per second", "rollout": "rollouts per second"}
_LIBRARIES = "accelerate av diffusers numpy peft pillow prefect pyarrow ray tokenizers torch transformers".split()
# The settings in a baseline's key, and the word for each there. One more with a default would orphan every baseline.
_ROLES = {
    "base_precision": "base",
    "dit_precision": "dit",
    "image_encoder_precision": "image_encoder",
    "mixed_precision": "training",
    "text_encoder_precision": "text_encoder",
    "transformer_precision": "transformer",
    "vae_precision": "vae",
}


def collect(case: NightlyCase, work: str, kept: Storage) -> CaseEvidence:
    """Gather a case's evidence from the run's folder `work`, writing its tensors and videos to `kept`."""
    folder = join(work, case.name)
    found: dict[str, Any] = {"tensors": {}}
    found["settings"] = {name: str(value).replace(work, "RUN") for name, value in case.settings.items()}
    with closing(open_dataset(join(folder, "dataset"))) as dataset:
        assert dataset.manifest is not None
        for id, position in sorted((id, position) for position, id in enumerate(dataset.column("id")))[:_ROWS]:
            row, file = dataset[position], f"{case.name}/{id}.safetensors"
            tensors = {each.name: row[each.name] for each in dataset.schema.tensors if row[each.name] is not None}
            kept.write(file, save(tensors))
            found["tensors"][id] = file
        found["rows"], timing = len(dataset), dataset.manifest.timing
    rates = {
        unit: timing.encoded[name] / timing.models[name] for name, unit in _RATES.items() if name in timing.encoded
    }
    if case.name == ROLLOUT:
        return CaseEvidence(**found, throughput=rates)

    metrics = RunFolder(join(folder, "train")).metrics()
    losses = metrics["train_loss"][1]
    rates["training steps per second"] = 1 / median(metrics["step_time"][1])
    if case.name in DISTILLED:
        judged = json.loads(Storage(join(folder, "judgement")).read(JUDGEMENT))
        student = {name: judged["scores"]["student"][name] for name in _STUDENT}
        found |= {"student": student, "criteria": [(each["passed"], each["finding"]) for each in judged["criteria"]]}
        return CaseEvidence(**found, steps=len(losses), loss=binned(losses, _LOSS_POINTS), throughput=rates)
    validation = Storage(join(folder, "validation"))
    summary = json.loads(validation.read(SCORES))
    videos = [
        Video(caption=each["caption"], file=f"{case.name}/{name_of(each['video'])}") for each in summary["videos"]
    ]
    for video in videos:
        kept.write(video.file, validation.read(name_of(video.file)))
    if case.validation_seconds:
        rates["videos per minute, with start-up"] = 60 * len(videos) / case.validation_seconds
    return CaseEvidence(
        **found,
        steps=len(losses),
        loss=binned(losses, _LOSS_POINTS),
        videos=videos,
        ssim_mean=summary["ssim_mean"],
        min_ssim=case.min_ssim,
        throughput=rates,
    )


def this_environment(settings: Iterable[tuple[str, Any]]) -> Environment:
    """Describe this worker. `settings` are every stage's, as (stage.name, value), and give the precisions."""
    on_cuda = torch.cuda.is_available()
    precisions = defaultdict(set)
    for name, value in settings:
        if (role := _ROLES.get(name.rpartition(".")[2])) and value:
            asked: Any = "fp32" if value == "no" else value
            precisions[role].add(resolve_precision(asked, on_cuda=on_cuda, is_vae=role == "vae"))
    versions = {"fastvideo-flows": package_version(), "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    if on_cuda:
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return Environment(
        device=device_name(default_device()),
        precision=", ".join(f"{role} {'/'.join(sorted(used))}" for role, used in sorted(precisions.items())),
        attention_backend=DIFFUSERS_ATTN_BACKEND,
        versions=versions,
    )
