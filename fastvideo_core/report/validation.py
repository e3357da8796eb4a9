"""What the report says about generated videos."""

import json
from typing import Any

from fastvideo_core.downsample import spaced
from fastvideo_core.evaluation.output_folders import SCORES
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.settings import ReportSettings
from fastvideo_core.sampling.preview import generated


def validation_section(location: str, settings: ReportSettings, name: str = SCORES) -> dict[str, Any]:
    """Gather a validation's scores and previews. One that has not finished has none."""
    summary: dict[str, Any] = json.loads(Storage(location).read(name))
    videos = summary.get("videos", [])
    previews = [generated(video, location) for video in spaced(videos, settings.previews)]
    scores = {
        name: summary.get(name)
        for name in ("ssim_mean", "ssim_min", "ms_ssim_mean", "min_ssim", "passed", "base_ssim_mean")
    }
    scores["metrics"] = summary.get("metrics", {})
    return scores | {"count": len(videos), "previews": previews, "step": summary.get("step")}
