"""Tests of how `compare` weighs its measures, and of what it calls frozen or a copy, on made-up numbers."""

import base64
import math
from dataclasses import replace

import numpy as np
import pytest

from fastvideo_core.evaluation.best_step import rank_steps
from fastvideo_core.evaluation.comparison_summary import GridCell
from fastvideo_core.evaluation.training_clips import TrainingClips, VideoTraits
from fastvideo_core.measures.features import FeatureStore, VideoFeatures
from fastvideo_core.measures.movement import Movement
from fastvideo_core.media.probe import Window
from fastvideo_core.models.vision import VisionModel
from fastvideo_core.sampling.cases import Case, DatasetRow

STEPS = (0, 100, 200, 300)
PROMPTS = 4


def grid(frozen=(), copies=(), shares=(1, 1, 1, 1), strength=1, frozen_prompts=2, **measures):
    """Each measure has one value for each of the STEPS. A step in `copies` has one copy."""
    return [
        GridCell(
            prompt=prompt,
            step=step,
            strength=strength,
            video="",
            measures={name: values[column] for name, values in measures.items()},
            motion_share=shares[column],
            is_frozen=step in frozen and prompt < frozen_prompts,
            is_copy=step in copies and prompt == 0,
        )
        for column, step in enumerate(STEPS)
        for prompt in range(PROMPTS)
    ]


def losses(*means):
    return {step: [[mean]] * 5 for step, mean in zip(STEPS, means, strict=True)}


RISING = (0.3, 0.4, 0.6, 0.7)


def test_much_more_likeness_outweighs_a_slightly_higher_loss():
    ranking = rank_steps(grid(likeness=RISING), losses(1, 0.9, 0.91, 0.97))
    assert ranking.best_step == 200
    assert ranking.leaders == {"loss": 100, "likeness": 300}


def test_the_shortfall_adds_the_shares_of_each_gain_that_a_step_lacks():
    ranking = rank_steps(grid(likeness=RISING), losses(1, 0.9, 0.91, 0.97))
    assert ranking.measures[200]["shortfall"] == pytest.approx(0.01 / 0.1 + 0.1 / 0.4)


def test_a_measure_that_hardly_changes_hardly_counts():
    assert rank_steps(grid(likeness=(0.5, 0.5, 0.5, 0.503)), losses(1, 0.95, 0.9, 0.91)).best_step == 200


def test_a_step_that_forgets_the_prompt_loses():
    assert rank_steps(grid(likeness=RISING, text_alignment=(0.12, 0.12, 0.11, 0.05)), {}).best_step == 200


def test_a_step_that_has_lost_most_motion_loses_before_it_freezes():
    assert rank_steps(grid(likeness=RISING, shares=(1, 1, 0.6, 0.25)), {}).best_step == 200


def test_a_frozen_step_does_not_win_although_it_leads_everything():
    ranking = rank_steps(grid(frozen=[300], likeness=RISING), losses(1, 0.9, 0.8, 0.5))
    assert ranking.best_step == 200
    assert ranking.ruled_out == {300: "frozen videos"}


def test_one_calm_prompt_rules_no_step_out():
    assert rank_steps(grid(frozen=[200, 300], frozen_prompts=1, likeness=RISING), {}).best_step == 300


def test_a_step_that_copies_is_preferred_to_a_frozen_one():
    assert rank_steps(grid(frozen=[100], copies=[200, 300], likeness=RISING), {}).best_step == 200


def test_if_every_step_is_frozen_there_is_a_best_step_and_a_warning():
    ranking = rank_steps(grid(frozen=STEPS, likeness=RISING), {})
    assert ranking.best_step == 300
    assert ranking.warnings[0].startswith("Every step has frozen videos")


def test_no_step_wins_from_the_first_copy_on():
    assert rank_steps(grid(copies=[200], likeness=RISING), losses(1, 0.9, 0.8, 0.5)).best_step == 100


def test_the_step_before_the_first_copy_does_not_win_if_it_leans_towards_a_clip():
    assert rank_steps(grid(copies=[300], likeness=RISING, copying=(0, 0, 0.15, 0.6)), {}).best_step == 100


def test_a_copy_at_another_strength_rules_nothing_out():
    cells = grid(likeness=RISING) + grid(copies=[200], strength=1.5, likeness=RISING)
    assert rank_steps(cells, {}).best_step == 300


@pytest.mark.parametrize(("means", "best"), [((1, 0.9, 0.8, math.nan), 200), ((1, *[math.inf] * 3), 300)])
def test_a_loss_that_is_not_finite_rules_a_step_out_unless_all_have_one(means, best):
    assert rank_steps(grid(likeness=RISING), losses(*means)).best_step == best


