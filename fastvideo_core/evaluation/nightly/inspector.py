"""Collects the evidence of a nightly regression run, and checks it against the baseline.

This runs on the worker that ran the models, so that it records their device.
"""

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
from fastvideo_core.evaluation.nightly.comparison import BaselineComparison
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
from fastvideo_core.evaluation.nightly.video_measures import VideoMeasurer
from fastvideo_core.evaluation.output_folders import JUDGEMENT_FILE, SCORES_FILE
from fastvideo_core.evaluation.video_features import open_features
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.defaults import CHECKED_FP16, resolve_precision
from fastvideo_core.models.devices import default_device, device_name
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.metrics import MOTION
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.version import package_version

_MAX_ROWS_KEPT = 16
_LOSS_POINTS = 100
_STUDENT_SCORES = ("energy_distance", "detail", "motion", "diversity", "content_diversity")
_RATE_UNITS = {"vae": "clips encoded per second", "rollout": "rollouts per second"}
_LIBRARIES = "accelerate av diffusers numpy peft pillow prefect pyarrow ray tokenizers torch transformers".split()
# The settings that enter the environment's key, each with its label. Adding a setting that has a default would change
# every key, so that no stored baseline would be found.
_PRECISION_LABELS = {
    "base_precision": "base",
    "dit_precision": "dit",
    "image_encoder_precision": "image_encoder",
    "mixed_precision": "training",
    "text_encoder_precision": "text_encoder",
    "transformer_precision": "transformer",
    "vae_precision": "vae",
}


class Inspector:
    def __init__(self, location: str, tolerances: Tolerances, gate_throughput: bool) -> None:
        self._folder = NightlyFolder(location)
        self._tolerances = tolerances
        self._gate_throughput = gate_throughput

    def judge(self, run: str, cases: Sequence[NightlyCase]) -> NightlyResult:
        work = join(self._folder.storage.root, self._folder.work(run))
        files = self._folder.evidence_of(run)
        # Distillation cases do not enter the environment's key, since older baselines have none.
        keyed_cases = [case for case in cases if case.name not in DISTILLED] or cases
        environment = current_environment(setting for case in keyed_cases for setting in case.settings.items())
        collected = {case.name: collect_evidence(case, work, files) for case in cases}
        measurers = {case.name: _video_measurer(case, work) for case in cases if case.name in TRAINED}
        for name, measurer in measurers.items():
            collected[name] = collected[name].model_copy(update={"measures": measurer.means(collected[name], files)})
        evidence = Evidence(run=run, environment=environment, cases=collected)
        checks = list(_learning_checks(evidence))
        stored = self._folder.baseline(environment)
        if stored is None:
            return NightlyResult(run=run, status="no_baseline", checks=checks, evidence=evidence)

        baseline, baseline_files = stored
        for name in sorted(evidence.cases.keys() ^ baseline.cases.keys()):
            finding = f"only {'this run' if name in evidence.cases else 'the baseline'} has it"
            outcome: Outcome = "regressed"
            if name in DISTILLED and name in evidence.cases:  # baselines of release 0.1.0 have no such cases
                outcome = "warning"
                finding += ", so only its gate counts until a run is accepted"
            checks.append(NightlyCheck(case=name, subject="case", outcome=outcome, finding=finding))
        for case in cases:
            if expected := baseline.cases.get(case.name):
                current = collected[case.name]
                comparison = BaselineComparison(case.name, current, files, expected, baseline_files, self._tolerances)
                checks += self._compare(case, comparison, measurers.get(case.name))
        status: Status = "regressed" if any(check.outcome == "regressed" for check in checks) else "passed"
        differences = _differences(baseline, evidence)
        return NightlyResult(
            run=run, status=status, checks=checks, evidence=evidence, baseline=baseline.run, differences=differences
        )

    def _compare(
        self, case: NightlyCase, comparison: BaselineComparison, measurer: VideoMeasurer | None
    ) -> Iterator[NightlyCheck]:
        files = comparison.baseline_files
        if lost := [name for name in comparison.baseline.files if not files.size(name)]:
            finding = f"{files.root}/{lost[0]} is gone; restore it, or accept a new baseline"
            yield NightlyCheck(case=case.name, subject="baseline", outcome="regressed", finding=finding)
            return
        yield from comparison.tensors()
        if case.name in TRAINED:
            yield from comparison.loss()
            yield from comparison.videos(_video_encoder(case))
        if measurer:
            yield from comparison.measures(measurer.means(comparison.baseline, files))
        yield from comparison.student()
        yield from comparison.throughput(gate=self._gate_throughput)


def _model_of(case: NightlyCase) -> tuple[Model, Cache]:
    settings = ModelSettings.parse({name: case.settings[f"preprocess.{name}"] for name in ("model_path", "cache_dir")})
    return open_model(settings.model_path, settings.cache), settings.cache


def _video_measurer(case: NightlyCase, work: str) -> VideoMeasurer:
    folder = join(work, case.name)
    return VideoMeasurer(open_features(folder, case.measures, *_model_of(case)), Storage(join(folder, "validation")))


