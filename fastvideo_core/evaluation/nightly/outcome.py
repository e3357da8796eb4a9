"""Entering a run in the history, and what that means for whoever started it."""

import shlex
from collections.abc import Iterator
from typing import Self

from fastvideo_core.evaluation.nightly.evidence import GATE, OVERFIT, Environment, NightlyCheck, NightlyResult, Status
from fastvideo_core.evaluation.nightly.folder import NightlyFolder
from fastvideo_core.summary import Block, Bullet, DataTable, Panel, ReportLink, RerunAdvice, Summary

_NAMED = 3


class NightlySummary(Summary):
    """How a nightly run compares with its baseline, and where its report is."""

    run: str
    status: Status
    checks: list[NightlyCheck]
    baseline: str | None
    differences: dict[str, tuple[str, str]]
    accepted: bool
    environment: Environment | None
    output_dir: str
    report: str | None = None
    warnings: list[str]

    @classmethod
    def of(cls, result: NightlyResult, location: str) -> Self:
        return cls(
            **result.model_dump(exclude={"evidence"}),
            environment=result.evidence.environment if result.evidence else None,
            output_dir=location,
            warnings=[str(check) for check in result.with_outcome("warning")],
        )

    def describe(self) -> Iterator[Block]:
        passed = sum(check.outcome == "passed" for check in self.checks)
        against = f" against the baseline {self.baseline}" if self.baseline else ""
        yield f"Status: {self.status}; {passed} of {len(self.checks)} checks passed{against}."
        yield from (Bullet(str(check)) for check in self.checks if check.outcome == "regressed")
        for name, (before, after) in self.differences.items():
            yield f"Differs from the baseline: {name} {before} -> {after}"
        if self.accepted and self.environment:
            yield f"This run is now the baseline for {self.environment.device}."
        if self.report:
            yield ReportLink(self.report)

    def panels(self) -> Iterator[Panel]:
        checks = sorted(self.checks, key=lambda check: ("regressed", "warning", "passed").index(check.outcome))
        accepted = " Accepted as the baseline." if self.accepted else ""
        yield Panel("checks", f"Status: {self.status}.{accepted}", DataTable([check.model_dump() for check in checks]))
        if self.differences:
            rows = [(name, *values) for name, values in self.differences.items()]
            table = DataTable.of(("name", "baseline", "this run"), rows)
            yield Panel("differences", "The versions and settings that are not the baseline's.", table)

    def rerun_advice(self) -> RerunAdvice:
        return RerunAdvice("A new nightly starts from scratch. To store a baseline, set its parameter accept.")


def broken_off(run: str, case: str, error: str) -> NightlyResult:
    check = NightlyCheck(case=case, subject="run", outcome="regressed", finding=f"it broke off with {error}")
    return NightlyResult(run=run, status="regressed", checks=[check])


def enter(folder: NightlyFolder, result: NightlyResult, *, accept: bool) -> NightlyResult:
    """Add a run to the history, and accept it if asked, unless it broke off or did not learn."""
    has_learned = all(check.subject not in (OVERFIT, GATE) for check in result.with_outcome("regressed"))
    if accept and result.evidence and has_learned:
        folder.accept(result.evidence)
        result = result.model_copy(update={"accepted": True})
    folder.add(result)
    return result


def failure_message(result: NightlyResult, location: str, config: str | None = None) -> str | None:
    """Say why the run fails, if it does. `config` is the run's --config."""
    if result.accepted or result.status == "passed":
        return None
    config_flag = ["--config", config] if config else []
    command = shlex.join(["fvflow", "nightly", "--output-dir", location, *config_flag, "--accept"])
    regressed = result.with_outcome("regressed")
    if not regressed and result.evidence:
        environment = result.evidence.environment
        return (
            f"There is no baseline for {environment.device} with {environment.attention_backend} attention at these "
            f"precisions, so nothing was compared. To store one, run again with --accept: {command}"
        )
    named = "; ".join(map(str, regressed[:_NAMED]))
    more = f"; and {len(regressed) - _NAMED} more" if len(regressed) > _NAMED else ""
    remedy = f"If the change is intended, run again with --accept: {command}"
    if not result.evidence or any(check.subject in (OVERFIT, GATE) for check in regressed):
        remedy = "A run like this cannot be accepted as a baseline."
    return f"The nightly did not pass: {named}{more}. See {location}/report.html. {remedy}"
