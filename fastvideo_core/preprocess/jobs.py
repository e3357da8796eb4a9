"""What the driver hands to a worker, and what comes back. Neither holds a tensor."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fastvideo_core.dataset.manifest import Shard
from fastvideo_core.dataset.metadata_files import Index
from fastvideo_core.dataset.paths import VALIDATION_SHARD
from fastvideo_core.files.backoff import describe_error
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


_CLIPS_FOR_A_WORKER = 8  # fewer take less time than loading its models


@dataclass(frozen=True)
class PartialJob:
    """One worker's share of one shard, or of several."""

    name: str
    shares: Sequence[ShardJob]  # each with some of its shard's samples

    @property
    def samples(self) -> list[Sample]:
        return [sample for share in self.shares for sample in share.samples]


class JobQueue:
    """What is `waiting` to be handed to workers. A shard that was cut gets there when its last piece has ended."""

    def __init__(self, jobs: Sequence[ShardJob], workers: int, *, rollouts: bool) -> None:
        self._cut: dict[str, ShardJob] = {}
        self._staged, self._pieces = defaultdict[str, list[ShardJob]](list), Counter[str]()
        self._taken = defaultdict[str, set[str]](set)
        long_videos = {} if rollouts else shared_videos(jobs)
        self.waiting = deque[ShardJob | PartialJob](
            self._piece(f"video {number}, for {shares[0].name} to {shares[-1].name}", shares)
            for number, shares in enumerate(long_videos.values(), 1)
        )
        costs = [sum(_cost(job, sample, rollouts=rollouts) for sample in job.samples) for job in jobs]
        remaining = sum(costs)
        for job, cost in zip(jobs, costs, strict=True):
            limit, remaining = remaining / (2 * workers), remaining - cost
            if workers > 1 and cost > limit:
                units = _units(job, rollouts=rollouts)
                own = [samples for key, samples in units.items() if key not in long_videos]
                batches = _batched(job, own, limit, rollouts)
                for number, batch in enumerate(batches if len(batches) > 1 else (), 1):
                    self.waiting.append(self._piece(f"{job.name} {number}/{len(batches)}", [_share(job, batch)]))
            if job.name in self._pieces:
                self._cut[job.name] = job
            else:
                self.waiting.append(job)

    def uncounted(self, work: ShardJob | PartialJob) -> int:
        """Count the samples that this work finishes, and no piece before it has."""
        if isinstance(work, PartialJob):
            return len(work.samples)
        return len(self._cut.get(work.name, work).samples) - len(self._taken.get(work.name, ()))

    def end(self, piece: PartialJob, outcome: Sequence[ShardJob] | BaseException) -> None:
        """Take the piece's shares as they were staged. If it has failed, its samples have."""
        if isinstance(outcome, BaseException):
            failed = (
                [Verdict.failed(each, describe_error(outcome)) for each in share.samples] for share in piece.shares
            )
            outcome = [
                replace(share, samples=[], stats=ShardStats(verdicts))
                for share, verdicts in zip(piece.shares, failed, strict=True)
            ]
        for share in outcome:
            self._staged[share.name].append(share)
            if len(self._staged[share.name]) == self._pieces[share.name]:
                self.waiting.appendleft(self._joined(self._cut[share.name], self._staged.pop(share.name)))

    def _piece(self, name: str, shares: list[ShardJob]) -> PartialJob:
        for share in shares:
            self._pieces[share.name] += 1
            self._taken[share.name].update(sample.id for sample in share.samples)
        return PartialJob(name, shares)

    def _joined(self, job: ShardJob, shares: Sequence[ShardJob]) -> ShardJob:
        ready, taken = {sample.id: sample for share in shares for sample in share.samples}, self._taken[job.name]
        samples = [ready.get(each.id, each) for each in job.samples if each.id in ready or each.id not in taken]
        stats = ShardStats.total(job.stats, *(share.stats for share in shares))
        return replace(job, samples=samples, staged=True, stats=stats)


def useful_workers(jobs: Sequence[ShardJob], *, rollouts: bool) -> int:
    """Count the workers that this stage has work for."""
    units = sum(len(_units(job, rollouts=rollouts)) for job in jobs)
    return max(len(jobs), units if rollouts else units // _CLIPS_FOR_A_WORKER)


def shared_videos(jobs: Sequence[ShardJob]) -> dict[Hashable, list[ShardJob]]:
    """Find the videos that several shards would each have to fetch, with each shard's share of them."""
    readers = Counter(video for job in jobs for video in _units(job, rollouts=False))
    shares = defaultdict[Hashable, list[ShardJob]](list)
    for job in jobs if readers.total() > len(readers) else ():
        for video, samples in _units(job, rollouts=False).items():
            if readers[video] > 1:
                shares[video].append(_share(job, samples))
    return dict(shares)


def _share(job: ShardJob, samples: Sequence[Sample]) -> ShardJob:
    return replace(job, samples=samples, stats=ShardStats())


def _units(job: ShardJob, *, rollouts: bool) -> dict[Hashable, list[Sample]]:
    """Group the samples that cost something into what is never cut: a rollout, or the windows of one video."""
    units = defaultdict[Hashable, list[Sample]](list)
    for sample in job.samples:
        if _cost(job, sample, rollouts=rollouts):
            units[sample.clip.file if sample.clip and not rollouts else sample.id].append(sample)
    return units


def _batched(job: ShardJob, units: Sequence[list[Sample]], limit: float, rollouts: bool) -> list[list[Sample]]:
    batches, cost = list[list[Sample]](), math.inf
    for unit in units:
        own = sum(_cost(job, sample, rollouts=rollouts) for sample in unit)
        if (cost := cost + own) > limit:
            batches.append([])
            cost = own
        batches[-1] += unit
    return batches


def _cost(job: ShardJob, sample: Sample, *, rollouts: bool) -> int:
    """Return the size of its latents, if the stage has a video model to run for it. Text is too quick to count."""
    if job.name == VALIDATION_SHARD or job.replaces:
        return 0
    keys = job.recipe.keys(sample) if job.reusable_parts else {}
    dear = (part for part in job.recipe.parts if (part.name == "rollout" if rollouts else part.needs_pixels))
    return math.prod(job.recipe.latent_shape(sample)) * any(
        keys.get(part.name) not in job.reusable_parts for part in dear
    )
