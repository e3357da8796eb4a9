"""download -> for each prompt: generate and score -> gate."""

from prefect.utilities.annotations import quote

from flows.flow import Summary, flow
from flows.settings import ValidateSettings
from tasks.download import download_model
from tasks.runtime.cluster import ray_cluster
from tasks.validation import gate, generators, plan_validation, run_cases


@flow(name="validate")
def validate(settings: ValidateSettings) -> Summary:
    """Generate videos, score them against their references, and gate on the mean SSIM."""
    model = download_model(settings)
    cases = plan_validation(settings, model)
    with ray_cluster(settings) as cluster, generators(cluster, settings, settings, model, cases) as pool:
        videos = run_cases(pool, cases)
    return dict(gate(settings, quote(videos)).checked().model_dump())
