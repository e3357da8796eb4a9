"""What the driver hands to a worker, and what comes back. Neither holds a tensor."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastvideo_core.dataset.manifest import Shard
from fastvideo_core.dataset.metadata_files import Index
from fastvideo_core.inputs.samples.sample import Sample, Verdict
from fastvideo_core.preprocess.parts.recipe import Recipe


class ReusablePart(NamedTuple):
    """The stored row that already holds a part."""

    file: str
    position: int
    checksum: int


@dataclass(frozen=True)
class ShardStats:
    """What has happened to a job's samples so far."""

    left_out: Sequence[Verdict] = ()
    encoded: Mapping[str, int] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)
    input_metadata: Mapping[str, Any] = field(default_factory=dict)
    actor_seconds: Mapping[str, float] = field(default_factory=dict)  # busy with the job, and idle before it
    variants: frozenset[tuple[str, str]] = frozenset()  # each with its path

    @classmethod
    def total(cls, *parts: "ShardStats") -> "ShardStats":
        return cls(
            [verdict for each in parts for verdict in each.left_out],
            _summed(each.encoded for each in parts),
            _summed(each.seconds for each in parts),
            {key: value for each in parts for key, value in each.input_metadata.items()},
            _summed(each.actor_seconds for each in parts),
            frozenset(variant for each in parts for variant in each.variants),
        )

    @property
    def failed(self) -> list[Verdict]:
        return [verdict for verdict in self.left_out if verdict.verdict == "failed"]


def _summed(counts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)


@dataclass(frozen=True)
class ShardJob:
    """The samples of one shard that is to be written, and where their stored parts are."""

    name: str
    recipe: Recipe
    samples: Sequence[Sample]
    reusable_parts: Mapping[str, ReusablePart]  # by part key
    staged: bool = False  # whether parts may be waiting in the staging area
    stats: ShardStats = field(default_factory=ShardStats)
    version: int = 0  # of the dataset, at which the run begins
    replaces: tuple[str, ...] = ()  # the small shards that it merges. They stay unless it gets all of their rows

    @property
    def file_bytes(self) -> int:
        return sum(map(self.recipe.row_bytes, self.samples))


@dataclass(frozen=True)
class ShardResult:
    """How a job ended: the shard's record, the index of its file, and what became of its samples."""

    shard: Shard
    index: Index
    stats: ShardStats


@dataclass(frozen=True)
class FreshRow:
    """A row that this run has written, with what it was made from."""

    file: str
    position: int
    sample: Sample
    input_key: str
