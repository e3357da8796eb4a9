"""The train task: it starts the torchruns and follows them."""

import logging
import time
from collections import deque
from contextlib import suppress
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.models.model import Model
from fastvideo_core.planning.settings import DatasetSettings
from fastvideo_core.training.checks import check_task, mesh_shape, trained_component
from fastvideo_core.training.messages import heard
from fastvideo_core.training.run_folder import LOG, SUMMARY, RunFolder
from fastvideo_core.training.settings import TrainSettings
from tasks.runtime.cluster import Cluster
from tasks.runtime.training_nodes import CrashError, torchruns
from tasks.task import task
from tasks.ui.progress import Bar

log = logging.getLogger("fastvideo_core.training")

_SAVE_SECONDS = 30
_LOG_BYTES = 8 << 20


def _crashed(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.data, CrashError)


@task(name="train", retry_condition_fn=_crashed, retry_delay_seconds=[1, 10, 60])
def launch_training(settings: TrainSettings, cluster: Cluster) -> dict[str, Any]:
    """A retry resumes from the newest checkpoint, as running the command again would."""
    folder = RunFolder(settings.output_dir)
    folder.check_available()
    statuses: list[int | None] = [None]
    with _Follower(folder, settings.max_train_steps) as follower, torchruns(settings, cluster) as poll:
        while None in statuses and not any(statuses):
            news = poll()
            statuses = [status for status, _ in news]
            follower.read("".join(output for _, output in news))
    if any(statuses):
        raise follower.error()
    summary: dict[str, Any] = folder.read_json(SUMMARY)
    return summary


@task(name="check training")
def check_training(settings: TrainSettings, model: Model, dataset: DatasetSettings | None = None) -> None:
    """From the configs alone. `dataset` is one that has yet to be preprocessed."""
    trained_component(settings, model)
    model.check_complete()
    if settings.ranks_per_node:
        mesh_shape(settings, settings.ranks_per_node * (settings.nnodes or 1))
    if dataset and dataset.output_dir in dict(settings.datasets):
        check_task(settings, model, dataset.preprocess_task)


@task(name="forecast training")
def forecast_training(settings: TrainSettings) -> dict[str, Any]:
    from fastvideo_core.training.forecast import forecast

    return forecast(settings)


class _Follower:
    """Turns the ranks' output into progress, notices, the end of train.log and an error."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        self._folder, self._bar, self._done = folder, Bar("train", steps), 0
        self._endings: dict[str, str] = {}
        self._exceptions: list[str] = []
        self._log, self._saved = deque[bytes](maxlen=_LOG_BYTES // 100), 0.0
        with suppress(FileNotFoundError):
            self._log += folder.objects.read(LOG).splitlines(keepends=True)

    def __enter__(self) -> "_Follower":
        self._save()
        self._bar.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__()
        self._save()

    def read(self, output: str) -> None:
        self._log += output.encode().splitlines(keepends=True)
        self._exceptions += [line for line in output.splitlines() if "Error: " in line and "ChildFailed" not in line]
        for kind, text in heard(output):
            if kind == "step":
                step, note = int(text.partition("/")[0]), text.partition(" ")[2]
                self._bar.advance(step - self._done, note)
                self._done = step
            elif kind == "note":
                log.warning("%s", text)
            else:
                self._endings.setdefault(kind, text)
        if output and time.monotonic() - self._saved > _SAVE_SECONDS:
            self._save()

    def error(self) -> Exception:
        if "refused" in self._endings:
            return RequestError(self._endings["refused"])
        if "failed" in self._endings:
            return WorkError(self._endings["failed"])
        cause = self._endings.get("stalled") or next(iter(self._exceptions), "A rank was killed.").strip()
        error = CrashError(f"Training ended early. {cause} See {self._folder.location(LOG)}. Its checkpoints are kept.")
        log.warning("%s", error)
        return error

    def _save(self) -> None:
        self._folder.objects.write(LOG, b"".join(self._log))
        self._saved = time.monotonic()
