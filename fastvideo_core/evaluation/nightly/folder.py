"""The output folder of the nightly regression test, with its runs, baselines and history, and a run's summary."""

import json
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self, TypeVar

from pydantic import BaseModel, ValidationError

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.nightly.evidence import Environment, Evidence, NightlyCheck, NightlyResult, Status
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.summary import Block, Bullet, DataTable, Panel, ReportLink, RerunAdvice, Summary
from fastvideo_core.training.run_folder import RunFolder

Stored = TypeVar("Stored", bound=BaseModel)

MARKER_FILE = "fvflow-nightly.json"
EVIDENCE = "evidence.json"

_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d{3}[0-9a-f]{3}")
_MAX_CHECKS_NAMED = 3


def new_run() -> str:
    """Name a run so that names sort by time."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(2)[:3]}"


class NightlyFolder:
    """The nightly's --output-dir."""

    def __init__(self, location: str) -> None:
        self.storage = Storage(location)
        with suppress(FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            check_format_version(json.loads(self.storage.read(MARKER_FILE)), location)

    def claim(self) -> None:
        """Refuse a folder that is someone else's, since old runs are deleted from it."""
        self.storage.check_is_ours("the nightly", lambda names: MARKER_FILE in names)
        if not self.storage.size(MARKER_FILE):  # missing or empty
            self.storage.write(MARKER_FILE, json.dumps({"format_version": FORMAT_VERSION}).encode())

    @staticmethod
    def work(run: str) -> str:
        """Return the folder of a run's datasets, models and videos, relative to the root."""
        return f"runs/{run}"

    def evidence_of(self, run: str) -> Storage:
        return Storage(join(self.storage.root, self.work(run), "evidence"))

    def baseline(self, environment: Environment) -> tuple[Evidence, Storage] | None:
        """Return the baseline that was accepted last for this environment, and its files."""
        folder = f"baselines/{environment.key}"
        for run in reversed(self.storage.children(folder)):
            evidence = self._read(f"{folder}/{run}/{EVIDENCE}", Evidence) if _RUN_NAME.fullmatch(run) else None
            if evidence:
                return evidence, Storage(join(self.storage.root, folder, run))
        return None

    def accept(self, evidence: Evidence) -> None:
        """Store a new baseline. evidence.json is written last, so a partial copy is ignored. Earlier baselines stay."""
        source = self.evidence_of(evidence.run)
        folder = f"baselines/{evidence.environment.key}/{evidence.run}"
        for case in evidence.cases.values():
            for file in case.files:
                self.storage.write(f"{folder}/{file}", source.read(file))
        self.storage.write(f"{folder}/{EVIDENCE}", evidence.model_dump_json().encode())

    def runs(self) -> list[str]:
        """List the runs in the history, from the oldest."""
        names = (name.removesuffix(".json") for name in self.storage.children("history"))
        return [name for name in names if _RUN_NAME.fullmatch(name)]

    def result(self, run: str) -> NightlyResult | None:
        return self._read(f"history/{run}.json", NightlyResult)

    def history(self, limit: int) -> list[NightlyResult]:
        return [result for result in concurrently(self.result, self.runs()[-limit:]) if result]

    def prune(self, keep: int) -> None:
        """Delete the datasets, models and videos of all but the newest runs. History and baselines stay."""
        for run in [name for name in self.storage.children("runs") if _RUN_NAME.fullmatch(name)][:-keep]:
            RunFolder(self.storage.root).remove(self.work(run))

    def _read(self, name: str, kind: type[Stored]) -> Stored | None:
        try:
            return kind.model_validate_json(self.storage.read(name))
        except FileNotFoundError:
            return None
        except ValidationError:
            raise RequestError(f"{self.storage.root}/{name} is damaged. Restore it, or delete it.") from None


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
        return RerunAdvice("A new nightly starts from scratch. To store a baseline, run it with --accept.")


def crashed_run_result(run: str, case: str, error: str) -> NightlyResult:
    check = NightlyCheck(case=case, subject="run", outcome="regressed", finding=f"it broke off with {error}")
    return NightlyResult(run=run, status="regressed", checks=[check])


def add_to_history(folder: NightlyFolder, result: NightlyResult, *, accept: bool) -> NightlyResult:
    """Add a run to the history. With `accept` it becomes the baseline, unless it crashed or did not learn."""
    if accept and result.evidence and result.has_learned:
        folder.accept(result.evidence)
        result = result.model_copy(update={"accepted": True})
    folder.storage.write(f"history/{result.run}.json", result.model_dump_json().encode())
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
    named = "; ".join(map(str, regressed[:_MAX_CHECKS_NAMED]))
    more = f"; and {len(regressed) - _MAX_CHECKS_NAMED} more" if len(regressed) > _MAX_CHECKS_NAMED else ""
    remedy = f"If the change is intended, run again with --accept: {command}"
    if not result.evidence or not result.has_learned:
        remedy = "A run like this cannot be accepted as a baseline."
    return f"The nightly did not pass: {named}{more}. See {location}/report.html. {remedy}"
