"""Turns the stored features of some sets of videos into their metrics and their differences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from fastvideo_core.evaluation.scoring import metrics
from fastvideo_core.evaluation.scoring.differences import compare_sets
from fastvideo_core.evaluation.scoring.groups import group_videos
from fastvideo_core.evaluation.scoring.metrics import BUILT_IN, ReferenceSet, VideoScores, info_of
from fastvideo_core.evaluation.scoring.summary import ExtremeVideo, Measurement, SetComparison, SetResult
from fastvideo_core.evaluation.scoring.video_sets import Video, VideoSet
from fastvideo_core.evaluation.scoring.worker import metric_file, preview_file
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.entry import count_with_examples
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.measures.scores import References
from fastvideo_core.measures.statistics import Estimate


@dataclass(frozen=True)
class ScoredSets:
    videos: dict[str, list[VideoScores]]  # by set
    sets: list[SetResult]
    differences: list[SetComparison]
    not_measured: dict[str, str]
    diversity_within_prompts: bool
    warnings: list[str]


def results_of(
    sets: Sequence[VideoSet], references: VideoSet | None, store: FeatureStore, user_metrics: Sequence[str]
) -> ScoredSets:
    reference_set = _reference_set(references.videos, store) if references else None
    groupings = group_videos([each.videos for each in sets])
    scored = {}
    for each, grouping in zip(sets, groupings, strict=True):
        features = concurrently(lambda video: store.read(video.key, video.caption), each.videos)
        scored[each.name] = [
            metrics.score_video(video, group, own, reference_set, _user_values(video, store, user_metrics))
            for video, group, own in zip(each.videos, grouping.groups, features, strict=True)
        ]
    not_measured = dict(_lacking_requirements(store, has_references=bool(references)))
    names = [name for name in (*BUILT_IN, *user_metrics) if name not in not_measured]
    within_prompts = all(map(metrics.repeats_prompts, scored.values()))

    def estimate(videos: Sequence[VideoScores]) -> dict[str, Estimate]:
        return metrics.estimate_metrics(videos, names, reference_set, within_prompts=within_prompts)

    results = [_set_result(each, scored[each.name], estimate(scored[each.name])) for each in sets]
    not_measured |= {name: info_of(name).lack for name in names if not any(name in each.metrics for each in results)}
    narrow = [each.name for each, grouping in zip(sets, groupings, strict=True) if grouping.is_narrow]
    warnings = list(_warnings(sets, references, narrow))
    return ScoredSets(scored, results, compare_sets(scored, estimate), not_measured, within_prompts, warnings)


def _reference_set(videos: Sequence[Video], store: FeatureStore) -> ReferenceSet | None:
    if "picture_model" not in store.models:
        return None
    features = concurrently(lambda video: store.read(video.key), videos)
    (grouping,) = group_videos([videos])
    return ReferenceSet(videos, features, grouping, References(features, grouping.groups))


def _user_values(video: Video, store: FeatureStore, names: Sequence[str]) -> dict[str, float]:
    values = {name: float(Storage(store.root).read(metric_file(name, video))) for name in names}
    return {name: value for name, value in values.items() if not math.isnan(value)}


def _lacking_requirements(store: FeatureStore, *, has_references: bool) -> Iterator[tuple[str, str]]:
    for name, info in BUILT_IN.items():
        if info.needs_reference and not has_references:
            yield name, "Give real clips or pictures as --reference."
        elif info.model and info.model in store.unavailable:
            yield name, store.unavailable[info.model]


def _set_result(videos: VideoSet, scored: Sequence[VideoScores], estimates: Mapping[str, Estimate]) -> SetResult:
    lowest = {}
    highest = {}
    for name in estimates:
        if examples := [_example(video, name) for video in scored if name in video.values]:
            lowest[name] = min(examples, key=attrgetter("value"))
            highest[name] = max(examples, key=attrgetter("value"))
    return SetResult(
        name=videos.name,
        videos=len(scored),
        groups=len({video.group for video in scored}),
        metrics={name: Measurement(mean=each.value, interval=each.interval) for name, each in estimates.items()},
        lowest=lowest,
        highest=highest,
        left_out=videos.left_out,
    )


def _example(scored: VideoScores, metric: str) -> ExtremeVideo:
    return ExtremeVideo(
        video=scored.video.name,
        caption=scored.video.caption,
        value=scored.values[metric],
        preview=preview_file(scored.video.key),
        nearest_reference=scored.nearest_reference if metric == "copying" else None,
    )


def _warnings(sets: Sequence[VideoSet], references: VideoSet | None, narrow: Sequence[str]) -> Iterator[str]:
    for each in (*sets, *filter(None, [references])):
        yield from each.warnings
        if each.left_out:
            name, reason = next(iter(each.left_out.items()))
            names = count_with_examples(list(each.left_out))
            yield f"Left out of {each.name}: files that cannot be read ({names}). {name}: {reason}"
    for each in sets:
        uncaptioned = [video.name for video in each.videos if not video.caption]
        if 0 < len(uncaptioned) < len(each.videos):
            yield f"text_alignment of {each.name} omits videos without a caption ({count_with_examples(uncaptioned)})."
    if narrow:
        yield (
            f"The videos of {', '.join(narrow)} have fewer than three unrelated prompts or sources. The intervals and "
            "findings therefore hold only for those. To say more, use more prompts."
        )
    shapes = [{(video.clip.window.frames, round(video.clip.window.fps)) for video in each.videos} for each in sets]
    if len(sets) > 1 and not set.intersection(*shapes) and all(len(of_set) == 1 for of_set in shapes):
        yield "The sets differ in length or frame rate, which by itself changes smoothness, flicker and consistency."
