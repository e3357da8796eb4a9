"""Training from a ComfyUI folder, and finding its files again afterwards."""

import shutil

import diffusers
import numpy as np
import pytest
import torch

from fastvideo_core import generate_from_prompts, train_model
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.origins import open_trained
from tests.support import comfyui
from tests.support.datasets import NOTHING, build
from tests.support.loras import generated_frames
from tests.support.media import sidecar_folder
from tests.support.sharing import Exported
from tests.support.training import column, metrics, settings_for, trained


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with ComfyUI/, clips/, data/, and run/, which has a LoRA for each expert."""
    root = tmp_path_factory.mktemp("project")
    comfy = comfyui.ComfyUi(root / "ComfyUI").with_two_experts()
    build(sidecar_folder(root / "clips", 2), root / "data", model_path=comfy.high)
    train_model(settings_for(root / "data", root / "run", model_path=comfy.high, lora_rank=2, max_train_steps=2))
    return root, comfy


@pytest.fixture
def moved(project, tmp_path, monkeypatch):
    """The project as another machine has it: in another place, and with an empty cache."""
    root, _ = project
    monkeypatch.setenv("FVFLOW_CACHE_DIR", str(tmp_path / "cache"))
    root.rename(tmp_path / "moved")
    yield tmp_path / "moved"
    (tmp_path / "moved").rename(root)


def test_training_gives_the_losses_of_the_same_weights_in_diffusers_format(project, tmp_path):
    root, comfy = project
    twin = comfy.write_twin(tmp_path / "twin", comfy.high, comfy.low)
    encoders = {"vae_path": comfy.vae, "text_encoder_path": comfy.text_encoder}
    shutil.rmtree(twin / "tokenizer")
    shutil.copytree(open_model(str(comfy.high), Cache()).fetch(["tokenizer"]) / "tokenizer", twin / "tokenizer")
    lines = trained(
        root / "data", tmp_path / "run", model_path=twin, **encoders, expert="low", lora_rank=2, max_train_steps=2
    )
    assert column(lines, "train_loss") == pytest.approx(column(metrics(root / "run/low"), "train_loss"))


def test_a_loras_export_holds_no_base_weights(project, tmp_path):
    root, comfy = project
    trained(root / "data", tmp_path / "run", model_path=comfy.high, expert="high", lora_rank=2, max_train_steps=1)
    assert not (tmp_path / "run/export/transformer").exists()


@pytest.mark.parametrize("objective", ["dmd", pytest.param("self_forcing", marks=pytest.mark.slow)])
def test_a_students_shared_file_is_sampled_as_its_run_is(project, tmp_path, objective):
    root, comfy = project
    base = {"model_path": comfy.high, "transformer_2_path": "none"}
    options = {"objective": objective, "student_every": 1, "student_timesteps": "1000,600", "max_train_steps": 1}
    trained(root / "data", tmp_path / "run", **base, **options)
    (shared,) = Exported(tmp_path / "run").weights
    encoders = {"vae_path": comfy.vae, "text_encoder_path": comfy.text_encoder}
    sampling = {"num_inference_steps": None, "num_frames": 9}
    (of_file,) = generated_frames(tmp_path / "a", model_path=shared, **encoders, **sampling)
    (of_run,) = generated_frames(tmp_path / "b", model_path=tmp_path / "run", **sampling)
    assert np.abs(of_file.astype(int) - of_run).max() <= 1


def test_an_export_names_its_base_without_the_path(project):
    root, _ = project
    metadata = (root / "run/export/fvflow.json").read_text()
    assert comfyui.HIGH in metadata
    assert str(root) not in metadata


def test_a_moved_run_finds_its_base_and_generates(moved, tmp_path):
    size = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
    generate_from_prompts({"model_path": moved / "run", "prompt": "a disc", "output_dir": tmp_path / "out", **size})
    assert len(list((tmp_path / "out").glob("*.mp4"))) == 1


def test_a_moved_dataset_is_not_encoded_again(moved):
    high = moved / "ComfyUI/models/diffusion_models" / comfyui.HIGH
    assert build(moved / "clips", moved / "data", model_path=high)["encoded"] == NOTHING


@pytest.fixture
def renamed(project):
    """The high-noise expert's path, while both experts have other names."""
    _, comfy = project
    names = {comfy.high: comfy.high.with_name("mine_HIGH.safetensors")}
    names[comfy.low] = comfy.low.with_name("mine_LOW.safetensors")
    for old, new in names.items():
        old.rename(new)
    yield names[comfy.high]
    for old, new in names.items():
        new.rename(old)


