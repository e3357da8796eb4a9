"""download -> train."""

from typing import Any

from fastvideo_core.training.settings import TrainSettings
from flows.flow import flow
from flows.settings import TrainFlowSettings
from tasks.download import download_model
from tasks.torchrun import launch_training


@flow(name="train")
def train(settings: TrainFlowSettings) -> dict[str, Any]:
    """Fine-tune a Wan transformer under torchrun, and export it in diffusers format."""
    model = download_model(settings)
    summary: dict[str, Any] = launch_training(
        TrainSettings.part_of(settings.model_copy(update={"model_path": model.name}))
    )
    return summary
