"""Reads and writes a curation's output folder: the table of clips, the last run's record (curation.json), and the
annotations. An annotation is a cached result for one video's content, such as its scan or a caption.
"""

import hashlib
import io
import json
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from pydantic import BaseModel, ValidationError

from fastvideo_core.curation.clip import CuratedClip, TimeRange
from fastvideo_core.curation.miniatures import ClipMiniatures
from fastvideo_core.curation.scan import MINIATURE_SIDE, SETTINGS, Scan, deserialize, serialize
from fastvideo_core.dataset.activity import FolderStatus
from fastvideo_core.dataset.lease import Lease, current_holder
from fastvideo_core.errors import RequestError
from fastvideo_core.files.limits import MAX_TABLE_BYTES
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.inputs.tables.sheet_edits import SHEET_EDITS, SheetEdit, parse_sheet_edits
from fastvideo_core.inputs.tables.sheet_edits import TABLE as TABLE
from fastvideo_core.keys import key_of
from fastvideo_core.media.probe import Crop
from fastvideo_core.summary import Block

RECORD = f"{RECORDS_FOLDER}/curation.json"
ANNOTATIONS = f"{RECORDS_FOLDER}/annotations"
EDITED_TABLES = f"{RECORDS_FOLDER}/edited"
DIGEST_LENGTH = 24
EMBEDDED_FRAMES = 3

_TABLE_LOCK = f"{RECORDS_FOLDER}/table_lock"
_TABLE_LOCK_SECONDS = 15
_PHOTO_SIDE = 64
_PHOTO_COLOUR_SIDE = 24
_MISSING_OR_DAMAGED = (FileNotFoundError, zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError)


