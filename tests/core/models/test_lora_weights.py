"""Tests of how each LoRA format changes a layer, checked against PEFT and against each method's formula."""

import logging
import math
from dataclasses import replace

import peft
import pytest
import torch
from diffusers import LTX2Pipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.lora.weights import apply_loras, read_lora, read_loras
from tests.support import reference
from tests.support.ltx2 import write_ltx2

LAYER = "blocks.0.attn1.to_out.0"
ORIGINAL_LAYER = "diffusion_model.blocks.0.self_attn.o"
WIDTH = 96
RANK = 4


def random_tensor(*shape, seed=0):
    return 0.3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


DOWN = random_tensor(RANK, WIDTH)
UP = random_tensor(WIDTH, RANK, seed=1)
PLAIN_LORA = {f"{ORIGINAL_LAYER}.lora_A.weight": DOWN, f"{ORIGINAL_LAYER}.lora_B.weight": UP}


@pytest.fixture(scope="module")
def model():
    return open_model("tiny", Cache())


@pytest.fixture
def transformer():
    return WanTransformer3DModel.from_pretrained(reference.T2V / "transformer", torch_dtype=torch.float32)


@pytest.fixture
def write_file(tmp_path):
    def write_file(tensors, metadata=None):
        save_file(tensors, tmp_path / "style.safetensors", metadata)
        return tmp_path / "style.safetensors"

    return write_file


def with_lora(model, file):
    return replace(model, loras=tuple(open_loras([str(file)], Cache())))


@torch.no_grad()
def effective_weight(network, layer=LAYER):
    """Return the matrix that a layer multiplies its input by, including any adapters."""
    module = network.get_submodule(layer)
    identity = torch.eye(module.in_features, dtype=network.dtype)
    return (module(identity) - module(0 * identity)).T.float()


def apply_and_diff(file, model, transformer):
    """Apply the LoRA to `transformer` and return the change in LAYER's effective weight."""
    before = effective_weight(transformer)
    apply_loras(transformer, read_loras(with_lora(model, file))["transformer"])
    return effective_weight(transformer) - before


def assert_close(ours, expected):
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


def read_pair(file, model):
    """Return the low-rank factors that the file holds for LAYER."""
    return read_lora(open_loras([str(file)], Cache())[0], model, "transformer").pairs[LAYER]


@pytest.mark.parametrize(
    ("header", "scale"),
    [
        ({"alpha": "1"}, 1 / RANK),
        ({"lora_alpha": "2.0", "lora_rank": "4"}, 2 / RANK),
        ({"ss_network_alpha": "1.0"}, 1 / RANK),
        ({"ss_network_alpha": "None"}, 1),
        ({"ss_network_alpha": "1", "ss_network_args": '{"rs_lora": "True"}'}, 1 / math.sqrt(RANK)),
        ({"lora_config": '{"r": 4, "lora_alpha": 8}'}, 8 / RANK),
        ({"lora_adapter_metadata": '{"transformer.lora_alpha": 1, "transformer.use_rslora": true}'}, 1 / 2),
        ({"lora_adapter_metadata": '{"lora_alpha": 1, "alpha_pattern": {"self_attn.o": 12}}'}, 12 / RANK),
    ],
)
def test_alpha_in_the_header_scales_the_lora(model, write_file, header, scale):
    assert read_pair(write_file(PLAIN_LORA, header), model).scale == scale


def test_per_layer_alpha_overrides_the_header(model, write_file):
    file = write_file(PLAIN_LORA | {f"{ORIGINAL_LAYER}.alpha": torch.tensor(2)}, {"ss_network_alpha": "Dynamic"})
    assert read_pair(file, model).scale == 2 / RANK


def test_peft_adapter_config_applies_to_a_renamed_weights_file(model, write_file, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 1}')
    file = write_file({f"base_model.model.{LAYER}.lora_A.weight": DOWN, f"base_model.model.{LAYER}.lora_B.weight": UP})
    assert read_pair(file, model).scale == 1 / RANK


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"alpha": "1", "lora_alpha": "4"}, "alpha = 1, lora_alpha = 4"),
        ({"lora_adapter_metadata": '{"transformer.init_lora_weights": "pissa"}'}, "init_lora_weights = pissa"),
        ({"lora_adapter_metadata": '{"use_something_new": true}'}, "use_something_new"),
        ({"lora_adapter_metadata": '{"use_dora": true}'}, "lacks the magnitude"),
        ({"lora_adapter_metadata": "{"}, "lora_adapter_metadata .* is damaged"),
    ],
)
def test_conflicting_or_unsupported_header_setting_is_refused_by_name(model, write_file, header, message):
    with pytest.raises(RequestError, match=message):
        read_pair(write_file(PLAIN_LORA, header), model)


