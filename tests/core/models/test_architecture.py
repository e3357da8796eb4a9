"""A model's files are used whole or refused: by every loader, and whatever its pipeline class."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.loading import WeightFiles, load_module
from fastvideo_core.sampling.schedule import Student
from tests.support import reference
from tests.support.datasets import build
from tests.support.published import edit_json, edit_weights, stored_weights

CPU = torch.device("cpu")
COMPONENTS = ("transformer", "vae", "text_encoder", "image_encoder")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(reference.I2V, tmp_path / "model")


def opened(folder):
    return open_model(str(folder), Cache())


def load(folder, component):
    return load_module(opened(folder), component, "fp32", CPU)


def a_matrix(weights):
    return max(name for name, each in weights.items() if name.endswith(".weight") and each.dim() > 1)


def scale_to_fp8(folder, scale_name="scale_weight"):
    def scaled(weights):
        name = a_matrix(weights)
        scale = weights[name].float().abs().max() / 448
        return weights | {name: (weights[name] / scale).to(torch.float8_e4m3fn), name[:-6] + scale_name: scale}

    edit_weights(folder, scaled)


@pytest.mark.parametrize(
    ("component", "scale_name"),
    list(zip(COMPONENTS, ("weight_scale", "weight_scale_inv", "scale_weight", "weight._scale"), strict=True)),
)
def test_weights_with_scales_are_refused_as_quantised(folder, component, scale_name):
    scale_to_fp8(folder / component, scale_name)
    with pytest.raises(RequestError, match=f"The {component} of .* is quantised .*{scale_name}"):
        load(folder, component)


def test_trainings_reader_refuses_weights_with_scales(folder):
    scale_to_fp8(folder / "transformer")
    with pytest.raises(RequestError, match="is quantised"):
        WeightFiles(opened(folder), "transformer")


def test_quantised_weights_have_no_identity_under_which_stored_rows_could_be_reused(folder):
    scale_to_fp8(folder / "text_encoder")
    with pytest.raises(RequestError, match="is quantised"):
        opened(folder).identity("tokenizer", "text_encoder")


def test_integer_weights_are_refused_as_quantised(folder):
    edit_weights(folder / "vae", lambda weights: weights | {a_matrix(weights): weights[a_matrix(weights)].char()})
    with pytest.raises(RequestError, match="stored as I8"):
        load(folder, "vae")


def test_fp8_weights_without_scales_load_with_their_values(folder):
    edit_weights(folder / "transformer", lambda weights: {k: v.to(torch.float8_e4m3fn) for k, v in weights.items()})
    expected = stored_weights(folder / "transformer")["proj_out.weight"].float()
    assert torch.equal(load(folder, "transformer").proj_out.weight, expected)
    assert torch.equal(WeightFiles(opened(folder), "transformer").read("proj_out.weight").float(), expected)


def test_a_quantised_file_that_only_lies_beside_the_weights_does_no_harm(folder):
    save_file({"scaled_fp8": torch.zeros(1)}, folder / "text_encoder/umt5_fp8_scaled.safetensors")
    assert opened(folder).identity("text_encoder")


@pytest.mark.parametrize("component", COMPONENTS)
def test_a_tensor_that_the_network_has_no_place_for_is_refused_by_name(folder, component):
    edit_weights(folder / component, lambda weights: weights | {"blocks.0.to_gate_compress.weight": torch.ones(2)})
    with pytest.raises(RequestError, match=r"no place for, such as .*to_gate_compress"):
        load(folder, component)


@pytest.mark.parametrize("component", ["transformer", "text_encoder"])
def test_a_tensor_of_another_shape_is_refused(folder, component):
    edit_weights(folder / component, lambda weights: weights | {min(weights): torch.ones(3, 5)})
    with pytest.raises(RequestError, match="of the shapes that its config gives"):
        load(folder, component)


def test_a_config_with_fewer_layers_than_the_weights_is_refused(folder):
    edit_json(folder / "transformer/config.json", num_layers=1)
    with pytest.raises(RequestError, match=r"no place for, such as blocks\.1\."):
        WeightFiles(opened(folder), "transformer")


@pytest.mark.parametrize(
    ("component", "extra"),
    [
        ("text_encoder", "decoder.final_layer_norm.weight"),
        ("text_encoder", "lm_head.weight"),
        ("image_encoder", "vision_model.embeddings.position_ids"),
        ("image_encoder", "visual_projection.weight"),
    ],
)
def test_a_published_checkpoints_unused_tensor_changes_nothing(folder, component, extra):
    before = load(folder, component).state_dict()
    edit_weights(folder / component, lambda weights: weights | {extra: torch.ones(2)})
    torch.testing.assert_close(load(folder, component).state_dict(), before)


def test_a_config_field_that_is_not_implemented_is_refused_by_name(folder):
    edit_json(folder / "transformer/config.json", local_attn_size=-1, r_embedder=False, sink_size=3)
    with pytest.raises(RequestError, match="sets sink_size to 3"):
        load(folder, "transformer")


def test_fastvideos_dmd_model_is_sampled_at_its_three_timesteps(folder):
    edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    assert Student.of(opened(folder)).sigmas == pytest.approx([1, 0.757, 0.522])


def test_fastvideos_causal_model_is_sampled_in_its_blocks(folder):
    edit_json(folder / "model_index.json", _class_name="WanCausalDMDPipeline")
    edit_json(folder / "transformer/config.json", _class_name="CausalWanTransformer3DModel")
    assert Student.of(opened(folder)) == Student((1000, 750, 500, 250), 5, block_frames=3, window_frames=21)


def test_a_causal_transformer_is_refused_in_a_pipeline_that_is_not_causal(folder):
    edit_json(folder / "transformer/config.json", _class_name="CausalWanTransformer3DModel")
    with pytest.raises(RequestError, match="is a CausalWanTransformer3DModel"):
        Student.of(opened(folder))


def test_a_few_step_model_is_no_teacher_for_rollouts(tmp_path):
    shutil.copytree(reference.T2V, student := tmp_path / "student")
    edit_json(student / "model_index.json", _class_name="WanDMDPipeline")
    (tmp_path / "prompts.txt").write_text("a red disc\n")
    with pytest.raises(RequestError, match="is a few-step model"):
        build(tmp_path / "prompts.txt", tmp_path / "data", model_path=student, preprocess_task="ode_trajectory")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "TurboDiffusionPipeline"}, "names the pipeline TurboDiffusionPipeline"),
        ({"_class_name": "WanCausalPipeline"}, "names the pipeline WanCausalPipeline"),
        ({"is_distilled": True}, "sets is_distilled to True"),
        ({"dmd_denoising_steps": [1000, 500]}, "sets dmd_denoising_steps"),
    ],
)
def test_an_unknown_way_of_sampling_is_refused_by_name(folder, change, message):
    edit_json(folder / "model_index.json", **change)
    with pytest.raises(RequestError, match=message):
        Student.of(opened(folder))
