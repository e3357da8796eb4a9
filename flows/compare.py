"""The flow of `fvflow compare`: it samples and measures each snapshot's videos and loss, and names the best step."""

from fastvideo_core.summary import Summary
from flows.flow import flow
from flows.settings import CompareSettings
from flows.work import stages


@flow(name="compare")
def compare(settings: CompareSettings) -> Summary:
    """Put a run's snapshots beside its base model on one page, and name the best step."""
    return stages.compare(settings)
