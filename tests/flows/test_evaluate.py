"""Tests of `fvflow evaluate` as a command on Ray, and as a stage of a config."""

import json
import shlex
import sys

import pytest

from flows.settings import PipelineSettings
from tests.support import vision
from tests.support.manual import shell_blocks
from tests.support.media import sidecar_folder
from tests.support.processes import ONLINE, fvflow


def pipeline(tmp_path, **sections):
    config = {"model_path": "tiny", "output_dir": tmp_path, "preprocess": {"input": "/clips", "caption_column": "text"}}
    return PipelineSettings.parse(config | sections)


def test_manuals_example_measures_on_actors(tmp_path, services):
    for name in ("old-videos", "new-videos", "clips"):
        sidecar_folder(tmp_path / name, 3)
    (script,) = shell_blocks("docs/reference/evaluation.md")
    model = vision.picture_model(tmp_path / "dino")
    result = fvflow(*shlex.split(script)[1:], "--picture-model", model, "--json", cwd=tmp_path, env=services).json
    assert result["metrics"]["copying"]["mean"] > 0.99
    assert result["differences"][0]["finding"].startswith("No metric differs between old-videos and new-videos")
    assert result["metrics"] == json.loads((tmp_path / "evaluation/evaluation.json").read_text())["metrics"]


def test_stage_evaluates_the_export_against_the_base_model_and_the_datasets_clips(tmp_path):
    stage = pipeline(tmp_path, evaluate=True).stages_in_order["evaluate"]
    assert stage.model_path == "tiny"
    assert stage.videos == (f"{tmp_path}/train/export",)
    assert stage.reference == ("/clips",)
    assert stage.caption_column == "text"


def test_stage_with_references_of_its_own_does_not_read_them_as_the_dataset(tmp_path):
    assert pipeline(tmp_path, evaluate={"reference": "/photos"}).evaluate.caption_column is None


def test_config_has_no_evaluation_unless_it_asks(tmp_path):
    assert "evaluate" not in pipeline(tmp_path).stages_in_order


@pytest.mark.slow
def test_real_text_model_prefers_each_real_clips_own_caption(tmp_path, real_clips):
    clips = sorted(real_clips.rglob("*.mp4"))
    captions = [f"a press crushes {things}" for things in ("colourful clay", "colourful candies", "Oreo cookies")]
    for name, ordered in {"right": captions, "swapped": captions[1:] + captions[:1]}.items():
        rows = [{"path": str(clip), "caption": caption} for clip, caption in zip(clips, ordered, strict=True)]
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    settings = {"videos": ["right.json", "swapped.json"], "output_dir": "out", "picture_model": None}
    settings["text_model"] = "google/siglip-base-patch16-224"
    script = f"from fastvideo_core import evaluate_videos; evaluate_videos({settings})"
    fvflow(program=(sys.executable, "-c", script), env=ONLINE, cwd=tmp_path)
    right, swapped = json.loads((tmp_path / "out/evaluation.json").read_text())["sets"]
    assert right["metrics"]["text_alignment"]["mean"] > swapped["metrics"]["text_alignment"]["mean"] + 0.02


@pytest.mark.slow
def test_run_ends_by_evaluating_its_export_against_the_base_model(tmp_path, services):
    sampling = {"num_inference_steps": 1, "guidance_scale": 1}
    size = {"max_height": 32, "max_width": 32, "num_frames": 9}
    config = {
        "model_path": "tiny",
        "output_dir": "out",
        "preprocess": {"input": str(sidecar_folder(tmp_path / "in", 3))} | size,
        "train": {"lora_rank": 2, "max_train_steps": 2, "wandb_mode": "disabled"},
        "validation": sampling | {"max_samples": 1},
        "evaluate": sampling,
    }
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    result = fvflow("run", "c.yaml", "--json", cwd=tmp_path, env=services).json["evaluate"]
    assert [each["name"] for each in result["sets"]] == ["tiny", "train/export"]
    assert result["differences"][0]["paired_prompts"] == 3


@pytest.mark.slow
def test_deployment_writes_the_page(tmp_path, services, served):
    settings = {"videos": [str(sidecar_folder(tmp_path / "in", 3))], "output_dir": str(tmp_path / "out")}
    run = served.start("evaluate", settings | {"ray_address": services["RAY_ADDRESS"]})
    assert served.ended(run)["type"] == "COMPLETED"
    assert "flicker" in (tmp_path / "out/report.html").read_text()
