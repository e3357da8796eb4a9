"""for each few shards: fetch and check -> mark the damaged ones."""

from fastvideo_core.dataset.verify import verify_dataset
from flows.flow import flow
from flows.settings import VerifySettings
from tasks.executor import ray_executor
from tasks.ui.run_page import show_verification


@flow(name="verify")
def verify(settings: VerifySettings) -> dict[str, object]:
    """Check every byte of a dataset on the actors, and mark damaged shards for rerun."""
    with ray_executor(settings) as executor:
        verification = verify_dataset(settings.output_dir, executor=executor)
    show_verification(verification)
    return verification.checked().model_dump()
