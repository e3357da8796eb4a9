"""The files through which a training run reports, and reading them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError

EXPORT_NOTE = "fvflow.json"


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def settings(self) -> Path:
        return self.root / "train_settings.json"

    @property
    def export(self) -> Path:
        return self.root / "export"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def log(self) -> Path:
        return self.root / "train.log"

    @property
    def error(self) -> Path:
        return self.root / "error.json"

    def check_ours(self) -> None:
        for path in (self.export, self.metrics):
            if path.exists() and not self.settings.exists():
                raise RequestError(
                    f"{path} was not written by fvflow, and is never overwritten. Choose another --output-dir."
                )

    def last_metrics(self) -> dict[str, Any]:
        """The newest whole line, or nothing."""
        try:
            with self.metrics.open("rb") as stream:
                stream.seek(max(0, self.metrics.stat().st_size - 4096))
                lines = stream.read().split(b"\n")[:-1]
        except FileNotFoundError:
            return {}
        return json.loads(lines[-1]) if lines else {}
