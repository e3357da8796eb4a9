"""for each prompt and seed: generate."""

from flows.flow import Summary, flow
from flows.settings import GenerateSettings
from tasks.generation import make_videos, plan_videos
from tasks.runtime.cluster import ray_cluster


@flow(name="generate")
def generate(settings: GenerateSettings) -> Summary:
    """Generate videos from prompts, with any LoRAs. Those that are there already are not made again."""
    plan = plan_videos(settings).unquote()
    with ray_cluster(settings) as cluster:
        return dict(make_videos(cluster, settings, plan).model_dump())
