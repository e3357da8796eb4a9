"""for each few shards: fetch and check -> mark the damaged ones."""

from flows.flow import Summary, flow
from flows.settings import VerifySettings
from tasks.runtime.cluster import ray_cluster
from tasks.ui.run_page import show_verification
from tasks.verification import check_shards


@flow(name="verify")
def verify(settings: VerifySettings) -> Summary:
    """Check every byte of a dataset on the actors, and mark damaged shards for rerun."""
    with ray_cluster(settings) as cluster:
        verification = check_shards(cluster, settings.workers, settings.output_dir)
    show_verification(verification)
    return dict(verification.checked().model_dump())
