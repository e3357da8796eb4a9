"""A check of all that datasets and training runs ask of their storage."""

import secrets
import shutil
import time
from pathlib import Path

from rich.filesize import decimal

from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe, storage_errors
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.storage import Storage

_BYTES = 8 << 20


def check_store(location: str) -> str:
    if is_local(location):  # so that no folder is left behind
        location = str(next(path for path in (Path(location), *Path(location).parents) if path.exists()))
    storage, data, doing = Storage(location), secrets.token_bytes(_BYTES), "list"
    first, second = (f".doctor-{secrets.token_hex(8)}" for _ in range(2))
    try:
        storage.children()
        doing, started = "write", time.perf_counter()
        storage.write(first, data)
        doing, written = "read", time.perf_counter()
        is_same, read = storage.read(first) == data, time.perf_counter()
        doing = "copy and delete"
        storage.move(first, second)
        is_listed = {first, second}.intersection(storage.children()) == {second}
        storage.delete(second)
        storage.check_creates(first)
    except storage_errors() as error:
        raise WorkError(
            f"Cannot {doing} in {location} ({describe(error)}). Allow listing, reading, writing and deleting there."
        ) from None
    if not (is_same and is_listed):
        raise WorkError(f"{location} does not show what was just written there. Use a store that is consistent.")
    room = f"{decimal(shutil.disk_usage(location).free)} free" if storage.local else "conditional writes hold"
    rates = (decimal(int(_BYTES / seconds)) for seconds in (written - started, read - written))
    return "writes {}/s and reads {}/s; ".format(*rates) + room
