"""for each snapshot: held-out loss, and a video for each prompt -> the best step."""

from prefect.utilities.annotations import quote

from flows.flow import Summary, flow
from flows.settings import CompareSettings
from tasks.comparison import fill_grid, name_best_step, plan_grid
from tasks.runtime.cluster import ray_cluster


@flow(name="compare")
def compare(settings: CompareSettings) -> Summary:
    """Put a run's snapshots beside its base model on one page, and name the best step."""
    plan = plan_grid(settings).unquote()
    with ray_cluster(settings) as cluster:
        plan = fill_grid(cluster, settings, plan)
    return dict(name_best_step(quote(plan)).model_dump(mode="json"))
