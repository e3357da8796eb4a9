"""Telling a fault that hits every shard from bad luck, before the whole dataset has been encoded in vain."""

import re
import shlex

from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import describe
from fastvideo_core.preprocess.jobs import ShardJob, ShardResult
from fastvideo_core.preprocess.next_version import NextVersion

_SHARDS = 3
_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # numbers, paths and URLs


class FailureStreak:
    """The latest shards, if all of them came to nothing for one reason."""

    def __init__(self, version: NextVersion, jobs: int) -> None:
        self._version, self._plan, self._left = version, version.plan, jobs
        self._failed_before = {shard.name for shard in version.writer.manifest.shards if shard.state == "failed"}
        self._causes: list[str] = []
        self._samples = 0

    def note(self, job: ShardJob, outcome: ShardResult | ShardJob | BaseException) -> None:
        """Raise if the run should stop. Merges, and shards that had failed before, say nothing about the others."""
        self._left -= 1
        if job.name in self._failed_before or job.replaces:
            return
        causes = self._causes_of(job, outcome)
        if not causes or (self._causes and _kind(causes[0]) != _kind(self._causes[0])):
            self._causes, self._samples = [], 0
        self._causes += causes[:1]
        self._samples += len(causes)
        settings = self._plan.settings
        if len(self._causes) >= _SHARDS and self._samples > settings.max_failed and self._left:
            self._version.commit_finished()
            raise WorkError(
                f"{len(self._causes)} shards in a row failed alike ({self._causes[-1]}), so the run stopped with "
                f"{self._left} still to do. Finished shards are saved. If these samples themselves are at fault, "
                f"repeat the preprocess command with --max-failed {self._samples} or more. Otherwise remove the "
                f"cause, then: fvflow rerun {shlex.quote(settings.output_dir)}",
                self._version.summary_so_far(self._causes[-1]).model_dump(),
            )

    def _causes_of(self, job: ShardJob, outcome: ShardResult | ShardJob | BaseException) -> list[str]:
        """Return one for each failed sample; or none, if any sample got further than it was."""
        if isinstance(outcome, BaseException):
            return [describe(outcome)] * len(job.samples)
        if isinstance(outcome, ShardResult):
            advanced = any(row.row_key not in self._plan.sound_rows for row in outcome.index.rows)
        else:
            advanced = bool(outcome.samples)
        return [] if advanced else [each.detail for each in outcome.stats.failed]


def _kind(cause: str) -> str:
    return _PARTICULARS.sub("", cause)
