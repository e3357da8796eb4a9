"""Runs `fvflow verify`: checks every shard on workers, checks the dataset as a whole, and reports the result.

Damaged shards are marked in a new manifest, so that `fvflow rerun` rebuilds them.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import record_verified
from fastvideo_core.dataset.manifest import Manifest, ShardCheck, existing_manifest
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, read_metadata_file
from fastvideo_core.dataset.writer import FolderMismatch, open_writer
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.executor import Executor, LocalExecutor, WorkerSpec
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import in_batches
from fastvideo_core.files.fetch import BULK_TRANSFERS
from fastvideo_core.files.storage import Storage
from fastvideo_core.summary import Block, Bullet, DataTable, Panel, RerunAdvice, ShellCommand, Summary, format_count

if TYPE_CHECKING:
    from fastvideo_core.dataset.shard_checker import ShardChecker

log = logging.getLogger(__name__)


class Verification(Summary):
    """What `fvflow verify` found."""

    panel_name = "verification"

    passed: bool
    version: int
    shards: int
    rows: int
    damaged: list[str]
    problems: list[str]
    causes: dict[str, str]  # what is wrong with each damaged shard, by its name
    output_dir: str
    failed: list[str]  # the shards that have failed samples
    needs_rerun: bool  # false if the only problem is a file that is not ours

    def describe(self) -> Iterator[Block]:
        outcome = "sound" if self.passed else "NOT sound"
        yield f"Checked {format_count(self.rows, 'row')} in {format_count(self.shards, 'shard')}: {outcome}."
        yield from map(Bullet, self.problems)
        if self.needs_rerun:
            yield ShellCommand("To repair it", self.rerun_advice().command)

    def panels(self) -> Iterator[Panel]:
        if self.causes:
            description = f"{len(self.causes):,} of {self.shards:,} shards are damaged."
            yield Panel("damaged shards", description, DataTable.of(("shard", "cause"), self.causes.items()))

    def rerun_advice(self) -> RerunAdvice:
        if not self.needs_rerun:
            return RerunAdvice()
        text = "Run the rerun deployment on this dataset. It rebuilds only what is damaged or missing."
        return RerunAdvice(text, self.output_dir, sorted({*self.damaged, *self.failed}))

    @property
    def _findings(self) -> str:
        """The first problem, and how many others there are."""
        first = self.problems[0]
        others = len(self.problems) - 1
        return f"{first} The check found {format_count(others, 'more problem')}." if others else first

    def checked(self) -> Self:
        if not self.passed:
            raise WorkError(f"The dataset did not pass verification. {self._findings}", self)
        return self


def verify_dataset(location: str, executor: Executor | None = None) -> Verification:
    """Check every byte of every shard, by default in this process. Each worker checks several shards at a time."""
    manifest = existing_manifest(Storage(location))
    spec: WorkerSpec[ShardChecker] = WorkerSpec(
        "fastvideo_core.dataset.shard_checker:ShardChecker",
        lambda workers: (location, manifest.recipe),
        [f"{location}/{paths.MANIFESTS}"],
        uses_gpu=False,
    )
    with (executor or LocalExecutor()).pool(spec) as pool:
        batches = pool.map(
            lambda checker, shards: checker.check(shards),
            list(in_batches(manifest.shards, BULK_TRANSFERS)),
            label="verify",
            kind="check shards",
            name=lambda shards: f"check {shards[0].name} to {shards[-1].name}",
            retries=2,
            size=len,
        )
    return _record_checks(location, manifest, [check for batch in batches for check in batch])


def _record_checks(location: str, manifest: Manifest, checks: Iterable[ShardCheck]) -> Verification:
    """Mark the damaged shards in a new manifest, and record the time. `checks` has one for each shard."""
    storage = Storage(location)
    damage = dict[str, str]()
    ids = set[str]()
    for shard, check in zip(manifest.shards, checks, strict=True):
        if check.damage:
            damage[shard.name] = check.damage
        if shard.is_validation:
            continue
        for id in check.ids:
            if id in ids:
                damage.setdefault(shard.name, f"the id {id} occurs more than once")
            ids.add(id)
    problems = [f"{name} is damaged: {error}." for name, error in damage.items()]
    mismatch = FolderMismatch.of(storage, manifest)
    problems += _dataset_problems(storage, manifest, mismatch)
    needs_rerun = bool(problems)
    problems += [f"{name} is not part of the dataset. Move it away." for name in mismatch.stray]
    newly_damaged = [shard for shard in manifest.shards if shard.name in damage and shard.state != "damaged"]
    if newly_damaged:
        try:
            _mark_damaged(storage, {shard.index: damage[shard.name] for shard in newly_damaged})
        except (RequestError, PermissionError) as error:
            problems.append(f"The damage could not be recorded, so name the shards in the rerun: {error}")
    try:
        if problems:
            storage.delete(paths.LAST_RESULT)
        record_verified(storage, [file for file, shard in manifest.files.items() if shard.name not in damage])
    except storage_errors() as error:
        log.warning("`fvflow status` will not know of this verification (%s).", describe_error(error))
    return Verification(
        passed=not problems,
        version=manifest.version,
        shards=len(manifest.shards),
        rows=manifest.counts.rows,
        damaged=sorted(damage),
        problems=problems,
        causes=damage,
        output_dir=location,
        failed=[shard.name for shard in manifest.shards if shard.state == "failed"],
        needs_rerun=needs_rerun,
    )


def _dataset_problems(storage: Storage, manifest: Manifest, mismatch: FolderMismatch) -> list[str]:
    """List what a rerun would mend, besides damaged shards."""
    counts = manifest.counts
    problems = []
    rows = sum(shard.rows for shard in manifest.shards if not shard.is_validation)
    if rows != counts.rows or counts.inputs != rows + counts.rejected + counts.failed:
        problems.append(f"The shards' {rows} rows do not add up to the manifest's counts.")
    for file in filter(None, (manifest.verdicts, *manifest.input_metadata_files)):
        try:
            read_metadata_file(storage, file)
        except DamagedMetadataError as error:
            problems.append(f"{error}.")
    has_failed = counts.failed or any(shard.state == "failed" for shard in manifest.shards)
    if has_failed or manifest.partial or manifest.request is None:
        problems.append("Some samples failed or were never finished, and have no row.")
    problems += filter(None, [mismatch.lost_manifest])
    problems += [f"{paths.live_path(file)} is not in place." for file in mismatch.absent]
    return problems + [f"{paths.live_path(file)} is superseded." for file in mismatch.superseded]


def _mark_damaged(storage: Storage, errors: dict[str, str]) -> None:
    """Commit the damage. `errors` is keyed by index file, so a shard that has since been rebuilt is left alone."""
    with open_writer(storage) as writer:
        manifest = writer.manifest
        shards = [shard.damaged(errors[shard.index]) if shard.index in errors else shard for shard in manifest.shards]
        writer.commit(manifest.model_copy(update={"shards": shards}))