def test_a_flag_says_where_a_runs_renamed_base_is(project, renamed):
    root, _ = project
    model = open_trained(f"{root}/run + transformer={renamed}", Cache())
    assert model.single_files["transformer_2"] == (renamed.with_name("mine_LOW.safetensors"),)


def test_a_run_goes_on_from_renamed_files(project, renamed, tmp_path):
    root, _ = project
    run = shutil.copytree(root / "run", tmp_path / "run")
    train_model(settings_for(root / "data", run, model_path=renamed, lora_rank=2, max_train_steps=3))
    assert metrics(run / "low")[:2] == metrics(root / "run/low")
    assert len(metrics(run / "low")) == 3


def test_a_flag_replaces_a_component_of_a_runs_base(project):
    root, _ = project
    model = open_trained(f"{root}/run + vae=tiny", Cache())
    assert model.identity("vae") == open_model("tiny", Cache()).identity("vae")
    assert len(model.loras) == 2


def test_a_flag_cannot_put_other_weights_under_a_runs_lora(project, tmp_path):
    root, _ = project
    other = comfyui.ComfyUi(tmp_path).transformer("other.safetensors", seed=9)
    with pytest.raises(RequestError, match="weights differ"):
        open_trained(f"{root}/run + transformer={other}", Cache())


def test_a_full_fine_tune_is_a_diffusers_model_that_keeps_its_encoders_identity(project, tmp_path):
    root, comfy = project
    trained(root / "data", tmp_path / "run", model_path=comfy.high, expert="high", max_train_steps=1)
    pipeline = diffusers.WanPipeline.from_pretrained(tmp_path / "run/export", dtype=torch.float32)
    rounding = {"rtol": 2**-8, "atol": 1e-6}  # of bf16
    torch.testing.assert_close(pipeline.text_encoder.state_dict(), comfy.umt5().state_dict(), **rounding)
    torch.testing.assert_close(
        pipeline.transformer_2.state_dict(), comfy.diffusers_transformer(comfy.low).state_dict(), **rounding
    )
    encoders = ("vae", "tokenizer", "text_encoder")
    exported = open_model(str(tmp_path / "run/export"), Cache())
    assert exported.identity(*encoders) == open_model(str(comfy.high), Cache()).identity(*encoders)


@pytest.mark.parametrize("base_precision", [None, "fp8"])
def test_a_lora_of_a_gguf_file_has_the_losses_of_its_dequantised_weights(project, tmp_path, base_precision):
    root, comfy = project
    files = comfyui.ComfyUi(tmp_path)
    quantised = files.transformer("wan.gguf", "Q8_0")
    plain = files.write("wan.safetensors", files.values[quantised], "fp32")
    options = {"vae_path": comfy.vae, "text_encoder_path": comfy.text_encoder, "lora_rank": 2, "max_train_steps": 2}
    expected = trained(root / "data", tmp_path / "plain", model_path=plain, **options)
    lines = trained(root / "data", tmp_path / "run", model_path=quantised, base_precision=base_precision, **options)
    tolerance = 0.02 if base_precision else 1e-5
    assert column(lines, "train_loss") == pytest.approx(column(expected, "train_loss"), rel=tolerance)
