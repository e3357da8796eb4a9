"""The task that trains: it starts torchrun, and turns the ranks' output into progress, a log and errors."""

import logging
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from fastvideo_core.errors import StoppedError
from fastvideo_core.executor import JobTask
from fastvideo_core.files.backoff import storage_errors
from fastvideo_core.process.lifetime import SAVING_SECONDS
from fastvideo_core.training.messages import Kind, RankMessage
from fastvideo_core.training.run_folder import LOG_MARK, SUMMARY, RunFolder
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import TrainSummary
from tasks.executor import RayExecutor
from tasks.runtime.cluster import Cluster
from tasks.runtime.signals import ignore_repeats, signal_errors
from tasks.runtime.torchrun import CrashError, Poll, is_on_cluster, start_torchruns
from tasks.ui.page import LossCurve
from tasks.ui.progress import Bar

log = logging.getLogger("fastvideo_core.training")

_SAVE_SECONDS = 30
_LOG_BYTES = 8 << 20
_RETRY_DELAYS = (1.0, 10.0, 60.0)
# What torchrun prints when a signal has reached it, or the rank that ended first.
_SIGNALLED = re.compile(r"\] (failed \(exitcode: (130|-15|-2)\)|Received \S+ death signal)")


def launch_training(settings: TrainSettings, executor: RayExecutor, retries: int) -> TrainSummary:
    """Run the ranks to their end. A retry resumes from the newest checkpoint, as running the command again would."""
    name = _with_expert("train", settings)
    task = JobTask(
        "train", name, lambda attempt: _run_ranks(settings, executor.cluster), retries, _has_crashed, _RETRY_DELAYS
    )
    summary: TrainSummary = executor.run(task)
    return summary


def _with_expert(name: str, settings: TrainSettings) -> str:
    return f"{name} {settings.expert}-noise expert" if settings.expert else name


def _planned_steps(settings: TrainSettings) -> int | None:
    """Return None for a length in epochs, which only the ranks turn into steps."""
    return None if settings.max_train_epochs else settings.max_train_steps


def _has_crashed(error: BaseException) -> bool:
    return isinstance(error, CrashError)


def _run_ranks(settings: TrainSettings, cluster: Cluster) -> TrainSummary:
    folder = RunFolder(settings.output_dir)
    folder.check_available()
    statuses: list[int | None] = [None]  # each torchrun's exit status, or None while it runs
    with (
        _RankMonitor(folder, settings) as monitor,
        folder.launching(_planned_steps(settings)),
        ExitStack() as cleanup,
    ):
        cleanup.push(lambda _, error, __: monitor.wait_for_ranks(error))
        with start_torchruns(settings, cluster) as poll:
            if not is_on_cluster(settings, cluster):  # read the last output at exit. Ray actors are gone by then
                cleanup.callback(monitor.follow, poll)
            try:
                while None in statuses and not any(statuses):
                    statuses = monitor.follow(poll)
            except signal_errors():
                ignore_repeats()
                log.warning("Stopping. Training first ends its step and saves; a second signal ends it at once.")
                if not is_on_cluster(settings, cluster):
                    cluster.disconnect()
                raise
    if any(statuses):
        raise monitor.error()
    return TrainSummary.model_validate(folder.read_json(SUMMARY))


@contextmanager
def report_checkpoint_on_signal(settings: TrainSettings) -> Iterator[None]:
    """If a signal interrupts the block, add to the message which checkpoint the run's folder holds."""
    try:
        yield
    except StoppedError:
        raise StoppedError(_interruption(settings)) from None
    except signal_errors() as error:
        error.add_note(_interruption(settings))
        raise


def _interruption(settings: TrainSettings) -> str:
    """Say what was saved. Of a pair, that is only one expert's run, so name it."""
    message = RunFolder(settings.output_dir).interruption()
    return f"The {settings.expert}-noise expert's run: {message}" if settings.expert else message


class _RankMonitor:
    """Reads the ranks' output, and turns it into progress, warnings, train.log and the error that ended them."""

    def __init__(self, folder: RunFolder, settings: TrainSettings) -> None:
        self._folder = folder
        self._bar = Bar(_with_expert("train", settings), _planned_steps(settings))
        self._last_step = folder.saved_step()
        self._bar.meter.start_at(self._last_step)
        self._loss = LossCurve(folder, _with_expert("loss", settings))
        self._final_messages: dict[Kind, RankMessage] = {}
        self._causes: list[str] = []  # only the first counts: a crash stalls the other ranks, and vice versa
        self._is_signalled = False
        self._log = deque[bytes](maxlen=_LOG_BYTES // 100)
        self._saved_at = 0.0
        self._log_name = folder.log_name()
        with suppress(FileNotFoundError):
            self._log += folder.storage.read(self._log_name).splitlines(keepends=True)
        self._log.append(LOG_MARK + b"starting the ranks\n")

    def __enter__(self) -> "_RankMonitor":
        self._save_log()
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__()
        self._try_saving_log()

    def follow(self, poll: Poll) -> list[int | None]:
        """Read the torchruns' new output, and return each one's exit status."""
        results = poll()
        output = "".join(text for _, text in results)
        self._is_signalled |= bool(_SIGNALLED.search(output))
        self._log += output.encode().splitlines(keepends=True)
        for line in output.splitlines():
            if message := RankMessage.parse(line):
                self._receive(message)
            elif "Error: " in line and "ChildFailed" not in line:
                self._causes.append(line)
        if output and time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._try_saving_log()
        return [status for status, _ in results]

    def _receive(self, message: RankMessage) -> None:
        if "step" in message.data:
            self._bar.meter.expect(message.data["last_step"])
            if message.data["step"] <= self._last_step:  # the run restarts, or resumes from an older checkpoint
                self._last_step = message.data["step"] - 1
                self._bar.meter.start_at(self._last_step)
            self._bar.advance(message.data["step"] - self._last_step, f"loss {message.data['loss']:.4f}")
            self._last_step = message.data["step"]
        elif message.kind == "note":
            log.warning("%s", message.text)
        else:
            self._final_messages.setdefault(message.kind, message)
        if message.kind == "stalled":
            self._causes.append(message.text)

    def wait_for_ranks(self, error: BaseException | None) -> None:
        """Wait until the ranks release the run's lease. They may still be saving after their torchrun has ended."""
        is_second_signal = isinstance(error, signal_errors()) and isinstance(error.__context__, signal_errors())
        if not is_second_signal and "refused" not in self._final_messages:
            self._folder.wait_for_release(SAVING_SECONDS)

    def error(self) -> Exception:
        """Return the error that explains why the ranks ended early."""
        if message := self._final_messages.get("refused") or self._final_messages.get("failed"):
            return message.error()
        if "stopped" in self._final_messages or (self._is_signalled and "stalled" not in self._final_messages):
            return StoppedError("Interrupted.")
        cause = next(iter(self._causes), "A rank was killed.").strip()
        log_file = self._folder.location(self._log_name)
        error = CrashError(f"Training ended early. {cause} See {log_file}. Its checkpoints are kept.")
        log.warning("%s", error)
        return error

    def _try_saving_log(self) -> None:
        """Save the log and redraw the loss. A storage error must not end training, nor hide the ranks' own error."""
        try:
            self._save_log()
            self._loss.show()
        except storage_errors():
            self._saved_at = time.monotonic()

    def _save_log(self) -> None:
        self._folder.storage.write(self._log_name, b"".join(self._log))
        self._saved_at = time.monotonic()
