"""The flow that checks a dataset's shards on Ray actors, and marks the damaged ones for `fvflow rerun`."""

from fastvideo_core.dataset.verify import Verification, verify_dataset
from flows.flow import flow
from flows.settings import VerifySettings
from tasks.executor import ray_executor


@flow(name="verify")
def verify(settings: VerifySettings) -> Verification:
    """Check every byte of a dataset on the actors, and mark damaged shards for rerun."""
    with ray_executor(settings) as executor:
        return verify_dataset(settings.output_dir, executor=executor).checked()
