"""The manifest: one version of a dataset. Creating the next one is the only commit."""

import json
import shlex
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.activity import Costs
from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Shard(_Stored):
    """A manifest's record of one shard: its state, its file and its index."""

    name: str
    state: Literal["done", "failed", "damaged"] = "done"
    file: str | None = None
    size: int = 0
    sha256: str = ""
    content: str = ""  # a key of its rows alone, where the file also tells of the run that wrote it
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
    """What verifying found of one shard: the ids of its rows, or why it is damaged."""

    ids: list[str]
    damage: str | None = None


class StoredRequest(_Stored):
    """What a run was asked for, and what it made of that."""

    settings: dict[str, Any]
    recipe: dict[str, Any]
    left_to_input: list[str] = []  # the settings that another trainer's dataset file decides, also in a rerun
    training_defaults: dict[str, Any] = {}  # what that file says of training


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


class Usage(Costs, frozen=True):
    """The costs of the last run that used workers. The totals of all runs give the price of a sample."""

    model_seconds: dict[str, float] = Field({})
    encoded: dict[str, int] = Field({})


class Manifest(_Stored):
    """One version of a dataset."""

    format_version: int = FORMAT_VERSION
    version: int = 0  # 0 stands for a dataset that does not exist yet
    committed_at: str = ""
    committed_by: str = ""  # the writer's lease
    request: StoredRequest | None = None
    unfinished: StoredRequest | None = None  # a run that began and has not committed its work
    shards: list[Shard] = []
    spares: list[Shard] = []  # retired shards with tensors that failed samples still need
    counts: Counts = Counts()
    latent_statistics: LatentStatistics | None = None
    timing: Timing = Timing()
    usage: Usage = Usage()
    verdicts: str | None = None  # the metadata file that lists rejected and failed samples
    facts: str | None = None  # the first metadata file with what is known about the input files
    later_facts: list[str] = []
    partial: bool = False  # a stopped run committed it, and some samples were not reached
    leftovers: list[str] = []  # data files and staged parts that a commit gave up, and that no version lists
    stands_in_from: int | None = None  # it repeats that version, because the later ones were damaged

    @property
    def origin(self) -> int:
        """The version whose contents it has."""
        return self.version if self.stands_in_from is None else self.stands_in_from

    @property
    def input_metadata_files(self) -> list[str]:
        return [self.facts, *self.later_facts] if self.facts else []

    @property
    def metadata_files(self) -> set[str]:
        """The metadata files of its shards and its input."""
        return {
            name
            for name in (self.verdicts, *self.input_metadata_files, *(shard.index for shard in self.shards))
            if name
        }

    @property
    def needs(self) -> set[str]:
        """The data files and the metadata files that it refers to."""
        names = (name for shard in (*self.shards, *self.spares) for name in (shard.file, shard.index))
        return {name for name in names if name} | self.metadata_files

    @property
    def files(self) -> dict[str, Shard]:
        return {shard.file: shard for shard in self.shards if shard.file}

    @property
    def recipe(self) -> dict[str, Any]:
        """That of its rows. It is empty until a run has committed some."""
        return self.request.recipe if self.request else {}

    @property
    def last_request(self) -> StoredRequest | None:
        return self.unfinished or self.request

    @property
    def is_whole(self) -> bool:
        """Whether it has every row of its request. A later run that has not committed yet changes none of them."""
        lacks_rows = self.partial or self.counts.failed or any(each.state != "done" for each in self.shards)
        return self.request is not None and not lacks_rows

    @property
    def is_complete(self) -> bool:
        return self.is_whole and not self.unfinished


def read_version(storage: Storage, version: int) -> Manifest | None:
    """None if its file is missing or damaged."""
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
    """The newest version."""
    if not (version := paths.latest_number(storage, paths.MANIFESTS)):
        return Manifest()
    if (manifest := read_version(storage, version)) is None:
        name = f"{storage.root}/{paths.numbered_path(paths.MANIFESTS, version)}"
        raise RequestError(f"{name} is damaged. Restore it, or {_rebuild(storage)}")
    return manifest


def surviving_manifest(storage: Storage) -> Manifest:
    """The newest version. If that is damaged, the last that is not, under the newest's number and as unfinished."""
    versions = paths.file_numbers(storage, paths.MANIFESTS)
    manifest = next(filter(None, (read_version(storage, version) for version in versions)), Manifest())
    if manifest.version == max(versions, default=0):
        return manifest
    return manifest.model_copy(
        update={"version": versions[0], "unfinished": manifest.last_request, "stands_in_from": manifest.origin}
    )


def existing_manifest(storage: Storage) -> Manifest:
    manifest = read_manifest(storage)
    if not manifest.version and paths.holds_data(storage):
        raise RequestError(f"The manifests of {storage.root} are gone. Restore them, or {_rebuild(storage)}")
    if not manifest.version:
        raise RequestError(f"{storage.root} is not an fvflow dataset. Give the --output-dir of `fvflow preprocess`.")
    return manifest


def _rebuild(storage: Storage) -> str:
    return (
        "rebuild the records from the data files, which keeps every intact row. Repeat the dataset's preprocess "
        f"command, or run: fvflow rerun {shlex.quote(storage.root)}"
    )


def readable_version(storage: Storage, version: int) -> Manifest:
    """That version's manifest, if all of its files are still there."""
    if (manifest := read_version(storage, version)) is None:
        raise RequestError(
            f"Version {version} of {storage.root} does not exist, or its manifest is damaged. `fvflow status` shows "
            "the newest version."
        )
    sizes = paths.data_sizes(storage)
    # A file that moves between two listings is in neither.
    unlisted = (file for file in manifest.files if file not in sizes)
    if gone := [file for file in unlisted if not any(map(storage.size, paths.possible_paths(file)))]:
        raise RequestError(
            f"Version {version} of {storage.root} has lost {len(gone)} of its {len(manifest.files)} files, such as "
            f"{paths.live_path(gone[0])}: they were deleted, or `fvflow gc` removed them after an update. "
            "`fvflow status` shows the newest version."
        )
    return manifest


def find_superseded(storage: Storage, manifest: Manifest, names: Iterable[str]) -> set[str]:
    """Those of these data files, metadata files and staged parts that `manifest` is known to have replaced.

    It takes a readable record: a version that it descends from needed the file, or a commit gave the file up.
    """
    unneeded = set(names) - manifest.needs
    unexplained = unneeded - set(manifest.leftovers)
    for version in paths.file_numbers(storage, paths.MANIFESTS) if unexplained else ():
        if unexplained and version < manifest.origin and (earlier := read_version(storage, version)):
            unexplained -= earlier.needs.union(earlier.leftovers)
    return unneeded - unexplained
