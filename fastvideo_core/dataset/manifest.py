"""Defines the manifest, the JSON file that describes one version of a dataset, and reads manifests.

Manifests are numbered and never change. A writer commits by creating the manifest with the next number.
"""

import json
import shlex
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Costs
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.summary import format_command


class Shard(BaseModel, frozen=True):
    """A manifest's record of one shard: its state, its file and its index."""

    name: str
    state: Literal["done", "failed", "damaged"] = "done"
    file: str | None = None
    size: int = 0
    sha256: str = ""
    content: str = ""  # a key of the rows alone; `sha256` also covers the footer, which differs from run to run
    rows: int = 0
    failed: int = 0  # samples that belong here and have no row
    error: str = ""
    index: str = ""  # the metadata file that lists its rows

    @property
    def is_validation(self) -> bool:
        return self.name == paths.VALIDATION_SHARD

    def damaged(self, error: str) -> Self:
        return self.model_copy(update={"state": "damaged", "error": error})


class ShardCheck(NamedTuple):
    """The result of verifying one shard: the ids of its rows, or a description of its damage."""

    ids: list[str]
    damage: str | None = None


class StoredRequest(BaseModel, frozen=True):
    """A run's settings, and its recipe: the resolved values that determine the stored tensors."""

    settings: dict[str, Any]
    recipe: dict[str, Any]
    left_to_input: list[str] = []  # settings taken from another trainer's dataset file; a rerun reads them again
    given_folders: list[dict[str, Any]] = []  # the user's own `folders`, if that file has added to them
    training_defaults: dict[str, Any] = {}  # the training settings in that dataset file


class Counts(BaseModel, frozen=True):
    """Sample counts, where inputs = rows + rejected + failed. Validation rows are counted separately."""

    inputs: int = 0
    rows: int = 0
    rejected: int = 0
    failed: int = 0
    validation_rows: int = 0
    truncated_captions: int = 0
    rejections: dict[str, int] = {}
    buckets: dict[str, int] = {}  # rows, by width x height x frames


class LatentStatistics(BaseModel, frozen=True):
    """The mean and variance of each channel of the normalised latents."""

    mean: list[float]
    variance: list[float]


class Timing(BaseModel, frozen=True):
    """Where the time went in the last run that used a model."""

    stages: dict[str, float] = {}  # seconds on the driver's clock
    models: dict[str, float] = {}  # seconds in each model, with loading it, summed over the workers
    encoded: dict[str, int] = {}  # the samples that went through each model


class Usage(Costs, frozen=True):
    """The costs of the last run that used workers, and totals over all runs that give the cost per sample."""

    model_seconds: dict[str, float] = {}
    encoded: dict[str, int] = {}


class Manifest(BaseModel, frozen=True):
    """One version of a dataset."""

    format_version: int = FORMAT_VERSION
    version: int = 0  # 0 stands for a dataset that does not exist yet
    committed_at: str = ""
    committed_by: str = ""  # the token of the writer's lease
    request: StoredRequest | None = None  # of the run that made the committed rows
    unfinished: StoredRequest | None = None  # of a run that has started and not made its final commit
    shards: list[Shard] = []
    spares: list[Shard] = []  # retired shards with tensors that failed samples, or those with a bad mask, still need
    counts: Counts = Counts()
    latent_statistics: LatentStatistics | None = None
    timing: Timing = Timing()
    usage: Usage = Usage()
    verdicts: str | None = None  # the metadata file that lists rejected and failed samples
    facts: str | None = None  # the first of the metadata files that hold the input files' headers and digests
    later_facts: list[str] = []  # the rest of those files
    partial: bool = False  # committed by a run that was stopped before it reached every sample
    leftovers: list[str] = []  # data files and staged parts that a commit gave up, and that no version lists
    stands_in_from: int | None = None  # the version that this one repeats, because later manifests were damaged

    @property
    def origin(self) -> int:
        """The version whose contents this manifest has. It is `version` itself unless later manifests were damaged."""
        return self.version if self.stands_in_from is None else self.stands_in_from

    @property
    def input_metadata_files(self) -> list[str]:
        return [self.facts, *self.later_facts] if self.facts else []

    @property
    def metadata_files(self) -> set[str]:
        indexes = [shard.index for shard in self.shards]
        return set(filter(None, [self.verdicts, *self.input_metadata_files, *indexes]))

    @property
    def needs(self) -> set[str]:
        """The names of all data files and metadata files that this version refers to."""
        names = (name for shard in (*self.shards, *self.spares) for name in (shard.file, shard.index))
        return {name for name in names if name} | self.metadata_files

    @property
    def files(self) -> dict[str, Shard]:
        return {shard.file: shard for shard in self.shards if shard.file}

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe of the committed rows. It is empty until a run has committed some."""
        return self.request.recipe if self.request else {}

    @property
    def last_request(self) -> StoredRequest | None:
        return self.unfinished or self.request

    @property
    def is_whole(self) -> bool:
        """Whether every row of the committed request is present, even if a later run is still unfinished."""
        lacks_rows = self.partial or self.counts.failed or any(shard.state != "done" for shard in self.shards)
        return self.request is not None and not lacks_rows

    @property
    def is_complete(self) -> bool:
        return self.is_whole and not self.unfinished


def read_version(storage: Storage, version: int) -> Manifest | None:
    """Read one version's manifest. Return None if its file is missing or damaged."""
    try:
        stored = json.loads(storage.read(paths.numbered_path(paths.MANIFESTS, version)))
        check_format_version(stored, storage.root)
        manifest = Manifest.model_validate(stored)
    except RequestError:
        raise
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    return manifest if "format_version" in stored and manifest.version == version else None


