"""One writer at a time. The lease makes a second writer's refusal polite; safety rests on the manifest's create."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Self

from pydantic import ValidationError

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Activity
from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe, storage_errors
from fastvideo_core.files.storage import Storage
from fastvideo_core.process.identity import ProcessIdentity, this_process

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 60.0
_LONGEST_BEAT_SECONDS = 3


class LeaseHolder(ProcessIdentity):
    """The process that took a lease, as its record describes it."""

    token: str = ""
    expires: float = 0.0
    released: bool = False
    collecting: bool = False  # whether it is `gc`, for which a new pin waits
    activity: Activity | None = None

    @property
    def is_active(self) -> bool:
        return not self.released and time.time() <= self.expires and not self.has_ended


def current_holder(storage: Storage) -> tuple[int, LeaseHolder]:
    """The newest lease's number and holder."""
    if not (number := paths.newest(storage, paths.LEASES)):
        return 0, LeaseHolder(released=True)
    try:
        return number, LeaseHolder.model_validate_json(storage.read(paths.numbered(paths.LEASES, number)))
    except (FileNotFoundError, ValidationError):
        return number, LeaseHolder()


def refuse_if_held(storage: Storage, holder: LeaseHolder) -> None:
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
        self.activity: Callable[[], Activity | None] = lambda: None  # asked at each renewal, in another thread

    def __enter__(self) -> Self:
        self._storage.check_creates(f"{paths.LEASES}/trial-{self.token}")
        while True:
            previous_number, previous = current_holder(self._storage)
            refuse_if_held(self._storage, previous)
            self._number = previous_number + 1
            self.name = paths.numbered(paths.LEASES, self._number)
            if self._storage.create(self.name, self._record()) and self.is_held():
                break
        self.taken_over = not previous.released
        self._storage.delete(paths.numbered(paths.LEASES, previous_number))
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._heartbeat.join()
        self._renew(released=True)

    def is_held(self) -> bool:
        return paths.newest(self._storage, paths.LEASES) == self._number

    def _record(self, *, released: bool = False) -> bytes:
        holder = LeaseHolder(
            token=self.token,
            **this_process(),
            expires=time.time() + self._seconds,
            released=released,
            collecting=self._collecting,
            activity=self.activity(),
        )
        return holder.model_dump_json().encode()

    def _beat(self) -> None:
        while not self._stop.wait(min(self._seconds / 5, _LONGEST_BEAT_SECONDS)):
            self._renew(released=False)

    def _renew(self, *, released: bool) -> None:
        try:
            self._storage.write(self.name, self._record(released=released))
        except storage_errors() as error:
            log.warning("Could not update the lease on %s (%s).", self._storage.root, describe(error))
