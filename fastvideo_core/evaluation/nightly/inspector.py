"""The worker that judges a nightly run. It runs where the models ran, so the device that it sees is theirs."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from fastvideo_core.evaluation.nightly.cases import DISTILLED, TRAINED, NightlyCase
from fastvideo_core.evaluation.nightly.collecting import collect, this_environment
from fastvideo_core.evaluation.nightly.comparison import BaselineComparison, Side
from fastvideo_core.evaluation.nightly.evidence import (
    GATE,
    OVERFIT,
    Evidence,
    NightlyCheck,
    NightlyResult,
    Outcome,
    Status,
)
from fastvideo_core.evaluation.nightly.folder import NightlyFolder
from fastvideo_core.evaluation.nightly.settings import Tolerances
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.devices import default_device
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelSettings


class Inspector:
    """Collects a run's evidence and compares it with the baseline."""

    def __init__(self, location: str, tolerances: Tolerances, gate_throughput: bool) -> None:
        self._folder, self._tolerances, self._gate_throughput = NightlyFolder(location), tolerances, gate_throughput

    def judge(self, run: str, cases: Sequence[NightlyCase]) -> NightlyResult:
        folder = self._folder
        work, files = join(folder.storage.root, folder.work(run)), folder.evidence_of(run)
        keyed = [case for case in cases if case.name not in DISTILLED] or cases  # as in baselines that have none
        environment = this_environment(setting for case in keyed for setting in case.settings.items())
        evidence = Evidence(
            run=run, environment=environment, cases={case.name: collect(case, work, files) for case in cases}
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
                checks += self._compare(case, Side(evidence.cases[case.name], files), baseline, baseline_files)
        status: Status = "regressed" if any(check.outcome == "regressed" for check in checks) else "passed"
        return NightlyResult(
            run=run,
            status=status,
            checks=checks,
            evidence=evidence,
            baseline=baseline.run,
            differences=_differences(baseline, evidence),
        )

    def _compare(self, case: NightlyCase, now: Side, baseline: Evidence, files: Storage) -> Iterator[NightlyCheck]:
        stored = baseline.cases[case.name]
        if lost := [name for name in baseline.files if name.startswith(f"{case.name}/") and not files.size(name)]:
            finding = f"{files.root}/{lost[0]} is gone; restore it, or accept a new baseline"
            yield NightlyCheck(case=case.name, subject="baseline", outcome="regressed", finding=finding)
            return
        comparison = BaselineComparison(case.name, now, Side(stored, files), self._tolerances)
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