def read_manifest(storage: Storage) -> Manifest:
    """Read the newest manifest. A folder without manifests gives an empty one, with version 0."""
    version = paths.latest_number(storage, paths.MANIFESTS)
    if not version:
        return Manifest()
    if (manifest := read_version(storage, version)) is None:
        name = f"{storage.root}/{paths.numbered_path(paths.MANIFESTS, version)}"
        raise RequestError(f"{name} is damaged. Restore it, or {_rebuild_advice(storage)}")
    return manifest


def surviving_manifest(storage: Storage) -> Manifest:
    """Read the newest intact manifest. If later ones are damaged, give it their last number and mark it unfinished."""
    versions = paths.file_numbers(storage, paths.MANIFESTS)
    manifest = next(filter(None, (read_version(storage, version) for version in versions)), Manifest())
    if manifest.version == max(versions, default=0):
        return manifest
    update = {"version": versions[0], "unfinished": manifest.last_request, "stands_in_from": manifest.origin}
    return manifest.model_copy(update=update)


def existing_manifest(storage: Storage) -> Manifest:
    """Read the newest manifest, and refuse a folder that has none."""
    manifest = read_manifest(storage)
    if not manifest.version and paths.holds_data(storage):
        raise RequestError(f"The manifests of {storage.root} are gone. Restore them, or {_rebuild_advice(storage)}")
    if not manifest.version:
        raise RequestError(f"{storage.root} is not an fvflow dataset. Give the --output-dir of `fvflow preprocess`.")
    return manifest


def _rebuild_advice(storage: Storage) -> str:
    return (
        "rebuild the records from the data files, which keeps every intact row. Repeat the dataset's preprocess "
        f"command, or run: fvflow rerun {shlex.quote(storage.root)}"
    )


def readable_version(storage: Storage, version: int) -> Manifest:
    """Read one version's manifest, and refuse the version if any of its data files is gone."""
    if (manifest := read_version(storage, version)) is None:
        raise RequestError(
            f"Version {version} of {storage.root} does not exist, or its manifest is damaged. "
            f"{format_command('status', storage.root)} shows the newest version."
        )
    sizes = paths.data_sizes(storage)
    # Look for each unlisted file by name, since `sizes` may miss a file that moved while it was listed.
    unlisted = (file for file in manifest.files if file not in sizes)
    if gone := [file for file in unlisted if not any(map(storage.size, paths.possible_paths(file)))]:
        raise RequestError(
            f"Version {version} of {storage.root} has lost {len(gone)} of its {len(manifest.files)} files, such as "
            f"{paths.live_path(gone[0])}: they were deleted, or `fvflow gc` removed them after an update. "
            f"{format_command('status', storage.root)} shows the newest version."
        )
    return manifest


def find_superseded(storage: Storage, manifest: Manifest, names: Iterable[str]) -> set[str]:
    """Return those of the named data files, metadata files and staged parts that `manifest` has provably replaced.

    The proof is a readable manifest: an earlier version needed the file, or a commit listed it as a leftover.
    """
    unneeded = set(names) - manifest.needs
    unexplained = unneeded - set(manifest.leftovers)
    versions = paths.file_numbers(storage, paths.MANIFESTS) if unexplained else []
    for version in versions:
        earlier = read_version(storage, version) if unexplained and version < manifest.origin else None
        if earlier:
            unexplained -= earlier.needs.union(earlier.leftovers)
    return unneeded - unexplained
