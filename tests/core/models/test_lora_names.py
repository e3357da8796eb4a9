"""Tests of inferring which expert (high or low noise) a LoRA is for from its file name, siblings and header."""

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
def write_lora_file(tmp_path):
    def write_lora_file(name, metadata=None, keys=()):
        path = tmp_path / "loras" / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: np.zeros(1) for key in keys}, path, metadata)
        return str(path)

    return write_lora_file


def target_experts(*arguments):
    """Return, for each --lora argument, the transformers that it applies to."""
    return [choice.components(BOTH) for choice in open_loras(list(map(str, arguments)), Cache())]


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
def test_only_an_unambiguous_name_selects_an_expert(write_lora_file, name, expected):
    assert target_experts(write_lora_file(name)) == [expected]


@pytest.mark.parametrize("name", ["style_high", "style-low", "X-HIGH-v2", "wan22_high_cat", "cat_L", "low/style"])
def test_ambiguous_name_is_refused_with_a_request_for_a_suffix(write_lora_file, name):
    with pytest.raises(RequestError, match="add :high, :low or :both"):
        target_experts(write_lora_file(name))


@pytest.mark.parametrize(("answer", "expected"), [("high", HIGH), ("low", LOW), ("both", BOTH)])
def test_explicit_suffix_resolves_an_ambiguous_name(write_lora_file, answer, expected):
    assert target_experts(f"{write_lora_file('style_high')}:0.5:{answer}") == [expected]


def test_both_suffix_survives_conversion_back_to_an_argument(write_lora_file):
    (choice,) = open_loras([f"{write_lora_file('style_high')}:both"], Cache())
    assert target_experts(choice.as_argument) == [BOTH]


@pytest.mark.parametrize("strength", [0.00001, 0.123456789, -2.0])
def test_strength_survives_conversion_back_to_an_argument(write_lora_file, strength):
    (choice,) = open_loras([f"{write_lora_file('style')}:{strength:.9f}"], Cache())
    assert open_loras([choice.as_argument], Cache())[0].strength == strength


def test_ambiguous_name_is_accepted_for_a_single_transformer(write_lora_file):
    assert open_loras([write_lora_file("style_high")], Cache())[0].components(HIGH) == HIGH


@pytest.mark.parametrize("names", [("style_high", "style_low"), ("High/cat", "Low/cat"), ("cat_H", "cat_L")])
def test_names_that_differ_only_in_high_and_low_form_a_pair(write_lora_file, names):
    assert target_experts(*map(write_lora_file, names)) == [HIGH, LOW]


def test_high_angle_and_low_angle_are_not_an_expert_pair(write_lora_file):
    assert target_experts(write_lora_file("high_angle"), write_lora_file("low_angle")) == [BOTH, BOTH]


def test_expert_suffix_on_a_folder_selects_the_matching_file(write_lora_file, tmp_path):
    write_lora_file("style_high")
    low = write_lora_file("style_low")
    assert [choice.name for choice in open_loras([f"{tmp_path}/loras:low"], Cache())] == [low]


def test_training_timesteps_in_the_header_select_the_expert(write_lora_file):
    assert target_experts(write_lora_file("cat", {"ss_min_timestep": "0", "ss_max_timestep": "875"})) == [LOW]


def test_transformer_2_key_prefix_selects_the_low_noise_expert(write_lora_file):
    assert target_experts(write_lora_file("cat", keys=["transformer_2.proj_out.lora_A.weight"])) == [LOW]


def test_lora_pair_is_refused_for_a_single_transformer(write_lora_file):
    pair = open_loras([write_lora_file("cat_HN"), write_lora_file("cat_LN")], Cache())
    with pytest.raises(RequestError, match="only one transformer"):
        check_experts(pair, HIGH)
