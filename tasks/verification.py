"""The verify tasks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prefect.utilities.annotations import quote

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Shard, existing_manifest
from fastvideo_core.dataset.verify import Finding, Verification, record_findings
from fastvideo_core.files.cache import in_batches
from fastvideo_core.files.fetch import BULK_TRANSFERS
from fastvideo_core.files.storage import Storage
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import SHARD_CHECKER
from tasks.settings import ClusterSettings
from tasks.submission import run_all
from tasks.task import task

if TYPE_CHECKING:
    from fastvideo_core.dataset.shard_checker import ShardChecker


@task(name="check shards", task_run_name="check {names}", retries=2)
def _check(names: str, pool: ActorPool[ShardChecker], shards: list[Shard]) -> quote:
    return quote(pool.worker.check(shards))


def check_shards(cluster: Cluster, workers: int | None, location: str) -> Verification:
    """The actors take no GPUs, and each checks several shards at a time."""
    manifest = existing_manifest(Storage(location))
    batches, findings = list(in_batches(manifest.shards, BULK_TRANSFERS)), list[Finding]()
    given, needed = (location, manifest.recipe), [f"{location}/{paths.MANIFESTS}"]
    resources = ClusterSettings(workers=workers, gpus_per_worker=0)
    if batches:
        with ActorPool(cluster, resources, SHARD_CHECKER, len(batches), needed, arguments=lambda _: given) as pool:
            checked = run_all(
                "verify",
                lambda each: _check.submit(f"{each[0].name} to {each[-1].name}", pool, quote(each)),
                batches,
                pool.size,
                len,
            )
        findings += (finding for batch in checked for finding in batch.unquote())
    return record_findings(location, manifest, findings)
