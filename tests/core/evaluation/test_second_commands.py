"""Tests of `generate` and `validate` on another base model, and in a folder that they have used before."""

import os
import shutil
import time
from pathlib import Path

import pytest

from fastvideo_core import generate_from_prompts, generate_videos
from fastvideo_core.errors import RequestError
from tests.support import reference
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.training import trained

QUICK = {"num_inference_steps": 1, "guidance_scale": 1, "height": 32, "width": 32, "num_frames": 1}


def generate(folder, **options):
    return generate_from_prompts({"model_path": "tiny", "prompt": "a", "output_dir": folder} | QUICK | options)


@pytest.fixture(scope="module")
def low_noise_lora(tmp_path_factory, two_experts):
    """Its expert has the weights of the tiny model."""
    root = tmp_path_factory.mktemp("low")
    build(sidecar_folder(root / "clips", 1), root / "data")
    options = {"lora_rank": 2, "max_train_steps": 1, "export_adapter_only": True, "variants": "stock"}
    trained(root / "data", root / "run", model_path=two_experts, expert="low", **options)
    return root / "run/export"


def test_lora_on_its_own_weights_gives_no_warning_in_whichever_model_they_are(low_noise_lora, tmp_path):
    assert generate(tmp_path, lora=low_noise_lora).warnings == []


def test_lora_on_our_own_fine_tune_of_its_base_gives_no_warning(low_noise_lora, tmp_path):
    trained(low_noise_lora.parents[1] / "data", tmp_path / "run", max_train_steps=1, variants="stock")
    assert generate(tmp_path / "out", model_path=tmp_path / "run", lora=low_noise_lora).warnings == []


def test_summary_warns_of_another_base_even_if_the_video_is_reused(low_noise_lora, tmp_path):
    other = reference.altered(reference.T2V, tmp_path / "other", "transformer")
    for _ in range(2):
        (warning,) = generate(tmp_path / "out", model_path=other, lora=low_noise_lora).as_dict()["warnings"]
        assert "was trained on 'model', and is applied to other weights" in warning


def test_summary_warns_of_a_lora_that_is_forced_onto_the_other_expert(low_noise_lora, two_experts, tmp_path):
    assert generate(tmp_path, model_path=two_experts, lora=f"{low_noise_lora}:high").warnings


def test_model_with_exchanged_experts_is_refused(low_noise_lora, two_experts, tmp_path):
    model = shutil.copytree(two_experts, tmp_path / "model")
    for old, new in (("transformer", "spare"), ("transformer_2", "transformer"), ("spare", "transformer_2")):
        (model / old).rename(model / new)
    with pytest.raises(RequestError, match="Exchange the files"):
        generate(tmp_path / "out", model_path=model, lora=low_noise_lora)


def stored_files(folder):
    return set((folder / ".fvflow-videos").iterdir())


def let_days_pass(folder, days):
    for path in stored_files(folder):
        os.utime(path, (time.time(), time.time() - days * 24 * 3600))


@pytest.mark.parametrize(("days", "is_kept"), [(6, True), (8, False)])
def test_latents_of_a_deleted_video_are_kept_for_a_week(tmp_path, days, is_kept):
    Path(generate(tmp_path).videos[0].video).unlink()
    earlier = stored_files(tmp_path)
    let_days_pass(tmp_path, days)
    generate(tmp_path, prompt="b")
    assert stored_files(tmp_path) & earlier == (earlier if is_kept else set())


def test_latents_of_a_video_in_the_folder_are_never_pruned(tmp_path):
    generate(tmp_path)
    earlier = stored_files(tmp_path)
    let_days_pass(tmp_path, 100)
    generate(tmp_path, prompt="b")
    assert earlier < stored_files(tmp_path)


def test_validation_prunes_only_the_videos_that_it_no_longer_has(tmp_path):
    def validate(*captions):
        (tmp_path / "prompts.txt").write_text("\n".join(captions))
        settings = {"model_path": "tiny", "validation_dataset_file": tmp_path / "prompts.txt"}
        generate_videos(settings | QUICK | {"output_dir": tmp_path / "out"})
        return stored_files(tmp_path / "out")

    of_first_prompt = validate("a")
    validate("a", "b")
    let_days_pass(tmp_path / "out", 8)
    assert validate("a") == of_first_prompt