@pytest.mark.parametrize(
    ("spelled", "down", "up"),
    [
        ("lora_unet__blocks_0_self_attn_o.lora_{}.weight", "down", "up"),
        ("lycoris_blocks_0_attn1_to_out_0.lora_{}.weight", "down", "up"),
        ("pipe.dit.blocks.0.self_attn.o.lora_{}.default.weight", "A", "B"),
        ("model.diffusion_model._orig_mod.blocks.0.self_attn.o.lora_{}", "A", "B"),
        ("transformer.blocks.0.attn1.to_out.0.lora_{}.my_style.weight", "A", "B"),
        ("blocks.0.attn1.processor.to_out_lora.{}.weight", "down", "up"),
        ("blocks.0.attn1.to_out.0.lora_linear_layer.{}.weight", "down", "up"),
    ],
)
def test_each_key_naming_convention_maps_to_the_right_layer(model, write_file, spelled, down, up):
    pair = read_pair(write_file({spelled.format(down): DOWN, spelled.format(up): UP}), model)
    assert torch.equal(pair.up @ pair.down, UP @ DOWN)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=RANK, lora_alpha=2, use_dora=True),
        peft.LoraConfig(r=RANK, lora_alpha=2, use_rslora=True, alpha_pattern={"to_out.0": 6}),
        peft.LoHaConfig(r=RANK, alpha=2),
        peft.LoKrConfig(r=2, alpha=6, decompose_both=True),
        peft.LoKrConfig(r=32, alpha=8),
    ],
    ids=["dora", "rslora", "loha", "lokr", "lokr with whole factors"],
)
def test_adapter_saved_by_peft_has_the_same_effect_as_in_peft(model, transformer, tmp_path, config):
    theirs = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer", torch_dtype=torch.float32)
    wrapped = peft.get_peft_model(theirs, replace(config, target_modules=[LAYER])).eval()
    for seed, parameter in enumerate(each for each in wrapped.parameters() if each.requires_grad):
        parameter.data = random_tensor(*parameter.shape, seed=seed)
    wrapped.save_pretrained(tmp_path)
    expected = effective_weight(theirs) - effective_weight(transformer)
    assert_close(apply_and_diff(tmp_path, model, transformer), expected)


def test_lycoris_lokr_with_full_factors_ignores_alpha(model, transformer, write_file):
    first = random_tensor(8, 8)
    second = random_tensor(12, 12)
    file = write_file(
        {
            f"{ORIGINAL_LAYER}.lokr_w1": first,
            f"{ORIGINAL_LAYER}.lokr_w2": second,
            f"{ORIGINAL_LAYER}.alpha": torch.tensor(1e10),
        }
    )
    expected = torch.einsum("ij,kl->ikjl", first, second).reshape(WIDTH, WIDTH)
    assert_close(apply_and_diff(f"{file}:0.5", model, transformer), 0.5 * expected)


def test_input_axis_dora_sets_the_norm_of_each_column(model, transformer, write_file):
    norms = random_tensor(1, WIDTH).abs()
    apply_and_diff(write_file(PLAIN_LORA | {f"{ORIGINAL_LAYER}.dora_scale": norms}), model, transformer)
    assert_close(effective_weight(transformer).norm(dim=0), norms[0])


@pytest.mark.parametrize(("tall", "wide"), ["12", "21"])
def test_glora_applies_its_input_and_output_terms(model, transformer, write_file, tall, wide):
    factors = {f"a{tall}": UP, f"a{wide}": DOWN, f"b{tall}": 2 * UP, f"b{wide}": 3 * DOWN}
    expected = effective_weight(transformer) @ UP @ DOWN + 6 * UP @ DOWN
    file = write_file({f"{ORIGINAL_LAYER}.{name}.weight": each for name, each in factors.items()})
    assert_close(apply_and_diff(file, model, transformer), expected)


@pytest.mark.parametrize(("shape", "sign"), [((48, 2, 2), -1), ((1, 48, 2, 2), 1)], ids=["oft", "boft"])
def test_oft_and_boft_rotate_pairs_of_rows(model, transformer, write_file, shape, sign):
    """The Cayley transform of [[0, 1], [-1, 0]] is that same quarter turn. OFT applies its transpose."""
    blocks = torch.tensor([[0.0, 1.0], [0.0, 0.0]]).expand(shape).contiguous()
    before = effective_weight(transformer)
    apply_and_diff(write_file({f"{ORIGINAL_LAYER}.oft_blocks": blocks}), model, transformer)
    assert_close(effective_weight(transformer)[0::2], sign * before[1::2])


