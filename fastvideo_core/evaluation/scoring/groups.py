"""Decides which videos are not independent of each other. Statistics count each such group once."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from fastvideo_core.evaluation.scoring.video_sets import Video
from fastvideo_core.measures.statistics import Group

MIN_GROUPS = 3  # with fewer, a measure of pairs of groups has no interval


@dataclass(frozen=True)
class Grouping:
    groups: list[Group]  # each video's
    is_narrow: bool  # whether there are too few prompts or sources to tell how other ones would score


def group_videos(sets: Sequence[Sequence[Video]]) -> list[Grouping]:
    """Group the videos that share a prompt or a source, also across sets, which pairs the sets.

    If that leaves a set too few groups, as when all its clips have one caption, only the source counts. If that does
    too, each video is a group, which it shares with the video of the same prompt and position in every other set.
    """
    from scipy.cluster.hierarchy import DisjointSet  # only on demand, to start quickly

    linked = DisjointSet()
    for video in (video for videos in sets for video in videos):
        linked.add(("subject", video.subject))
        if video.source:
            linked.add(("source", video.source))
            linked.merge(("subject", video.subject), ("source", video.source))
    groupings = []
    for videos in sets:
        by_both: list[Group] = [linked["subject", video.subject] for video in videos]
        alone = _positions(videos)
        by_source = [video.source or position for video, position in zip(videos, alone, strict=True)]
        groups = next((each for each in (by_both, by_source) if len(set(each)) >= MIN_GROUPS), alone)
        groupings.append(Grouping(groups, is_narrow=len(set(groups)) > len(set(by_both))))
    return groupings


def reference_groups(
    references: Sequence[Video], own: Grouping, videos: Sequence[Video], groups: Sequence[Group]
) -> list[Group]:
    """Put each reference in the group of a video with its content, source or prompt, or else in its `own` group.

    A model's video resembles the reference whose caption it was made from. Counting such pairs would bias a distance.
    """

    def ties(video: Video) -> list[tuple[str, str]]:
        found = [("content", video.key)]
        if not own.is_narrow:  # otherwise the references could end up in a single group
            found += [("source", video.source or ""), ("prompt", video.caption)]
        return [(kind, value) for kind, value in found if value]

    by_tie = {tie: group for video, group in zip(videos, groups, strict=True) for tie in ties(video)}
    return [
        next((by_tie[tie] for tie in ties(reference) if tie in by_tie), ("reference", group))
        for reference, group in zip(references, own.groups, strict=True)
    ]


def _positions(videos: Sequence[Video]) -> list[Hashable]:
    counts = Counter[str]()
    positions: list[Hashable] = []
    for video in videos:
        positions.append(("video", video.subject, counts[video.subject]))
        counts[video.subject] += 1
    return positions
