"""What the driver hands to a worker, and what comes back. Neither holds a tensor."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastvideo_core.parts.recipe import Recipe
from fastvideo_core.samples.sample import Sample, Verdict
from fastvideo_core.store.manifest import Shard
from fastvideo_core.store.notes import Index


class Donor(NamedTuple):
    """The stored row that already holds a part."""

    file: str
    position: int
    checksum: int


@dataclass
class ShardStats:
    """What has happened to a job's samples so far."""

    left_out: list[Verdict] = field(default_factory=list)
    encoded: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    actor_seconds: dict[str, float] = field(default_factory=dict)  # busy with the job, and idle before it
    convolutions: set[str] = field(default_factory=set)  # that the VAE used
    variants: set[tuple[str, str]] = field(default_factory=set)  # each with its path

    def add(self, other: "ShardStats") -> None:
        self.left_out += other.left_out
        self.encoded.update(other.encoded)
        for ours, theirs in ((self.seconds, other.seconds), (self.actor_seconds, other.actor_seconds)):
            ours |= {name: ours.get(name, 0.0) + value for name, value in theirs.items()}
        self.convolutions |= other.convolutions
        self.variants |= other.variants
        self.facts |= other.facts


@dataclass(frozen=True)
class ShardJob:
    name: str
    recipe: Recipe
    samples: list[Sample]
    donors: dict[str, Donor]  # by part key
    staged: bool = False  # whether parts may be waiting in the staging area
    stats: ShardStats = field(default_factory=ShardStats)
    version: int = 0  # of the dataset, at which the run begins

    @property
    def file_bytes(self) -> int:
        return sum(map(self.recipe.row_bytes, self.samples))


@dataclass(frozen=True)
class BuiltShard:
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
