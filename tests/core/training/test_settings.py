"""Flags, the example configs at full size, and the forecast."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.denoiser import Video
from fastvideo_core.models.model import open_model
from fastvideo_core.training import sharding
from fastvideo_core.training.__main__ import settings_from
from fastvideo_core.training.checks import mesh_shape, trained_component
from fastvideo_core.training.data_path import datasets_in
from fastvideo_core.training.forecast import estimate_memory, forecast
from fastvideo_core.training.parallel import World, local_part
from fastvideo_core.training.settings import TrainSettings
from flows.cli.registry import COMMANDS, app
from flows.settings import PipelineSettings
from tests.support import reference
from tests.support.training import CPU, settings_for

CONFIGS = Path(__file__).parents[3] / "deployments/configs"
FASTVIDEO = """--model_path tiny --pretrained_model_name_or_path tiny --data_path /a:2,/b:1 --output_dir /a/out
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


def test_fastvideos_flags_mean_the_same_to_the_command_and_to_the_module(caplog):
    _, bound, _ = app.parse_args(COMMANDS["train"].normalised(["train", *FASTVIDEO]), exit_on_error=False)
    settings = settings_from(FASTVIDEO)
    assert TrainSettings.part_of(bound.kwargs["settings"]).model_dump() == settings.model_dump()
    assert caplog.text.count("does nothing") == 2 * 6
    assert (settings.datasets, settings.ranks_per_node, mesh_shape(settings, 4)) == ([("/a", 2), ("/b", 1)], 4, (1, 4))
    assert (settings.training_cfg_rate, settings.checkpointing_steps, settings.ema_decay) == (0.2, 1000, 0)
    assert (settings.validation_sampling_steps, settings.checkpointing, settings.lora_training) == (
        (2, 50),
        "full",
        True,
    )
    assert TrainSettings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("flags", "is_lora"), [("", False), ("--lora-rank 4", True), ("--lora_training False --lora_rank 4", False)]
)
def test_a_rank_implies_lora_unless_that_is_turned_off(flags, is_lora):
    tokens = f"--model-path tiny --data-path a --output-dir b {flags}".split()
    _, bound, _ = app.parse_args(COMMANDS["train"].normalised(["train", *tokens]), exit_on_error=False)
    assert bound.kwargs["settings"].lora_training == settings_from(tokens).lora_training == is_lora


@pytest.mark.parametrize("key", ["model_path", "data_path", "output_dir"])
def test_a_key_without_a_value_is_refused(tmp_path, key):
    lines = {"model_path": "tiny", "data_path": "a", "output_dir": "b", key: ""}
    (tmp_path / "settings.yaml").write_text("".join(f"{name}: {value}\n" for name, value in lines.items()))
    with pytest.raises(RequestError, match=f"Invalid {key}: it has no value"):
        settings_from([str(tmp_path / "settings.yaml")])


def test_data_paths_keep_the_commas_and_colons_that_are_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x,y:3").mkdir()
    assert datasets_in("x,y:3") == [(f"{tmp_path}/x,y:3", 1)]
    assert datasets_in("a:12, b") == [(f"{tmp_path}/a", 12), (f"{tmp_path}/b", 1)]
    assert datasets_in("/runs/a,b/data:2,s3://bucket/c,/d") == [("/runs/a,b/data", 2), ("s3://bucket/c", 1), ("/d", 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sp_size": 4}, "does not divide the 6 ranks"),
        ({"hsdp_replicate_dim": 2, "hsdp_shard_dim": 2}, "is not the 6 ranks"),
    ],
)
def test_a_mesh_that_does_not_fit_the_ranks_is_refused(options, message):
    with pytest.raises(RequestError, match=message):
        mesh_shape(settings_for("a", "b", **options), 6)


