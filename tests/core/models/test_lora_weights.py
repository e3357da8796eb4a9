"""What a LoRA's file does to a layer, against PEFT and against the formulas of the methods."""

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
THEIRS = "diffusion_model.blocks.0.self_attn.o"
WIDTH = 96
RANK = 4


def drawn(*shape, seed=0):
    return 0.3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


DOWN = drawn(RANK, WIDTH)
UP = drawn(WIDTH, RANK, seed=1)
PLAIN = {f"{THEIRS}.lora_A.weight": DOWN, f"{THEIRS}.lora_B.weight": UP}


@pytest.fixture(scope="module")
def model():
    return open_model("tiny", Cache())


@pytest.fixture
def transformer():
    return WanTransformer3DModel.from_pretrained(reference.T2V / "transformer", torch_dtype=torch.float32)


@pytest.fixture
def write(tmp_path):
    def write(tensors, metadata=None):
        save_file(tensors, tmp_path / "style.safetensors", metadata)
        return tmp_path / "style.safetensors"

    return write


def with_lora(model, file):
    return replace(model, loras=tuple(open_loras([str(file)], Cache())))


@torch.no_grad()
def acting_weight(network, layer=LAYER):
    """The matrix by which a layer multiplies, however it is wrapped."""
    module = network.get_submodule(layer)
    identity = torch.eye(module.in_features, dtype=network.dtype)
    return (module(identity) - module(0 * identity)).T.float()


def change_by(file, model, transformer):
    before = acting_weight(transformer)
    apply_loras(transformer, read_loras(with_lora(model, file))["transformer"])
    return acting_weight(transformer) - before


def assert_close(ours, expected):
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


def pair_in(file, model):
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
def test_alpha_in_the_header_scales_the_lora(model, write, header, scale):
    assert pair_in(write(PLAIN, header), model).scale == scale


def test_a_layers_own_alpha_wins_over_the_headers(model, write):
    file = write(PLAIN | {f"{THEIRS}.alpha": torch.tensor(2)}, {"ss_network_alpha": "Dynamic"})
    assert pair_in(file, model).scale == 2 / RANK


def test_pefts_config_still_serves_a_renamed_file(model, write, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 1}')
    file = write({f"base_model.model.{LAYER}.lora_A.weight": DOWN, f"base_model.model.{LAYER}.lora_B.weight": UP})
    assert pair_in(file, model).scale == 1 / RANK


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
def test_a_setting_that_cannot_take_effect_is_refused_by_name(model, write, header, message):
    with pytest.raises(RequestError, match=message):
        pair_in(write(PLAIN, header), model)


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
def test_each_spelling_reaches_its_layer(model, write, spelled, down, up):
    pair = pair_in(write({spelled.format(down): DOWN, spelled.format(up): UP}), model)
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
def test_what_peft_saves_acts_as_it_does_in_peft(model, transformer, tmp_path, config):
    theirs = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer", torch_dtype=torch.float32)
    wrapped = peft.get_peft_model(theirs, replace(config, target_modules=[LAYER])).eval()
    for seed, parameter in enumerate(each for each in wrapped.parameters() if each.requires_grad):
        parameter.data = drawn(*parameter.shape, seed=seed)
    wrapped.save_pretrained(tmp_path)
    expected = acting_weight(theirs) - acting_weight(transformer)
    assert_close(change_by(tmp_path, model, transformer), expected)


def test_lycoris_does_not_scale_a_lokr_of_whole_factors(model, transformer, write):
    first = drawn(8, 8)
    second = drawn(12, 12)
    file = write({f"{THEIRS}.lokr_w1": first, f"{THEIRS}.lokr_w2": second, f"{THEIRS}.alpha": torch.tensor(1e10)})
    expected = torch.einsum("ij,kl->ikjl", first, second).reshape(WIDTH, WIDTH)
    assert_close(change_by(f"{file}:0.5", model, transformer), 0.5 * expected)


def test_a_dora_on_the_input_axis_gives_each_column_its_norm(model, transformer, write):
    norms = drawn(1, WIDTH).abs()
    change_by(write(PLAIN | {f"{THEIRS}.dora_scale": norms}), model, transformer)
    assert_close(acting_weight(transformer).norm(dim=0), norms[0])


@pytest.mark.parametrize(("tall", "wide"), ["12", "21"])
def test_glora_changes_a_layers_input_and_its_output(model, transformer, write, tall, wide):
    factors = {f"a{tall}": UP, f"a{wide}": DOWN, f"b{tall}": 2 * UP, f"b{wide}": 3 * DOWN}
    expected = acting_weight(transformer) @ UP @ DOWN + 6 * UP @ DOWN
    file = write({f"{THEIRS}.{name}.weight": each for name, each in factors.items()})
    assert_close(change_by(file, model, transformer), expected)


