"""The flow of `fvflow evaluate`: it samples any models, measures the videos, and compares the sets."""

from fastvideo_core.summary import Summary
from flows.flow import flow
from flows.settings import EvaluateSettings
from flows.work import stages


@flow(name="evaluate")
def evaluate(settings: EvaluateSettings) -> Summary:
    """Measure videos or models, with intervals, and say which differ beyond chance."""
    return stages.evaluate(settings)
