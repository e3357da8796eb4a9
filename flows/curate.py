"""The flow of `fvflow curate`: it scans raw footage, embeds and captions the clips, and writes clips.csv."""

from fastvideo_core.curation.clip import CurationSummary
from fastvideo_core.curation.run import curate_footage
from flows.flow import flow
from flows.settings import CurateSettings
from tasks.executor import ray_executor


@flow(name="curate")
def curate(settings: CurateSettings) -> CurationSummary:
    """Cut, score, deduplicate and caption raw footage, into a table of clips that keeps the user's edits."""
    with ray_executor(settings) as executor:
        return curate_footage(settings, executor)
