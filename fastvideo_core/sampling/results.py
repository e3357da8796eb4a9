"""What a validation and `fvflow ssim` find. Each dumps to what ssim.json and --json hold."""

from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from fastvideo_core.errors import WorkError


def spread(name: str, values: Sequence[float]) -> dict[str, float | None]:
    """Return the mean, minimum and maximum of the values, as the fields of the metric `name`."""
    mean = fmean(values) if values else None
    return {f"{name}_mean": mean, f"{name}_min": min(values, default=None), f"{name}_max": max(values, default=None)}


class SsimResult(BaseModel):
    """The scores of one video against another. MS-SSIM needs frames of more than 160 pixels a side."""

    ssim_mean: float
    ssim_min: float
    ssim_max: float
    ms_ssim_mean: float | None
    ms_ssim_min: float | None
    ms_ssim_max: float | None
    frames: int
    ssim_by_frame: list[float]


class VideoResult(BaseModel):
    """One generated video, with its scores if it has a reference. A dump leaves out the fields that do not apply."""

    caption: str
    video: str
    tiled: bool  # whether it was decoded in tiles
    origin: str | None = None  # what the case is, such as a row that was trained on
    size: str | None = None  # width x height x frames
    size_origin: str | None = None  # whose size that is
    latent_error: float | None = None  # a student's relative distance from where its teacher ended
    beside_reference: str | None = None
    ssim_mean: float | None = None
    ssim_min: float | None = None
    ssim_max: float | None = None
    ms_ssim_mean: float | None = None
    ms_ssim_min: float | None = None
    ms_ssim_max: float | None = None
    ssim_by_frame: list[float] | None = None
    base_ssim_mean: float | None = None  # of the model that this one was trained from
    options: dict[str, Any] | None = None  # the prompt's own seed, guidance and so on, if it has any
    sha256: dict[str, str] | None = None  # of its files by name, outside training
    variants: dict[str, str] | None = None  # outside training
    inference_steps: int | None = None  # during training

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


class GateResult(BaseModel):
    """Whether a set of videos reaches `min_ssim`, and the scores of those that have references."""

    passed: bool
    min_ssim: float | None
    ssim_mean: float | None
    ssim_min: float | None
    ssim_max: float | None
    ms_ssim_mean: float | None
    ms_ssim_min: float | None
    ms_ssim_max: float | None
    videos: list[VideoResult]


class ValidationSummary(GateResult):
    """The result of a validation, as in the ssim.json of its `output_dir`."""

    output_dir: str
    base_ssim_mean: float | None = None

    def checked(self) -> Self:
        """Return the summary if the gate passed, and otherwise raise a `WorkError` that carries it."""
        if not self.passed:
            raise WorkError(
                f"The gate did not pass, with a mean SSIM of {self.ssim_mean:.3f}. "
                f"The videos are in {self.output_dir}.",
                self.model_dump(),
            )
        return self


def judge_videos(videos: Sequence[VideoResult], min_ssim: float | None) -> GateResult:
    """Gate on the mean SSIM, which counts each video once. The minimum and maximum are of single frames."""
    scores: dict[str, Any] = {}
    for metric, statistic in product(("ssim", "ms_ssim"), ("mean", "min", "max")):
        name = f"{metric}_{statistic}"
        scores[name] = spread(metric, [each for video in videos if (each := getattr(video, name)) is not None])[name]
    passed = min_ssim is None or (scores["ssim_mean"] is not None and scores["ssim_mean"] >= min_ssim)
    return GateResult(passed=passed, min_ssim=min_ssim, **scores, videos=list(videos))
