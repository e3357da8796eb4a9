"""download -> filter -> for each shard: encode -> rollout -> flush -> commit."""

from collections.abc import Sequence
from typing import Any

from prefect.utilities.annotations import quote

from fastvideo_core.errors import WorkError
from fastvideo_core.files.objects import Objects
from fastvideo_core.planning.ledger import Ledger
from fastvideo_core.planning.survey import check_settings
from fastvideo_core.stopwatch import timed
from fastvideo_core.store.manifest import existing_manifest
from fastvideo_core.store.writer import check_writable, open_writer
from flows.flow import flow
from flows.settings import PreprocessSettings, RerunSettings
from tasks import shards
from tasks.cluster import ray_cluster
from tasks.download import download_data, download_model, identify_weights
from tasks.planning import commit, filter_samples, plan_shards
from tasks.pool import ActorPool
from tasks.run_page import show_dataset
from tasks.workers import BUILDER, TRAJECTORY_DECODER


@flow(name="preprocess")
def preprocess(settings: PreprocessSettings) -> dict[str, Any]:
    """Build or update a dataset, running a model only for what changed."""
    return _build(settings, ())


@flow(name="rerun")
def rerun(settings: RerunSettings) -> dict[str, Any]:
    """Redo what is failed, damaged or unfinished, with the dataset's stored settings."""
    request = existing_manifest(Objects(settings.output_dir)).last_request
    overrides = {
        name: value for name, value in settings if name != "shard" and value is not None and value is not False
    }
    if request is None:
        raise WorkError(
            f"No run on {settings.output_dir} got as far as storing its settings. Run `fvflow preprocess` again."
        )
    return _build(PreprocessSettings.parse(request.settings | overrides), settings.shard)


def _build(settings: PreprocessSettings, only: Sequence[str]) -> dict[str, Any]:
    objects, seconds = Objects(settings.output_dir), dict[str, float]()
    check_writable(objects)
    with timed(seconds, "download"):
        model = download_model(settings)
        check_settings(settings, model)
        entries = download_data(settings)
    with timed(seconds, "filter"):
        survey = filter_samples(settings, model, entries)
    del entries
    with timed(seconds, "plan"):
        recipe = identify_weights(quote(survey.recipe))

    with open_writer(objects, settings.lease_seconds) as writer, ray_cluster(settings) as cluster:
        with timed(seconds, "plan"):
            plan = plan_shards(survey, quote(recipe), writer)
        ledger = Ledger(survey, plan, writer, settings.model_dump(mode="json"))
        if only:
            ledger.restrict(only)

        def actors(worker: str, jobs: int) -> ActorPool:
            return ActorPool(cluster, settings, worker, jobs, ledger.shared_paths())

        if ledger.open_jobs:
            with timed(seconds, "encode"), actors(BUILDER, len(ledger.open_jobs)) as pool:
                ledger.begin(on_cuda=pool.has_cuda())
                encoded = shards.run_shards(shards.encode, pool, ledger.open_jobs, ledger)
                shards.preview(pool, ledger, settings.previews)
            if encoded:
                with timed(seconds, "rollout"), actors(BUILDER, len(encoded)) as pool:
                    shards.run_shards(shards.roll_out, pool, encoded, ledger)
                    shards.preview(pool, ledger, settings.previews)
        summary: dict[str, Any] = commit(ledger, seconds)
        show_dataset(writer.manifest, summary)
        if videos := ledger.missing_videos():
            with actors(TRAJECTORY_DECODER, len(videos)) as pool:
                shards.decode_videos(pool, videos, ledger)
    ledger.check_outcome(summary)
    return summary
