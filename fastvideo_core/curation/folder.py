"""A curation's folder: the table, the annotations by content, and the record of the last run."""

import json
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from fastvideo_core.curation import scan
from fastvideo_core.curation.scan import Scan, packed, unpacked
from fastvideo_core.dataset import paths
from fastvideo_core.errors import RequestError
from fastvideo_core.files.limits import MAX_TABLE_BYTES
from fastvideo_core.files.listing import OWN_FOLDER, is_clutter
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.keys import key_of

TABLE = "clips.csv"
RECORD = f"{OWN_FOLDER}/curation.json"
ANNOTATIONS = f"{OWN_FOLDER}/annotations"
EDITED_TABLES = f"{OWN_FOLDER}/edited"
DIGEST_LENGTH = 24

_DAMAGED = (FileNotFoundError, zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError)


class Record(BaseModel, frozen=True):
    """What a run leaves for the next, and for the report. Only `captions` cannot be worked out again."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    is_final: bool = False  # whether that run had its captions, or had given them up
    digests: dict[str, str] = {}  # by the files' fingerprints
    table: str = ""  # the SHA-256 of the bytes that were written
    columns: list[str] = []  # ours among them
    edition: int = 0  # of the table. It grows whenever the rows change
    rows: dict[str, int] = {}  # only in format 2: a checksum of each row, and the first edition that had it
    captions: dict[str, str] = {}  # those that a spreadsheet could spoil, by their checksums


@dataclass(frozen=True)
class Annotation:
    """One result about one video's bytes. `made_by` has all else that decides it: the model and its settings."""

    digest: str
    kind: str
    made_by: Mapping[str, Any]

    @property
    def name(self) -> str:
        return f"{self.digest}/{self.kind}-{key_of(self.made_by)}"

    @classmethod
    def scan(cls, digest: str, *, has_samples: bool = True) -> "Annotation":
        return cls(digest, "scan" if has_samples else "cuts", scan.SETTINGS)

    @classmethod
    def pictures(cls, digest: str) -> "Annotation":
        return cls(digest, "pictures", scan.SETTINGS)

    @classmethod
    def scores(cls, digest: str, scorer: str, version: int) -> "Annotation":
        return cls(digest, "scores", {"scorer": scorer, "version": version, "scan": scan.SETTINGS})


class CurationFolder:
    """Reads and writes what is in it. An annotation that is damaged counts as absent, and so is made again."""

    def __init__(self, location: str) -> None:
        self.storage = Storage(location)

    def check_ours(self) -> None:
        storage = self.storage
        if storage.local and os.path.isfile(storage.root):
            raise RequestError(f"{storage.root} is a file. Choose a new or empty folder as --output-dir.")
        names = [name for name in storage.children() if not is_clutter(name)]
        if (names and OWN_FOLDER not in names) or storage.children(paths.MANIFESTS):
            raise RequestError(
                f"{storage.root} holds files that curate did not write ({', '.join(names[:3])}), and they are never "
                "overwritten. Choose a new or empty --output-dir."
            )

    def record(self) -> Record:
        try:
            stored = dict(json.loads(self.storage.read(RECORD)))
        except (FileNotFoundError, ValueError, TypeError):
            return Record()
        check_format_version(stored, f"{self.storage.root}/{RECORD}")
        with suppress(ValidationError):
            return Record.model_validate(stored)
        return Record()

    def write_record(self, record: Record) -> None:
        self.storage.write(RECORD, record.model_dump_json().encode())

    def table(self) -> bytes | None:
        if (size := self.storage.size(TABLE) or 0) > MAX_TABLE_BYTES:
            raise RequestError(
                f"{self.storage.root}/{TABLE} has {size:,} bytes, which is past the limit of {MAX_TABLE_BYTES:,}. "
                f"If it is damaged, restore it from {EDITED_TABLES}, or delete it, which gives up your edits."
            )
        with suppress(FileNotFoundError):
            return self.storage.read(TABLE)
        return None

    def path_of(self, annotation: Annotation) -> str:
        return f"{ANNOTATIONS}/{annotation.name}"

    def read_scan(self, digest: str, *, needs_samples: bool) -> Scan | None:
        for has_samples in (True,) if needs_samples else (True, False):
            with suppress(*_DAMAGED):
                return Scan.of(self.storage.read(self.path_of(Annotation.scan(digest, has_samples=has_samples))))
        return None

    def read_first_scan(self, digest: str) -> Scan | None:
        """Read the scan that release 0.2.0 made, for its pictures."""
        with suppress(*_DAMAGED):
            return Scan.of(self.storage.read(self.path_of(Annotation(digest, "scan", scan.FIRST_SETTINGS))))
        return None

    def read(self, annotation: Annotation) -> Any:
        """Return the text or the array; or None."""
        with suppress(*_DAMAGED):
            about, arrays = unpacked(self.storage.read(self.path_of(annotation)))
            return np.frombuffer(arrays["values"], about["dtype"]) if arrays else about["text"]
        return None

    def write(self, annotation: Annotation, value: Any) -> None:
        about = {"made_by": annotation.made_by}
        is_text = isinstance(value, str)
        data = packed(about | {"text": value}) if is_text else packed(about | {"dtype": value.dtype.str}, values=value)
        self.storage.write(self.path_of(annotation), data)
