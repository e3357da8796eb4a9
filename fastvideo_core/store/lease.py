"""One writer at a time. The lease makes a second writer's refusal polite; safety rests on the manifest's create."""

import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe, is_storage_error
from fastvideo_core.files.storage import Storage
from fastvideo_core.store import layout

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 60.0


class Holder(BaseModel):
    """The process that took a lease, as its record describes it."""

    token: str = ""
    host: str = ""
    pid_space: str = ""  # containers can share a host name and not their process ids
    pid: int = 0
    started: float = 0.0  # tells this process from a later one with its id
    expires: float = 0.0
    released: bool = False
    collecting: bool = False  # whether it is `gc`, for which a new pin waits

    @property
    def is_active(self) -> bool:
        if self.released or time.time() > self.expires:
            return False
        if (self.host, self.pid_space) != (socket.gethostname(), _pid_space()):
            return True
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - self.started) < 2
        except psutil.NoSuchProcess:
            return False


def _pid_space() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def current_holder(storage: Storage) -> tuple[int, Holder]:
    """The newest lease's number and holder."""
    if not (number := layout.newest(storage, layout.LEASES)):
        return 0, Holder(released=True)
    try:
        return number, Holder.model_validate_json(storage.read(layout.numbered(layout.LEASES, number)))
    except (FileNotFoundError, ValidationError):
        return number, Holder()


def refuse_if_held(storage: Storage, holder: Holder) -> None:
    if holder.is_active:
        raise RequestError(
            f"Another run (process {holder.pid} on {holder.host}) is writing to {storage.root}. Wait for it, or stop "
            f"it. If it has died, its lease expires within {max(1, round(holder.expires - time.time()))} s."
        )


class Lease:
    """One writer's claim on a folder, which it renews while it lives."""

    def __init__(self, storage: Storage, seconds: float, *, collecting: bool = False) -> None:
        self._storage, self._seconds, self._collecting = storage, seconds, collecting
        self._stop = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self.token = secrets.token_hex(8)

    def __enter__(self) -> Self:
        self._storage.check_creates(f"{layout.LEASES}/trial-{self.token}")
        while True:
            previous_number, previous = current_holder(self._storage)
            refuse_if_held(self._storage, previous)
            self._number = previous_number + 1
            self.name = layout.numbered(layout.LEASES, self._number)
            if self._storage.create(self.name, self._record()) and self.is_held():
                break
        self.taken_over = not previous.released
        self._storage.delete(layout.numbered(layout.LEASES, previous_number))
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._heartbeat.join()
        self._renew(released=True)

    def is_held(self) -> bool:
        return layout.newest(self._storage, layout.LEASES) == self._number

    def _record(self, *, released: bool = False) -> bytes:
        holder = Holder(
            token=self.token,
            host=socket.gethostname(),
            pid_space=_pid_space(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            expires=time.time() + self._seconds,
            released=released,
            collecting=self._collecting,
        )
        return holder.model_dump_json().encode()

    def _beat(self) -> None:
        while not self._stop.wait(self._seconds / 5):
            self._renew(released=False)

    def _renew(self, *, released: bool) -> None:
        try:
            self._storage.write(self.name, self._record(released=released))
        except Exception as error:
            if not is_storage_error(error):
                raise
            log.warning("Could not update the lease on %s (%s).", self._storage.root, describe(error))
