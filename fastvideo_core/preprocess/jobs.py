"""The jobs that the driver sends to preprocessing workers, their results, and the queue that orders them.

A job normally builds one whole shard. Jobs and results never hold tensors. A part is one tensor of a row.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fastvideo_core.dataset.manifest import Shard
from fastvideo_core.dataset.metadata_files import Index
from fastvideo_core.dataset.paths import VALIDATION_SHARD
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.cache import fill_batches
from fastvideo_core.inputs.samples.sample import InputSample, Verdict
from fastvideo_core.models.precision_check import PrecisionCheck
from fastvideo_core.preprocess.parts.recipe import Recipe

_MIN_CLIPS_PER_WORKER = 8  # encoding fewer clips takes less time than loading a worker's models


class ReusablePart(NamedTuple):
    """Where a part is already stored: a data file, the row's position in it, and the tensor's checksum."""

    file: str
    position: int
    checksum: int


@dataclass(frozen=True)
class ShardStats:
    """What has happened to a job's samples so far."""

    left_out: Sequence[Verdict] = ()  # the rejected and the failed samples
    encoded: Mapping[str, int] = field(default_factory=dict)  # sample counts, by encoder
    seconds: Mapping[str, float] = field(default_factory=dict)  # spent in each encoder
    input_metadata: Mapping[str, Any] = field(default_factory=dict)
    actor_seconds: Mapping[str, float] = field(default_factory=dict)  # "busy" with the job, and "idle" before it
    variants: frozenset[tuple[str, str]] = frozenset()  # the kernel variant chosen for each model, as (model, variant)
    vae_checks: frozenset[PrecisionCheck] = frozenset()
    vae_overflows: int = 0

    @classmethod
    def total(cls, *all_stats: "ShardStats") -> "ShardStats":
        return cls(
            left_out=[verdict for stats in all_stats for verdict in stats.left_out],
            encoded=_sum_by_key(stats.encoded for stats in all_stats),
            seconds=_sum_by_key(stats.seconds for stats in all_stats),
            input_metadata={key: value for stats in all_stats for key, value in stats.input_metadata.items()},
            actor_seconds=_sum_by_key(stats.actor_seconds for stats in all_stats),
            variants=frozenset(variant for stats in all_stats for variant in stats.variants),
            vae_checks=frozenset(check for stats in all_stats for check in stats.vae_checks),
            vae_overflows=sum(stats.vae_overflows for stats in all_stats),
        )

    @classmethod
    def all_failed(cls, samples: Iterable[InputSample], error: str) -> "ShardStats":
        return cls([Verdict.failed(sample, error) for sample in samples])

    @property
    def failed(self) -> list[Verdict]:
        return [verdict for verdict in self.left_out if verdict.verdict == "failed"]

    @property
    def sorted_left_out(self) -> list[Verdict]:
        return sorted(self.left_out, key=lambda verdict: (verdict.file_name, verdict.id))


