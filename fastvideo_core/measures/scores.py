"""The measures that follow from a model's vectors, as plain functions of features. None of them needs torch.

"Similarity" is the cosine between two unit vectors, and "distance" is 1 minus the similarity.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice

import numpy as np

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.measures.features import EMBEDDED_FRAMES, VideoFeatures
from fastvideo_core.measures.statistics import Estimate, Group, GroupSums, mean_of, mean_product, ratio_of
from fastvideo_core.models.vision import Vectors, mean_direction, unit_length

COPY_THRESHOLD = 0.5  # a video whose `copying` is at least this counts as a copy

_SPACING_LIMITS = (0.05, 0.3)  # near duplicates must not hide a copy, nor unrelated references make everything one
_SPACING_SAMPLES = 200
_COPY_CANDIDATES = 32  # the references, nearest on average, that are compared frame by frame
_KERNEL_FEATURES = 2048
_CHANGE_WEIGHT = 2  # makes a frozen video about as far from the original as one of another scene is


def subject_consistency(video: VideoFeatures) -> float | None:
    """Return the mean similarity between the video's frames. A still picture has none."""
    if video.pictures is None or len(video.pictures) < 2:
        return None
    frames = unit_length(video.pictures)
    return float((frames @ frames.T)[np.triu_indices(len(frames), 1)].mean())


def text_alignment(video: VideoFeatures) -> float | None:
    """Return the mean similarity between the video's frames and its caption."""
    if video.pictures_for_text is None or video.caption is None:
        return None
    return float((unit_length(video.pictures_for_text) @ unit_length(video.caption)).mean())


def own_measures(video: VideoFeatures) -> dict[str, float]:
    """Return the measures that need no other video, as far as this one has their features."""
    measures = asdict(video.movement) if video.movement else {}
    measures["subject_consistency"] = subject_consistency(video)
    measures["text_alignment"] = text_alignment(video)
    return {name: value for name, value in measures.items() if value is not None}


@dataclass(frozen=True)
class NearestReference:
    index: int
    similarity: float  # of the video's frames, each to the most similar frame of this reference
    copying: float  # 1 for the same pictures, and 0 if the video is no nearer than references are to each other

    @property
    def is_copy(self) -> bool:
        return self.copying >= COPY_THRESHOLD


def copying(distance: float, usual_distance: float, min_room: float) -> float:
    """Score a video's distance to its nearest reference: 1 at no distance, and 0 from that of a new video on.

    The scale spans at least `min_room`. With less, a little noise would make a copy.
    """
    return float(np.clip((usual_distance - distance) / max(usual_distance, min_room), 0, 1))


class References:
    """The clips or still pictures that videos are compared with. They and the videos must have `pictures`."""

    def __init__(self, references: Sequence[VideoFeatures], groups: Sequence[Group] | None = None) -> None:
        """`groups` tells which references are cut from one take. By default, none are."""
        self._references = references
        self._groups = groups or range(len(references))
        means = np.stack([_frames(reference).mean(axis=0) for reference in references])
        self._mean = means.mean(axis=0)
        self._directions = unit_length(means)

    def likeness(self, video: VideoFeatures) -> float:
        """Return the mean similarity between the video's frames and those of all references."""
        return float(_frames(video).mean(axis=0) @ self._mean)

    def nearest(self, video: VideoFeatures, of_base: VideoFeatures | None = None) -> NearestReference:
        """Find the most similar reference. `of_base`, the base model's video of the same prompt, is a new video too."""
        index, similarity = self._most_similar(video)
        usual_distance = self._spacing
        if of_base:
            usual_distance = min(usual_distance, 1 - self._most_similar(of_base)[1])
        return NearestReference(index, similarity, copying(1 - similarity, usual_distance, _SPACING_LIMITS[0]))

    @functools.cached_property
    def _spacing(self) -> float:
        """The usual distance from a reference to the nearest of another group. A new video is about as far."""
        if len(set(self._groups)) < 2:
            return _SPACING_LIMITS[1]
        sampled = evenly_spaced(range(len(self._references)), _SPACING_SAMPLES)
        distances = [1 - self._most_similar(self._references[index], self._groups[index])[1] for index in sampled]
        return float(np.clip(np.median(distances), *_SPACING_LIMITS))

    def _most_similar(self, video: VideoFeatures, excluded: Group = None) -> tuple[int, float]:
        frames = _frames(video)
        by_mean = np.argsort(-(self._directions @ frames.mean(axis=0))).tolist()
        candidates = (index for index in by_mean if self._groups[index] != excluded)
        similarities = {
            index: float((frames @ _frames(self._references[index]).T).max(axis=1).mean())
            for index in islice(candidates, _COPY_CANDIDATES)
        }
        return max(similarities.items(), key=lambda item: item[1])


