"""Which files near a transformer are taken, and which are refused."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.evaluation.generation import plan_generation
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.settings import ModelSettings
from tests.support import comfyui


@pytest.fixture
def comfy(tmp_path):
    return comfyui.ComfyUi(tmp_path / "ComfyUI").with_encoders()


def opened(path, **flags):
    return open_model(ModelSettings.parse({"model_path": path, **flags}).model_path, Cache())


def refusal(path, **flags):
    with pytest.raises(RequestError) as caught:
        opened(path, **flags)
    return str(caught.value)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("high", "low"),
    [
        ("Wan2_2-T2V-A14B_HIGH_fp8_e4m3fn_scaled_KJ", "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ"),
        ("Wan2.2-T2V-A14B-HighNoise-Q8_0", "Wan2.2-T2V-A14B-LowNoise-Q4_K_M"),
        ("HighNoise/Wan2.2-T2V-A14B-HighNoise-Q8_0", "LowNoise/Wan2.2-T2V-A14B-LowNoise-Q8_0"),
        ("high_noise_model/model", "low_noise_model/model"),
        ("wan2.2_t2v_high_noise_14B_fp16", "wan/wan2.2_t2v_low_noise_14B_fp8_scaled"),
        ("smoothFlow_t2vHighV2", "smoothFlow_t2vLowV2"),
    ],
)
def test_an_experts_partner_is_found_by_its_name(comfy, high, low):
    comfy.transformer("another_low_noise.safetensors")
    high, low = (comfy.transformer(f"{name}.safetensors") for name in (high, low))
    assert opened(high).single_files["transformer_2"] == (low,)


def test_the_partner_of_the_same_precision_is_preferred(comfy):
    comfy.with_two_experts().transformer("wan2.2_t2v_low_noise_14B_fp16.safetensors")
    assert opened(comfy.high).single_files["transformer_2"] == (comfy.low,)


def test_two_equally_likely_partners_are_both_named(comfy):
    lows = [comfy.transformer(f"wan_low_noise_{precision}.safetensors") for precision in ("fp16", "fp8")]
    message = refusal(comfy.transformer("wan_high_noise_bf16.safetensors"))
    assert all(str(low) in message for low in lows)


def test_the_expert_of_another_model_is_no_partner(comfy):
    comfy.transformer("wan2.2_i2v_low_noise_14B_fp8_scaled.safetensors")
    assert "Give the partner as --transformer-2-path" in refusal(comfy.transformer(comfyui.HIGH))


@pytest.mark.parametrize("name", [comfyui.LOW, "wan2.2-t2v-merged.safetensors"])
def test_a_lone_expert_is_used_only_on_request(comfy, name):
    path = comfy.transformer(name)
    assert "--transformer-2-path none" in refusal(path)
    assert opened(path, transformer_2_path="none").transformers == ["transformer"]


def test_experts_whose_names_go_on_with_a_word_of_a_subject_are_paired(comfy):
    high, low = (comfy.transformer(f"Wan2.2_Remix_t2v_{word}_lighting_v2.0.safetensors") for word in ("high", "low"))
    files = opened(low).single_files
    assert (files["transformer"], files["transformer_2"]) == ((high,), (low,))


def test_an_i2v_expert_is_known_under_any_name(comfy):
    weights = comfyui.random_weights(comfyui.SHAPES["t2v"] | {"patch_embedding.weight": (128, 36, 1, 2, 2)})
    first, second = (comfy.write(f"unet/{name}.safetensors", weights) for name in ("first", "second"))
    assert "one of two experts" in refusal(first)
    assert opened(first, transformer_2_path=second).index["boundary_ratio"] == 0.9


def test_experts_in_the_wrong_order_are_refused(comfy):
    comfy.with_two_experts()
    message = refusal("tiny", transformer_path=comfy.low, transformer_2_path=comfy.high)
    assert f"{comfy.low} is the low-noise expert" in message


def test_the_most_precise_text_encoder_of_a_usual_name_is_taken(comfy):
    precise = comfy.write("clip/umt5_xxl_fp16.safetensors", comfyui.umt5_weights(), "fp16", comfyui.vocabulary())
    comfy.write("text_encoders/tuned_umt5.safetensors", comfyui.umt5_weights(), "fp32")
    assert opened(comfy.transformer("wan.safetensors")).single_files["text_encoder"] == (precise,)


def test_a_later_download_does_not_change_the_choice(comfy):
    path = comfy.transformer("wan.safetensors")
    opened(path)
    comfy.write("text_encoders/umt5_xxl_fp16.safetensors", comfyui.umt5_weights(), "fp16", comfyui.vocabulary())
    assert opened(path).single_files["text_encoder"] == (comfy.text_encoder,)


def test_a_renamed_file_is_known_by_its_tensors(comfy):
    t5 = {name: each for name, each in comfyui.umt5_weights().items() if not re.search(r"k\.1\..*_bias", name)}
    comfy.write("text_encoders/t5xxl_fp16.safetensors", t5)
    renamed = comfy.text_encoder.rename(comfy.text_encoder.with_name("mine.safetensors"))
    assert opened(comfy.transformer("wan.safetensors")).single_files["text_encoder"] == (renamed,)


@pytest.mark.parametrize(
    "section",
    [
        "base_path: ../drive\n  is_default: true\n  vae: |\n    models/none\n    models/autoencoders",
        "base_path: $DRIVE/models\n  vae: autoencoders/",
        "vae: ../drive/models/autoencoders",
    ],
)
def test_the_folders_in_comfyuis_extra_model_paths_are_searched(comfy, tmp_path, monkeypatch, section):
    monkeypatch.setenv("DRIVE", str(tmp_path / "drive"))
    folder = shutil.move(comfy.vae.parent, tmp_path / "drive/models/autoencoders")
    (tmp_path / "ComfyUI/extra_model_paths.yaml").write_text(f"empty:\ncomfyui:\n  {section}\n")
    assert opened(comfy.transformer("wan.safetensors")).single_files["vae"] == (folder / comfyui.VAE,)


@pytest.mark.parametrize("text", ["- a list", "comfyui: text", "comfyui: {base_path: 3}", "comfyui: [unclosed"])
def test_extra_model_paths_that_comfyui_could_not_read_are_named(comfy, tmp_path, text):
    (tmp_path / "ComfyUI/extra_model_paths.yaml").write_text(text)
    assert "ComfyUI/extra_model_paths.yaml" in refusal(comfy.transformer("wan.safetensors"))


def test_a_causal_model_that_records_no_blocks_is_refused(comfy):
    header = {"config": '{"transformer": {"causal_ar": true}}'}  # as in ComfyUI's causal_forcing-framewise
    path = comfy.write("unet/wan.safetensors", comfyui.random_weights(comfyui.SHAPES["t2v"]), metadata=header)
    assert "is a causal model" in refusal(path)


def test_a_students_expert_is_refused_beside_its_teachers(comfy):
    header = {"fvflow": '{"student": {"timesteps": [1000, 500], "flow_shift": 5}}'}
    student = comfy.write("unet/cat_high.safetensors", comfyui.random_weights(comfyui.SHAPES["t2v"]), metadata=header)
    assert "not experts of the same" in refusal(student, transformer_2_path=comfy.transformer(comfyui.LOW))


def test_a_shared_students_file_is_generated_from_at_its_own_steps(comfy, tmp_path):
    header = {"fvflow": '{"student": {"timesteps": [1000, 500], "flow_shift": 5}}'}
    student = comfy.write("unet/cat.safetensors", comfyui.random_weights(comfyui.SHAPES["t2v"]), metadata=header)
    settings = GenerationSettings.parse({"model_path": student, "prompt": "a cat", "output_dir": tmp_path / "videos"})
    (request,) = plan_generation(settings).requests
    assert request.case.steps == 2


def test_two_files_of_unusual_names_are_not_guessed_between(comfy):
    shutil.copy(comfy.vae, comfy.vae.with_name("one.safetensors"))
    comfy.vae.rename(comfy.vae.with_name("other.safetensors"))
    assert re.search("one.safetensors and .*other.safetensors.*--vae-path", refusal(comfy.transformer("a.safetensors")))


def test_qwen_images_vae_is_not_taken_for_wans(comfy):
    comfy.vae.rename(comfy.vae.with_name("qwen_image_vae.safetensors"))
    assert "Found no vae" in refusal(comfy.transformer("wan.safetensors"))


@pytest.mark.parametrize("damaged", ["high", "low", "vae", "text_encoder"])
def test_a_file_that_is_cut_short_is_named(comfy, damaged):
    path = getattr(comfy.with_two_experts(), damaged)
    cut_short(path)
    assert f"{path} (it is cut short" in refusal(comfy.high)


def test_a_text_encoder_in_4_bits_counts_as_missing(comfy, caplog):
    packed = comfyui.umt5_weights() | {"encoder.block.0.layer.0.SelfAttention.q.weight": torch.ones(32, 16).byte()}
    save_file(packed, comfy.text_encoder)
    assert "Found no text_encoder" in refusal(comfy.transformer("wan.safetensors"))
    assert "is stored as U8" in caplog.text


def test_another_models_damaged_file_is_passed_over(comfy):
    (comfy.models / "vae/flux_ae.safetensors").write_text("<html>")
    assert opened(comfy.transformer("wan.safetensors")).single_files["vae"] == (comfy.vae,)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"vace_blocks.0.before_proj.weight": torch.ones(2, 2)}, "of another model, such as vace_blocks"),
        ({"blocks.1.ffn.2.weight": None}, "lacks 1 tensors, such as blocks.1.ffn.2.weight"),
        ({"blocks.1.ffn.2.weight_scale": torch.ones(128, 2)}, "scales for blocks"),
        ({"patch_embedding.weight": torch.ones(128, 48, 1, 2, 2)}, "takes 48 channels"),
        ({"patch_embedding.weight": torch.ones(128)}, "lack the shapes of a Wan transformer"),
    ],
)
def test_a_transformer_that_would_compute_something_else_is_refused(comfy, changes, reason):
    weights = comfyui.random_weights(comfyui.SHAPES["t2v"]) | changes
    path = comfy.write("unet/wan.safetensors", {name: each for name, each in weights.items() if each is not None})
    assert re.match(f"Cannot use {path}: .*{reason}", refusal(path))


@pytest.mark.parametrize(
    ("name", "contents"),
    [("diffusion_model.blocks.0.ffn.0.lora_A.weight", "a LoRA"), ("double_blocks.0.qkv.weight", "an unknown model")],
)
def test_a_foreign_file_is_described(comfy, name, contents):
    path = comfy.write("unet/foreign.safetensors", {name: torch.ones(2, 2)})
    assert f"{path} holds {contents}" in refusal(path)


def test_a_file_under_the_wrong_flag_is_described(comfy):
    message = refusal("tiny", vae_path=comfy.text_encoder)
    assert message == f"{comfy.text_encoder} holds a UMT5 text encoder. --vae-path takes a Wan VAE."


def test_an_encoder_of_another_width_is_refused(comfy):
    path = comfy.write("umt5_base.safetensors", comfyui.umt5_weights() | {"shared.weight": torch.ones(128, 16)})
    assert "its width is 16, and the transformer needs 32" in refusal("tiny", text_encoder_path=path)


def test_a_pickled_file_is_refused(tmp_path):
    torch.save({}, tmp_path / "Wan2.1_VAE.pth")
    assert "Wan2.1_VAE.pth is pickled" in refusal("tiny", vae_path=tmp_path / "Wan2.1_VAE.pth")


def test_opening_single_files_imports_no_torch(comfy):
    comfy.with_two_experts()
    high = comfy.transformer("wan2.2_t2v_high_noise_14B_Q8_0.gguf", "Q8_0")
    script = (
        "import sys; from fastvideo_core.files.cache import Cache; from fastvideo_core.models.families import *; "
        "open_model(sys.argv[1], Cache()).weights_key(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, high], check=True)


def test_a_damaged_vocabulary_is_named(comfy):
    comfy.write(f"text_encoders/{comfyui.TEXT_ENCODER}", comfyui.umt5_weights(), sentencepiece_model=b"damaged")
    with pytest.raises(RequestError, match=f"{comfyui.TEXT_ENCODER}: its vocabulary is damaged"):
        opened(comfy.transformer("wan.safetensors")).check_complete()


@pytest.mark.parametrize(("name", "warns"), [("my_finetune", True), ("wan2.1_t2v_14B_fp16", False)])
def test_a_14b_file_that_could_be_an_expert_is_taken_for_wan_2_1_with_a_warning(comfy, caplog, name, warns):
    shapes = {key: [5120 if size == 128 else size for size in shape] for key, shape in comfyui.SHAPES["t2v"].items()}
    weights = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    opened(comfyui.write_header_only(comfy.models / f"unet/{name}.safetensors", weights))
    assert ("is taken for Wan2.1" in caplog.text) == warns


def test_an_ltx_2_transformer_with_further_modules_is_refused(comfy):
    weights = dict.fromkeys(["audio_patchify_proj.weight", "keyframes_embedding"], (2, 2))
    path = comfy.write("checkpoints/ltx.safetensors", comfyui.random_weights(weights))
    assert "of another model, such as keyframes_embedding" in refusal(path)
