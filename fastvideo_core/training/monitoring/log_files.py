"""The files that grow with each training step: metrics.jsonl, and TensorBoard's events."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fastvideo_core.files.storage import Storage

_TENSORBOARD = "tensorboard"
_EVENTS_SUFFIX = ".fvflow"


class GrowingFile:
    """A file that is appended to. An object store cannot append, so there `upload` writes the whole file again."""

    def __init__(self, storage: Storage, name: str, beginning: bytes = b"") -> None:
        self._storage = storage
        self._name = name
        self._parts = [beginning]
        storage.write(name, beginning)

    def write(self, data: bytes) -> None:
        if self._storage.local:
            path = Path(self._storage.root, self._name)
            path.parent.mkdir(exist_ok=True)  # people delete TensorBoard's folder to clear its curves
            with path.open("ab") as stream:
                stream.write(data)
        else:
            self._parts.append(data)

    def upload(self) -> None:
        if not self._storage.local:
            self._storage.write(self._name, b"".join(self._parts))


class TensorBoardLog:
    """One attempt's file of events. TensorBoard joins the files of a run's attempts into one curve.

    A resumed run continues its curves, without the steps that were lost. A restart replaces them.
    """

    def __init__(self, storage: Storage, step: int) -> None:
        """Start logging after `step`."""
        if not step:
            for name in storage.children(_TENSORBOARD):
                if name.endswith(_EVENTS_SUFFIX):  # emptied, since an open TensorBoard would stop at a deleted file
                    storage.write(f"{_TENSORBOARD}/{name}", b"")
        # TensorBoard reads the files whose names have "tfevents", in the order of their names.
        self.file = GrowingFile(storage, f"{_TENSORBOARD}/events.out.tfevents.{time.time_ns()}{_EVENTS_SUFFIX}")
        self._records = RecordWriter(self.file)
        self._write(file_version="brain.Event:2")
        # At this event, TensorBoard drops what earlier attempts logged from that step on: the work that was lost.
        self._write(step=step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))

    def log(self, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if name != "step" and isinstance(value, int | float)}
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._write(step=metrics["step"], summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
