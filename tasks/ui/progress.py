"""Shows progress: as a bar on a terminal or else a line when it has changed, and as an artifact and logs in Prefect."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from fastvideo_core.executor import LocalExecutor, Worker, Workers, WorkerSpec
from fastvideo_core.files.markdown import escape_markdown
from fastvideo_core.files.text import printable
from fastvideo_core.process.meter import Meter, MeterReading
from tasks.runtime.accounts import charged
from tasks.ui.live_link import show_live_progress
from tasks.ui.runs import Artifact, log_line
from tasks.ui.terminal import console

_REFRESH_SECONDS = 0.25
_SILENT_SECONDS = 4
_MIN_PREFECT_LOG_SECONDS = 15
_MAX_LOG_SECONDS = 60

_open_bars: list["Bar"] = []


class _ProgressLog:
    """Writes a step's line to a log when its count has changed. The longer the step has run, the rarer the lines."""

    def __init__(self, write: Callable[[str], None], min_seconds: float) -> None:
        self._write = write
        self._min_seconds = min_seconds
        self._last: MeterReading | None = None

    def is_due(self, reading: MeterReading) -> bool:
        interval = min(max(reading.seconds / 10, self._min_seconds), _MAX_LOG_SECONDS)
        return reading.seconds - (self._last.seconds if self._last else 0) > interval

    def write_if_changed(self, reading: MeterReading, line: str) -> None:
        if not self._last or (reading.done, reading.total) != (self._last.done, self._last.total):
            self._last = reading
            self._write(line)


class Bar:
    """A step's progress. Without a total it shows only its elapsed time, and only if the terminal has been silent.

    If several bars are open, only the innermost one reports. `under_way` counts the items done within unfinished jobs.
    """

    def __init__(self, label: str, total: int | None = None, under_way: Callable[[], int] = lambda: 0) -> None:
        self.meter = Meter(label, total, under_way)
        self._note = ""
        columns = (TextColumn("{task.description:<9}"), BarColumn(20), TextColumn("{task.fields[text]}", markup=False))
        self._progress = Progress(*columns, console=console, auto_refresh=False)
        self._id = self._progress.add_task(label, text="")
        self._artifact = Artifact("progress", f"progress {label}")
        self._ended = threading.Event()
        self._published_at = time.monotonic()
        self._console_log = _ProgressLog(console.print, _SILENT_SECONDS)
        self._prefect_log = _ProgressLog(log_line, _MIN_PREFECT_LOG_SECONDS)
        self._reporter = threading.Thread(target=contextvars.copy_context().run, args=[self._report_loop], daemon=True)

    def __enter__(self) -> Self:
        _open_bars.append(self)
        log_line(f"{self.meter.label}: started")
        if self.meter.reading().total:
            self._show()
            self._publish()
        self._reporter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        _open_bars.remove(self)
        self._reporter.join()
        if self.meter.reading().total:
            self._show()
            self._prefect_log.write_if_changed(self.meter.reading(), self._line())
            self._publish()
        if self._progress.live.is_started:
            self._progress.stop()

    def advance(self, count: int, note: str = "") -> None:
        self._note = printable(note)  # before rich measures it
        self.meter.advance(count)

    def _report_loop(self) -> None:
        while not self._ended.wait(_REFRESH_SECONDS):
            if _open_bars[-1:] != [self]:
                continue
            reading = self.meter.reading()
            is_silent = time.monotonic() - console.last_output > _SILENT_SECONDS
            if console.is_terminal:
                if is_silent or reading.total:
                    self._show()
            elif is_silent and self._console_log.is_due(reading):
                self._show()
            if time.monotonic() - self._published_at > _SILENT_SECONDS:
                self._publish()
            if self._prefect_log.is_due(reading):
                self._prefect_log.write_if_changed(reading, self._line())

    def _show(self) -> None:
        reading = self.meter.reading()
        if console.is_terminal and reading.total:
            self._progress.update(self._id, completed=reading.done, total=reading.total, text=f"{reading} {self._note}")
            self._progress.start()
            self._progress.refresh()
        elif console.is_terminal:
            console.print(self._line())
        else:
            self._console_log.write_if_changed(reading, self._line())

    def _publish(self) -> None:
        reading = self.meter.reading()
        if reading.total:
            self._artifact.publish(round(100 * reading.done / reading.total, 1), escape_markdown(self._line()))
            show_live_progress(self.meter)
        self._published_at = time.monotonic()

    def _line(self) -> str:
        return f"{self.meter.label}: {self.meter.reading()} {self._note}".strip()


@contextmanager
def show_progress(label: str, total: int | None = None, under_way: Callable[[], int] = lambda: 0) -> Iterator[Meter]:
    with Bar(label, total, under_way) as bar:
        yield bar.meter


class TerminalExecutor(LocalExecutor):
    """Runs a stage in this process, for a command that needs neither Ray nor Prefect, and shows its progress."""

    progress = staticmethod(show_progress)

    def start(self, spec: WorkerSpec[Worker], jobs: int) -> AbstractContextManager[Workers[Worker]]:
        return charged(super().start(spec, jobs))