def _video_encoder(case: NightlyCase) -> Callable[[Tensor], Tensor]:
    model, _ = _model_of(case)
    vae = model.family.vae(model, "fp32", default_device())
    return lambda frames: normalize(vae.encode(frames[None])[0], model.geometry)


def _learning_checks(evidence: Evidence) -> Iterator[NightlyCheck]:
    """Check that each case has learned. These checks need no baseline, and a run that fails one cannot be accepted."""
    for name, case in evidence.cases.items():
        for passed, finding in case.criteria:
            yield NightlyCheck(case=name, subject=GATE, outcome="passed" if passed else "regressed", finding=finding)
        if case.min_ssim is not None:
            passed = case.ssim_mean is not None and case.ssim_mean >= case.min_ssim
            measured = "no SSIM" if case.ssim_mean is None else f"SSIM {case.ssim_mean:.3f}"
            finding = f"{measured} against the references (at least {case.min_ssim:g})"
            yield NightlyCheck(case=name, subject=OVERFIT, outcome="passed" if passed else "regressed", finding=finding)


def _differences(baseline: Evidence, current: Evidence) -> dict[str, tuple[str, str]]:
    """Return the library versions and settings that differ, each as (the baseline's, this run's)."""

    def versions_and_settings(evidence: Evidence) -> dict[str, str]:
        cases = {name: evidence.cases[name] for name in baseline.cases.keys() & current.cases.keys()}
        settings = {f"{name}.{key}": value for name, case in cases.items() for key, value in case.settings.items()}
        return evidence.environment.versions | dict(sorted(settings.items()))

    before = versions_and_settings(baseline)
    after = versions_and_settings(current)
    pairs = {name: (before.get(name, "absent"), after.get(name, "absent")) for name in before | after}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def collect_evidence(case: NightlyCase, work: str, files: Storage) -> CaseEvidence:
    """Gather a case's evidence from the run's folder `work`, writing its tensors and videos to `files`."""
    folder = join(work, case.name)
    fields: dict[str, Any] = {"tensors": {}}
    fields["settings"] = {name: str(value).replace(work, "RUN") for name, value in case.settings.items()}
    with closing(open_dataset(join(folder, "dataset"))) as dataset:
        assert dataset.manifest is not None
        tensor_names = [column.name for column in dataset.schema.tensors]
        by_id = sorted((id, position) for position, id in enumerate(dataset.column("id")))
        for id, position in by_id[:_MAX_ROWS_KEPT]:
            row = dataset[position]
            file = f"{case.name}/{id}.safetensors"
            files.write(file, save({name: row[name] for name in tensor_names if row[name] is not None}))
            fields["tensors"][id] = file
        fields["rows"] = len(dataset)
        timing = dataset.manifest.timing
    rates = {
        unit: timing.encoded[name] / timing.models[name] for name, unit in _RATE_UNITS.items() if name in timing.encoded
    }
    if case.name == ROLLOUT:
        return CaseEvidence(**fields, throughput=rates)

    metrics = RunFolder(join(folder, "train")).metrics()
    losses = metrics["train_loss"].values
    rates["training steps per second"] = 1 / median(metrics["step_time"].values)
    fields |= {"steps": len(losses), "loss": bin_means(losses, _LOSS_POINTS)}
    if case.name in DISTILLED:
        judged = json.loads(Storage(join(folder, "judgement")).read(JUDGEMENT_FILE))
        scores = judged["scores"]["student"]
        student = {name: scores[name] for name in _STUDENT_SCORES if scores.get(name) is not None}
        fields["motion_version"] = MOTION.version
        criteria = [(criterion["passed"], criterion["finding"]) for criterion in judged["criteria"]]
        return CaseEvidence(**fields, student=student, criteria=criteria, throughput=rates)
    validation = Storage(join(folder, "validation"))
    summary = json.loads(validation.read(SCORES_FILE))
    videos = []
    for result in summary["videos"]:
        name = name_of(result["video"])
        files.write(f"{case.name}/{name}", validation.read(name))
        videos.append(EvidenceVideo(caption=result["caption"], file=f"{case.name}/{name}"))
    if case.validation_seconds:
        rates["videos per minute, with start-up"] = 60 * len(videos) / case.validation_seconds
    ssim = summary["ssim_mean"]
    return CaseEvidence(**fields, videos=videos, ssim_mean=ssim, min_ssim=case.min_ssim, throughput=rates)


def current_environment(settings: Iterable[tuple[str, Any]]) -> Environment:
    """Describe this worker. `settings` are every stage's, as (stage.name, value), and give the precisions."""
    on_cuda = torch.cuda.is_available()
    precisions = defaultdict(set)
    for name, value in settings:
        role = _PRECISION_LABELS.get(name.rpartition(".")[2])
        if role and value:
            precision: Any = "fp32" if value == "no" else value
            resolved = resolve_precision(precision, on_cuda=on_cuda, is_vae=role == "vae")
            # Checked fp16 is held to TF32's error, so it is compared with the baselines that were made in TF32.
            precisions[role].add("tf32" if resolved == CHECKED_FP16 else resolved)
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
