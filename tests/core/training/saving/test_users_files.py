"""Tests that training preserves user files in the run folder, and detects a base model that changed in place."""

import shutil

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.training.run_folder import RunFolder
from tests.support import reference
from tests.support.training import trained


def test_restart_keeps_all_user_files(data, finished):
    shutil.copytree(finished / "export", finished / "export-1000")
    names = [
        "export/README.md",
        "export/transformer/quantised.safetensors",
        "export-7/pytorch_lora_weights.safetensors",
        "checkpoints/checkpoint-3/notes.txt",
        "checkpoints/checkpoint-9/optimizer.pt",
        "validation/step_2_verdict.txt",
    ]
    for name in names:
        (finished / name).parent.mkdir(exist_ok=True)
        (finished / name).write_text("mine")
    trained(data / "one", finished, max_train_steps=1, on_change="restart")
    assert [name for name in names if not (finished / name).exists()] == []
    assert (finished / "export-1000/model_index.json").exists()
    assert [path.name for path in (finished / "checkpoints/checkpoint-3").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["train_settings.json", "beginning.json", "wandb_id.txt"])
def test_user_file_with_a_reserved_name_is_not_replaced(data, tmp_path, name):
    (tmp_path / name).write_text('{"learning_rate": 0.1}')
    with pytest.raises(RequestError, match=f"{name} was not written by fvflow"):
        trained(data / "t2v", tmp_path, on_change="restart")


def test_log_moves_to_a_subfolder_if_train_log_already_exists(tmp_path):
    (tmp_path / "train.log").touch()
    assert RunFolder(str(tmp_path)).log_name() == "_fvflow/train.log"


@pytest.mark.slow
def test_base_model_changed_in_place_blocks_resuming_a_lora(data, tmp_path):
    base = shutil.copytree(reference.T2V, tmp_path / "base")
    trained(data / "t2v", tmp_path / "run", model_path=base, lora_rank=1, max_train_steps=1)
    other = reference.altered(reference.T2V, tmp_path / "other", "transformer")
    shutil.copytree(other / "transformer", base / "transformer", dirs_exist_ok=True)
    with pytest.raises(RequestError, match="base model's weights have changed"):
        trained(data / "t2v", tmp_path / "run", model_path=base, lora_rank=1, max_train_steps=2)
