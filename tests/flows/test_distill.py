"""Tests `fvflow distill`, from parsing its config to evaluating the student."""

import json
import re
import shutil
from pathlib import Path

import pytest

from benchmarks.published import write_configs
from fastvideo_core.errors import RequestError
from fastvideo_core.media.encoding import PreviewVideo
from flows.checks import forecast_distillation
from flows.distill_settings import DistillSettings
from tests.support import reference
from tests.support.deployments import HOSTILE, Server
from tests.support.manual import WAN, run_shell, shell_blocks
from tests.support.media import sidecar_folder
from tests.support.processes import EMBEDDED, fvflow
from tests.support.published import write_published
from tests.support.sharing import Exported

PROJECT = Path(__file__).parents[2]
CONFIG = {
    "model_path": "tiny",
    "output_dir": "out",
    "prompts": ["a red disc", HOSTILE],
    "preprocess": {"max_height": 32, "max_width": 32, "num_frames": 5},
    "rollouts": {"num_inference_steps": 2, "max_samples": 1},
    "ode_init": {"max_train_steps": 1},
    "train": {"objective": "self_forcing", "student_timesteps": "1000,500", "block_frames": 1, "lora_rank": 2},
    "judge": {"num_videos": 2, "num_inference_steps": 3, "max_prompts": 1},
}
CONFIG["train"] |= {"max_train_steps": 2, "student_every": 1, "guidance_scale": 2, "wandb_mode": "disabled"}


def test_student_settings_in_the_train_section_propagate_to_earlier_stages():
    train = CONFIG["train"] | {"num_height": 48, "teacher_path": "/large", "sp_size": 2, "learning_rate": 0.5}
    settings = DistillSettings.parse(CONFIG | {"output_dir": "/o", "train": train, "seed": 7})
    rollouts = settings.rollouts
    ode_init = settings.ode_init
    assert rollouts.student_timesteps == (1000, 500)
    assert rollouts.guidance_scale == 2
    assert rollouts.block_frames == 1
    assert rollouts.model_path == "/large"
    assert rollouts.max_height == 48
    assert rollouts.max_width == 32
    assert rollouts.seed == 7
    assert ode_init.data_path == "/o/rollouts"
    assert ode_init.lora_rank == 2
    assert ode_init.sp_size == 2
    assert ode_init.learning_rate is None
    assert settings.train.model_path == "tiny"
    assert settings.train.init_lora == ("/o/ode_init/export",)
    assert DistillSettings.parse(settings.model_dump(mode="json")) == settings  # as Prefect stores it, for a retry

    # Without LoRA, the student starts from the full export of ODE initialisation.
    without_lora = {name: value for name, value in CONFIG["train"].items() if name != "lora_rank"}
    assert (
        DistillSettings.parse(CONFIG | {"output_dir": "/o", "train": without_lora}).train.model_path
        == "/o/ode_init/export"
    )

    # With a starting model of the user's own, only the train stage trains.
    with_own_model = CONFIG | {"train": without_lora | {"model_path": "/mine"}, "rollouts": None, "ode_init": None}
    assert list(DistillSettings.parse(with_own_model).runs) == ["train"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"objective": "ode_init"}}, "distils no student"),
        ({"train": {"objective": "dmd"}}, "'rollouts' makes the start of a self_forcing student"),
        ({"train": {"objective": "self_forcing", "model_path": "/mine"}}, "would not use what ode_init makes"),
        ({"train": {"objective": "self_forcing", "lr": 1}}, "Did you mean 'learning_rate'"),
        ({"train": {"objective": "self_forcing", "student_timesteps": [1000, 500]}}, "no whole number of blocks of 3"),
        ({"train": {"objective": "self_forcing", "block_frames": 1}}, "misses the student's timesteps"),
        ({"preprocess": {"input": "other.txt"}}, "would not read the prompts"),
        ({"prompts": [], "preprocess": None}, "needs preprocess"),
        ({"judge": {"prompt_file": "gone.txt"}}, "does not exist"),
    ],
)
def test_invalid_distill_config_is_refused_before_any_stage(change, message):
    with pytest.raises(RequestError, match=message):
        forecast_distillation(DistillSettings.parse(CONFIG | change))


