"""scan -> embed -> caption -> clips.csv."""

from fastvideo_core.curation.run import STEPS, open_curation
from fastvideo_core.curation.settings import CurationSettings
from flows.flow import Summary, flow
from flows.settings import CurateSettings
from tasks.curation import annotate, write_table
from tasks.runtime.cluster import ray_cluster


@flow(name="curate")
def curate(settings: CurateSettings) -> Summary:
    """Cut, score, deduplicate and caption raw footage, into a table of clips that keeps the user's edits."""
    with open_curation(CurationSettings.part_of(settings)) as curation, ray_cluster(settings) as cluster:
        for step in STEPS:
            annotate(cluster, settings, curation, step)
        return dict(write_table(curation).checked().model_dump())
