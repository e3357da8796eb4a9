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
    generations, scored = plan_validation(settings, download_model(settings, to_sample=True)), []
    with ray_cluster(settings) as cluster:
        for label, generation in zip(("validate", "validate base"), generations, strict=False):
            with generators(cluster, settings, *generation) as pool:
                scored.append(run_cases(pool, generation.cases, label))
    return dict(gate(settings, quote(scored)).checked().model_dump())
