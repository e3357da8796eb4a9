"""The manifest: one version of a dataset. Creating the next one is the only commit."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from fastvideo_core.errors import RequestError
from fastvideo_core.files.objects import Objects
from fastvideo_core.records.version import FORMAT_VERSION, check_format_version
from fastvideo_core.store import layout


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Shard(_Stored):
    name: str
    state: Literal["done", "failed", "damaged"] = "done"
    file: str | None = None
    size: int = 0
    sha256: str = ""
    rows: int = 0
    failed: int = 0  # samples that belong here and have no row
    error: str = ""
    index: str = ""  # the note that lists its rows

    @property
    def is_validation(self) -> bool:
        return self.name == layout.VALIDATION_SHARD


class Request(_Stored):
    """What a run was asked for, and what it made of that."""

    settings: dict[str, Any]
    recipe: dict[str, Any]


class Counts(_Stored):
    """In samples: inputs = rows + rejected + failed. Validation rows are apart."""

    inputs: int = 0
    rows: int = 0
    rejected: int = 0
    failed: int = 0
    validation_rows: int = 0
    truncated_captions: int = 0
    rejections: dict[str, int] = {}
    buckets: dict[str, int] = {}  # rows, by width x height x frames


class LatentStatistics(_Stored):
    """Of the normalised latents, by channel."""

    mean: list[float]
    variance: list[float]


class Timing(_Stored):
    """Of the last run that used a model."""

    stages: dict[str, float] = {}  # seconds on the driver's clock
    models: dict[str, float] = {}  # seconds in each model, with loading it, summed over the workers
    encoded: dict[str, int] = {}  # the samples that went through each


class Manifest(_Stored):
    format_version: int = FORMAT_VERSION
    version: int = 0  # 0 stands for a dataset that does not exist yet
    committed_at: str = ""
    committed_by: str = ""  # the writer's lease
    request: Request | None = None
    unfinished: Request | None = None  # a run that began and has not committed its work
    shards: list[Shard] = []
    spares: list[Shard] = []  # retired shards with tensors that failed samples still need
    counts: Counts = Counts()
    latent_statistics: LatentStatistics | None = None
    timing: Timing = Timing()
    verdicts: str | None = None  # the note that lists rejected and failed samples
    facts: str | None = None  # the note with what is known about the input files

    @property
    def files(self) -> dict[str, Shard]:
        return {shard.file: shard for shard in self.shards if shard.file}

    @property
    def last_request(self) -> Request | None:
        return self.unfinished or self.request

    @property
    def is_whole(self) -> bool:
        """Whether it has every row of its request. A later run that has not committed yet changes none of them."""
        return bool(self.request) and not self.counts.failed and all(each.state == "done" for each in self.shards)

    @property
    def is_complete(self) -> bool:
        return self.is_whole and not self.unfinished


def read_version(objects: Objects, version: int) -> Manifest | None:
    """None if its file is missing or damaged."""
    try:
        stored = json.loads(objects.read(layout.numbered(layout.MANIFESTS, version)))
        check_format_version(stored, objects.root)
        manifest = Manifest.model_validate(stored)
    except RequestError:
        raise
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    return manifest if "format_version" in stored and manifest.version == version else None


def read_manifest(objects: Objects) -> Manifest:
    """The newest version."""
    if not (version := layout.newest(objects, layout.MANIFESTS)):
        return Manifest()
    if (manifest := read_version(objects, version)) is None:
        raise RequestError(
            f"{objects.root}/{layout.numbered(layout.MANIFESTS, version)} is damaged. Restore it, or delete it to "
            "fall back on the version before and run `fvflow rerun`."
        )
    return manifest


def existing_manifest(objects: Objects) -> Manifest:
    manifest = read_manifest(objects)
    if not manifest.version:
        raise RequestError(f"{objects.root} is not an fvflow dataset. Give the --output-dir of `fvflow preprocess`.")
    return manifest