def _sum_by_key(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total = Counter[str]()
    for mapping in mappings:
        total.update(mapping)
    return dict(total)


@dataclass(frozen=True)
class ShardJob:
    """The samples of one shard that is to be written, and where their stored parts are."""

    name: str
    recipe: Recipe
    samples: Sequence[InputSample]
    reusable_parts: Mapping[str, ReusablePart]  # by part key
    staged: bool = False  # whether parts may be waiting in the staging area
    stats: ShardStats = field(default_factory=ShardStats)
    version: int = 0  # one more than the dataset's last version when the run was planned; stored in the file's footer
    replaces: tuple[str, ...] = ()  # for a merge, the small shards. They are dropped once all their rows are copied

    @property
    def file_bytes(self) -> int:
        return sum(map(self.recipe.row_bytes, self.samples))

    def with_samples(self, samples: Sequence[InputSample]) -> "ShardJob":
        return replace(self, samples=samples, stats=ShardStats())


@dataclass(frozen=True)
class ShardResult:
    """How a job ended: the shard's record, the index of its file, and what became of its samples."""

    shard: Shard
    index: Index
    stats: ShardStats


@dataclass(frozen=True)
class FreshRow:
    """A row that this run has written, and the sample that it was made from. Previews show such rows."""

    file: str
    position: int
    sample: InputSample
    input_key: str


@dataclass(frozen=True)
class PartialJob:
    """Some samples of one or more shards. One worker computes and stages their parts, but writes no shard."""

    name: str
    subjobs: Sequence[ShardJob]  # for each shard, its job reduced to the samples to compute here

    @property
    def samples(self) -> list[InputSample]:
        return [sample for subjob in self.subjobs for sample in subjob.samples]


class JobQueue:
    """The jobs that are `waiting` for a worker, with expensive shards split into partial jobs.

    The job that writes a split shard is queued when the shard's last partial job has ended. Splitting stores each
    tensor twice, so it is done in only two cases. A video whose windows lie in several shards goes to one worker, which
    fetches it once. A shard near the end of the pass is spread over the workers if it would keep the others waiting.
    """

    def __init__(self, jobs: Sequence[ShardJob], workers: int, *, rollouts: bool) -> None:
        self.waiting = deque[ShardJob | PartialJob]()
        # All of these are keyed by shard name.
        self._jobs = {job.name: job for job in jobs}
        self._subjob_counts = Counter[str]()
        self._finished_subjobs = defaultdict[str, list[ShardJob]](list)
        self._split_sample_ids = defaultdict[str, set[str]](set)

        long_videos = {} if rollouts else shared_videos(jobs)
        for number, subjobs in enumerate(long_videos.values(), 1):
            self._add_partial_job(f"video {number}, for {subjobs[0].name} to {subjobs[-1].name}", subjobs)
        costs = [sum(_cost(job, sample, rollouts) for sample in job.samples) for job in jobs]
        remaining_cost = sum(costs)
        for job, cost in zip(jobs, costs, strict=True):
            max_cost = remaining_cost / (2 * workers)  # half of one worker's remaining work
            remaining_cost -= cost
            if workers > 1 and cost > max_cost:
                groups = [group for key, group in _indivisible_groups(job, rollouts).items() if key not in long_videos]
                with_costs = ((group, sum(_cost(job, sample, rollouts) for sample in group)) for group in groups)
                batches = list(fill_batches(with_costs, max_cost))
                if len(batches) > 1:
                    for number, batch in enumerate(batches, 1):
                        self._add_partial_job(f"{job.name} {number}/{len(batches)}", [job.with_samples(batch)])
            if job.name not in self._subjob_counts:
                self.waiting.append(job)

    def samples_finished_by(self, job: ShardJob | PartialJob) -> int:
        """Count the job's samples for the progress bar, without those that a partial job has already finished."""
        if isinstance(job, ShardJob) and job.name in self._subjob_counts:
            return len(self._jobs[job.name].samples) - len(self._split_sample_ids[job.name])
        return len(job.samples)

    def end_partial_job(self, job: PartialJob, outcome: Sequence[ShardJob] | BaseException) -> None:
        """Keep the finished subjobs, or fail all their samples. Queue each shard that is now ready to be written."""
        if isinstance(outcome, BaseException):
            error = describe_error(outcome)
            outcome = [
                replace(subjob, samples=[], stats=ShardStats.all_failed(subjob.samples, error))
                for subjob in job.subjobs
            ]
        for subjob in outcome:
            self._finished_subjobs[subjob.name].append(subjob)
            if len(self._finished_subjobs[subjob.name]) == self._subjob_counts[subjob.name]:
                self.waiting.appendleft(self._join_subjobs(self._jobs[subjob.name]))

    def _add_partial_job(self, name: str, subjobs: list[ShardJob]) -> None:
        for subjob in subjobs:
            self._subjob_counts[subjob.name] += 1
            self._split_sample_ids[subjob.name].update(sample.id for sample in subjob.samples)
        self.waiting.append(PartialJob(name, subjobs))

    def _join_subjobs(self, job: ShardJob) -> ShardJob:
        """Return the job that writes a split shard, without the samples that its partial jobs left out."""
        subjobs = self._finished_subjobs.pop(job.name)
        staged = {sample.id: sample for subjob in subjobs for sample in subjob.samples}
        left_out = self._split_sample_ids[job.name] - staged.keys()
        samples = [staged.get(sample.id, sample) for sample in job.samples if sample.id not in left_out]
        stats = ShardStats.total(job.stats, *(subjob.stats for subjob in subjobs))
        return replace(job, samples=samples, staged=True, stats=stats)


def useful_workers(jobs: Sequence[ShardJob], *, rollouts: bool) -> int:
    """Count the workers that these jobs can keep busy."""
    groups = sum(len(_indivisible_groups(job, rollouts)) for job in jobs)
    return max(len(jobs), groups if rollouts else groups // _MIN_CLIPS_PER_WORKER)


def missing_rollouts(jobs: Sequence[ShardJob]) -> list[tuple[ShardJob, InputSample]]:
    """List the samples whose rollout is in no stored row, each with its job."""
    return [(job, sample) for job in jobs for sample in job.samples if _cost(job, sample, rollouts=True)]


def shared_videos(jobs: Sequence[ShardJob]) -> dict[Hashable, list[ShardJob]]:
    """Map each video whose windows lie in several shards to those shards' jobs, reduced to that video's windows."""
    shard_counts = Counter(video for job in jobs for video in _indivisible_groups(job, rollouts=False))
    if shard_counts.total() == len(shard_counts):  # every video is in one shard
        return {}
    subjobs = defaultdict[Hashable, list[ShardJob]](list)
    for job in jobs:
        for video, samples in _indivisible_groups(job, rollouts=False).items():
            if shard_counts[video] > 1:
                subjobs[video].append(job.with_samples(samples))
    return dict(subjobs)


def _indivisible_groups(job: ShardJob, rollouts: bool) -> dict[Hashable, list[InputSample]]:
    """Group the samples that need a video model. A group is one rollout, or all the windows of one video."""
    groups = defaultdict[Hashable, list[InputSample]](list)
    for sample in job.samples:
        if _cost(job, sample, rollouts):
            groups[sample.clip.file if sample.clip and not rollouts else sample.id].append(sample)
    return groups


def _cost(job: ShardJob, sample: InputSample, rollouts: bool) -> int:
    """Return the size of the sample's latents if a video model must run for it, or else 0. Text costs little."""
    if job.name == VALIDATION_SHARD or job.replaces:
        return 0
    keys = job.recipe.keys(sample) if job.reusable_parts else {}
    for part in job.recipe.parts:
        is_expensive = part.name == "rollout" if rollouts else part.needs_pixels and part.applies_to(sample)
        if is_expensive and keys.get(part.name) not in job.reusable_parts:
            return math.prod(job.recipe.latent_shape(sample))
    return 0