def test_distill_runs_every_stage_and_fails_an_untrained_student(tmp_path, services, prefect_url):
    (tmp_path / "c.yaml").write_text(json.dumps(CONFIG))
    summary = fvflow("distill", "c.yaml", "--json", cwd=tmp_path, env=services, status=1).json
    assert summary["preprocess"]["rows"] == 2
    assert summary["rollouts"]["rows"] == 1
    assert summary["train"]["steps"] == 2
    assert list(summary["judge"]["scores"]) == ["teacher", "guided", "unguided", "start", "student"]
    assert "The student did not pass" in summary["error"]
    server = Server(prefect_url)
    (flow,) = server.request(
        "/flow_runs/filter", {"flows": {"name": {"any_": ["distill"]}}, "sort": "START_TIME_DESC", "limit": 1}
    )
    stages = re.findall(r"\*\*\[(\w+)\]", server.artifacts(flow["id"])["summary"]["data"])
    assert stages == ["preprocess", "rollouts", "ode_init", "train", "judge"]


@pytest.mark.slow
def test_distill_takes_a_table_of_clips_to_a_judged_pair_of_i2v_loras(tmp_path, services):
    write_published(tmp_path / "model", "2.2-i2v")
    sidecar_folder(tmp_path / "clips", 2)
    (tmp_path / "clips.csv").write_text("video,caption\nclips/0.mp4,a red disc\nclips/1.mp4,a blue disc\n")
    config = {"model_path": "./model", "output_dir": "out", "judge": CONFIG["judge"]}
    config["preprocess"] = CONFIG["preprocess"] | {"input": "clips.csv"}
    config["train"] = {"lora_rank": 2, "max_train_steps": 1, "student_every": 1, "wandb_mode": "disabled"}
    config["judge"] = config["judge"] | {"max_distance": 0}  # so that the verdict is no chance
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    summary = fvflow("distill", "c.yaml", "--json", cwd=tmp_path, env=services, status=1).json
    assert list(summary["train"]["experts"]) == ["high", "low"]
    assert summary["judge"]["scores"]["student"]["steps"] == 4
    assert len(Exported(tmp_path / "out").widgets("LoadImage")) == 1


@pytest.mark.slow
def test_distill_in_s3_repeats_only_the_stages_after_a_changed_setting(tmp_path, bucket, services):
    def distil(steps):
        config = CONFIG | {"output_dir": bucket, "train": CONFIG["train"] | {"max_train_steps": steps}}
        (tmp_path / "c.yaml").write_text(json.dumps(config))
        return fvflow("distill", "c.yaml", "--json", cwd=tmp_path, env=services, status=1).json

    distil(2)
    summary = distil(3)
    assert summary["preprocess"]["written"] == 0
    assert summary["rollouts"]["written"] == 0
    assert summary["ode_init"]["resumed_from"] == 1
    assert summary["train"]["resumed_from"] == 2
    assert summary["train"]["steps"] == 3
    assert summary["judge"]["generated"] == 2
    assert summary["judge"]["reused"] == 8


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_distillation_guide_commands_work_with_the_tiny_models(tmp_path, services):
    (tmp_path / "deployments").symlink_to(PROJECT / "deployments")
    dmd, self_forcing, dry_run, judge = shell_blocks("docs/guides/distillation.md")

    # The dry run plans for the published models, of which only the configs are real.
    for name in (WAN, WAN.replace("1.3B", "14B")):
        write_configs(name, tmp_path / name)
        for weights in reference.T2V.glob("*/*.safetensors"):  # a dry run sees that they are there, and reads none
            shutil.copy(weights, tmp_path / name / weights.parent.name)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/prompts.txt").write_text("".join(f"prompt {number}\n" for number in range(99)))
    assert "600 steps, each of 64 samples, on 8 ranks" in run_shell(dry_run, tmp_path).stdout

    # Both tiny students train and pass their evaluation.
    for script in (dmd, self_forcing, judge):
        run_shell(script, tmp_path, services)
    assert json.loads((tmp_path / "judgement/judgement.json").read_text())["passed"]
    for name, baselines in (("dmd", {"guided", "unguided"}), ("self-forcing", {"guided", "unguided", "start"})):
        judged = json.loads((tmp_path / f"runs/tiny-{name}/judgement/judgement.json").read_text())
        assert judged["passed"]
        assert {each["name"] for each in judged["criteria"]} == {*baselines, "detail", "motion", "diversity"}
    assert sorted(len(PreviewVideo.from_mp4(each.read_bytes()).frames) for each in tmp_path.glob("videos/*.mp4")) == [
        9,
        49,
    ]

    # Running a finished config again trains no step and generates no video.
    again = fvflow("distill", "deployments/configs/tiny-dmd.yaml", "--json", cwd=tmp_path, env=EMBEDDED).json
    assert again["train"]["resumed_from"] == again["train"]["steps"]
    assert again["judge"]["generated"] == 0
