"""Runs `fvflow doctor`, and reports its checks and its timings of every kernel variant."""

from pathlib import Path

from benchmarks.race import record, report_races
from benchmarks.wan import Scale, without_clip
from fastvideo_core.preflight.doctor import diagnose
from fastvideo_core.preflight.settings import DoctorSettings


def doctor(root: Path, _: Scale) -> None:
    diagnosis = diagnose(DoctorSettings.parse({"model_path": without_clip(root), "cache_dir": root / "cache"}))
    for check in diagnosis.checks:
        record(check.name, check.detail, passed=check.passed, detail=check.detail)
    report_races(diagnosis.races)
    if not diagnosis.passed:
        raise SystemExit("A check failed.")
