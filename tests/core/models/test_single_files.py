"""Wan's single files open as the model that diffusers' converters make of them."""

import pickle
import re

import gguf
import pytest
import sentencepiece
import torch
import transformers

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import FAMILIES, open_model
from fastvideo_core.models.families.settings import ModelSettings
from fastvideo_core.models.families.wan.encoders import load_tokenizer
from fastvideo_core.models.loading import WeightFiles, load_module
from tests.support import comfyui, reference

CPU = torch.device("cpu")
CAPTION = "a red disc moves over Zq, and é"


@pytest.fixture
def comfy(tmp_path):
    return comfyui.ComfyUi(tmp_path / "ComfyUI").with_two_experts()


def opened(path, **flags):
    return open_model(ModelSettings.parse({"model_path": path, **flags}).model_path, Cache())


def assert_same_weights(model, component, expected, precision="fp32"):
    torch.testing.assert_close(load_module(model, component, precision, CPU).state_dict(), expected.state_dict())


@pytest.mark.parametrize("storage", ["fp16", "bf16", "fp8", "fp8_scaled", "fp8_mixed", "Q8_0", "Q4_1"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_transformer_has_the_values_that_its_file_stands_for(comfy, storage, prefix):
    path = comfy.transformer("wan2.1.gguf" if storage[0] == "Q" else "wan2.1.safetensors", storage, prefix=prefix)
    assert_same_weights(opened(path), "transformer", comfy.diffusers_transformer(path))


def test_in_bf16_a_transformer_computes_as_one_that_diffusers_loads(comfy, tmp_path):
    twin = opened(comfy.write_twin(tmp_path / "twin", comfy.high, comfy.low))
    inputs = (torch.randn(1, 16, 2, 4, 4).bfloat16(), torch.tensor([900.0]), torch.randn(1, 8, 32).bfloat16())
    ours, theirs = (load_module(model, "transformer", "bf16", CPU)(*inputs) for model in (opened(comfy.high), twin))
    assert torch.equal(ours.sample, theirs.sample)


def test_a_stored_weight_keeps_its_fp8_values_and_its_scale(comfy):
    stored = WeightFiles(opened(comfy.high), "transformer").stored("blocks.1.attn1.to_k.weight")
    assert stored.data.dtype == torch.float8_e4m3fn
    assert torch.equal(stored.data.float() * stored.scale, comfy.values[comfy.high]["blocks.1.self_attn.k.weight"])


def test_the_vae_is_found_and_has_the_published_statistics(comfy):
    model = opened(comfy.high)
    expected = comfy.diffusers_vae()
    assert_same_weights(model, "vae", expected)
    assert list(model.geometry.latents_mean) == expected.config.latents_mean
    assert list(model.geometry.latents_std) == expected.config.latents_std


def expected_embedding(umt5):
    tokens = sentencepiece.SentencePieceProcessor(model_proto=comfyui.vocabulary()).encode(CAPTION, add_eos=True)
    return umt5(torch.tensor([tokens])).last_hidden_state[0].detach()


def test_the_text_encoder_is_found_and_brings_its_tokenizer(comfy):
    model = pickle.loads(pickle.dumps(opened(comfy.high)))  # as a worker gets it
    (embedding,) = model.family.text_encoder(model, "fp32", CPU).encode([CAPTION])
    torch.testing.assert_close(embedding, expected_embedding(comfy.umt5()))


def test_a_gguf_text_encoder_has_llama_cpps_names_and_its_vocabulary(comfy):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    weights = comfyui.umt5_weights(seed=3)
    their_names = {name: names.get_name(name, (".weight",)) for name in weights}
    processor = sentencepiece.SentencePieceProcessor(model_proto=comfyui.vocabulary())
    numbers = list(range(len(processor)))
    fields = {
        "tokenizer.ggml.tokens": processor.id_to_piece(numbers),
        "tokenizer.ggml.scores": processor.get_score(numbers),
    }
    path = comfy.text_encoder.with_name("umt5-xxl-encoder-Q8_0.gguf")
    renamed = {their_names[name]: weight for name, weight in weights.items()}
    values = comfyui.write_gguf(path, renamed, gguf.GGMLQuantizationType.Q8_0, fields)
    comfy.values[path] = {name: values[their_names[name]] for name in weights}
    model = opened(comfy.high, text_encoder_path=path)
    (embedding,) = model.family.text_encoder(model, "fp32", CPU).encode([CAPTION])
    torch.testing.assert_close(embedding, expected_embedding(comfy.umt5(path)))


def test_an_i2v_model_finds_its_image_encoder(comfy):
    clip = comfy.clip()
    path = comfy.transformer("wan2.1_i2v_480p_14B_fp16.safetensors", kind="i2v")
    model = opened(path)
    assert_same_weights(
        model, "transformer", comfy.diffusers_transformer(path, in_channels=36, image_dim=160, added_kv_proj_dim=128)
    )
    expected = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**comfyui.CLIP_VISION)).eval()
    expected.load_state_dict(
        {re.sub(r"^vision_model\.", "", name): each for name, each in comfy.values[clip].items()}, strict=False
    )
    frames = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8)
    pixels = transformers.CLIPImageProcessorPil(do_resize=False, do_center_crop=False)(frames[0], return_tensors="pt")
    features = expected(**pixels, output_hidden_states=True).hidden_states[-2]
    torch.testing.assert_close(model.family.image_encoder(model, "fp32", CPU).encode(frames), features.detach())