def test_steps_that_differ_by_less_than_their_noise_are_called_as_good():
    noisy = losses(1, 0.9, 0.9, 0.99) | {200: [[0.85], [0.95], [0.86], [0.96], [0.9]]}
    assert "these steps are as good: 200." in rank_steps(grid(), noisy).basis


def unit(*coordinates):
    vector = np.zeros(8)
    vector[: len(coordinates)] = coordinates
    return vector / np.linalg.norm(vector)


def outline(vector):
    return base64.b64encode(vector.astype("<f2").tobytes()).decode()


FROM_TEXT = Case(0, "a disc", 1, Window(0, 5, 16, 16, 16))
ROW = DatasetRow("", None, 0, "key0")
ELSEWHERE = unit(0, 0, 0, 0, 0, 0, 0, 1)
UNLIKE_CLIPS = [unit(1), unit(0, 1), unit(0, 0, 1)]


def clips_of(folder, vectors=UNLIKE_CLIPS, motion=None):
    """Store clips whose vector serves both as their outline and as the picture model's. Without motion, as stills."""
    store = FeatureStore(str(folder), {"picture_model": VisionModel("", "", None, ())}, {})
    rows = [DatasetRow("", None, position, f"key{position}") for position in range(len(vectors))]
    for row, vector in zip(rows, vectors, strict=True):
        store.write_movement(row.key, motion and Movement(motion, 1, 0))
        store.write_pictures("pictures", row.key, vector[None])
    return TrainingClips(store, rows, [(f"{number}.mp4", outline(vector)) for number, vector in enumerate(vectors)])


def video(motion=20, layout=ELSEWHERE, content=ELSEWHERE):
    return VideoTraits(VideoFeatures(Movement(motion, 1, 0), content[None]), outline(layout))


@pytest.mark.parametrize(
    ("motion", "of_clips", "of_base", "is_frozen"),
    [(2, 20, 20, True), (2, None, 20, True), (2, 3, 20, False), (2, 20, 3, False), (0.05, 0.1, 0.1, True)],
    ids=["slower than both", "trained on stills", "calm clips", "a calm prompt", "nothing moves"],
)
def test_a_video_is_frozen_if_it_moves_far_less_than_expected(tmp_path, motion, of_clips, of_base, is_frozen):
    measured = clips_of(tmp_path, motion=of_clips).measure(video(motion), video(of_base), FROM_TEXT)
    assert measured["is_frozen"] == is_frozen


@pytest.mark.parametrize("same", ["layout", "content"])
def test_a_copy_is_found_by_its_layout_or_by_its_content(tmp_path, same):
    measured = clips_of(tmp_path).measure(video(**{same: unit(0.1, 1)}), video(), FROM_TEXT)
    assert measured["is_copy"]
    assert measured["nearest_clip"] == "1.mp4"


def test_a_video_that_starts_from_a_clips_frame_may_look_like_that_clip(tmp_path):
    assert not clips_of(tmp_path).measure(video(content=unit(1)), video(), replace(FROM_TEXT, first_row=ROW))["is_copy"]


def test_a_video_that_follows_a_clips_control_may_be_that_clip(tmp_path):
    measured = clips_of(tmp_path).measure(video(layout=unit(1)), video(), replace(FROM_TEXT, control_row=ROW))
    assert "copying" not in measured["measures"]


def test_what_the_base_model_shows_too_is_no_copy(tmp_path):
    alike = video(layout=unit(1, 0.1), content=unit(1, 0.1))
    assert not clips_of(tmp_path).measure(alike, alike, FROM_TEXT)["is_copy"]


def test_a_new_video_from_the_clips_fixed_camera_is_no_copy(tmp_path):
    clips = clips_of(tmp_path, [unit(3, 1), unit(3, 0, 1), unit(3, 0, 0, 1)])
    new = unit(3, 0, 0, 0, 1)
    assert not clips.measure(video(layout=new, content=new), video(), FROM_TEXT)["is_copy"]


@pytest.mark.parametrize(
    "vectors",
    [2 * [unit(1)], [*UNLIKE_CLIPS, unit(3, 0, 0, 1), unit(0, 3, 0, 0, 1), unit(0, 0, 3, 0, 0, 1)]],
    ids=["one clip at two sizes", "two cuts of each take"],
)
def test_clips_of_one_take_do_not_hide_its_copy(tmp_path, vectors):
    clips = clips_of(tmp_path, vectors)
    assert clips.measure(video(layout=unit(1, 0.5)), video(), FROM_TEXT)["is_copy"]
