"""Tests of parsing training flags and settings files, and of the dry run."""

from pathlib import Path

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.training.__main__ import settings_from
from fastvideo_core.training.common_settings import mesh_shape
from fastvideo_core.training.data.data_path import parse_data_path
from fastvideo_core.training.network import sharding
from fastvideo_core.training.settings import TrainSettings
from tests.support.commands import parsed_settings
from tests.support.training import forecast, settings_for

CONFIGS = Path(__file__).parents[3] / "deployments/configs"
FASTVIDEO_FLAGS = """--model_path tiny --pretrained_model_name_or_path tiny --data_path /a:2,/b:1 --output_dir /a/out
    --max_train_steps 5000 --train_batch_size 1 --train_sp_batch_size 1 --gradient_accumulation_steps 8
    --num_latent_t 20
    --num_height 480 --num_width 832 --num_frames 77 --num_gpus 4 --sp_size 4 --tp_size 1 --hsdp_replicate_dim 1
    --hsdp_shard_dim 4 --dataloader_num_workers 1 --learning_rate 5e-5 --weight_decay 1e-4 --max_grad_norm 1.0
    --mixed_precision bf16 --dit_precision fp32 --allow_tf32 --cfg 0.2 --ema_start_step 0 --checkpointing_steps 9
    --checkpoints_total_limit 3 --log_validation --validation_preprocessed_path /v --validation_dataset_file /v.json
    --validation_steps 200 --validation_sampling_steps 2,50 --validation_guidance_scale 1.0 --seed 1 --cache_dir /c
    --tracker_project_name wan --lora_training True --lora_rank 16 --lora_alpha 8 --inference_mode False
    --training_state_checkpointing_steps 1000 --weight_only_checkpointing_steps 500 --num_euler_timesteps 50
    --enable_gradient_checkpointing_type full --resume_from_checkpoint /r --multi_phased_distill_schedule 4000-1
    --not_apply_cfg_solver""".split()


def test_fastvideo_flags_parse_the_same_in_the_cli_and_the_module(caplog):
    cli_settings = parsed_settings(["train", *FASTVIDEO_FLAGS])
    settings = settings_from(FASTVIDEO_FLAGS)
    assert TrainSettings.extract_from(cli_settings).model_dump() == settings.model_dump()
    assert caplog.text.count("does nothing") == 2 * 6
    assert settings.datasets == [("/a", 2), ("/b", 1)]
    assert settings.ranks_per_node == 4
    assert mesh_shape(settings, 4) == (1, 4)
    assert settings.training_cfg_rate == 0.2
    assert settings.checkpointing_steps == 1000
    assert settings.ema_decay == 0
    assert settings.validation_sampling_steps == (2, 50)
    assert settings.checkpointing == "full"
    assert settings.lora_training is True
    assert TrainSettings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("flags", "is_lora"), [("", False), ("--lora-rank 4", True), ("--lora_training False --lora_rank 4", False)]
)
def test_lora_rank_implies_lora_training_unless_disabled(flags, is_lora):
    tokens = f"--model-path tiny --data-path a --output-dir b {flags}".split()
    cli_settings = parsed_settings(["train", *tokens])
    assert cli_settings.lora_training == settings_from(tokens).lora_training == is_lora


def test_flags_override_the_settings_file_in_every_spelling(tmp_path):
    (file := tmp_path / "s.yaml").write_text("model_path: tiny\ndata_path: a\noutput_dir: b\ncfg: 1\nseed: 3\n")
    assert settings_from([str(file)]).seed == 3
    flags = (
        "--training-cfg-rate 0.5 --seed 1 --seed -2 --allow-tf32 yes --cpu-offload --wandb-run-name -h --vae_tiling=1"
    )
    settings = settings_from([str(file), *flags.split()])
    assert settings.training_cfg_rate == 0.5
    assert settings.seed == -2
    assert settings.wandb_run_name == "-h"
    assert settings.allow_tf32 and settings.cpu_offload and settings.vae_tiling  # noqa: PT018
    for flags, message in (("--seed 1 2", "Give lists with commas"), ("--sed 1", "Did you mean '--seed'")):
        with pytest.raises(RequestError, match=message):
            settings_from([str(file), *flags.split()])


@pytest.mark.parametrize("key", ["model_path", "data_path", "output_dir"])
def test_settings_key_without_a_value_is_refused(tmp_path, key):
    lines = {"model_path": "tiny", "data_path": "a", "output_dir": "b", key: ""}
    (tmp_path / "settings.yaml").write_text("".join(f"{name}: {value}\n" for name, value in lines.items()))
    with pytest.raises(RequestError, match=f"Invalid {key}: it has no value"):
        settings_from([str(tmp_path / "settings.yaml")])


def test_data_path_parsing_keeps_commas_and_colons_inside_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x,y:3").mkdir()
    assert parse_data_path("x,y:3") == [(f"{tmp_path}/x,y:3", 1)]
    assert parse_data_path("a:12, b") == [(f"{tmp_path}/a", 12), (f"{tmp_path}/b", 1)]
    assert parse_data_path("/runs/a,b/data:2,s3://bucket/c,/d") == [
        ("/runs/a,b/data", 2),
        ("s3://bucket/c", 1),
        ("/d", 1),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sp_size": 4}, "does not divide the 6 ranks"),
        ({"hsdp_replicate_dim": 2, "hsdp_shard_dim": 2}, "is not the 6 ranks"),
    ],
)
def test_mesh_that_does_not_fit_the_ranks_is_refused(options, message):
    with pytest.raises(RequestError, match=message):
        mesh_shape(settings_for("a", "b", **options), 6)


def test_dry_run_reports_samples_and_pack_fill_without_writing(data, tmp_path, monkeypatch):
    monkeypatch.delattr(sharding, "WeightFiles")
    summary = forecast(
        settings_for(f"{data}/mixed:2,{data}/one", tmp_path / "run", nproc_per_node=2, train_batch_size=3)
    )
    assert summary["samples"] == 9
    assert summary["dropped"] == 0
    assert summary["global_batch"] == 6
    assert summary["longest_tokens"] == 27
    assert forecast(settings_for(data / "t2v", tmp_path / "run", pack_tokens=30))["fill"] == pytest.approx(24 / 30)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("first", ["/runs/a", "s3://bucket/a"])
def test_list_of_datasets_may_mix_absolute_and_relative_paths(tmp_path, monkeypatch, first):
    monkeypatch.chdir(tmp_path)
    settings = TrainSettings.parse({"model_path": "tiny", "data_path": [first, "b:2"], "output_dir": "run"})
    assert list(settings.datasets) == [(first, 1), (f"{tmp_path}/b", 2)]
