"""Checks the sizes of the videos that a run samples. It needs no torch."""

from fastvideo_core.inputs.prompts.prompt_file import read_listed_prompts
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.training.common_settings import MonitoringSettings


def check_listed_prompts(settings: MonitoringSettings, geometry: Geometry) -> None:
    """Refuse a faulty prompt of --validation-prompts, and a size that the model cannot generate."""
    for row in read_listed_prompts(settings.validation_prompts):
        geometry.check_frames(f"{row.where}: num_frames", row.num_frames or 1)
        geometry.check_side(f"{row.where}: height", row.height or 0)
        geometry.check_side(f"{row.where}: width", row.width or 0)
