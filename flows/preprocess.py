"""download -> filter -> for each shard: encode -> rollout -> flush -> commit."""

from collections.abc import Sequence
from contextlib import ExitStack

from prefect.utilities.annotations import quote

from fastvideo_core.dataset.writer import check_writable, open_writer
from fastvideo_core.files.storage import Storage
from fastvideo_core.preprocess.next_version import NextVersion, begin
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.screened_input import resolve
from fastvideo_core.process.meter import timed
from flows.flow import Summary, flow
from flows.settings import PreprocessSettings, RerunSettings
from tasks.download import download_data, download_model, identify_weights
from tasks.planning import check_unchanged, commit, filter_samples, plan_shards
from tasks.runtime.cluster import ray_cluster
from tasks.shards import builders, decode_trajectories, encode_shards, roll_out_shards
from tasks.ui.progress import Bar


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
        request = resolve(settings, download_model(settings))
        if not only and (unchanged := check_unchanged(quote(request))):
            return dict(unchanged.checked(settings.max_failed).model_dump())
        listed = download_data(quote(request))
    with timed(seconds, "filter"):
        input = filter_samples(listed)
        del listed  # there may be a million entries
    with timed(seconds, "plan"):
        recipe = identify_weights(quote(input.unquote().recipe))

    with open_writer(dataset, settings.lease_seconds) as writer, ray_cluster(settings) as cluster, ExitStack() as stage:
        with timed(seconds, "plan"):
            plan: Plan = plan_shards(writer, input, quote(recipe), only).unquote()
        if plan.jobs:
            with timed(seconds, "encode"), Bar("start workers"):
                pool = stage.enter_context(builders(cluster, settings, plan, plan.jobs))
                plan = begin(writer, plan, on_cuda=pool.has_cuda())
        with NextVersion(writer, plan) as version:
            if plan.jobs:
                with timed(seconds, "encode"), stage:
                    encoded = encode_shards(pool, version, settings.previews)
                if encoded:
                    with timed(seconds, "rollout"), builders(cluster, settings, plan, encoded, rollouts=True) as pool:
                        roll_out_shards(pool, version, encoded, settings.previews)
            summary = commit(version, seconds)
        decode_trajectories(cluster, settings, version)
        version.remember(summary)
    return dict(summary.checked(settings.max_failed).model_dump())
