"""Runs the README's commands, and other first jobs of a new user."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.datasets import build
from tests.support.loras import random_lora, write_lora
from tests.support.manual import WAN, shell_blocks
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, Run, as_flags, fvflow
from tests.support.published import write_published
from tests.support.training import column, metrics


def test_pipeline_ends_with_a_comparison_and_its_output_generates_several_prompts(tmp_path, services):
    sampling = {"num_inference_steps": 1, "guidance_scale": 1}
    config = {
        "model_path": "tiny",
        "output_dir": "out",
        "preprocess": {
            "input": str(sidecar_folder(tmp_path / "in", 2)),
            "max_height": 32,
            "max_width": 32,
            "num_frames": 1,
        },
        "train": {"lora_rank": 2, "max_train_epochs": 2, "snapshot_epochs": 1, "held_out_samples": 1},
        "validation": sampling | {"compare_with_base": False},
        "compare": True,
    }
    config["train"] |= {"export_adapter_only": True, "wandb_mode": "disabled"}
    extra = write_lora(tmp_path / "extra", random_lora(), alpha=4, format="comfyui")
    config["train"] |= {"validation_prompts": ["a", {"prompt": "b", "seed": 7}], "validation_lora": "extra"}
    config["train"] |= {"validation_sampling_steps": 1, "validation_guidance_scale": 1}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    comparison = fvflow("run", "c.yaml", "--json", cwd=tmp_path, env=services).json["compare"]
    assert [cell["step"] for cell in comparison["cells"]] == [0, 0, 1, 1, 2, 2]
    assert comparison["sampling"] == f"--lora {extra}:1 --num-inference-steps 1 --guidance-scale 1"
    assert "without downloads" in comparison["not_measured"]["likeness"]
    assert comparison["report"] == str(tmp_path / "out/comparison/report.html")

    # Generate two prompts from the pipeline's output folder.
    flags = [
        "--model-path",
        "out",
        "--output-dir",
        "v",
        "--prompt",
        "a",
        "--prompt",
        "b",
        *as_flags(sampling),
        "--json",
    ]
    videos = fvflow("generate", *flags, cwd=tmp_path, env=services).json["videos"]
    assert [(each["prompt"], Path(each["video"]).exists()) for each in videos] == [("a", True), ("b", True)]


@pytest.mark.slow
def test_drafts_of_several_prompts_are_measured_and_made_on_actors(tmp_path, services):
    flags = {"model_path": "tiny", "output_dir": tmp_path / "out", "cache_dir": tmp_path / "cache", "guidance_scale": 1}
    flags |= {"height": 16, "width": 16, "num_frames": 5}
    prompts = ["--prompt", "a red disc", "--prompt", "a blue disc", "--prompt", "a cyan disc"]
    summary = fvflow("generate", "--draft", *prompts, *as_flags(flags), "--json", env=services).json
    assert [measurement["videos"] for measurement in summary["drafts"]] == [2]
    assert {str(path) for path in (tmp_path / "out").glob("*-draft-*.mp4")} == {
        each["video"] for each in summary["videos"]
    }


@pytest.mark.slow
def test_train_trains_both_wan22_experts_and_the_compare_deployment_scores_them(tmp_path, services, served):
    model = write_published(tmp_path / "model", "2.2-t2v")
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data", model_path=model)
    flags = {"model_path": model, "data_path": tmp_path / "data", "output_dir": tmp_path / "run", "lora_rank": 2}
    summary = fvflow("train", *as_flags(flags), "--max-train-steps", 2, "--json", env=services).json
    assert list(summary["experts"]) == ["high", "low"]
    assert len(list(Path(summary["export"]).glob("*.safetensors"))) == 4
    settings = {"run": str(tmp_path / "run"), "num_inference_steps": 2, "ray_address": services["RAY_ADDRESS"]}
    assert served.ended(served.start("compare", settings))["type"] == "COMPLETED"
    assert json.loads((tmp_path / "run/comparison/comparison.json").read_text())["best_step"] == 2


@pytest.mark.slow
def test_readme_commands_produce_a_validated_model_despite_a_sigterm(tmp_path, real_clips):
    """Uses the tiny model, smaller videos and fewer steps. test_demo.py covers `make demo`."""
    _, readme = shell_blocks("README.md", {WAN: "tiny"})
    commands = {line.split()[0]: shlex.split(line, comments=True) for line in re.findall(r"(?m)^fvflow (.*)", readme)}
    assert list(commands) == ["doctor", "plan", "preprocess", "train", "validate", "report"]
    (tmp_path / "clips").symlink_to(real_clips)
    run_options = {"cwd": tmp_path, "env": EMBEDDED}
    small = ["--max-height", 96, "--max-width", 160, "--num-frames", 17]

    # Check the machine and build the dataset.
    assert fvflow(*commands["doctor"], "--variants", "stock", "--json", **run_options).json["passed"]
    assert fvflow(*commands["plan"], *small, "--json", **run_options).json["kept"] == 3
    fvflow(*commands["preprocess"], *small, **run_options)

    # Interrupt training, and resume it with the same command.
    run = Run(*(train := [*commands["train"], "--max-train-steps", 200, "--json"]), **run_options)
    run_folder = tmp_path / "run"
    run.wait_for(
        lambda: (run_folder / "metrics.jsonl").exists() and (run_folder / "metrics.jsonl").read_text().count("\n") > 2
    )
    run.signal_everything()
    assert run.finish().status == 130
    run.assert_nothing_is_left()
    stopped_at = metrics(run_folder)[-1]["step"]
    assert fvflow(*train, **run_options).json["resumed_from"] == stopped_at < 200
    assert column(metrics(run_folder), "step") == list(range(1, 201))

    # Validate the model and write the report.
    validated = fvflow(*commands["validate"], "--num-inference-steps", 4, "--json", **run_options).json
    assert validated["passed"] is True
    assert len(validated["videos"]) == 3
    assert 0 < validated["ssim_mean"] < 1
    fvflow(*commands["report"], **run_options)
    assert (tmp_path / "run/report.html").stat().st_size
