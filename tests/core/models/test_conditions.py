"""Tests of the conditioning inputs that a model family declares, such as a first frame."""

from dataclasses import replace

import pytest
import torch

from fastvideo_core.files.cache import Cache
from fastvideo_core.media.probe import Window
from fastvideo_core.models.conditions import (
    CLEAN_FIRST_FRAME,
    END_FRAMES_LATENTS,
    FIRST_FRAME,
    FIRST_FRAME_LATENTS,
    ConditionSet,
)
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.sampler import generated_frames

TEXT = torch.zeros(1, 32)


def geometry_with(*conditions):
    return replace(open_model("tiny", Cache()).geometry, conditions=ConditionSet(conditions))


@pytest.mark.parametrize(
    ("declared", "tasks", "generated"),
    [
        ((), ("t2v",), "abcd"),
        ((CLEAN_FIRST_FRAME,), ("t2v", "i2v"), "abcd"),
        ((FIRST_FRAME_LATENTS,), ("i2v",), "bcd"),
        ((END_FRAMES_LATENTS,), ("flf2v",), "bc"),
    ],
)
def test_conditions_determine_the_supported_tasks_and_the_generated_frames(declared, tasks, generated):
    geometry = geometry_with(*declared)
    assert geometry.tasks == tasks

    # Each letter stands for a frame. The case gives no optional frame.
    assert "abcd"[generated_frames(Case(0, "", 1, Window(0, 4, 32, 32, 16)), geometry)] == generated


def test_student_does_not_accept_an_optional_condition():
    conditions = ConditionSet((CLEAN_FIRST_FRAME,))
    assert conditions.accepts(FIRST_FRAME)
    assert not conditions.accepts(FIRST_FRAME, is_student=True)


def test_clean_first_frame_replaces_the_noisy_frame_at_timestep_zero():
    conditions = Conditions(TEXT).with_clean_frames(torch.ones(1, 3, 1, 1), geometry_with(CLEAN_FIRST_FRAME))
    assert conditions.masked_frames == 1
    assert conditions.put_in_place(torch.zeros(1, 3, 1, 1)).flatten().tolist() == [1, 0, 0]
    assert conditions.frame_timesteps(torch.tensor([700.0]), 3).tolist() == [0, 700, 700]


def test_still_image_is_not_conditioned_on_its_only_frame():
    conditions = Conditions(TEXT).with_clean_frames(torch.ones(1, 1, 1, 1), geometry_with(CLEAN_FIRST_FRAME))
    assert conditions.masked_frames == 0
