"""From what a case's stages stored to the evidence that is compared and kept."""

import json
from contextlib import closing
from statistics import median
from typing import Any

from safetensors.torch import save

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.downsample import binned
from fastvideo_core.evaluation.nightly.cases import DISTILLED, ROLLOUT, NightlyCase
from fastvideo_core.evaluation.nightly.evidence import CaseEvidence, Video
from fastvideo_core.evaluation.output_folders import JUDGEMENT, SCORES
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.training.run_folder import RunFolder

_ROWS = 16
_LOSS_POINTS = 100
_STUDENT = ("energy_distance", "detail", "motion", "diversity")
_RATES = {"vae": "clips encoded per second", "rollout": "rollouts per second"}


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
