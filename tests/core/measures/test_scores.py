"""Tests of the measures that follow from vectors, against their definitions computed over all pairs."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from fastvideo_core.measures import scores
from fastvideo_core.measures.features import VideoFeatures
from fastvideo_core.models.vision import unit_length


def stills(count, seed, centre=0):
    return unit_length(np.random.default_rng(seed).normal(size=(count, 16)) + centre)


def as_videos(vectors):
    return [VideoFeatures(pictures=vector[None]) for vector in vectors]


def test_subject_consistency_is_the_mean_similarity_of_frames():
    frames = stills(8, 0)
    expected = 1 - pdist(frames, "cosine").mean()
    assert scores.subject_consistency(VideoFeatures(pictures=frames)) == pytest.approx(expected, abs=1e-6)


def test_likeness_is_the_mean_similarity_to_the_references():
    likeness = scores.References(as_videos(stills(5, 0))).likeness(VideoFeatures(pictures=stills(8, 1)))
    assert likeness == pytest.approx(1 - cdist(stills(5, 0), stills(8, 1), "cosine").mean(), abs=1e-6)


def test_part_of_a_reference_played_backwards_is_a_copy_of_it():
    references = [VideoFeatures(pictures=stills(8, seed)) for seed in range(50)]
    nearest = scores.References(references).nearest(VideoFeatures(pictures=references[41].pictures[4::-1]))
    assert nearest.index == 41
    assert nearest.copying == pytest.approx(1, abs=1e-4)


def test_exact_copy_is_one_although_the_base_models_video_is_near_that_reference_too():
    references = as_videos(stills(5, 0))
    (of_base,) = as_videos(unit_length(stills(5, 0)[:1] + 0.5 * stills(1, 1)))
    assert scores.References(references).nearest(references[0], of_base).copying == pytest.approx(1, abs=1e-4)
    assert scores.References(references).nearest(of_base, of_base).copying == 0


def test_references_from_one_take_do_not_hide_a_blurred_copy():
    takes = stills(5, 0)
    references = scores.References(as_videos(takes.repeat(2, axis=0)), np.arange(5).repeat(2).tolist())
    (copy,) = as_videos(unit_length(takes[:1] + 0.4 * stills(1, 1)))
    assert references.nearest(copy).is_copy
    assert not scores.References(as_videos(takes.repeat(2, axis=0))).nearest(copy).is_copy


def test_new_video_of_a_subject_whose_references_resemble_each_other_is_no_copy():
    *references, new = as_videos(stills(20, 0, centre=3))
    nearest = scores.References(references).nearest(new)
    assert nearest.similarity > 0.9
    assert not nearest.is_copy


def test_diversity_is_the_mean_distance_of_all_pairs():
    estimate = scores.diversity(as_videos(stills(6, 0)), "aabbcc")
    assert estimate.value == pytest.approx(pdist(stills(6, 0), "cosine").mean(), abs=1e-6)
    assert estimate.value + estimate.changes["a"] == pytest.approx(pdist(stills(6, 0)[2:], "cosine").mean(), abs=1e-6)


def test_model_that_ignores_the_seed_has_no_diversity_within_prompts():
    videos_by_prompt = [[video, video] for video in as_videos(stills(3, 0))]
    assert scores.diversity_within_prompts(videos_by_prompt, "abc").value == pytest.approx(0, abs=1e-6)


def test_against_stills_more_movement_is_no_more_distance():
    moving = [stills(2, seed, centre=1) for seed in range(6)]

    def distance(order):
        videos = [VideoFeatures(pictures=frames[order]) for frames in moving]
        return scores.distribution_distance(videos, range(6), as_videos(stills(6, 9, centre=1)), range(6, 12)).value

    assert distance([0, 1] * 4) == pytest.approx(distance([0] * 4 + [1] * 4), abs=1e-5)


def test_distribution_distance_is_the_unbiased_mmd_with_a_gaussian_kernel():
    ours = stills(20, 0, centre=1)
    theirs = stills(30, 1, centre=-0.5)
    within = sum(np.exp(-pdist(vectors, "sqeuclidean")).mean() for vectors in (ours, theirs))
    expected = within - 2 * np.exp(-cdist(ours, theirs, "sqeuclidean")).mean()
    estimate = scores.distribution_distance(as_videos(ours), range(20), as_videos(theirs), range(20, 50))
    assert estimate.value == pytest.approx(expected, rel=0.05)
