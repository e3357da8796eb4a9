"""A training run's folder, on a disk or in an object store."""

import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.model import INDEX
from fastvideo_core.store.lease import Lease, current_holder, refuse_if_held

SETTINGS = "train_settings.json"
BEGINNING = "beginning.json"
ATTEMPT = "_fvflow/attempt.json"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
LOG = "train.log"
TRACKER_ID = "wandb_id.txt"
EXPORT = "export"
CHECKPOINTS = "checkpoints"
VALIDATION = "validation"
CHECKPOINT_NOTE = "checkpoint.json"
EXPORT_NAME = re.compile(rf"{EXPORT}(?:-\d+)?")

_LEASE_SECONDS = 30


def parsed_metrics(line: bytes) -> dict[str, Any] | None:
    """Parse a line of metrics.jsonl, or return None if it is damaged."""
    with suppress(ValueError):
        if isinstance(values := json.loads(line), dict) and isinstance(values.get("step"), int):
            return values
    return None


class RunFolder:
    """The files of a run, and the lease that keeps a second run out."""

    def __init__(self, location: str) -> None:
        self.storage = Storage(location)

    def location(self, name: str) -> str:
        return join(self.storage.root, name)

    def check_available(self) -> None:
        """Refuse a folder with someone else's results, or one that a living run is using."""
        children = self.storage.children()
        for name in children if SETTINGS not in children else ():
            if name in (METRICS, CHECKPOINTS, VALIDATION, SUMMARY) or EXPORT_NAME.fullmatch(name):
                raise RequestError(
                    f"{self.location(name)} was not written by fvflow, and is never overwritten. Choose another "
                    "--output-dir."
                )
        first = holder = current_holder(self.storage)[1]
        while holder.is_active and holder == first:  # if it died on another node, only its silence tells
            time.sleep(0.5)
            holder = current_holder(self.storage)[1]
        refuse_if_held(self.storage, holder)

    @contextmanager
    def held(self) -> Iterator[Lease]:
        self.check_available()
        with Lease(self.storage, _LEASE_SECONDS) as lease:
            yield lease

    def wait_for_release(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while current_holder(self.storage)[1].is_active and time.monotonic() < deadline:
            time.sleep(0.5)

    def checkpoints(self) -> dict[int, str]:
        """Return the names of the checkpoints' folders, whole or not, by step."""
        found = (re.fullmatch(r"checkpoint-(\d+)", name) for name in self.storage.children(CHECKPOINTS))
        return {int(match[1]): f"{CHECKPOINTS}/{match[0]}" for match in found if match}

    def exports(self) -> list[str]:
        """Return the names of the exports that hold files. Some stores go on listing a folder that has been emptied."""
        return [name for name in self.storage.children() if EXPORT_NAME.fullmatch(name) and self.storage.sizes(name)]

    def has_summary(self) -> bool:
        return self.storage.size(SUMMARY) is not None

    def saved_step(self) -> int:
        """Return the step of the newest checkpoint that has its note, or 0."""
        newest_first = sorted(self.checkpoints().items(), reverse=True)
        return next((step for step, name in newest_first if self.storage.size(f"{name}/{CHECKPOINT_NOTE}")), 0)

    def interruption(self) -> str:
        """Tell the user what a signal has left in the folder."""
        saved, reached = self.saved_step(), int(max(self.metrics().get("step", ([], []))[0], default=0))
        if not saved:
            return "Interrupted before any checkpoint was saved. The same command starts again."
        lost = f" The steps since, up to {reached}, were not saved." if reached > saved else ""
        return f"Interrupted with a checkpoint at step {saved}.{lost} The same command goes on from there."

    def read_json(self, name: str) -> Any:
        """Return a file's value, or None if it is missing or damaged."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self.storage.read(name))

    def write_json(self, name: str, value: Any) -> None:
        self.storage.write(name, json.dumps(value, indent=2).encode())

    def metrics(self) -> dict[str, tuple[list[float], list[float]]]:
        """Return each metric's steps and values. A line that is still being written is left out."""
        try:
            lines = self.storage.read(METRICS).split(b"\n")[:-1]
        except FileNotFoundError:
            return {}
        series: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for line in filter(None, map(parsed_metrics, lines)):
            for name, value in line.items():
                if isinstance(value, int | float):
                    series[name][0].append(line["step"])
                    series[name][1].append(value)
        return dict(series)

    def remove(self, folder: str) -> None:
        """Remove a folder. fsspec's `rm` would take brackets and stars in the run's path for a pattern."""
        if not self.storage.local:
            concurrently(lambda name: self.storage.delete(f"{folder}/{name}"), list(self.storage.sizes(folder)))
        elif os.path.islink(path := self.location(folder)):
            os.unlink(path)
        else:
            with suppress(FileNotFoundError):
                shutil.rmtree(path)

    def discard_exports(self, after: int) -> None:
        """Remove all exports but the export-STEP of step `after` and before."""
        for name in self.exports():
            if name == EXPORT or int(name.rpartition("-")[2]) > after:
                if not os.path.islink(self.location(name)):
                    self.storage.delete(f"{name}/{INDEX}")  # without it, nothing takes what is left for a model
                self.remove(name)

    def rewind(self, step: int) -> None:
        """Remove the summary and the videos of later steps, which are about to be made again."""
        self.storage.delete(SUMMARY)
        for name in self.storage.children(VALIDATION):
            if (match := re.match(r"(?:validation_)?step_(\d+)", name)) and int(match[1]) > step:
                self.storage.delete(f"{VALIDATION}/{name}")
