"""The results of generated videos: their scores as ssim.json and --json hold them, and their previews for reports."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import Any, Self

import av
from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from fastvideo_core.downsample import evenly_spaced, shorten
from fastvideo_core.errors import WorkError
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.summary import Block, DataTable, Heading, InlineImages, Panel, Summary, format_count

_VIDEOS_SHOWN = 4
_MAX_GROUPS_LISTED = 20
# The order of a video's first fields in ssim.json, where inherited fields would otherwise come first.
_FIELD_ORDER = (
    "caption video tiled origin size size_origin latent_error beside_reference beside_control ssim_mean "
    "ssim_min ssim_max ms_ssim_mean ms_ssim_min ms_ssim_max ssim_by_frame base_ssim_mean "
).split()
_TABLE_SCORES = {"ssim_mean", "base_ssim_mean", "ssim_min", "ms_ssim_mean"}


@dataclass(frozen=True)
class Preview:
    """One card of a gallery in a report or in Prefect's UI: a small video with its caption and scores."""

    caption: str
    film: PreviewVideo | None = None  # the video, as one or more panes side by side
    labels: tuple[str, ...] = ()  # of the film's panes, from the left
    file_name: str = ""
    ssim: float | None = None
    base_ssim: float | None = None
    ssim_by_frame: Sequence[float] = ()  # without a first or last frame that the model was given
    strip: Sequence[tuple[float, str]] = ()  # a trajectory's timesteps, each with the first frame of its state
    note: str = ""  # a remark below the caption, such as why there is no video

    @cached_property
    def video_uri(self) -> str | None:
        """The film as an mp4 data URI."""
        return self.film.video() if self.film else None

    def blocks(self) -> Iterator[Block]:
        """Yield the card for a run's page."""
        title = " beside ".join(self.labels).capitalize() or "Video"
        score = "" if self.ssim is None else f", SSIM {self.ssim:.3f}"
        yield Heading(f"{title}{score}: {self.file_name}")
        if self.film:
            yield InlineImages([("preview", self.film.animation())])
        if self.strip:
            yield InlineImages([(f"timestep {timestep:.0f}", image) for timestep, image in self.strip])
        yield shorten(self.caption)
        if self.note:
            yield self.note


class ScoredVideo(BaseModel):
    """A generated video's file, caption and scores: the fields that its preview needs."""

    caption: str
    video: str
    beside_reference: str | None = None
    beside_control: str | None = None  # with any reference as a third pane
    ssim_mean: float | None = None
    ssim_by_frame: list[float] | None = None
    base_ssim_mean: float | None = None  # of the model that this one was trained from
    draft: bool = False

    def preview(self, folder: str) -> Preview:
        """Load the video's preview. Look in `folder` before the stored path, since the results may have moved."""
        card = Preview(self.caption, file_name=name_of(self.video), ssim=self.ssim_mean, base_ssim=self.base_ssim_mean)
        recorded = self.beside_control or self.beside_reference or self.video
        parts = recorded.split("/")
        for location in (join(folder, parts[-1]), join(folder, *parts[-2:]), recorded):
            try:
                film = PreviewVideo.from_mp4(Storage(parent(location)).read(name_of(location)))
            except (OSError, av.FFmpegError):
                continue
            others = {"control": self.beside_control, "reference": self.beside_reference}
            labels = ("draft" if self.draft else "generated", *(label for label, file in others.items() if file))
            return replace(card, film=film, labels=labels, ssim_by_frame=self.ssim_by_frame or ())
        return replace(card, note="The video is gone, or cannot be read.")


def videos_panel(videos: Sequence[ScoredVideo], folder: str) -> Panel:
    """Show some of a summary's videos on a run's page."""
    previews = [video.preview(folder) for video in evenly_spaced(videos, _VIDEOS_SHOWN)]
    blocks = [block for preview in previews for block in preview.blocks()]
    description = f"Generated {format_count(len(videos), 'video')}, in {folder}."
    if len(previews) < len(videos):
        description += f" Here are previews of {len(previews)}."
    return Panel("videos", description, blocks)


def score_statistics(name: str, values: Sequence[float]) -> dict[str, Any]:
    """Return the mean, minimum and maximum of the values, as the fields of the metric `name`."""
    mean = fmean(values) if values else None
    return {f"{name}_mean": mean, f"{name}_min": min(values, default=None), f"{name}_max": max(values, default=None)}


def describe_ssim(scores: BaseModel) -> Iterator[str]:
    """Yield a line for SSIM and one for MS-SSIM, from the fields that `score_statistics` gives."""
    for metric, label in (("ssim", "SSIM"), ("ms_ssim", "MS-SSIM")):
        mean, lowest, highest = (getattr(scores, f"{metric}_{statistic}") for statistic in ("mean", "min", "max"))
        if mean is not None:
            yield f"{label}: mean {mean:.3f}, with frames from {lowest:.3f} to {highest:.3f}"


def video_metrics(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, float]:
    """Reduce a video's stored values to one number for each of the named metrics that applies to it."""
    return {name: fmean(values[name]) for name in names if values.get(name)}


