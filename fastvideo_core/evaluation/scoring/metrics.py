"""The metrics of `fvflow evaluate`: what each means and needs, and its estimate for a set of videos."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.scoring.groups import Grouping, reference_groups
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.evaluation.scoring.video_sets import Video
from fastvideo_core.measures import scores
from fastvideo_core.measures.features import ModelSetting, VideoFeatures
from fastvideo_core.measures.statistics import Estimate, Group, mean_of
from fastvideo_core.sampling.metrics import METRICS


@dataclass(frozen=True)
class MetricInfo:
    meaning: str
    better: Literal["higher", "lower"] | None = None
    model: ModelSetting | None = None
    needs_reference: bool = False
    lack: str = "It gave no value for any video."  # why a set can have no value, although all that is there


_STILLS = "Still pictures do not have it."
BUILT_IN = {
    "motion": MetricInfo("how fast the picture moves, in percent of its shorter side per second", lack=_STILLS),
    "smoothness": MetricInfo("1 if everything keeps its velocity, and 0 if it shakes", "higher", lack=_STILLS),
    "flicker": MetricInfo("change between frames that motion does not explain, in levels", "lower", lack=_STILLS),
    "subject_consistency": MetricInfo("similarity between a video's frames", "higher", "picture_model", lack=_STILLS),
    "text_alignment": MetricInfo(
        "similarity between the frames and the prompt",
        "higher",
        "text_model",
        lack="No video has a caption. Put each prompt in a .txt beside its video, or give --prompt.",
    ),
    "diversity": MetricInfo("distance between two videos", "higher", "picture_model", lack="It needs two videos."),
    "likeness": MetricInfo("similarity to the references", "higher", "picture_model", needs_reference=True),
    "distribution_distance": MetricInfo(
        "how far the whole set is from the references, in content and in change over time (MMD)",
        "lower",
        "picture_model",
        needs_reference=True,
        lack="It needs two unrelated videos and two unrelated references.",
    ),
    "copying": MetricInfo(
        "1 for a copy of a reference, and 0 if no nearer to one than they are to each other",
        "lower",
        "picture_model",
        needs_reference=True,
    ),
}
WON_BY_FREEZING = ("smoothness", "flicker", "subject_consistency")


def info_of(name: str) -> MetricInfo:
    return BUILT_IN.get(name) or MetricInfo("a metric of --metrics")


def user_metrics_of(settings: EvaluationSettings) -> list[str]:
    """Return the names of --metrics that are not measured anyway. A name never gets a second meaning."""
    names = []
    for name in dict.fromkeys(settings.metrics):
        if name == "motion" or (name in BUILT_IN and name not in METRICS.names):
            continue
        if name in BUILT_IN:
            raise RequestError(f"evaluate has a '{name}' of its own. Rename your metric's entry point to add it.")
        if METRICS.load(name).needs_reference:
            raise RequestError(f"The metric '{name}' needs a reference for each video. Use `fvflow validate` for it.")
        names.append(name)
    return names


@dataclass(frozen=True)
class ReferenceSet:
    videos: Sequence[Video]
    features: Sequence[VideoFeatures]
    grouping: Grouping
    index: scores.References


@dataclass(frozen=True)
class VideoScores:
    """One video, with the metrics that a single video has."""

    video: Video
    group: Group
    features: VideoFeatures
    values: dict[str, float]
    nearest_reference: str | None


def score_video(
    video: Video, group: Group, features: VideoFeatures, references: ReferenceSet | None, extra: dict[str, float]
) -> VideoScores:
    """Score a video. `extra` has its values of --metrics."""
    values = scores.own_measures(features)
    nearest_name = None
    if references:
        nearest = references.index.nearest(features)
        nearest_name = references.videos[nearest.index].name
        values["likeness"] = references.index.likeness(features)
        values["copying"] = nearest.copying
    return VideoScores(video, group, features, values | extra, nearest_name)


def repeats_prompts(videos: Sequence[VideoScores]) -> bool:
    """Tell whether most videos share their prompt with another, so that diversity can be measured within prompts."""
    by_prompt = _by_prompt(videos)
    repeated = [len(same_prompt) for same_prompt in by_prompt if len(same_prompt) > 1]
    return len(repeated) > 1 and 2 * sum(repeated) > len(videos)


def estimate_metrics(
    videos: Sequence[VideoScores], names: Collection[str], references: ReferenceSet | None, *, within_prompts: bool
) -> dict[str, Estimate]:
    """Estimate each named metric that the set has. `within_prompts` says which videos diversity compares."""
    features = [video.features for video in videos]
    groups = [video.group for video in videos]
    estimates = {}
    for name in names:
        if name == "diversity" and within_prompts:
            estimate = _diversity_within_prompts(videos)
        elif name == "diversity":
            estimate = scores.diversity(features, groups)
        elif name == "distribution_distance":
            assert references
            theirs = reference_groups(references.videos, references.grouping, [each.video for each in videos], groups)
            estimate = scores.distribution_distance(features, groups, references.features, theirs)
        else:
            having = [video for video in videos if name in video.values]
            values = [video.values[name] for video in having]
            estimate = mean_of(values, [video.group for video in having]) if having else None
        if estimate:
            estimates[name] = estimate
    return estimates


def _diversity_within_prompts(videos: Sequence[VideoScores]) -> Estimate | None:
    by_prompt = _by_prompt(videos)
    features = [[video.features for video in same_prompt] for same_prompt in by_prompt]
    return scores.diversity_within_prompts(features, [same_prompt[0].group for same_prompt in by_prompt])


def _by_prompt(videos: Sequence[VideoScores]) -> list[list[VideoScores]]:
    by_subject = defaultdict[str, list[VideoScores]](list)
    for video in videos:
        by_subject[video.video.subject].append(video)
    return list(by_subject.values())
