"""From each video's scores to a pass or a fail."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from fastvideo_core.errors import WorkError
from fastvideo_core.evaluation.results import GateResult, VideoResult, spread


def judge_videos(videos: Sequence[VideoResult], min_ssim: float | None) -> GateResult:
    """Gate on the mean SSIM, which counts each video once. The minimum and maximum are of single frames."""
    scores: dict[str, Any] = {}
    for metric, statistic in product(("ssim", "ms_ssim"), ("mean", "min", "max")):
        name = f"{metric}_{statistic}"
        scores[name] = spread(metric, [each for video in videos if (each := getattr(video, name)) is not None])[name]
    passed = min_ssim is None or (scores["ssim_mean"] is not None and scores["ssim_mean"] >= min_ssim)
    return GateResult(passed=passed, min_ssim=min_ssim, **scores, videos=list(videos))


def judge(videos: Sequence[dict[str, Any]], min_ssim: float | None) -> dict[str, Any]:  # moved
    known = [VideoResult.model_construct(**video) for video in videos]
    return judge_videos(known, min_ssim).model_dump(exclude={"videos"}) | {"videos": list(videos)}


def check_passed(summary: dict[str, Any]) -> dict[str, Any]:  # moved
    if not summary["passed"]:
        raise WorkError(
            f"The gate did not pass, with a mean SSIM of {summary['ssim_mean']:.3f}. "
            f"The videos are in {summary['output_dir']}.",
            summary,
        )
    return summary
