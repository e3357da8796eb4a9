"""download -> filter -> for each shard: encode -> rollout -> flush -> commit."""

from collections.abc import Sequence

from prefect.utilities.annotations import quote

from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.outcome import check_outcome
from fastvideo_core.preprocess.survey import check_settings
from fastvideo_core.process.stopwatch import timed
from fastvideo_core.store.writer import check_writable, open_writer
from flows.flow import Summary, flow
from flows.settings import PreprocessSettings, RerunSettings
from tasks.download import download_data, download_model, identify_weights
from tasks.planning import commit, filter_samples, plan_shards
from tasks.runtime.cluster import ray_cluster
from tasks.shards import decode_trajectories, encode_shards, roll_out_shards


@flow(name="preprocess")
def preprocess(settings: PreprocessSettings) -> Summary:
    """Build or update a dataset, running a model only for what changed."""
    return _build(settings, ())


@flow(name="rerun")
def rerun(settings: RerunSettings) -> Summary:
    """Redo what is failed, damaged or unfinished, with the dataset's stored settings."""
    return _build(settings.over_stored(), settings.shard)


def _build(settings: PreprocessSettings, only: Sequence[str]) -> Summary:
    dataset, seconds = Storage(settings.output_dir), dict[str, float]()
    check_writable(dataset)
    with timed(seconds, "download"):
        model = download_model(settings)
        check_settings(settings, model)
        entries = download_data(settings)
    with timed(seconds, "filter"):
        survey = filter_samples(settings, model, entries)
        del entries  # there may be a million
    with timed(seconds, "plan"):
        recipe = identify_weights(quote(survey.recipe))

    with open_writer(dataset, settings.lease_seconds) as writer, ray_cluster(settings) as cluster:
        with timed(seconds, "plan"):
            ledger = plan_shards(survey, quote(recipe), writer, settings, only)
        with ledger.committing_if_stopped():
            if ledger.open_jobs:
                with timed(seconds, "encode"):
                    encoded = encode_shards(cluster, settings, ledger)
                if encoded:
                    with timed(seconds, "rollout"):
                        roll_out_shards(cluster, settings, ledger, encoded)
            summary: Summary = commit(ledger, seconds)
        decode_trajectories(cluster, settings, ledger)
    check_outcome(summary, settings.max_failed)
    return summary