@pytest.mark.parametrize("given", ["high", "low"])
def test_either_expert_opens_the_pair_in_its_order(comfy, given):
    model = opened(getattr(comfy, given))
    assert model.single_files["transformer"] == (comfy.high,)
    assert model.single_files["transformer_2"] == (comfy.low,)
    assert model.family.boundary(model) == 0.875
    assert model.defaults.training_shift == 12


def test_opening_and_loading_write_no_weights(comfy, tmp_path):
    model = open_model(str(comfy.high), Cache(str(tmp_path / "own-cache")))
    for component in model.configs:
        load_module(model, component, "fp32", CPU)
    written = [path for path in (tmp_path / "own-cache").rglob("*.safetensors") if not path.is_symlink()]
    assert not written


def test_identity_survives_renaming_and_moving(comfy, tmp_path):
    before = opened(comfy.high)
    keys = (before.weights_key(), before.identity("transformer_2", "vae", "tokenizer", "text_encoder"))
    comfy.high.rename(comfy.high.with_name("mine_HIGH.safetensors"))
    comfy.low.rename(comfy.low.with_name("mine_LOW.safetensors"))
    (tmp_path / "ComfyUI").rename(tmp_path / "moved")
    after = opened(tmp_path / "moved/models/diffusion_models/mine_LOW.safetensors")
    assert (after.weights_key(), after.identity("transformer_2", "vae", "tokenizer", "text_encoder")) == keys


def test_identity_changes_with_the_weights(comfy):
    before = opened(comfy.high).identity("transformer")
    comfy.transformer(comfyui.HIGH, "fp8_scaled", seed=7)
    assert opened(comfy.high).identity("transformer") != before


def test_a_flag_replaces_one_component_of_a_diffusers_model(comfy):
    model = opened("tiny", vae_path=comfy.vae)
    assert_same_weights(model, "vae", comfy.diffusers_vae())
    assert model.identity("transformer", "tokenizer") == opened("tiny").identity("transformer", "tokenizer")


def test_a_models_name_opens_the_same_components_again(comfy):
    model = opened("tiny", vae_path=comfy.vae, transformer_path=comfy.high, transformer_2_path=comfy.low)
    assert opened(model.name).single_files == model.single_files
    assert model.family.boundary(model) == 0.875


@pytest.mark.parametrize("source", ["tiny", reference.T2V, reference.T2V / "vae"])
def test_a_flag_takes_a_components_folder_or_a_whole_model(comfy, source):
    model = opened(comfy.high, vae_path=source)
    assert model.identity("vae") == opened("tiny").identity("vae")
    assert_same_weights(model, "vae", load_module(opened("tiny"), "vae", "fp32", CPU))


def test_a_text_encoder_from_another_model_brings_that_models_tokenizer(comfy):
    tokenizer = load_tokenizer(opened(comfy.high, text_encoder_path="tiny"))
    assert tokenizer(CAPTION).input_ids == load_tokenizer(opened("tiny"))(CAPTION).input_ids


def test_a_transformer_path_alone_is_the_model(comfy):
    assert ModelSettings.parse({"transformer_path": comfy.high}).model_path == str(comfy.high)


def test_gemmas_stored_vocabulary_gives_sentencepieces_tokens(comfy, tmp_path):
    path = comfy.write("gemma.safetensors", {}, sentencepiece_model=comfyui.gemma_vocabulary())
    for name, extract in FAMILIES["ltx2"].single_files.tokenizer_files(path).items():
        (tmp_path / name).write_bytes(extract())
    text = f"{CAPTION}\n  moves"
    expected = sentencepiece.SentencePieceProcessor(model_proto=comfyui.gemma_vocabulary()).encode(text, add_bos=True)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == expected


@pytest.mark.parametrize("note", ["model_type.Wan2_1-FLF2V-14B-720P", "blocks.0.self_attn.comfy_attention.config"])
def test_a_note_that_kijai_or_comfyui_stores_as_a_tensor_is_no_weight(comfy, note):
    expected = comfy.diffusers_transformer(comfy.high)
    path = comfy.write("unet/wan2.1.safetensors", comfy.values[comfy.high] | {note: torch.zeros(0)}, "fp32")
    assert_same_weights(opened(path), "transformer", expected)
