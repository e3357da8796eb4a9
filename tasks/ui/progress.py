"""Progress: a bar on a terminal or a line every few seconds, and an artifact and log lines in Prefect's UI."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from fastvideo_core.executor import LocalExecutor
from fastvideo_core.files.text import printable
from fastvideo_core.process.meter import Meter
from tasks.ui.markdown import inline_code
from tasks.ui.runs import Artifact, log_line
from tasks.ui.terminal import console

_REFRESH_SECONDS = 0.25
_SILENT_SECONDS = 4
_LOG_EVERY_SECONDS = 15

_open: list["Bar"] = []


class Bar:
    """A step's progress. Without a total it shows only its time, and only if nothing else has been said for a while.

    Of several that are open, the innermost speaks.
    """

    def __init__(self, label: str, total: int | None = None, under_way: Callable[[], int] = lambda: 0) -> None:
        self.meter, self._note = Meter(label, total, under_way), ""
        columns = (TextColumn("{task.description:<9}"), BarColumn(20), TextColumn("{task.fields[text]}", markup=False))
        self._progress = Progress(*columns, console=console, auto_refresh=False)
        self._id = self._progress.add_task(label, text="")
        self._artifact, self._ended = Artifact("progress", f"progress {label}"), threading.Event()
        self._published = self._logged = time.monotonic()
        self._reporter = threading.Thread(target=contextvars.copy_context().run, args=[self._report], daemon=True)

    def __enter__(self) -> Self:
        _open.append(self)
        log_line(f"{self.meter.label}: started")
        if self.meter.reading().total:
            self._show()
            self._publish()
        self._reporter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        _open.remove(self)
        self._reporter.join()
        if self.meter.reading().total:
            self._show()
            log_line(self._line())
            self._publish()
        if self._progress.live.is_started:
            self._progress.stop()

    def tick(self, total: int) -> None:
        self.meter.tick(total)

    def advance(self, count: int, note: str = "") -> None:
        self._note = printable(note)  # before rich measures it
        self.meter.advance(count)

    def _report(self) -> None:
        while not self._ended.wait(_REFRESH_SECONDS):
            if _open[-1:] != [self]:
                self._logged = time.monotonic()
                continue
            if console.silent_seconds > _SILENT_SECONDS or (console.is_terminal and self.meter.reading().total):
                self._show()
            if time.monotonic() - self._published > _SILENT_SECONDS:
                self._publish()
            if time.monotonic() - self._logged > _LOG_EVERY_SECONDS:
                self._logged = time.monotonic()
                log_line(self._line())

    def _show(self) -> None:
        if console.is_terminal and (now := self.meter.reading()).total:
            self._progress.update(self._id, completed=now.done, total=now.total, text=f"{now} {self._note}")
            self._progress.start()
            self._progress.refresh()
        else:
            console.print(self._line())

    def _publish(self) -> None:
        if (now := self.meter.reading()).total:
            self._artifact.publish(round(100 * now.done / now.total, 1), inline_code(self._line()))
        self._published = time.monotonic()

    def _line(self) -> str:
        return f"{self.meter.label}: {self.meter.reading()} {self._note}".strip()


class TerminalExecutor(LocalExecutor):
    """Runs a stage in this process, for a command that needs neither Ray nor Prefect, and shows its progress."""

    @contextmanager
    def progress(
        self, label: str, total: int | None = None, under_way: Callable[[], int] = lambda: 0
    ) -> Iterator[Meter]:
        with Bar(label, total, under_way) as bar:
            yield bar.meter