def mean_metrics(videos: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Average each metric over the videos that have it."""
    by_name = defaultdict[str, list[float]](list)
    for metrics in videos:
        for name, value in metrics.items():
            by_name[name].append(value)
    return {name: fmean(values) for name, values in by_name.items()}


def describe_metrics(means: Mapping[str, float]) -> list[str]:
    return [f"{name}: mean {mean:.4g}" for name, mean in means.items()]


class VideoResult(ScoredVideo):
    """One generated video, with its scores if it has a reference. A dump leaves out the fields that do not apply."""

    tiled: bool  # whether it was decoded in tiles
    origin: str | None = None  # what the case is, such as a row that was trained on
    size: str | None = None  # width x height x frames
    size_origin: str | None = None  # where that size came from, such as the flags or the dataset
    latent_error: float | None = None  # a student's relative distance from its teacher's final latents
    ssim_min: float | None = None
    ssim_max: float | None = None
    ms_ssim_mean: float | None = None
    ms_ssim_min: float | None = None
    ms_ssim_max: float | None = None
    metrics: dict[str, float] | None = None  # those of --metrics
    options: dict[str, Any] | None = None  # the prompt's own seed, guidance and so on, if it has any
    sha256: dict[str, str] | None = None  # of each mp4, by file name. Not set during training
    variants: dict[str, str] | None = None  # the kernel variants that were used. Not set during training
    inference_steps: int | None = None  # set only during training
    sampling: SamplingRecord | None = None  # set only during training

    @classmethod
    def of(cls, case: Case, values: Mapping[str, Any], **fields: Any) -> Self:
        """Build the result of a case. `values` holds the video's metric values by name, such as SSIM by frame."""
        fields["size"] = f"{case.window.width}x{case.window.height}x{case.window.frames}"
        options = case.options.given()
        if "num_inference_steps" in options:
            options["num_inference_steps"] = case.steps
        if case.seed is not None:
            options["seed"] = case.seed
        if options:
            fields["options"] = options
        if values.get("ssim"):
            fields |= score_statistics("ssim", values["ssim"]) | score_statistics("ms_ssim", values["ms_ssim"])
            fields["ssim_by_frame"] = values["ssim"]
        fields |= video_metrics(values, ["latent_error"])
        return cls(caption=case.caption, origin=case.origin, size_origin=case.size_origin, **fields)

    @model_serializer(mode="wrap")
    def _dump_set_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = {name: value for name, value in dump(self).items() if name in self.model_fields_set}
        return {name: fields[name] for name in _FIELD_ORDER if name in fields} | fields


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


class ValidationSummary(GateResult, Summary):
    """The result of a validation, as in the ssim.json of its `output_dir`."""

    output_dir: str
    base_ssim_mean: float | None = None
    metrics: dict[str, float] = {}  # the mean of each of --metrics
    weights_checksum: int | list[int] | None = None  # as in the export. A page compares it with the run's present one

    def describe(self) -> Iterator[Block]:
        groups = Counter((video.origin, video.size, video.size_origin) for video in self.videos)
        for (origin, size, size_origin), count in groups.most_common(_MAX_GROUPS_LISTED):
            yield f"{format_count(count, 'video')} of {size}, each from {origin}. The size is {size_origin}."
        yield from describe_ssim(self)
        if self.base_ssim_mean is not None:
            yield f"SSIM of the base model on the same cases: mean {self.base_ssim_mean:.3f}"
        yield from describe_metrics(self.metrics)
        if self.min_ssim is not None:
            yield f"Gate at {self.min_ssim:g}: {'passed' if self.passed else 'FAILED'}."
        yield f"Videos: {self.output_dir}"

    def panels(self) -> Iterator[Panel]:
        rows = []
        for number, video in enumerate(self.videos):
            scores = video.model_dump(include=_TABLE_SCORES, exclude_none=True) | (video.metrics or {})
            rounded = {name: round(score, 4) for name, score in scores.items()}
            rows.append({"video": number, "caption": video.caption, **rounded})
        sentence = "No video has a reference."
        if self.ssim_mean is not None:
            base = "" if self.base_ssim_mean is None else f", beside the base model's {self.base_ssim_mean:.3f}"
            sentence = f"Mean SSIM {self.ssim_mean:.3f}{base}."
            if self.min_ssim is not None:
                sentence += f" The gate at {self.min_ssim:g} {'passed' if self.passed else 'did not pass'}."
        yield Panel("ssim", sentence, DataTable(rows))
        yield videos_panel(self.videos, self.output_dir)

    def checked(self) -> Self:
        """Return the summary if the gate passed, and otherwise raise a `WorkError` that carries it."""
        if not self.passed:
            failure = f"The gate did not pass, with a mean SSIM of {self.ssim_mean:.3f}."
            raise WorkError(f"{failure} The videos are in {self.output_dir}.", self)
        return self


def gate_videos(videos: Sequence[VideoResult], min_ssim: float | None) -> GateResult:
    """Gate on the mean SSIM, which counts each video once. The minimum and maximum are of single frames."""
    scores: dict[str, Any] = {}
    for metric, statistic in product(("ssim", "ms_ssim"), ("mean", "min", "max")):
        name = f"{metric}_{statistic}"
        values = [getattr(video, name) for video in videos if getattr(video, name) is not None]
        scores[name] = score_statistics(metric, values)[name]
    passed = min_ssim is None or (scores["ssim_mean"] is not None and scores["ssim_mean"] >= min_ssim)
    return GateResult(passed=passed, min_ssim=min_ssim, **scores, videos=list(videos))
