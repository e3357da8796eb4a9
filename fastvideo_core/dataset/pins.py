"""Pins: the versions of a dataset that training runs still need, and whose files `gc` therefore spares.

A pin does not expire, since a preempted run may resume days later. Its version is in its name, so that one which
cannot be read still counts.
"""

import json
import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.lease import current_holder
from fastvideo_core.dataset.manifest import readable_version
from fastvideo_core.files.backoff import describe, storage_errors
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.keys import key_of

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\d+)-([0-9a-f]+)\.json")


@dataclass(frozen=True)
class Pin:
    """A training run's claim on one version of a dataset."""

    version: int
    holder: str | None  # None if the record cannot be read
    record: str  # its location


def pin(dataset_location: str, version: int, holder: str) -> None:
    """Keep the version's files until `unpin`, in place of any other version that `holder` had pinned.

    `holder` is the run's output_dir. Raises a RequestError if the version's files are gone already.
    """
    storage = Storage(paths.root_of(dataset_location))
    readable_version(storage, version)
    name = f"{version:08d}-{key_of(holder)}.json"
    now = datetime.now(UTC).isoformat(timespec="seconds")
    record = {"format_version": FORMAT_VERSION, "version": version, "holder": holder, "pinned_at": now}
    try:
        storage.write(f"{paths.PINS}/{name}", json.dumps(record).encode())
    except storage_errors() as error:
        log.warning(
            "Could not pin version %d of %s (%s). If the dataset is updated, do not run `fvflow gc` on it until this "
            "run has finished.",
            *(version, storage.root, describe(error)),
        )
        return
    # `gc` takes the lease and then lists the pins. So it has either seen this one, or is seen here.
    while (writer := current_holder(storage)[1]).is_active and writer.collecting:
        time.sleep(0.2)
    readable_version(storage, version)
    _release(storage, holder, keep=name)


def unpin(dataset_location: str, holder: str) -> None:
    _release(Storage(paths.root_of(dataset_location)), holder)


def read_pins(storage: Storage) -> list[Pin]:
    pins = []
    for match in filter(None, map(_NAME.fullmatch, storage.children(paths.PINS))):
        name, holder = f"{paths.PINS}/{match[0]}", None
        with suppress(FileNotFoundError, PermissionError, ValueError, KeyError, TypeError):
            holder = str(json.loads(storage.read(name))["holder"])
        pins.append(Pin(int(match[1]), holder, f"{storage.root}/{name}"))
    return pins


def _release(storage: Storage, holder: str, keep: str = "") -> None:
    try:
        for name in storage.children(paths.PINS):
            if name.endswith(f"-{key_of(holder)}.json") and name != keep:
                storage.delete(f"{paths.PINS}/{name}")
    except storage_errors() as error:
        log.warning("Could not release the pin of %s on %s (%s).", holder, storage.root, describe(error))