class CurationRecord(BaseModel, frozen=True):
    """The content of curation.json, for the next run and for the report. Only `captions` cannot be computed again."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    is_final: bool = False  # whether that run had finished captioning, or had given up
    digests: dict[str, str] = {}  # each file's content digest, by its fingerprint
    table: str = ""  # the SHA-256 of clips.csv as that run wrote it
    columns: list[str] = []  # the table's columns that we wrote, as opposed to the user's
    edition: int = 0  # the table's revision number, which grows whenever the rows change
    rows: dict[str, int] = {}  # only in format version 2: for each row's key, the first revision that had the row
    captions: dict[str, str] = {}  # the captions that a spreadsheet could garble, by their checksums


@dataclass(frozen=True)
class Annotation:
    """Identifies one cached result for a video's content. `parameters` has the model and settings in its cache key.

    The `kind` is scan, cuts (a scan without samples), pictures (a preview JPEG of each sample), miniatures, scores,
    embedding (by the picture model), embedding_for_text (by the text model), text (a text's embedding) or caption.
    """

    digest: str  # of the video's content
    kind: str
    parameters: Mapping[str, Any]

    @property
    def name(self) -> str:
        return f"{self.digest}/{self.kind}-{key_of(self.parameters)}"

    @property
    def path(self) -> str:
        return f"{ANNOTATIONS}/{self.name}"

    @classmethod
    def scores(cls, digest: str, scorer: str, version: int) -> "Annotation":
        return cls(digest, "scores", {"scorer": scorer, "version": version, "scan": SETTINGS})

    @classmethod
    def embedding(
        cls, digest: str, kind: str, model: str, range: TimeRange | None = None, crop: Crop | None = None
    ) -> "Annotation":
        return cls(digest, kind, {"model": model, "frames": EMBEDDED_FRAMES, "range": range, "crop": crop})

    @classmethod
    def text(cls, text: str, model: str) -> "Annotation":
        """A text belongs to no video, so all texts share one folder."""
        return cls("texts", "text", {"model": model, "text": text})


class CurationFolder:
    """A curation's output folder. A damaged annotation counts as absent, and so is computed again."""

    def __init__(self, location: str) -> None:
        self.storage = Storage(location)

    def record(self) -> CurationRecord:
        """Read the last run's record. A missing or damaged record reads as an empty one."""
        try:
            stored = dict(json.loads(self.storage.read(RECORD)))
        except (FileNotFoundError, ValueError, TypeError):
            return CurationRecord()
        check_format_version(stored, f"{self.storage.root}/{RECORD}")
        with suppress(ValidationError):
            return CurationRecord.model_validate(stored)
        return CurationRecord()

    def write_record(self, record: CurationRecord) -> None:
        self.storage.write(RECORD, record.model_dump_json().encode())

    def table(self) -> bytes | None:
        """Return the bytes of clips.csv, or None if there is no table."""
        size = self.storage.size(TABLE) or 0
        if size > MAX_TABLE_BYTES:
            raise RequestError(
                f"{self.storage.root}/{TABLE} has {size:,} bytes, which is past the limit of {MAX_TABLE_BYTES:,}. "
                f"If it is damaged, restore it from {EDITED_TABLES}, or delete it, which gives up your edits."
            )
        with suppress(FileNotFoundError):
            return self.storage.read(TABLE)
        return None

    def table_lock(self) -> Lease:
        """Return the lock under which a run, and the served contact sheet, check and replace clips.csv."""
        return Lease(Storage(join(self.storage.root, _TABLE_LOCK)), _TABLE_LOCK_SECONDS, waits=True)

    def keep_copy_of_table(self, table: bytes) -> None:
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        self.storage.write(f"{EDITED_TABLES}/{stamp}-{hashlib.sha256(table).hexdigest()[:6]}.csv", table)

    def sheet_edits(self) -> list[SheetEdit]:
        with suppress(FileNotFoundError):
            return parse_sheet_edits(self.storage.read(SHEET_EDITS))
        return []

    def read_scan(self, digest: str, *, needs_samples: bool, settings: Mapping[str, int] = SETTINGS) -> Scan | None:
        """Read a video's scan, or return None. Unless `needs_samples`, a scan made only to find cuts will do."""
        for kind in ["scan"] if needs_samples else ["scan", "cuts"]:
            with suppress(*_MISSING_OR_DAMAGED):
                return Scan.from_bytes(self.storage.read(Annotation(digest, kind, settings).path))
        return None

    def read(self, annotation: Annotation) -> Any:
        """Return an annotation's text or array, or None if it is not stored."""
        with suppress(*_MISSING_OR_DAMAGED):
            metadata, arrays = deserialize(self.storage.read(annotation.path))
            return np.frombuffer(arrays["values"], metadata["dtype"]) if arrays else metadata["text"]
        return None

    def write(self, annotation: Annotation, value: str | NDArray[Any]) -> None:
        if isinstance(value, str):
            data = serialize({"made_by": annotation.parameters, "text": value})
        else:
            data = serialize({"made_by": annotation.parameters, "dtype": value.dtype.str}, values=value)
        self.storage.write(annotation.path, data)

    def read_miniatures(self, clip: CuratedClip) -> NDArray[Any] | None:
        """Return the tiny grey copies of a clip's hashed frames as [frames, side, side], or None if any is missing."""
        count = len(clip.hashes)
        frame_bytes = MINIATURE_SIDE**2
        path = Annotation(clip.digest, "miniatures", SETTINGS).path
        with suppress(FileNotFoundError), self.storage.open(path) as stream:
            stream.seek(clip.first_frame * frame_bytes)
            data = stream.read(count * frame_bytes)
            if len(data) == count * frame_bytes:
                return np.frombuffer(data, np.uint8).reshape(count, MINIATURE_SIDE, MINIATURE_SIDE)
        return None

    def read_planes(self, clip: CuratedClip) -> list[ClipMiniatures]:
        """Return what a crop is recognised by: a video's miniatures, or a photo in grey, red, green and blue.

        A photo needs more detail, since no motion tells it from another pose. The list is empty if a file is missing.
        """
        if clip.range or len(clip.hashes) > 1:
            miniatures = self.read_miniatures(clip)
            return [] if miniatures is None else [ClipMiniatures(miniatures, clip.hashed_seconds, clip.hashed_aspect)]
        with suppress(FileNotFoundError, UnidentifiedImageError):
            preview = self.storage.read(Annotation(clip.digest, "pictures", SETTINGS).path)
            photo = Image.open(io.BytesIO(preview), formats=["JPEG"]).convert("RGB")
            sides = (_PHOTO_SIDE, *[_PHOTO_COLOUR_SIDE] * 3)
            planes = (
                plane.resize((side, side))
                for plane, side in zip((photo.convert("L"), *photo.split()), sides, strict=True)
            )
            return [ClipMiniatures(np.asarray(plane)[None], 0, photo.width / photo.height) for plane in planes]
        return []


class CurationStatus(FolderStatus):
    """What a curation is doing, and the counts of its table as that was last written."""

    kind: Literal["curation"] = "curation"
    clips: int = 0
    kept: int = 0
    failed: int = 0

    def describe(self) -> Iterator[Block]:
        counts = f"{self.kept:,} of {self.clips:,} clips are kept, and {self.failed:,} failed"
        yield f"{self.output_dir} is {self.state}: {counts}."
        yield from self.describe_activity()


def curation_status(location: str) -> CurationStatus:
    folder = CurationFolder(location)
    record = folder.record()
    _, holder = current_holder(folder.storage)
    counts = {name: record.summary.get(name, 0) for name in ("clips", "kept", "failed")}
    if holder.is_active:
        return CurationStatus(output_dir=location, state="running", activity=holder.activity, **counts)
    if record.is_final and holder.released and not counts["failed"]:
        return CurationStatus(output_dir=location, state="complete", activity=None, **counts)
    return CurationStatus(output_dir=location, state="incomplete", activity=None, **counts)
