"""Times every command and Python entry from start to exit, as wall time and as the CPU time of all its processes.

`python -m benchmarks.waiting [--large] [--against CHECKOUT_OR_COMMIT] [WORD]...`

With words, only the cases whose names have one of them run, such as `report` or `refused`. `demo`, `nightly` and
`serve` work for minutes or for ever, so only their refusals are timed. `--large` times other cases, on large inputs.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import large_cases
from benchmarks.waiting_cases import PREPARE, REFUSALS, WORK, Case, write_inputs

_PROJECT = Path(__file__).parent.parent
_PACKAGES = ("fastvideo_core", "flows", "tasks")
_SAMPLE_SECONDS = 0.2
# Another checkout runs this one's script, with its own library.
_PREPARE_LARGE = f"""
import runpy, sys, fastvideo_core
sys.path.insert(0, {str(_PROJECT.resolve())!r})
runpy.run_module("benchmarks.large_cases", run_name="__main__")
"""


@dataclass(frozen=True)
class Timing:
    wall: float
    cpu: float

    def __str__(self) -> str:
        return f"{self.wall:8.2f}{self.cpu:8.2f}"


class Checkout:
    """One version of the project, with a working folder and a cache of its own."""

    def __init__(self, source: Path, folder: Path, *, is_large: bool) -> None:
        self._folder = folder / "work"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "RAY_"))}
        self._environment = inherited | {
            "PYTHONPATH": str(source),
            "FVFLOW_CACHE_DIR": str(folder / "cache"),
            "PREFECT_HOME": str(folder / "prefect"),
            "HF_HUB_OFFLINE": "1",
        }
        for package in _PACKAGES:  # as pip does
            compileall.compile_dir(source / package, quiet=1)
        (self._folder / "out").mkdir(parents=True)
        write_inputs(self._folder)
        self.time(Case("preparing", ("-c", PREPARE)))
        if is_large:
            self.time(Case("preparing large inputs", ("-c", _PREPARE_LARGE)))

    def time(self, case: Case) -> Timing:
        cpu_before = _cpu_of_waited_children()
        sampled: dict[int, float] = {}
        with tempfile.TemporaryFile("w+") as log:
            started = time.perf_counter()
            command = [sys.executable, *case.arguments]
            process = subprocess.Popen(command, cwd=self._folder, env=self._environment, stdout=log, stderr=log)
            while process.poll() is None:
                sampled |= _cpu_of_running_children()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
            wall = time.perf_counter() - started
            if process.returncode not in case.statuses:
                log.seek(0)
                sys.exit(f"{case.name} ended with status {process.returncode}:\n{log.read()}")
        # Each is a lower bound. Nobody waits for Ray's processes, and sampling misses the end of each process.
        return Timing(wall, max(_cpu_of_waited_children() - cpu_before, sum(sampled.values())))


def _cpu_of_waited_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _cpu_of_running_children() -> dict[int, float]:
    seconds = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            seconds[child.pid] = times.user + times.system
    return seconds


def _source_of(checkout_or_commit: str, folder: Path) -> Path:
    if Path(checkout_or_commit, "fastvideo_core").is_dir():
        return Path(checkout_or_commit).resolve()
    archive = subprocess.run(["git", "archive", checkout_or_commit], cwd=_PROJECT, stdout=subprocess.PIPE, check=True)
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def _print_row(name: str, ours: Timing, theirs: Timing | None = None) -> None:
    comparison = f"{theirs}{theirs.wall / ours.wall:7.1f}x{theirs.cpu / ours.cpu:7.1f}x" if theirs else ""
    print(f"{name:<36}{ours}{comparison}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", help="another checkout or a commit, which runs each case straight after this one")
    parser.add_argument("--large", action="store_true", help="time the cases of benchmarks.large_cases")
    parser.add_argument("words", nargs="*", default=[""])
    options = parser.parse_args()
    all_cases = large_cases.CASES if options.large else [*WORK, *REFUSALS]
    cases = [case for case in all_cases if any(word in case.name for word in options.words)]
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = [Checkout(_PROJECT.resolve(), Path(scratch, "ours"), is_large=options.large)]
        headings = ["wall", "CPU"]
        if options.against:
            source = _source_of(options.against, Path(scratch, "source"))
            checkouts.append(Checkout(source, Path(scratch, "theirs"), is_large=options.large))
            headings += ["other", "its CPU", "faster", "in CPU"]
        print(f"{'seconds':<36}" + "".join(f"{heading:>8}" for heading in headings))
        for case in cases:
            _print_row(case.name, *(checkout.time(case) for checkout in checkouts))
            if case.is_repeated:
                _print_row(f"{case.name}, again", *(checkout.time(case) for checkout in checkouts))


if __name__ == "__main__":
    main()
