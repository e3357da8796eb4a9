"""From each video's scores to a pass or a fail."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from fastvideo_core.evaluation.results import GateResult, VideoResult, spread


def judge_videos(videos: Sequence[VideoResult], min_ssim: float | None) -> GateResult:
    """Gate on the mean SSIM, which counts each video once. The minimum and maximum are of single frames."""
    scores: dict[str, Any] = {}
    for metric, statistic in product(("ssim", "ms_ssim"), ("mean", "min", "max")):
        name = f"{metric}_{statistic}"
        scores[name] = spread(metric, [each for video in videos if (each := getattr(video, name)) is not None])[name]
    passed = min_ssim is None or (scores["ssim_mean"] is not None and scores["ssim_mean"] >= min_ssim)
    return GateResult(passed=passed, min_ssim=min_ssim, **scores, videos=list(videos))
