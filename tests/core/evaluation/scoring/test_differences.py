"""Tests of what counts as a difference between sets, on simulated scores whose truth is known."""

import numpy as np

from fastvideo_core.evaluation.scoring.differences import compare_sets
from fastvideo_core.evaluation.scoring.groups import group_videos
from fastvideo_core.evaluation.scoring.metrics import VideoScores, estimate_metrics
from fastvideo_core.evaluation.scoring.video_sets import Video
from fastvideo_core.measures.features import VideoFeatures

NAMES = ["flicker", *(f"metric {number}" for number in range(8))]


def compare(prompts, values):
    """Compare two sets, given each one's prompts and its values [videos, metrics]."""
    sets = [[Video(str(number), str(prompt), None) for number, prompt in enumerate(each)] for each in prompts]
    scored = {}
    for name, videos, grouping, of_set in zip("ab", sets, group_videos(sets), values, strict=True):
        scored[name] = [
            VideoScores(video, group, VideoFeatures(), dict(zip(NAMES, row, strict=True)), None)
            for video, group, row in zip(videos, grouping.groups, of_set, strict=True)
        ]
    return compare_sets(scored, lambda videos: estimate_metrics(videos, NAMES, None, within_prompts=False))[0]


def test_halves_with_several_videos_for_each_prompt_are_rarely_called_different():
    """Counting each video as independent would call nearly every such pair different."""
    random = np.random.default_rng(0)
    prompts = np.arange(16).repeat(4)
    findings = 0
    for _ in range(200):
        values = random.normal(size=(16, 9))[prompts] + 0.2 * random.normal(size=(64, 9))
        findings += any(each.differs for each in compare(np.split(prompts, 2), np.split(values, 2)).metrics.values())
    assert findings <= 0.05 * 200


def test_pairing_finds_a_difference_far_smaller_than_that_between_prompts():
    random = np.random.default_rng(0)
    first = 10 * random.normal(size=(12, 9))
    second = first + 0.1 * random.normal(size=(12, 9)) - np.eye(9)[0]
    finding = compare([range(12), range(12)], [first, second]).finding
    assert finding == "Compared with a, b is better in flicker. The other differences may be chance."


def test_prompt_that_only_one_set_has_does_not_enter_the_difference():
    values = np.ones((6, 9))
    values[5] = 100
    assert compare([range(5), range(6)], [values[:5], values]).metrics["flicker"].mean == 0


def test_seeds_of_a_single_prompt_are_paired_and_marked_as_narrow():
    videos = [Video(f"{seed}.mp4", "a cat", None) for seed in range(4)]
    first, second = group_videos([videos, videos])
    assert len(set(first.groups)) == 4
    assert first.groups == second.groups
    assert first.is_narrow


def test_clips_with_one_caption_are_still_grouped_by_their_sources():
    videos = [Video(f"{number}.mp4", "ohwx", None, source=str(number // 2)) for number in range(8)]
    assert len(set(group_videos([videos])[0].groups)) == 4
