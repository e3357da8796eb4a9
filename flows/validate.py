"""The flow of `fvflow validate`: it generates and scores a video for each prompt, and fails if the SSIM is too low."""

from fastvideo_core.evaluation.validation import validate_model
from fastvideo_core.sampling.results import ValidationSummary
from flows.flow import flow
from flows.settings import ValidateSettings
from tasks.executor import ray_executor


@flow(name="validate")
def validate(settings: ValidateSettings) -> ValidationSummary:
    """Generate videos, score them against their references, and gate on the mean SSIM."""
    with ray_executor(settings) as executor:
        return validate_model(settings, executor).checked()
