"""A training run's folder, on a disk or in an object store."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.locations import filesystem, join
from fastvideo_core.files.objects import Objects
from fastvideo_core.models.model import EXPORT_NOTE
from fastvideo_core.store.lease import Lease, current_holder, refuse_if_held

SETTINGS = "train_settings.json"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
LOG = "train.log"
TRACKER_ID = "wandb_id.txt"
EXPORT = "export"
CHECKPOINTS = "checkpoints"
VALIDATION = "validation"

_LEASE_SECONDS = 30


class RunFolder:
    def __init__(self, location: str) -> None:
        self.objects = Objects(location)

    def location(self, name: str) -> str:
        return join(self.objects.root, name)

    def check_available(self) -> None:
        """Refuse a folder with someone else's results, or one that a living run is using."""
        children = self.objects.children()
        for name in {EXPORT, METRICS, CHECKPOINTS, VALIDATION, SUMMARY}.intersection(children):
            if SETTINGS not in children:
                raise RequestError(
                    f"{self.location(name)} was not written by fvflow, and is never overwritten. Choose another "
                    "--output-dir."
                )
        first = holder = current_holder(self.objects)[1]
        while holder.is_active and holder == first:  # if it died on another node, only its silence tells
            time.sleep(0.5)
            holder = current_holder(self.objects)[1]
        refuse_if_held(self.objects, holder)

    @contextmanager
    def held(self) -> Iterator[Lease]:
        self.check_available()
        with Lease(self.objects, _LEASE_SECONDS) as lease:
            yield lease

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self.objects.read(name))

    def write_json(self, name: str, value: Any) -> None:
        self.objects.write(name, json.dumps(value, indent=2).encode())

    def metrics(self) -> dict[str, tuple[list[float], list[float]]]:
        """Each metric's steps and values. A line that is still being written is left out."""
        try:
            lines = self.objects.read(METRICS).split(b"\n")[:-1]
        except FileNotFoundError:
            return {}
        series: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for line in map(json.loads, filter(None, lines)):
            for name, value in line.items():
                if isinstance(value, int | float):
                    series[name][0].append(line["step"])
                    series[name][1].append(value)
        return dict(series)

    @with_backoff
    def remove(self, folder: str) -> None:
        fs, path = filesystem(self.location(folder))
        with suppress(FileNotFoundError):
            fs.rm(path, recursive=True)

    def rewind(self, step: int) -> None:
        """Remove the videos and exports of later steps, which are about to be made again."""
        self.objects.delete(SUMMARY)
        for name in self.objects.children(VALIDATION):
            if (match := re.match(r"(?:validation_)?step_(\d+)", name)) and int(match[1]) > step:
                self.objects.delete(f"{VALIDATION}/{name}")
        for name in self.objects.children():
            if (
                re.fullmatch(rf"{EXPORT}-\d+", name)
                and (self.read_json(f"{name}/{EXPORT_NOTE}") or {}).get("steps", step) > step
            ):
                self.remove(name)
