"""Which expert a LoRA changes, going by its name, its neighbours and its header."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.lora.files import check_experts, open_loras

HIGH = ["transformer"]
LOW = ["transformer_2"]
BOTH = HIGH + LOW


@pytest.fixture
def write(tmp_path):
    def write(name, metadata=None, keys=()):
        path = tmp_path / "loras" / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: np.zeros(1) for key in keys}, path, metadata)
        return str(path)

    return write


def changed(*given):
    return [choice.components(BOTH) for choice in open_loras(list(map(str, given)), Cache())]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("low_light_style", BOTH),
        ("wan22_low_light_v2", BOTH),
        ("HighHeels_walk", BOTH),
        ("low-poly/style", BOTH),
        ("high_mountain_lake", BOTH),
        ("slow_highway", BOTH),
        ("style_high_and_low_noise", BOTH),
        ("x_high_noise", HIGH),
        ("wan22_LowNoise_v2", LOW),
        ("catHIGHNOISE", HIGH),
        ("style_HN", HIGH),
        ("style_LN", LOW),
        ("low_light_high_noise", HIGH),
        ("low_noise_model/style", LOW),
    ],
)
def test_only_a_clear_mark_chooses_an_expert(write, name, expected):
    assert changed(write(name)) == [expected]


@pytest.mark.parametrize("name", ["style_high", "style-low", "X-HIGH-v2", "wan22_high_cat", "cat_L", "low/style"])
def test_an_unclear_name_is_asked_about(write, name):
    with pytest.raises(RequestError, match="add :high, :low or :both"):
        changed(write(name))


@pytest.mark.parametrize(("answer", "expected"), [("high", HIGH), ("low", LOW), ("both", BOTH)])
def test_the_users_answer_settles_an_unclear_name(write, answer, expected):
    assert changed(f"{write('style_high')}:0.5:{answer}") == [expected]


def test_a_choice_for_both_can_be_given_again(write):
    (choice,) = open_loras([f"{write('style_high')}:both"], Cache())
    assert changed(choice.as_argument) == [BOTH]


def test_an_unclear_name_does_not_matter_to_one_transformer(write):
    assert open_loras([write("style_high")], Cache())[0].components(HIGH) == HIGH


@pytest.mark.parametrize("names", [("style_high", "style_low"), ("High/cat", "Low/cat"), ("cat_H", "cat_L")])
def test_files_that_differ_only_in_high_and_low_are_a_pair(write, names):
    assert changed(*map(write, names)) == [HIGH, LOW]


def test_two_subjects_are_no_pair(write):
    assert changed(write("high_angle"), write("low_angle")) == [BOTH, BOTH]


def test_an_expert_added_to_a_pairs_folder_picks_its_file(write, tmp_path):
    write("style_high")
    low = write("style_low")
    assert [choice.name for choice in open_loras([f"{tmp_path}/loras:low"], Cache())] == [low]


def test_the_timesteps_that_a_lora_was_trained_on_tell_its_expert(write):
    assert changed(write("cat", {"ss_min_timestep": "0", "ss_max_timestep": "875"})) == [LOW]


def test_diffusers_prefix_for_the_second_transformer_tells_the_expert(write):
    assert changed(write("cat", keys=["transformer_2.proj_out.lora_A.weight"])) == [LOW]


def test_a_pair_is_refused_on_one_transformer(write):
    pair = open_loras([write("cat_HN"), write("cat_LN")], Cache())
    with pytest.raises(RequestError, match="only one transformer"):
        check_experts(pair, HIGH)
