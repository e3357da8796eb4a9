"""Tests of the manual's snippet that converts a student's export to a single file for ComfyUI."""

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


def test_converted_file_uses_the_original_wan_weight_names(tmp_path, monkeypatch):
    weights = load_file(convert(tmp_path, None, monkeypatch))
    assert "head.modulation" in weights  # ComfyUI detects Wan models by this key
    expected = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer").state_dict()
    torch.testing.assert_close(convert_wan_transformer_to_diffusers(weights), dict(expected), check_dtype=False)


def test_converted_causal_student_is_marked_causal_in_the_header(tmp_path, monkeypatch):
    with safe_open(convert(tmp_path, 3, monkeypatch), "pt") as file:
        assert json.loads(file.metadata()["config"]) == {"transformer": {"causal_ar": True}}