def test_small_update_is_not_lost_to_bfloat16_rounding(model, transformer, write_file):
    """Each change is under half the spacing of bfloat16 at 1, and the weights' own terms cancel."""
    layer = transformer.bfloat16().get_submodule(LAYER)
    layer.weight.data = torch.tensor([1.0, -1.0]).repeat(WIDTH, WIDTH // 2).bfloat16()
    layer.bias.data.zero_()
    file = write_file(
        {f"{ORIGINAL_LAYER}.lokr_w1": torch.full((8, 8), 2.0**-10), f"{ORIGINAL_LAYER}.lokr_w2": torch.ones(12, 12)}
    )
    apply_loras(transformer, read_loras(with_lora(model, file))["transformer"])
    assert transformer.get_submodule(LAYER)(torch.ones(1, WIDTH).bfloat16())[0, 0] == WIDTH * 2.0**-10


def test_stacked_loras_of_different_types_can_be_undone(model, transformer, write_file):
    before = {name: each.clone() for name, each in transformer.state_dict().items()}
    original_weight = effective_weight(transformer)
    other = {
        f"{ORIGINAL_LAYER}.lokr_w1": random_tensor(8, 8),
        f"{ORIGINAL_LAYER}.lokr_w2": random_tensor(12, 12),
        f"{ORIGINAL_LAYER}.diff_b": random_tensor(WIDTH),
    }
    loras = [
        read_loras(with_lora(model, write_file(tensors)))["transformer"][0]
        for tensors in (other, PLAIN_LORA, PLAIN_LORA)
    ]
    undo = apply_loras(transformer, loras)
    assert_close(
        effective_weight(transformer) - original_weight,
        torch.kron(random_tensor(8, 8), random_tensor(12, 12)) + 2 * UP @ DOWN,
    )
    undo()
    torch.testing.assert_close(dict(transformer.state_dict()), before)
    assert torch.equal(effective_weight(transformer), original_weight)


def test_lora_applies_to_the_patch_embedding_convolution(model, transformer, write_file):
    down = random_tensor(RANK, 16, 1, 2, 2)
    up = random_tensor(WIDTH, RANK, 1, 1, 1)
    expected = transformer.patch_embedding.weight.detach() + torch.einsum("or,rcthw->octhw", up[..., 0, 0, 0], down)
    apply_and_diff(
        write_file({"patch_embedding.lora_down.weight": down, "patch_embedding.lora_up.weight": up}), model, transformer
    )
    assert_close(transformer.patch_embedding.weight.detach(), expected)


def test_set_weight_key_replaces_the_weight(model, transformer, write_file):
    apply_and_diff(write_file({f"{ORIGINAL_LAYER}.set_weight": UP @ DOWN}), model, transformer)
    assert_close(effective_weight(transformer), UP @ DOWN)


def test_each_expert_gets_its_own_keys_from_a_combined_diffusers_file(model, write_file):
    pair = replace(
        model,
        index=model.index | {"transformer_2": model.index["transformer"]},
        files=model.files | {"transformer_2": []},
        configs=model.configs | {"transformer_2": model.configs["transformer"]},
    )
    tensors = {}
    for factor, component in enumerate(pair.transformers, 1):
        tensors[f"{component}.{LAYER}.lora_A.weight"] = DOWN.clone()
        tensors[f"{component}.{LAYER}.lora_B.weight"] = factor * UP
    loras = read_loras(with_lora(pair, write_file(tensors)))
    assert torch.equal(loras["transformer"][0].pairs[LAYER].up, UP)
    assert torch.equal(loras["transformer_2"][0].pairs[LAYER].up, 2 * UP)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_or_infinite_values_are_refused_with_the_file_name(model, write_file, value):
    with pytest.raises(RequestError, match=r"style\.safetensors has NaN or infinite values, in .*lora_B"):
        read_pair(write_file(PLAIN_LORA | {f"{ORIGINAL_LAYER}.lora_B.weight": UP + value}), model)


def test_image_layer_keys_are_skipped_with_a_warning_on_a_t2v_model(model, transformer, write_file, caplog):
    image = {"blocks.0.cross_attn.k_img.lora_A.weight": DOWN.clone(), "img_emb.proj.0.diff": torch.ones(32)}
    with caplog.at_level(logging.WARNING):
        assert_close(apply_and_diff(write_file(PLAIN_LORA | image), model, transformer), UP @ DOWN)
    assert "2 keys" in caplog.text


def test_unmatched_image_layer_key_is_refused_on_an_i2v_model(write_file):
    file = write_file(PLAIN_LORA | {"blocks.99.cross_attn.k_img.lora_A.weight": DOWN.clone()})
    with pytest.raises(RequestError, match="match nothing"):
        read_pair(file, open_model("tiny-i2v", Cache()))


@pytest.mark.slow
def test_ltx2_lora_changes_the_connectors_as_in_diffusers(tmp_path, write_file):
    folder = write_ltx2(tmp_path / "model")
    theirs = "text_embedding_projection.aggregate_embed"
    file = write_file(
        {f"{theirs}.lora_A.weight": random_tensor(RANK, 48), f"{theirs}.lora_B.weight": random_tensor(16, RANK)}
    )
    pipeline = LTX2Pipeline.from_pretrained(folder)
    pipeline.load_lora_weights(load_file(file))
    model = with_lora(open_model(str(folder), Cache()), file)
    _, connectors = model.family.text_encoder(model, "fp32", torch.device("cpu"))._modules
    assert_close(effective_weight(connectors, "text_proj_in"), effective_weight(pipeline.connectors, "text_proj_in"))
    with pytest.raises(RequestError, match="changes the connectors"):
        read_lora(model.loras[0], model, "transformer")
