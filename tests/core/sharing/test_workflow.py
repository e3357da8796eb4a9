"""The settings in the ComfyUI workflow. tests/peers/test_comfyui.py runs the workflow in ComfyUI."""

import shutil

import pytest

from fastvideo_core import compare_snapshots, train_model
from fastvideo_core.sampling.record import ExtraLora
from fastvideo_core.sharing.workflow import extra_lora_file
from tests.support.comfyui import ComfyUi, umt5_weights
from tests.support.datasets import build
from tests.support.loras import random_lora, write_lora
from tests.support.ltx2 import write_ltx2
from tests.support.media import write_sample
from tests.support.sharing import Exported
from tests.support.training import settings_for, trained

HIGH = "wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors"
LOW = "wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors"


def test_workflow_has_the_shift_and_guidance_of_the_samples(run):
    assert Exported(run).chains() == [["wan-base.safetensors", "cat_step2.safetensors", 2.5, 2]]


def test_workflow_has_the_first_samples_prompt_seed_and_size(run):
    exported = Exported(run)
    assert exported.widgets("CLIPTextEncode")[0] == ["ohwx a red disc"]
    assert exported.widgets("RandomNoise")[0][0] == 7
    assert exported.widgets("EmptyHunyuanLatentVideo") == [[32, 32, 9, 1]]


def test_pair_without_samples_has_the_settings_that_wans_authors_publish(pair_run):
    for expert in ("high", "low"):
        shutil.rmtree(pair_run / expert / "validation")
    exported = Exported(pair_run)
    assert exported.chains() == [
        [HIGH, "dog_step2_high_noise.safetensors", 12, 4],
        [LOW, "dog_step2_low_noise.safetensors", 12, 3],
    ]
    assert exported.widgets("BasicScheduler") == [["simple", 40, 1]]
    assert exported.widgets("SplitSigmas") == [[26]]  # at shift 12, 15/40 becomes 0.878 and 14/40 becomes 0.866


def test_experts_switch_where_the_samples_did(pair_run):
    assert Exported(pair_run).widgets("SplitSigmas") == [[2]]  # four steps at shift 5 are 1, 0.94, 0.83 and 0.63


def test_lora_of_one_expert_leaves_the_other_as_it_is(pair_run):
    high, low = Exported(pair_run / "high").chains()
    assert high[:2] == [HIGH, "dog_step2_high_noise.safetensors"]
    assert low[:2] == [LOW, 5]


def test_each_expert_gets_the_extra_loras_that_its_samples_had(pair_run, tmp_path):
    file = write_lora(tmp_path / "speed-of-marguerite", random_lora(), 4.0, "comfyui")
    files = [shutil.copy(file, file.with_name(f"fast_{expert}_noise.safetensors")) for expert in ("high", "low")]
    loras = [f"{files[0]}:0.5", f"{files[1]}:0.75"]
    compare_snapshots({"run": pair_run, "prompt": "ohwx", "lora": loras, "guidance_scale": 1, "flow_shift": 5})
    exported = Exported(pair_run)
    assert exported.chains() == [
        [HIGH, "dog_step2_high_noise.safetensors", "fast_high_noise.safetensors", 5, 1],
        [LOW, "dog_step2_low_noise.safetensors", "fast_low_noise.safetensors", 5, 1],
    ]
    assert [strength for _, strength in exported.widgets("LoraLoaderModelOnly")] == [1, 0.5, 1, 0.75]
    assert "fast_low_noise.safetensors at low noise, strength 0.75" in exported.card.text
    assert not any(b"marguerite" in content for content in exported.contents().values())


def test_extra_lora_of_the_trainings_samples_is_loaded(home, tmp_path):
    file = write_lora(tmp_path / "speed", random_lora(), 4.0, "comfyui")
    options = {"validation_prompts": ["rings"], "validation_lora": [f"{file}:0.5"], "validation_sampling_steps": 1}
    trained(home / "holiday-rows", tmp_path / "run", lora_rank=2, max_train_steps=1, **options)
    assert Exported(tmp_path / "run").widgets("LoraLoaderModelOnly")[1] == ["lora.safetensors", 0.5]


@pytest.mark.parametrize(
    ("name", "url"),
    [
        (
            "owner/speed@1234/4 steps/fast.safetensors",
            "https://huggingface.co/owner/speed/resolve/1234/4%20steps/fast.safetensors",
        ),
        ("/owner/speed@1234/fast.safetensors", None),
        ("s3://bucket/fast.safetensors", None),
        ("https://nas.local/fast.safetensors", None),
    ],
)
def test_only_an_extra_lora_on_the_hub_gets_an_address(name, url):
    assert extra_lora_file(ExtraLora(name=name, strength=1, expert=None)) == ("fast.safetensors", "loras", url)


