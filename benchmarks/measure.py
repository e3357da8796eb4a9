"""Timing one `fvflow` command."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_WITH_PEAK = (
    "import sys; from benchmarks.measure import peak_mb; from flows.cli import main;"
    "status = main(); print(peak_mb()); sys.exit(status)"
)


def peak_mb(process: int | str = "self") -> float:
    """Return a process's peak resident memory from /proc. `ru_maxrss` would include the parent's at the fork."""
    return int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mb: float  # of the command's own process
    summary: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s {self.peak_mb:6.0f} MB"


def measure(*arguments: object, cache: Path, model: object = "tiny", source: Path | None = None) -> Measured:
    """Run an fvflow command, and return its time, peak memory and summary.

    `source` is another checkout of the project, whose code runs instead of this one's.
    """
    command = [sys.executable, "-c", _WITH_PEAK, *map(str, arguments), "--json"]
    command += ["--model-path", str(model)] if model else []
    env = os.environ | {"FVFLOW_CACHE_DIR": str(cache)} | ({"PYTHONPATH": str(source)} if source else {})
    started = time.perf_counter()
    process = subprocess.run(command, env=env, cwd=source, stdout=subprocess.PIPE, check=True)
    summary, peak = process.stdout.splitlines()
    return Measured(time.perf_counter() - started, float(peak), json.loads(summary))


def write_prompts(path: Path, count: int) -> Path:
    with path.open("w") as stream:
        stream.writelines(
            f"a red disc moves left over blue and white dots, and a cyan disc moves up {n}\n" for n in range(count)
        )
    return path
