"""for each few shards: fetch and check -> mark the damaged ones."""

from fastvideo_core.dataset.verify import Verification, verify_dataset
from flows.flow import flow
from flows.settings import VerifySettings
from tasks.executor import ray_executor


@flow(name="verify")
def verify(settings: VerifySettings) -> Verification:
    """Check every byte of a dataset on the actors, and mark damaged shards for rerun."""
    with ray_executor(settings) as executor:
        return verify_dataset(settings.output_dir, executor=executor).checked()
