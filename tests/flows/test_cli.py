"""Tests the commands and argument parsing that need neither Prefect nor Ray."""

import json
import logging
import re
import shlex
import sys

import pytest

from fastvideo_core.training.data.data_path import parse_data_path
from flows.cli import main
from flows.settings import PipelineSettings, RerunSettings, TrainFlowSettings
from tests.support.commands import parsed, parsed_settings
from tests.support.datasets import build
from tests.support.media import sidecar_folder, textured, write_video
from tests.support.processes import REPORT_IMPORTS, SMALL_FLAGS, fvflow


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Return a function that runs `fvflow` in this process, checks its exit status and returns its output."""
    for attribute in ("handlers", "propagate"):  # `main` takes over the library's logger
        monkeypatch.setattr(logger := logging.getLogger("fastvideo_core"), attribute, getattr(logger, attribute))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run


def test_plan_writes_a_verdict_per_sample_without_importing_torch_ray_or_prefect(tmp_path):
    folder = sidecar_folder(tmp_path / "in", 2)
    (folder / "1.mp4").write_bytes(b"")
    flags = ["--input", folder, "--output-dir", tmp_path / "out", "--verdicts", tmp_path / "v.jsonl", "--json"]
    result = fvflow("plan", *SMALL_FLAGS, *flags, program=(sys.executable, "-c", REPORT_IMPORTS))
    assert result.stderr.endswith("imported:\n")
    assert result.json["kept"] == 1
    assert result.json["rejections"] == {"empty": 1}
    assert result.json["buckets"] == {"32x32x9": 1}
    lines = [json.loads(line) for line in (tmp_path / "v.jsonl").read_text().splitlines()]
    assert [(line["file_name"], line["caption"], line["verdict"], line["reason"]) for line in lines] == [
        ("0.mp4", "clip number 0", "keep", "ok"),
        ("1.mp4", "clip number 1", "reject", "empty"),
    ]
    assert not (tmp_path / "out").exists()


def test_plan_accepts_a_fastvideo_preprocessing_command_line(cli, tmp_path):
    sidecar_folder(tmp_path / "videos", 1)
    (tmp_path / "v.json").write_text('[{"path": "0.mp4", "cap": ["a"]}]')
    (tmp_path / "merge.txt").write_text("videos,v.json")
    (tmp_path / "validation.json").write_text('[{"caption": "a"}]')
    line = """plan --model_path tiny --data_merge_path merge.txt --output_dir=out --preprocess_task t2v --seed 42
        --num_frames 9 --train_fps 16 --max_height 32 --max_width 32 --video_length_tolerance_range 5 --speed_factor 1
        --drop_short_ratio 1.0 --do_temporal_sample True --preprocess_video_batch_size 8 --dataloader_num_workers 0
        --samples_per_file 8 --flush_frequency 8 --validation_dataset_file validation.json --flow_shift 5 --cache_dir c
        --model_type wan --dataset t2v --text_max_length 256 --text_encoder_name google/t5 --group_frame
        --group_resolution --use_image_num 0 --num_latent_t 28 --training_cfg_rate 0.0 --json"""
    out, err = cli(*line.split())
    assert json.loads(out)["kept"] == 1
    assert json.loads(out)["validation_rows"] == 2

    # Each FastVideo flag that has no effect here is reported.
    assert err.count("does nothing") == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --model-path tiny --inptu x --output-dir out", "Did you mean '--input'?"),
        ("plan --model-path tiny --output-dir out", "plan needs --input."),
        ("train", "train needs --model-path, --data-path, --output-dir."),
        ("rerun", "OUTPUT_DIR"),
        (
            "plan --model-path tiny --input . --output-dir out --num-frames 0",
            "--num-frames: Input should be greater than 0",
        ),
        ("plan --model-path tiny --input gone --output-dir out", "does not exist"),
        ("plan --model-path ./gone --input . --output-dir out", "is not a folder"),
        ("status .", "not an fvflow dataset"),
        ("run gone.yaml", "Cannot read the config"),
        ("ssim a.mp4 b.mp4", "does not exist"),
        ("prepocess", "preprocess"),
    ],
)
def test_usage_error_prints_one_message_and_exits_with_status_2(cli, arguments, message):
    out, err = cli(*arguments.split(), "--json", status=2)
    assert message in json.loads(out)["error"]
    assert err == f"error: {json.loads(out)['error']}\n"


def test_input_flags_accumulate_while_other_repeated_flags_keep_the_last_value(cli, tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    line = "plan --model-path tiny --input a.txt b.txt --input c.txt --output-dir out --json"
    out, _ = cli(*line.split(), "--preprocess-task", "t2v", "--preprocess_task", "text")
    assert json.loads(out)["kept"] == 3
    assert json.loads(out)["schema"] == "text_only"


def test_calibrate_prints_its_trials_and_plan_estimates_hours_from_them(cli, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red disc")
    flags = [*SMALL_FLAGS, "--input", "prompts.txt", "--preprocess-task", "ode_trajectory", "--num-inference-steps", 4]
    out = cli(
        "calibrate", *flags, "--step-counts", "4,5", "--reference-steps", 10, "--output-file", "measured.json"
    ).out
    assert [line.split()[:3] for line in out.splitlines()[2:7]] == [
        ["adams", "4", "8"],
        ["adams", "5", "10"],
        ["euler", "4", "8"],
        ["multistep", "4", "8"],
        ["multistep", "5", "10"],
    ]

    # The rollout makes 8 model calls: 4 steps, with two calls each for guidance.
    seconds = json.loads((tmp_path / "measured.json").read_text())["seconds"]
    planned = json.loads(cli("plan", *flags, "--output-dir", "out", "--calibration", "measured.json", "--json").out)
    assert planned["hours"] == pytest.approx((seconds["text"] + 8 * seconds["rollout"]) / 3600)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["measured.json", "prompts.txt"]


def test_ssim_scores_identical_videos_as_1_and_refuses_mismatched_sizes(cli, tmp_path):
    for name, count, width in (("a", 3, 176), ("shorter", 2, 176), ("wider", 3, 192)):
        write_video(tmp_path / f"{name}.mp4", textured(0, count, 176, width))
    scores = json.loads(cli("ssim", "a.mp4", "a.mp4", "--json").out)
    assert [
        scores[f"{metric}_{each}"] for metric in ("ssim", "ms_ssim") for each in ("mean", "min", "max")
    ] == pytest.approx([1] * 6)
    for other in ("shorter.mp4", "wider.mp4"):
        assert "differ in length or size" in cli("ssim", "a.mp4", other, status=2).err


def test_status_verify_and_gc_report_a_damaged_shard_and_advise_a_rerun(cli, tmp_path):
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "out")
    assert "is complete" in cli("status", "out").out
    assert "2 rows in 1 shard: sound" in cli("verify", "out").out

    # Damage the only shard.
    next((tmp_path / "out").rglob("*.parquet")).write_bytes(b"x")
    assert "shard-00000 is damaged" in cli("verify", "out", status=1).out
    assert f"fvflow rerun {tmp_path}/out" in cli("status", "out").out
    assert f"Run `fvflow rerun {tmp_path}/out` first" in cli("gc", "out").err


def test_pipeline_config_passes_paths_and_shared_settings_to_its_stages(tmp_path):
    config = {
        "model_path": "tiny",
        "output-dir": "/runs/a",
        "seed": 7,
        "workers": 3,
        "preprocess": {"data_merge_path": "/in"},
    }
    settings = PipelineSettings.parse(config)
    assert settings.train.data_path == "/runs/a/dataset"
    assert settings.validation.model_path == "/runs/a/train/export"
    assert settings.train.seed == 7
    assert settings.preprocess.workers == 3
    assert settings.preprocess.input == ["/in"]
    assert PipelineSettings.model_validate_json(settings.model_dump_json()) == settings

    # Unknown keys and a training dry run are refused.
    with pytest.raises(
        ValueError, match=r"Invalid train: there is no setting 'learning_rat'. Did you mean 'learning_rate'\?"
    ):
        PipelineSettings.parse(config | {"train": {"learning_rat": 1}})
    with pytest.raises(ValueError, match="dry_run would leave nothing to validate"):
        PipelineSettings.parse(config | {"train": {"dry_run": True}})

    # The compare stage is off unless the config asks for it.
    compared = PipelineSettings.parse(config | {"compare": True})
    assert settings.compare is None
    assert compared.compare.run == "/runs/a/train"
    assert compared.compare.seed == 7
    assert PipelineSettings.model_validate_json(compared.model_dump_json()) == compared


def test_training_dry_run_does_not_start_prefect_or_write_files(cli, tmp_path, monkeypatch):
    build(sidecar_folder(tmp_path / "in", 3), tmp_path / "out")
    monkeypatch.setattr("flows.cli.commands.run_flow", None)
    out, _ = cli("train", "--model-path", "tiny", "--data-path", "out", "--output-dir", "run", "--dry-run")
    assert out.startswith("3 samples in an epoch")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("model", "task", "advice"), [("tiny-i2v", "t2v", "i2v"), ("tiny", "i2v", "t2v")])
def test_plan_warns_of_rows_that_the_model_could_not_train_on(cli, tmp_path, model, task, advice):
    line = ["plan", *SMALL_FLAGS, "--input", sidecar_folder(tmp_path / "in", 1), "--output-dir", "out"]
    line += ["--model-path", model, "--preprocess-task"]
    assert f"give --preprocess-task {advice}" in cli(*line, task).err
    assert "warning" not in cli(*line, advice).err


@pytest.mark.parametrize(
    ("typed", "switches"),
    [({}, (False, False)), ({"lora_rank": 8}, (True, False)), ({"validation_steps": 5}, (False, True))],
)
def test_implied_switches_are_set_even_when_a_form_sends_every_default(typed, switches):
    form = TrainFlowSettings.model_json_schema()["properties"]
    sent = {name: field["default"] for name, field in form.items() if "default" in field}
    settings = TrainFlowSettings.parse(sent | typed | {"model_path": "tiny", "data_path": "/d", "output_dir": "/r"})
    assert (settings.lora_training, settings.log_validation) == switches


def test_pipeline_trains_the_student_with_the_block_size_of_its_rollouts():
    rollouts = {"input": "/in", "preprocess_task": "ode_trajectory", "block_frames": 1}
    train = PipelineSettings.parse({"model_path": "tiny", "output_dir": "/r", "preprocess": rollouts}).train
    assert train.objective == "ode_init"
    assert train.block_frames == 1


def test_rerun_on_another_machine_uses_that_machines_cluster_and_cache(tmp_path, monkeypatch):
    build(sidecar_folder(tmp_path / "in", 1), tmp_path / "out", cache_dir=tmp_path / "old")
    path = max((tmp_path / "out/_fvflow/manifests").iterdir())
    manifest = json.loads(path.read_text())
    manifest["request"]["settings"]["ray_address"] = "old-head:6379"
    path.write_text(json.dumps(manifest))
    assert RerunSettings(output_dir=tmp_path / "out").merge_with_stored().ray_address == "old-head:6379"
    monkeypatch.setenv("RAY_ADDRESS", "new-head:6379")
    settings = RerunSettings(output_dir=tmp_path / "out", cache_dir="/new").merge_with_stored()
    assert settings.ray_address is None
    assert settings.cache_dir == "/new"
    assert settings.num_frames == 9


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("preprocess --dry-run", "`fvflow plan` takes the same flags"),
        ("validate --dry-run", "There is no flag --dry-run. See --help-all."),
        ("train --epochs 3", "Did you mean '--max-train-epochs'?"),
        ("train --seed", "--seed needs a value."),
        ("train --lr 1", "Did you mean '--learning-rate'?"),
        ("train --lora-rnak 1", "Did you mean '--lora-rank'?"),
        ("train --model-path tiny --data-path d --output-dir o --init_weights_from_safetensors a", "as --model-path"),
        ("generate --model-path tiny --output-dir o --prompt a red disc", "red"),
    ],
)
def test_unknown_or_misused_flag_gets_accurate_advice(cli, line, message):
    assert message in " ".join(cli(*line.split(), status=2).err.split())


def test_plan_accepts_fastvideos_dotted_preprocessing_flags(cli, tmp_path):
    sidecar_folder(tmp_path / "in", 1)
    line = """plan --model_path tiny-i2v --mode preprocess --workload_type i2v
        --preprocess.video_loader_type torchvision
        --preprocess.dataset_type merged --preprocess.dataset_path in --preprocess.dataset_output_dir out
        --preprocess.max_height 32 --preprocess.max_width 48 --preprocess.num_frames 5 --json"""
    summary = json.loads(cli(*line.split()).out)
    assert summary["schema"] == "i2v"
    assert summary["buckets"] == {"48x32x5": 1}


def test_train_accepts_fastvideos_ode_init_flags():
    line = """train --model_path tiny --data_path /d/a:100,b --output_dir o --dmd_denoising_steps 1000,500
        --warp_denoising_step --log_visualization --override_transformer_cls_name CausalWanTransformer3DModel"""
    values = parsed(line)
    assert values["student_timesteps"] == [1000, 500]
    assert [(name.rpartition("/")[2], count) for name, count in parse_data_path(values["data_path"])] == [
        ("a", 100),
        ("b", 1),
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"preprocess": {"input": "p.txt"}}, "preprocess_task: ode_trajectory"),
        ({"preprocess": {"input": "p.txt", "preprocess_task": "text_only"}}, "preprocess_task: ode_trajectory"),
        ({"train": {"validation_dataset_file": "bad.csv"}}, "bad.csv has no header. Begin it with"),
        ({"compare": {"prompt_file": "absent.txt"}}, "absent.txt does not exist"),
        ({"validation": {"num_frames": 6}}, "Use 5 or 9"),
    ],
)
def test_invalid_config_is_refused_before_the_flow_starts(cli, tmp_path, monkeypatch, config, message):
    monkeypatch.setattr("flows.cli.commands.run_flow", None)
    (tmp_path / "p.txt").write_text("a red disc\n")
    (tmp_path / "bad.csv").write_text("a,b\n1,2\n")
    (tmp_path / "c.yaml").write_text(
        json.dumps({"model_path": "tiny", "output_dir": "o", "preprocess": {"input": "in"}} | config)
    )
    for flags in ([], ["--dry-run"]):
        assert message in json.loads(cli("run", "c.yaml", "--json", *flags, status=2).out)["error"]


def test_init_dry_run_and_single_prompt_generate_need_neither_prefect_nor_ray(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("flows.cli.commands.run_flow", None)
    sidecar_folder(tmp_path / "in", 2)
    assert "Next: fvflow run" in cli("init", "in", "--model-path", "tiny").out
    output = cli("run", "fvflow.yaml", "--dry-run").out
    assert all(words in output for words in ("2 kept", "Memory plan", "8 snapshots", "(preprocess "))
    assert {unit[1:] for unit in re.findall(r"\d ([kKMGT]i?B)\b", output)} == {"iB"}  # no GB beside GiB

    # The prompt looks like JSON, but must stay a string.
    line = "generate --model-path tiny --output-dir o --height 32 --width 32 --num-frames 1 --num-inference-steps 1"
    videos = json.loads(cli(*line.split(), "--prompt", '["a", 1]', "--num-videos", 2, "--json").out)["videos"]
    assert [(each["prompt"], each["seed"]) for each in videos] == [('["a", 1]', 42), ('["a", 1]', 43)]


@pytest.mark.parametrize("text", ["[ab]*", '["a"]', '{"a": 1}', "12"])
def test_flag_value_that_looks_like_json_stays_a_string(text):
    quoted = shlex.quote(text)
    values = parsed(f"plan --model-path tiny --input i --output-dir o --exclude {quoted} --default-caption {quoted}")
    assert values["exclude"] == [text]
    assert values["default_caption"] == text
    assert parsed(f"generate --model-path tiny --output-dir o --prompt {quoted}")["prompt"] == [text]


def test_cache_folder_is_taken_from_the_environment_variable(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FVFLOW_CACHE_DIR", str(tmp_path / "cache"))
    cli("plan", *SMALL_FLAGS, "--input", sidecar_folder(tmp_path / "in", 1), "--output-dir", "out")
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))


def test_a_positional_argument_may_follow_the_flags():
    settings = parsed_settings("rerun --shard shard-00001 --force --shard shard-00002 /data".split())
    assert settings.output_dir == "/data"
    assert settings.shard == ["shard-00001", "shard-00002"]
    assert settings.force


@pytest.mark.parametrize(
    ("flags", "expected"), [("", None), ("--nightly", True), ("--no-nightly", False), ("--nightly False", False)]
)
def test_a_switch_without_a_default_can_be_turned_on_or_off(flags, expected):
    assert parsed(f"serve {flags}")["nightly"] is expected


def test_config_accepts_validate_as_an_alias_for_the_validation_section():
    config = {"model_path": "tiny", "output_dir": "/r", "preprocess": {"input": "/in"}, "validate": {"min_ssim": 0.5}}
    assert PipelineSettings.parse(config).validation.min_ssim == 0.5
