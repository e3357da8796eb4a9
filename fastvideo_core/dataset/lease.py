"""Leases let one run at a time write to a folder, and pins stop `fvflow gc` from deleting a version in use.

A lease only gives a second writer an early, clear refusal. Safety rests on the exclusive creation of manifests.
"""

import json
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from pydantic import ValidationError

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.manifest import readable_version
from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.keys import key_of
from fastvideo_core.process.identity import ProcessIdentity, this_process

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 60.0
_MAX_HEARTBEAT_SECONDS = 3
_PIN_NAME = re.compile(r"(\d+)-([0-9a-f]+)\.json")


class LeaseHolder(ProcessIdentity):
    """The contents of a lease file: the process that took the lease, and until when it holds it."""

    token: str = ""
    expires: float = 0.0
    released: bool = False
    collecting: bool = False  # whether the holder is `fvflow gc`; `pin` waits until that has ended
    activity: Activity | None = None

    @property
    def is_active(self) -> bool:
        return not self.released and time.time() <= self.expires and not self.has_ended


def current_holder(storage: Storage) -> tuple[int, LeaseHolder]:
    """Return the number and the holder of the newest lease."""
    number = paths.latest_number(storage, paths.LEASES)
    if not number:
        return 0, LeaseHolder(released=True)
    try:
        return number, LeaseHolder.model_validate_json(storage.read(paths.numbered_path(paths.LEASES, number)))
    except (FileNotFoundError, ValidationError):
        return number, LeaseHolder()


def refuse_if_held(storage: Storage, holder: LeaseHolder) -> None:
    if holder.is_active:
        raise RequestError(
            f"Another run (process {holder.pid} on {holder.host}) is writing to {storage.root}. Wait for it, or stop "
            f"it. If it has died, its lease expires within {max(1, round(holder.expires - time.time()))} s."
        )


class Lease:
    """One writer's claim on a folder. A background thread renews the claim until the `with` block ends."""

    def __init__(self, storage: Storage, seconds: float, *, collecting: bool = False, waits: bool = False) -> None:
        """With `waits`, entering waits for another holder, instead of refusing."""
        self._storage = storage
        self._seconds = seconds
        self._collecting = collecting
        self._waits = waits
        self._stop = threading.Event()
        self._heartbeat = threading.Thread(target=self._renew_until_stopped, daemon=True)
        self.token = secrets.token_hex(8)
        self.activity: Callable[[], Activity | None] = lambda: None  # called at each renewal, in the background thread

    def __enter__(self) -> Self:
        self._storage.check_conditional_writes(f"{paths.LEASES}/trial-{self.token}")
        while True:
            previous_number, previous = current_holder(self._storage)
            if self._waits and previous.is_active:
                time.sleep(0.02)
                continue
            refuse_if_held(self._storage, previous)
            self._number = previous_number + 1
            self.name = paths.numbered_path(paths.LEASES, self._number)
            if self._storage.create(self.name, self._serialize()) and self.is_held():
                break
        self.taken_over = not previous.released  # the previous holder died or is paused
        self._storage.delete(paths.numbered_path(paths.LEASES, previous_number))
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._heartbeat.join()
        self._renew(released=True)

    def is_held(self) -> bool:
        return paths.latest_number(self._storage, paths.LEASES) == self._number

    def _serialize(self, *, released: bool = False) -> bytes:
        holder = LeaseHolder(
            token=self.token,
            **this_process(),
            expires=time.time() + self._seconds,
            released=released,
            collecting=self._collecting,
            activity=self.activity(),
        )
        return holder.model_dump_json().encode()

    def _renew_until_stopped(self) -> None:
        while not self._stop.wait(min(self._seconds / 5, _MAX_HEARTBEAT_SECONDS)):
            self._renew(released=False)

    def _renew(self, *, released: bool) -> None:
        try:
            self._storage.write(self.name, self._serialize(released=released))
        except storage_errors() as error:
            log.warning("Could not update the lease on %s (%s).", self._storage.root, describe_error(error))


@dataclass(frozen=True)
class Pin:
    """A training run's claim on one version of a dataset.

    A pin never expires, since a preempted run may resume days later. The version is part of its file's name, so even an
    unreadable pin protects that version.
    """

    version: int
    holder: str | None  # the training run's output_dir, or None if the pin's file cannot be read
    record: str  # the location of the pin's file


def pin(dataset_location: str, version: int, holder: str) -> None:
    """Keep the version's files until `unpin`, in place of any other version that `holder` had pinned.

    `holder` is the run's output_dir. Raises a RequestError if the version's files are gone already.
    """
    storage = Storage(paths.root_of(dataset_location))
    readable_version(storage, version)  # raises if its files are gone
    name = f"{version:08d}-{key_of(holder)}.json"
    now = datetime.now(UTC).isoformat(timespec="seconds")
    record = {"format_version": FORMAT_VERSION, "version": version, "holder": holder, "pinned_at": now}
    try:
        storage.write(f"{paths.PINS}/{name}", json.dumps(record).encode())
    except storage_errors() as error:
        advice = "If the dataset is updated, do not run `fvflow gc` on it until this run has finished."
        log.warning("Could not pin version %d of %s (%s). %s", version, storage.root, describe_error(error), advice)
        return
    # `gc` takes the lease and then lists the pins. So either it sees this pin, or we see its lease and wait.
    while True:
        _, writer = current_holder(storage)
        if not (writer.is_active and writer.collecting):
            break
        time.sleep(0.2)
    readable_version(storage, version)  # check again: `gc` may have deleted files before it could see the pin
    unpin(dataset_location, holder, keep=name)


def unpin(dataset_location: str, holder: str, keep: str = "") -> None:
    """Delete the pins of `holder`, except the one whose file is named `keep`."""
    storage = Storage(paths.root_of(dataset_location))
    try:
        for name in storage.children(paths.PINS):
            if name.endswith(f"-{key_of(holder)}.json") and name != keep:
                storage.delete(f"{paths.PINS}/{name}")
    except storage_errors() as error:
        log.warning("Could not release the pin of %s on %s (%s).", holder, storage.root, describe_error(error))


def read_pins(storage: Storage) -> list[Pin]:
    pins = []
    for match in filter(None, map(_PIN_NAME.fullmatch, storage.children(paths.PINS))):
        name = f"{paths.PINS}/{match[0]}"
        holder = None
        with suppress(FileNotFoundError, PermissionError, ValueError, KeyError, TypeError):
            holder = str(json.loads(storage.read(name))["holder"])
        pins.append(Pin(int(match[1]), holder, f"{storage.root}/{name}"))
    return pins
