"""The worker that judges a nightly run. It runs where the models ran, so the device that it sees is theirs."""

import json
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from importlib import metadata
from statistics import median
from typing import Any

import torch
from diffusers.utils.constants import DIFFUSERS_ATTN_BACKEND
from safetensors.torch import save
from torch import Tensor

from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.downsample import bin_means
from fastvideo_core.evaluation.nightly.cases import DISTILLED, ROLLOUT, TRAINED, NightlyCase
from fastvideo_core.evaluation.nightly.comparison import BaselineComparison, CaseWithFiles
from fastvideo_core.evaluation.nightly.evidence import (
    GATE,
    OVERFIT,
    CaseEvidence,
    Environment,
    Evidence,
    EvidenceVideo,
    NightlyCheck,
    NightlyResult,
    Outcome,
    Status,
    Tolerances,
)
from fastvideo_core.evaluation.nightly.folder import NightlyFolder
from fastvideo_core.evaluation.output_folders import JUDGEMENT_FILE, SCORES_FILE
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.defaults import resolve_precision
from fastvideo_core.models.devices import default_device, device_name
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelSettings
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


class Inspector:
    """Collects a run's evidence and compares it with the baseline."""

    def __init__(self, location: str, tolerances: Tolerances, gate_throughput: bool) -> None:
        self._folder, self._tolerances, self._gate_throughput = NightlyFolder(location), tolerances, gate_throughput

    def judge(self, run: str, cases: Sequence[NightlyCase]) -> NightlyResult:
        folder = self._folder
        work, files = join(folder.storage.root, folder.work(run)), folder.evidence_of(run)
        keyed = [case for case in cases if case.name not in DISTILLED] or cases  # as in baselines that have none
        environment = current_environment(setting for case in keyed for setting in case.settings.items())
        evidence = Evidence(
            run=run, environment=environment, cases={case.name: collect_evidence(case, work, files) for case in cases}
        )
        checks = list(_learned(evidence))
        if (found := folder.baseline(environment)) is None:
            return NightlyResult(run=run, status="no_baseline", checks=checks, evidence=evidence)

        baseline, baseline_files = found
        for name in sorted(evidence.cases.keys() ^ baseline.cases.keys()):
            finding = f"only {'this run' if name in evidence.cases else 'the baseline'} has it"
            outcome: Outcome = "regressed"
            if name in DISTILLED and name in evidence.cases:  # a baseline of the first release goes on serving
                outcome, finding = "warning", f"{finding}, so only its gate counts until a run is accepted"
            checks.append(NightlyCheck(case=name, subject="case", outcome=outcome, finding=finding))
        for case in cases:
            if case.name in baseline.cases:
                checks += self._compare(case, CaseWithFiles(evidence.cases[case.name], files), baseline, baseline_files)
        status: Status = "regressed" if any(check.outcome == "regressed" for check in checks) else "passed"
        return NightlyResult(
            run=run,
            status=status,
            checks=checks,
            evidence=evidence,
            baseline=baseline.run,
            differences=_differences(baseline, evidence),
        )

    def _compare(
        self, case: NightlyCase, now: CaseWithFiles, baseline: Evidence, files: Storage
    ) -> Iterator[NightlyCheck]:
        stored = baseline.cases[case.name]
        if lost := [name for name in baseline.files if name.startswith(f"{case.name}/") and not files.size(name)]:
            finding = f"{files.root}/{lost[0]} is gone; restore it, or accept a new baseline"
            yield NightlyCheck(case=case.name, subject="baseline", outcome="regressed", finding=finding)
            return
        comparison = BaselineComparison(case.name, now, CaseWithFiles(stored, files), self._tolerances)
        yield from comparison.tensors()
        if case.name in TRAINED:
            names = "model_path", "cache_dir"
            model = ModelSettings.parse({name: case.settings[f"preprocess.{name}"] for name in names})
            yield from comparison.loss()
            yield from comparison.videos(_encoder(model))
        yield from comparison.student()
        yield from comparison.throughput(gate=self._gate_throughput)


def _encoder(settings: ModelSettings) -> Callable[[Tensor], Tensor]:
    model = open_model(settings.model_path, settings.cache)
    vae = model.family.vae(model, "fp32", default_device())
    return lambda frames: normalize(vae.encode(frames[None])[0], model.geometry)


def _learned(evidence: Evidence) -> Iterator[NightlyCheck]:
    """Check that each case has learned. It needs no baseline, and keeps a bad run from becoming one."""
    for name, case in evidence.cases.items():
        for holds, finding in case.criteria:
            yield NightlyCheck(case=name, subject=GATE, outcome="passed" if holds else "regressed", finding=finding)
        if case.min_ssim is not None:
            holds = case.ssim_mean is not None and case.ssim_mean >= case.min_ssim
            measured = "no SSIM" if case.ssim_mean is None else f"SSIM {case.ssim_mean:.3f}"
            finding = f"{measured} against the references (at least {case.min_ssim:g})"
            yield NightlyCheck(case=name, subject=OVERFIT, outcome="passed" if holds else "regressed", finding=finding)


def _differences(baseline: Evidence, now: Evidence) -> dict[str, tuple[str, str]]:
    def described(evidence: Evidence) -> dict[str, str]:
        cases = {name: evidence.cases[name] for name in baseline.cases.keys() & now.cases.keys()}
        settings = {f"{name}.{key}": value for name, case in cases.items() for key, value in case.settings.items()}
        return evidence.environment.versions | dict(sorted(settings.items()))

    before, after = described(baseline), described(now)
    pairs = {name: (before.get(name, "absent"), after.get(name, "absent")) for name in before | after}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def collect_evidence(case: NightlyCase, work: str, kept: Storage) -> CaseEvidence:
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
        judged = json.loads(Storage(join(folder, "judgement")).read(JUDGEMENT_FILE))
        student = {name: judged["scores"]["student"][name] for name in _STUDENT}
        found |= {"student": student, "criteria": [(each["passed"], each["finding"]) for each in judged["criteria"]]}
        return CaseEvidence(**found, steps=len(losses), loss=bin_means(losses, _LOSS_POINTS), throughput=rates)
    validation = Storage(join(folder, "validation"))
    summary = json.loads(validation.read(SCORES_FILE))
    videos = [
        EvidenceVideo(caption=each["caption"], file=f"{case.name}/{name_of(each['video'])}")
        for each in summary["videos"]
    ]
    for video in videos:
        kept.write(video.file, validation.read(name_of(video.file)))
    if case.validation_seconds:
        rates["videos per minute, with start-up"] = 60 * len(videos) / case.validation_seconds
    return CaseEvidence(
        **found,
        steps=len(losses),
        loss=bin_means(losses, _LOSS_POINTS),
        videos=videos,
        ssim_mean=summary["ssim_mean"],
        min_ssim=case.min_ssim,
        throughput=rates,
    )


def current_environment(settings: Iterable[tuple[str, Any]]) -> Environment:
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
