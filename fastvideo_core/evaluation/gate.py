"""From each video's scores to a pass or a fail."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fastvideo_core.errors import WorkError


def spread(name: str, values: Sequence[float]) -> dict[str, float | None]:
    mean = fmean(values) if values else None
    return {f"{name}_mean": mean, f"{name}_min": min(values, default=None), f"{name}_max": max(values, default=None)}


def judge(videos: Sequence[dict[str, Any]], min_ssim: float | None) -> dict[str, Any]:
    """The mean counts each video once, whatever its length. The minimum and maximum are of single frames."""
    summary: dict[str, Any] = {}
    for metric in ("ssim", "ms_ssim"):
        for statistic in ("mean", "min", "max"):
            name = f"{metric}_{statistic}"
            summary[name] = spread(metric, [video[name] for video in videos if video.get(name) is not None])[name]
    passed = min_ssim is None or (summary["ssim_mean"] is not None and summary["ssim_mean"] >= min_ssim)
    return {"passed": passed, "min_ssim": min_ssim, **summary, "videos": list(videos)}


def check_passed(summary: dict[str, Any]) -> dict[str, Any]:
    if not summary["passed"]:
        raise WorkError(
            f"The gate did not pass, with a mean SSIM of {summary['ssim_mean']:.3f}. "
            f"The videos are in {summary['output_dir']}.",
            summary,
        )
    return summary
