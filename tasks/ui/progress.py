"""Progress: a bar with an ETA on a terminal, an occasional line in a log, and an artifact in Prefect's UI."""

import threading
import time
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from fastvideo_core.files.text import printable
from tasks.ui.artifacts import Artifact, literal
from tasks.ui.terminal import console as console

_LINE_EVERY_SECONDS = 15
_PUBLISH_EVERY_SECONDS = 3


class Bar:
    """A step's progress. It appears with the first total, so a step with nothing to do prints nothing."""

    def __init__(self, label: str, total: int | None = None) -> None:
        columns = (TextColumn("{task.description:<9}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._progress = Progress(
            *columns,
            TextColumn("ETA"),
            TimeRemainingColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=console,
            disable=not console.is_terminal,
            speed_estimate_period=3600,  # a shard can take many minutes
        )
        self._id = self._progress.add_task(label, total=total, note="")
        self._task = self._progress.tasks[0]
        self._lock = threading.Lock()
        self._printed = self._published = time.monotonic()
        self._artifact = Artifact("progress", f"progress {label}")

    def __enter__(self) -> Self:
        if self._task.total:
            self._progress.start()
            self._publish()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._progress.stop()
        elif self._task.total:
            self._print_line()
        self._publish()

    def tick(self, total: int) -> None:
        """Count one more of `total`. After the last, another tick begins a new round."""
        with self._lock:
            if self._task.finished:
                self._progress.reset(self._id)
            self._progress.update(self._id, total=total)
            self._progress.start()
            self.advance(1)

    def advance(self, count: int, note: str = "") -> None:
        self._progress.update(self._id, advance=count, note=printable(note))  # before rich measures it
        if time.monotonic() - self._published > _PUBLISH_EVERY_SECONDS:
            self._publish()
        if (
            not console.is_terminal
            and time.monotonic() - self._printed > _LINE_EVERY_SECONDS
            and not self._task.finished
        ):
            self._print_line()

    def _print_line(self) -> None:
        self._printed = time.monotonic()
        console.print(self._line())

    def _publish(self) -> None:
        if self._task.total:
            self._artifact.publish(round(self._task.percentage, 1), literal(self._line()))
        self._published = time.monotonic()

    def _line(self) -> str:
        task = self._task
        eta = f", ETA {timedelta(seconds=int(task.time_remaining))}" if task.time_remaining else ""
        elapsed = timedelta(seconds=int(task.elapsed or 0))
        return (
            f"{task.description}: {task.completed:.0f}/{task.total:.0f} in {elapsed}{eta} {task.fields['note']}".strip()
        )