def diversity(videos: Sequence[VideoFeatures], groups: Sequence[Group]) -> Estimate | None:
    """Estimate the mean distance between any two of the videos. It is 0 if they are all the same."""
    count = len(videos)
    if count < 2:
        return None
    grouped = GroupSums(np.stack([mean_direction(_frames(video)) for video in videos]), groups)
    total = grouped.sums.sum(axis=0)
    # For n unit vectors, the distances of all ordered pairs add up to n squared minus the squared length of their sum.
    distances = count**2 - total @ total
    remaining = count - grouped.counts
    remaining_distances = remaining**2 - np.square(total - grouped.sums).sum(axis=1)
    pairs = count * (count - 1)
    lost_pairs = pairs - remaining * (remaining - 1)
    return ratio_of(distances, pairs, list(grouped.rows), distances - remaining_distances, lost_pairs)


def diversity_within_prompts(
    videos_by_prompt: Sequence[Sequence[VideoFeatures]], groups: Sequence[Group]
) -> Estimate | None:
    """Estimate the mean distance between two videos of one prompt. `groups` names each prompt's group."""
    estimates = [diversity(videos, range(len(videos))) for videos in videos_by_prompt]
    known = [(estimate.value, group) for estimate, group in zip(estimates, groups, strict=True) if estimate]
    return mean_of([value for value, _ in known], [group for _, group in known]) if known else None


def distribution_distance(
    videos: Sequence[VideoFeatures],
    groups: Sequence[Group],
    references: Sequence[VideoFeatures],
    reference_groups: Sequence[Group],
) -> Estimate | None:
    """Estimate the squared maximum mean discrepancy (MMD) between two sets, each of at least two groups.

    Unlike a Fréchet distance, the estimate has no bias on small sets. It can therefore fall a little under 0.
    """
    # Still references say nothing about movement. Counting it would favour frozen videos.
    change_weight = _CHANGE_WEIGHT if any(len(_frames(reference)) > 1 for reference in references) else 0
    ours = GroupSums(_kernel_features(videos, change_weight), groups)
    theirs = GroupSums(_kernel_features(references, change_weight), reference_groups)
    within_ours = mean_product(ours, ours)
    within_theirs = mean_product(theirs, theirs)
    between = mean_product(ours, theirs)
    if within_ours is None or within_theirs is None or between is None:
        return None
    return within_ours + within_theirs - between * 2


def _kernel_features(videos: Sequence[VideoFeatures], change_weight: float) -> Vectors:
    """Map videos to vectors whose dot products approach the Gaussian kernel exp(-|x - y|^2), to avoid all pairs.

    Here x is a video's mean frame, followed by how much each of its coordinates changes from frame to frame.
    """
    described = []
    for frames in map(_frames, videos):
        change = np.abs(np.diff(frames, axis=0)).sum(axis=0) / (EMBEDDED_FRAMES - 1)
        described.append(np.concatenate([frames.mean(axis=0), change_weight * change]))
    angles = np.stack(described) @ _frequencies(len(described[0]))
    features: Vectors = np.hstack([np.cos(angles), np.sin(angles)]) / math.sqrt(_KERNEL_FEATURES)
    return features


@functools.cache
def _frequencies(dimensions: int) -> Vectors:
    random = np.random.RandomState(0)  # unlike the newer generators, it gives the same numbers in every NumPy
    return random.normal(scale=math.sqrt(2), size=(dimensions, _KERNEL_FEATURES)).astype(np.float32)


def _frames(video: VideoFeatures) -> Vectors:
    assert video.pictures is not None
    return unit_length(video.pictures)