@pytest.mark.parametrize(("shape", "sign"), [((48, 2, 2), -1), ((1, 48, 2, 2), 1)], ids=["oft", "boft"])
def test_an_orthogonal_change_turns_pairs_of_rows(model, transformer, write, shape, sign):
    """The Cayley transform of [[0, 1], [-1, 0]] is that same quarter turn. OFT applies its transpose."""
    blocks = torch.tensor([[0.0, 1.0], [0.0, 0.0]]).expand(shape).contiguous()
    before = acting_weight(transformer)
    change_by(write({f"{THEIRS}.oft_blocks": blocks}), model, transformer)
    assert_close(acting_weight(transformer)[0::2], sign * before[1::2])


def test_a_small_change_is_not_rounded_into_16_bit_weights(model, transformer, write):
    """Each change is under half the spacing of bfloat16 at 1, and the weights' own terms cancel."""
    layer = transformer.bfloat16().get_submodule(LAYER)
    layer.weight.data = torch.tensor([1.0, -1.0]).repeat(WIDTH, WIDTH // 2).bfloat16()
    layer.bias.data.zero_()
    file = write({f"{THEIRS}.lokr_w1": torch.full((8, 8), 2.0**-10), f"{THEIRS}.lokr_w2": torch.ones(12, 12)})
    apply_loras(transformer, read_loras(with_lora(model, file))["transformer"])
    assert transformer.get_submodule(LAYER)(torch.ones(1, WIDTH).bfloat16())[0, 0] == WIDTH * 2.0**-10


def test_stacked_loras_of_every_kind_come_off_again(model, transformer, write):
    before = {name: each.clone() for name, each in transformer.state_dict().items()}
    acting = acting_weight(transformer)
    other = {f"{THEIRS}.lokr_w1": drawn(8, 8), f"{THEIRS}.lokr_w2": drawn(12, 12), f"{THEIRS}.diff_b": drawn(WIDTH)}
    loras = [read_loras(with_lora(model, write(tensors)))["transformer"][0] for tensors in (other, PLAIN, PLAIN)]
    undo = apply_loras(transformer, loras)
    assert_close(acting_weight(transformer) - acting, torch.kron(drawn(8, 8), drawn(12, 12)) + 2 * UP @ DOWN)
    undo()
    torch.testing.assert_close(dict(transformer.state_dict()), before)
    assert torch.equal(acting_weight(transformer), acting)


def test_a_lora_on_the_patch_embeddings_convolution_is_applied(model, transformer, write):
    down = drawn(RANK, 16, 1, 2, 2)
    up = drawn(WIDTH, RANK, 1, 1, 1)
    expected = transformer.patch_embedding.weight.detach() + torch.einsum("or,rcthw->octhw", up[..., 0, 0, 0], down)
    change_by(
        write({"patch_embedding.lora_down.weight": down, "patch_embedding.lora_up.weight": up}), model, transformer
    )
    assert_close(transformer.patch_embedding.weight.detach(), expected)


def test_set_weight_replaces_a_weight(model, transformer, write):
    change_by(write({f"{THEIRS}.set_weight": UP @ DOWN}), model, transformer)
    assert_close(acting_weight(transformer), UP @ DOWN)


def test_each_expert_gets_its_own_half_of_a_diffusers_file(model, write):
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
    loras = read_loras(with_lora(pair, write(tensors)))
    assert torch.equal(loras["transformer"][0].pairs[LAYER].up, UP)
    assert torch.equal(loras["transformer_2"][0].pairs[LAYER].up, 2 * UP)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_no_number_names_its_file(model, write, value):
    with pytest.raises(RequestError, match=r"style\.safetensors has NaN or infinite values, in .*lora_B"):
        pair_in(write(PLAIN | {f"{THEIRS}.lora_B.weight": UP + value}), model)


def test_image_layers_that_the_model_lacks_are_left_out_with_a_warning(model, transformer, write, caplog):
    image = {"blocks.0.cross_attn.k_img.lora_A.weight": DOWN.clone(), "img_emb.proj.0.diff": torch.ones(32)}
    with caplog.at_level(logging.WARNING):
        assert_close(change_by(write(PLAIN | image), model, transformer), UP @ DOWN)
    assert "2 keys" in caplog.text


def test_an_image_layer_that_an_i2v_model_lacks_is_refused(write):
    file = write(PLAIN | {"blocks.99.cross_attn.k_img.lora_A.weight": DOWN.clone()})
    with pytest.raises(RequestError, match="match nothing"):
        pair_in(file, open_model("tiny-i2v", Cache()))


@pytest.mark.slow
def test_an_ltx2_lora_changes_the_connectors_as_in_diffusers(tmp_path, write):
    folder = write_ltx2(tmp_path / "model")
    theirs = "text_embedding_projection.aggregate_embed"
    file = write({f"{theirs}.lora_A.weight": drawn(RANK, 48), f"{theirs}.lora_B.weight": drawn(16, RANK)})
    pipeline = LTX2Pipeline.from_pretrained(folder)
    pipeline.load_lora_weights(load_file(file))
    model = with_lora(open_model(str(folder), Cache()), file)
    _, connectors = model.family.text_encoder(model, "fp32", torch.device("cpu"))._modules
    assert_close(acting_weight(connectors, "text_proj_in"), acting_weight(pipeline.connectors, "text_proj_in"))
    with pytest.raises(RequestError, match="changes the connectors"):
        read_lora(model.loras[0], model, "transformer")
