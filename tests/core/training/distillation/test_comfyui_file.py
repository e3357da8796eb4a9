"""The manual's way from an export to the single file that ComfyUI loads."""

import json
import shutil

import torch
from diffusers import WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors import safe_open
from safetensors.torch import load_file

from tests.support import reference
from tests.support.manual import code_below


def convert(folder, block_frames, monkeypatch):
    export = folder / "runs/tiny-dmd/train/export"
    shutil.copytree(reference.T2V / "transformer", export / "transformer")
    (export / "fvflow.json").write_text(json.dumps({"student": {"block_frames": block_frames}}))
    monkeypatch.chdir(folder)
    exec(code_below("docs/reference/distillation.md", "A student in ComfyUI"), {})
    return folder / "student.safetensors"


def test_the_file_has_wans_own_names(tmp_path, monkeypatch):
    weights = load_file(convert(tmp_path, None, monkeypatch))
    assert "head.modulation" in weights  # by which ComfyUI tells a Wan
    expected = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer").state_dict()
    torch.testing.assert_close(convert_wan_transformer_to_diffusers(weights), dict(expected), check_dtype=False)


def test_a_causal_students_file_says_so_in_its_header(tmp_path, monkeypatch):
    with safe_open(convert(tmp_path, 3, monkeypatch), "pt") as file:
        assert json.loads(file.metadata()["config"]) == {"transformer": {"causal_ar": True}}