def test_settings_of_videos_that_may_not_be_shared_still_apply(pair_run):
    exported = Exported(pair_run, step="high=1,low=2")
    assert exported.summary.samples == []
    assert exported.widgets("BasicScheduler") == [["simple", 4, 1]]


def test_given_noise_levels_replace_the_shift(pair_run):
    compare_snapshots({"run": pair_run, "prompt": "ohwx", "sigmas": "1,0.5,0.00001", "steps": 2})
    exported = Exported(pair_run)
    assert exported.widgets("ManualSigmas") == [["1.000000, 0.500000, 0.000010, 0"]]
    assert exported.widgets("ModelSamplingSD3") == []
    assert exported.widgets("SplitSigmas") == [[1]]


def test_brackets_in_a_prompt_are_not_read_as_comfyuis_syntax(run):
    compare_snapshots({"run": run, "prompt": "ohwx (red:2) {a|b}", "num_inference_steps": 1})
    assert Exported(run).widgets("CLIPTextEncode")[0] == [r"ohwx \(red:2\) \{a|b\}"]


def test_student_takes_its_own_steps_with_fresh_noise_and_no_guidance(home, tmp_path):
    trained(home / "holiday-rows", tmp_path / "run", objective="dmd", student_every=1, max_train_steps=1)
    exported = Exported(tmp_path / "run")
    assert exported.chains() == [["run_step1.safetensors", 5, 1]]
    assert exported.widgets("BasicScheduler") == [["simple", 4, 1]]
    assert exported.widgets("KSamplerSelect") == [["lcm"]]


def test_base_that_may_not_be_the_published_model_is_pointed_out(pair_run):
    assert "file of Wan2.2-T2V-A14B, and the run was trained from 'two-experts'" in Exported(pair_run).warnings


@pytest.fixture(scope="module")
def from_single_files(home, tmp_path_factory):
    """The export of a pair that was trained from renamed files in ComfyUI's folder, of which one is a GGUF."""
    root = tmp_path_factory.mktemp("marguerite")
    comfy = ComfyUi(root / "ComfyUI").with_encoders()
    comfy.vae.rename(comfy.vae.with_name("my_wan_vae.safetensors"))
    high = comfy.transformer("wan/mine_high_noise.safetensors", "fp8_scaled")
    low = comfy.transformer("wan/mine_low_noise.gguf", "Q8_0", seed=1)
    model = {"model_path": high, "transformer_2_path": low}
    build(home / "holiday-footage", root / "data", **model)
    train_model(settings_for(root / "data", root / "run", **model, lora_rank=2, max_train_steps=1))
    return Exported(root / "run")


def test_workflow_loads_the_single_files_that_the_run_was_trained_from(from_single_files):
    assert from_single_files.widgets("UNETLoader") == [["mine_high_noise.safetensors", "default"]]
    assert from_single_files.widgets("UnetLoaderGGUF") == [["mine_low_noise.gguf"]]
    assert from_single_files.widgets("VAELoader") == [["my_wan_vae.safetensors"]]


def test_workflow_does_not_name_a_text_encoder_that_comfyui_cannot_load(tmp_path):
    without_vocabulary = ComfyUi(tmp_path).write("umt5-xxl-enc-bf16.safetensors", umt5_weights())
    model = {"text_encoder_path": without_vocabulary}
    write_sample(tmp_path / "clips", "clip.mp4", "a red disc")
    build(tmp_path / "clips", tmp_path / "data", **model)
    train_model(settings_for(tmp_path / "data", tmp_path / "run", **model, lora_rank=2, max_train_steps=1))
    (loader,) = Exported(tmp_path / "run").widgets("CLIPLoader")
    assert loader[0] == "umt5_xxl_fp8_e4m3fn_scaled.safetensors"


def test_single_files_are_named_without_their_folders(from_single_files):
    assert not any(b"marguerite" in content for content in from_single_files.contents().values())


def test_ltx_2s_workflow_has_the_schedule_of_comfyuis_template(tmp_path):
    model = write_ltx2(tmp_path / "model")
    write_sample(tmp_path / "clips", "clip.mp4", "a red disc", count=9, height=64, width=64)
    build(tmp_path / "clips", tmp_path / "data", model_path=model, max_height=64, max_width=64, train_fps=16)
    options = {"lora_rank": 2, "max_train_steps": 1, "export_adapter_only": True}
    trained(tmp_path / "data", tmp_path / "run", model_path=str(model), **options)
    exported = Exported(tmp_path / "run")
    assert exported.chains() == [["ltx-2-19b-dev-fp8.safetensors", "run_step1.safetensors", 3]]
    assert exported.widgets("LTXVScheduler") == [[40, 2.05, 0.95, True, 0.1]]
