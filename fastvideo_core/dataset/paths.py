"""Defines the layout of a dataset's folder, and finds files in it.

A shard's data file is first staged, becomes live in a parquet folder when a manifest commits it, and is retired when a
later version replaces it. A `file` argument is such a file's name, without folder or suffix.
"""

import posixpath
import re
import secrets
from contextlib import suppress
from typing import BinaryIO

import tenacity

from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import absolute, name_of, parent
from fastvideo_core.files.storage import PARTIAL_NAME, Storage

TRAINING = "combined_parquet_dataset"
VALIDATION = "validation_parquet_dataset"
TRAJECTORY_VIDEOS = "trajectory_videos"

MANIFESTS = f"{RECORDS_FOLDER}/manifests"
LEASES = f"{RECORDS_FOLDER}/leases"
METADATA = f"{RECORDS_FOLDER}/notes"
PINS = f"{RECORDS_FOLDER}/pins"
RETIRED = f"{RECORDS_FOLDER}/retired"
LAST_RESULT = f"{RECORDS_FOLDER}/last_result.json"
VERIFIED = f"{RECORDS_FOLDER}/verified.json"
STAGED = f"{RECORDS_FOLDER}/staged"
STAGED_SHARDS = f"{STAGED}/shards"
STAGED_PARTS = f"{STAGED}/parts"
RECEIPTS = f"{STAGED}/receipts"  # a JSON file for each shard that is finished but not yet committed

VALIDATION_SHARD = "validation"
FASTVIDEO_FILE_LIST = "map_style_cache/file_info.pkl"

_NUMBERED = re.compile(r"\d+\.json")
_DATA_FILE = re.compile(rf"((?:shard-\d+|{VALIDATION_SHARD})-[0-9a-f]{{12}})\.parquet")
_WORKING_FILE = re.compile(
    rf"(?:shard-\d+|{VALIDATION_SHARD})(?:-[0-9a-f]{{12}}\.data|(?:-[0-9a-f]{{12}})?\.json)"  # a data file or a receipt
    r"|[0-9a-f]{24}(?:-bf16)?\.safetensors"  # a staged part
    r"|(?:index|verdicts|facts)-[0-9a-f]{24}\.jsonl"
)


retry_if_moved = tenacity.retry(
    retry=tenacity.retry_if_exception_type(FileNotFoundError), stop=tenacity.stop_after_attempt(3), reraise=True
)
"""Retries a read if a writer moved the file, which breaks open handles in an object store. It moves at most twice."""


def root_of(location: str) -> str:
    """Return the dataset's folder, given either that folder or one of its two parquet folders."""
    location = absolute(location)
    return parent(location) if name_of(location) in (TRAINING, VALIDATION) else location


def shard_name(number: int) -> str:
    return f"shard-{number:05d}"


def new_file(shard: str) -> str:
    """Make up a name for a shard's data file. Names are never reused, so the bytes under a name never change."""
    return f"{shard}-{secrets.token_hex(6)}"


def shard_of(file: str) -> str:
    return file.rpartition("-")[0]


def file_of(name: str) -> str | None:
    """Return the data file that a name in a live folder stands for, or None if fvflow did not write it."""
    match = _DATA_FILE.fullmatch(name)
    return match[1] if match else None


def is_ours(name: str) -> bool:
    """Say whether a retired, staged or metadata file has a name that fvflow gives. No other file is ever deleted."""
    base = posixpath.basename(name)
    return bool(_WORKING_FILE.fullmatch(base) or PARTIAL_NAME.fullmatch(base))


def live_path(file: str) -> str:
    return f"{VALIDATION if file.startswith(VALIDATION_SHARD) else TRAINING}/{file}.parquet"


def staged_path(file: str) -> str:
    return f"{STAGED_SHARDS}/{file}.data"


def retired_path(file: str) -> str:
    return f"{RETIRED}/{file}.data"


def possible_paths(file: str) -> tuple[str, ...]:
    """List where to look for a data file: live first, then staged, live and retired, the order in which it moves."""
    return live_path(file), staged_path(file), live_path(file), retired_path(file)


def open_data(storage: Storage, file: str) -> BinaryIO:
    for name in possible_paths(file):
        with suppress(FileNotFoundError):
            return storage.open(name)
    location = f"{storage.root}/{live_path(file)}"
    raise FileNotFoundError(f"{location} is gone; it was deleted, or `fvflow gc` removed its version")


def staged_files(storage: Storage) -> list[str]:
    names = (name.removesuffix(".data") for name in storage.children(STAGED_SHARDS))
    return [name for name in names if file_of(f"{name}.parquet")]


def holds_data(storage: Storage) -> bool:
    """Say whether the folder has live data files that fvflow wrote, even if their manifests are lost."""
    return any(file_of(name) for folder in (TRAINING, VALIDATION) for name in storage.children(folder))


def data_sizes(storage: Storage) -> dict[str, int]:
    """Return the size of each data file, whether it is staged, live or retired."""
    folders = (STAGED_SHARDS, TRAINING, VALIDATION, RETIRED)
    return {name.rpartition(".")[0]: size for folder in folders for name, size in storage.sizes(folder).items()}


def numbered_path(folder: str, number: int) -> str:
    return f"{folder}/{number:08d}.json"


def file_numbers(storage: Storage, folder: str) -> list[int]:
    """List the numbers of the manifests or leases in a folder, highest first."""
    names = filter(_NUMBERED.fullmatch, storage.children(folder))
    return sorted((int(name.removesuffix(".json")) for name in names), reverse=True)


def latest_number(storage: Storage, folder: str) -> int:
    return max(file_numbers(storage, folder), default=0)
