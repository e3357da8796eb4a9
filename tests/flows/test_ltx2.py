"""Tests a whole `fvflow run` with a small LTX-2 model."""

import json
import os

import diffusers
import pytest

from tests.support.ltx2 import write_ltx2
from tests.support.processes import fvflow


@pytest.mark.skipif("FVFLOW_TEST_CLIPS" not in os.environ, reason="FVFLOW_TEST_CLIPS is not set")
def test_pipeline_trains_an_ltx2_lora_on_real_clips_that_diffusers_loads(tmp_path, services):
    config = {
        "model_path": str(write_ltx2(tmp_path / "model")),
        "output_dir": "out",
        "preprocess": {"input": os.environ["FVFLOW_TEST_CLIPS"], "max_height": 64, "max_width": 96, "num_frames": 9},
        "train": {"lora_rank": 4, "max_train_steps": 4, "export_adapter_only": True, "wandb_mode": "disabled"},
        "validation": {"num_inference_steps": 2, "max_samples": 1, "compare_with_base": False},
    }
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    summary = fvflow("run", "c.yaml", "--json", cwd=tmp_path, env=services).json
    assert summary["preprocess"]["rows"] == 3
    assert summary["train"]["steps"] == 4
    assert summary["passed"] is True
    assert [(each["size"], len(each["ssim_by_frame"])) for each in summary["videos"]] == [("96x64x9", 9)]
    pipeline = diffusers.LTX2Pipeline.from_pretrained(tmp_path / "model")
    pipeline.load_lora_weights(summary["train"]["export"], weight_name="pytorch_lora_weights.safetensors")
    assert pipeline.transformer.transformer_blocks[1].attn2.to_v.lora_B["default_0"].weight.abs().max() > 0