def full_size(name, folder):
    """The published model's configs, without weights."""
    sizes = {"attention_head_dim": 128, "text_dim": 4096, "freq_dim": 256}
    if is_i2v := "I2V-14B" in name:
        sizes |= {
            "num_attention_heads": 40,
            "ffn_dim": 13824,
            "num_layers": 40,
            "image_dim": 1280,
            "added_kv_proj_dim": 5120,
        }
    else:
        assert "T2V-1.3B" in name
        sizes |= {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
    shutil.copytree(reference.I2V if is_i2v else reference.T2V, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = folder / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
    return open_model(str(folder), Cache())


@pytest.mark.parametrize(
    ("name", "billions", "trainable", "gigabytes"),
    [
        ("wan2.1-t2v-1.3b", 1.419, 1, 24),
        ("wan2.1-t2v-1.3b-cluster", 1.419, 1, 24),
        ("wan2.1-i2v-14b-480p", 16.395, 1, 80),
        # Rank 32 on eight square layers and two feed-forward ones, in each of 30 blocks.
        ("wan2.1-t2v-1.3b-lora", 1.419, 30 * 32 * (8 * 2 * 1536 + 2 * (1536 + 8960)) / 1.419e9, 16),
        ("wan2.1-t2v-1.3b-ode-init", 1.419, 1, 24),
    ],
)
def test_each_config_builds_and_shards_its_full_size_model_on_the_meta_device(
    tmp_path, name, billions, trainable, gigabytes
):
    settings = PipelineSettings.from_file(CONFIGS / f"{name}.yaml").train.model_copy(update={"mixed_precision": "bf16"})
    model, ranks = (
        full_size(settings.model_path, tmp_path / "model"),
        (settings.ranks_per_node or 8) * (settings.nnodes or 1),
    )
    component, (_, shards) = trained_component(settings, model), mesh_shape(settings, ranks)
    dist.init_process_group("fake", rank=ranks - 1, world_size=ranks, store=FakeStore())
    try:
        weights = sharding.named_weights(
            sharding.build(settings, model, component, World.arranged(settings, CPU.device))
        )
    finally:
        dist.destroy_process_group()
    base = sum(weight.numel() for key, weight in weights.items() if "lora_" not in key)
    assert base == pytest.approx(billions * 1e9, rel=1e-3)
    assert sum(weight.numel() for weight in weights.values() if weight.requires_grad) / base == pytest.approx(
        trainable, rel=1e-3
    )
    assert all(local_part(weight).is_meta for weight in weights.values())
    memory = estimate_memory(settings, model, component, shards, tokens=21 * 30 * 52)
    assert sum(local_part(weight).nbytes for weight in weights.values()) == pytest.approx(memory.weights, rel=0.01)
    assert memory.total < gigabytes * 1e9


@pytest.mark.parametrize("options", [{}, {"mixed_precision": "bf16"}, {"mixed_precision": "bf16", "lora_rank": 2}])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(options):
    settings, model = settings_for("a", "b", **{"mixed_precision": "no"} | options), open_model("tiny", Cache())
    denoiser, kept = sharding.load(settings, model, "transformer", CPU), {}

    def count(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
        torch.autocast("cpu", enabled=bool(options)),
    ):
        _output = denoiser([Video(torch.zeros(16, 8, 32, 32), torch.ones(1), torch.zeros(512, 32))])
    measured = sum(kept.values()) - sum(
        kept.get(each.untyped_storage().data_ptr(), 0) for each in denoiser.parameters()
    )
    assert estimate_memory(settings, model, "transformer", 1, 2048).activations == pytest.approx(measured, rel=0.15)


def test_a_dry_run_counts_samples_and_fill_and_writes_nothing(data, tmp_path, monkeypatch):
    monkeypatch.delattr(sharding, "WeightFiles")
    plain = forecast(settings_for(f"{data}/mixed:2,{data}/one", tmp_path / "run", nproc_per_node=2, train_batch_size=3))
    assert (plain["samples"], plain["dropped"], plain["global_batch"], plain["longest_tokens"]) == (9, 0, 6, 27)
    assert forecast(settings_for(data / "t2v", tmp_path / "run", pack_tokens=30))["fill"] == pytest.approx(24 / 30)
    assert not (tmp_path / "run").exists()
