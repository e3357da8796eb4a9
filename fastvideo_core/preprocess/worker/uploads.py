"""Sending a shard's file to an object store while the worker goes on with the next shard."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fastvideo_core.files.storage import Storage
from fastvideo_core.process.scratch import ScratchFolder


class Uploads:
    """A worker's uploads. They run one at a time, so it never has more than two files on its disk."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._thread = storage, ThreadPoolExecutor(1)
        self._started: dict[str, Future[None]] = {}

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """As `Storage.writing`, but the file arrives some time after the block."""
        with ExitStack() as cleanup:
            path = cleanup.enter_context(ScratchFolder()) / "upload"
            yield path
            self.wait()
            self._started[name] = self._thread.submit(self._send, path, name, cleanup.pop_all())

    def wait(self) -> None:
        wait(self._started.values())
        self._started = {name: upload for name, upload in self._started.items() if upload.exception()}

    def has_ended(self, name: str) -> bool:
        """Say whether it has, or raise the upload's error, if it had one."""
        upload = self._started.get(name)
        return upload is None or (upload.done() and upload.result() is None)

    def _send(self, path: Path, name: str, cleanup: ExitStack) -> None:
        with cleanup:
            self._storage.upload(path, name)
