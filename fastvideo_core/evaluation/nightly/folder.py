"""The nightly's folder: each run's work, the baselines and the history."""

import json
import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.nightly.evidence import EVIDENCE, Environment, Evidence, NightlyResult
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import filesystem, join
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version

Stored = TypeVar("Stored", bound=BaseModel)

MARK = "fvflow-nightly.json"

_RUN = re.compile(r"\d{8}-\d{6}-\d{3}[0-9a-f]{3}")


def new_run() -> str:
    """Name a run so that names sort by time."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(2)[:3]}"


class NightlyFolder:
    """The nightly's --output-dir."""

    def __init__(self, location: str) -> None:
        self.storage = Storage(location)
        with suppress(FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
            check_format_version(json.loads(self.storage.read(MARK)), location)

    def claim(self) -> None:
        """Refuse a folder that is someone else's, since old runs are deleted from it."""
        self.storage.check_is_ours("the nightly", lambda names: MARK in names)
        if not self.storage.size(MARK):
            self.storage.write(MARK, json.dumps({"format_version": FORMAT_VERSION}).encode())

    @staticmethod
    def work(run: str) -> str:
        return f"runs/{run}"

    def evidence_of(self, run: str) -> Storage:
        return Storage(join(self.storage.root, self.work(run), "evidence"))

    def baseline(self, environment: Environment) -> tuple[Evidence, Storage] | None:
        """Return the baseline that was accepted last for this environment, and its files."""
        folder = f"baselines/{environment.key}"
        for run in reversed(self.storage.children(folder)):
            if _RUN.fullmatch(run) and (evidence := self._read(f"{folder}/{run}/{EVIDENCE}", Evidence)):
                return evidence, Storage(join(self.storage.root, folder, run))
        return None

    def accept(self, evidence: Evidence) -> None:
        """Store a new baseline, which counts once its last file is written. Earlier ones stay."""
        source, folder = self.evidence_of(evidence.run), f"baselines/{evidence.environment.key}/{evidence.run}"
        for file in evidence.files:
            self.storage.write(f"{folder}/{file}", source.read(file))
        self.storage.write(f"{folder}/{EVIDENCE}", evidence.model_dump_json().encode())

    def add(self, result: NightlyResult) -> None:
        self.storage.write(f"history/{result.run}.json", result.model_dump_json().encode())

    def runs(self) -> list[str]:
        """List the runs in the history, from the oldest."""
        names = (name.removesuffix(".json") for name in self.storage.children("history"))
        return [name for name in names if _RUN.fullmatch(name)]

    def result(self, run: str) -> NightlyResult | None:
        return self._read(f"history/{run}.json", NightlyResult)

    def history(self, most: int) -> list[NightlyResult]:
        return [result for result in concurrently(self.result, self.runs()[-most:]) if result]

    def prune(self, keep: int) -> None:
        """Delete the datasets, models and videos of all but the newest runs. History and baselines stay."""
        for run in [name for name in self.storage.children("runs") if _RUN.fullmatch(name)][:-keep]:
            fs, path = filesystem(join(self.storage.root, self.work(run)))
            fs.rm(path, recursive=True)

    def _read(self, name: str, kind: type[Stored]) -> Stored | None:
        try:
            return kind.model_validate_json(self.storage.read(name))
        except FileNotFoundError:
            return None
        except ValidationError:
            raise RequestError(f"{self.storage.root}/{name} is damaged. Restore it, or delete it.") from None
