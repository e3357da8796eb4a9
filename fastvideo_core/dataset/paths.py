"""Where things are within a dataset's folder."""

import posixpath
import re
import secrets
from collections.abc import Iterator
from typing import BinaryIO

import tenacity

from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import absolute, name_of, parent
from fastvideo_core.files.storage import Storage, is_partial_name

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
RECEIPTS = f"{STAGED}/receipts"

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
"""In an object store, a file that a writer moves vanishes from under its open handle. It moves at most twice."""


def root_of(location: str) -> str:
    """The dataset's folder, given that or one of its parquet folders."""
    location = absolute(location)
    return parent(location) if name_of(location) in (TRAINING, VALIDATION) else location


def shard_name(number: int) -> str:
    return f"shard-{number:05d}"


def new_file(shard: str) -> str:
    """A data file's name is never used twice, so its bytes never change."""
    return f"{shard}-{secrets.token_hex(6)}"


def shard_of(file: str) -> str:
    return file.rpartition("-")[0]


def file_of(name: str) -> str | None:
    """The data file that a name in a live folder stands for, or None if it is not one of ours."""
    match = _DATA_FILE.fullmatch(name)
    return match[1] if match else None


def is_ours(name: str) -> bool:
    """Say whether a retired or staged file, or a note, has a name that fvflow gives. No other is ever deleted."""
    base = posixpath.basename(name)
    return bool(_WORKING_FILE.fullmatch(base)) or is_partial_name(base)


def live_path(file: str) -> str:
    return f"{VALIDATION if file.startswith(VALIDATION_SHARD) else TRAINING}/{file}.parquet"


def staged_path(file: str) -> str:
    return f"{STAGED_SHARDS}/{file}.data"


def retired_path(file: str) -> str:
    return f"{RETIRED}/{file}.data"


def possible_paths(file: str) -> Iterator[str]:
    """A file moves from staged to live to retired. Looking in that order finds it even while it moves."""
    yield from (live_path(file), staged_path(file), live_path(file), retired_path(file))


def open_data(storage: Storage, file: str) -> BinaryIO:
    for name in possible_paths(file):
        try:
            return storage.open(name)
        except FileNotFoundError:
            continue
    raise FileNotFoundError(
        f"{storage.root}/{live_path(file)} is gone; it was deleted, or `fvflow gc` removed its version"
    )


def staged_files(storage: Storage) -> list[str]:
    names = (name.removesuffix(".data") for name in storage.children(STAGED_SHARDS))
    return [name for name in names if file_of(f"{name}.parquet")]


def holds_data(storage: Storage) -> bool:
    """Whether there are live data files of ours, whatever has become of their records."""
    return any(file_of(name) for folder in (TRAINING, VALIDATION) for name in storage.children(folder))


def data_sizes(storage: Storage) -> dict[str, int]:
    """The size of each data file, wherever it is."""
    folders = (STAGED_SHARDS, TRAINING, VALIDATION, RETIRED)
    return {name.rpartition(".")[0]: size for folder in folders for name, size in storage.sizes(folder).items()}


def numbered_path(folder: str, number: int) -> str:
    return f"{folder}/{number:08d}.json"


def file_numbers(storage: Storage, folder: str) -> list[int]:
    """Of a folder of numbered files, from the highest down."""
    return sorted((int(name[:-5]) for name in storage.children(folder) if _NUMBERED.fullmatch(name)), reverse=True)


def latest_number(storage: Storage, folder: str) -> int:
    return max(file_numbers(storage, folder), default=0)
