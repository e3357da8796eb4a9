import json

import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from safetensors.torch import load_file

from fastvideo_core import collate, open_dataset
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.model import open_model
from fastvideo_core.training.objectives import FlowMatching
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import train
from tests.support import reference
from tests.support.datasets import build, raw_rows
from tests.support.media import sidecar_folder

CPU = torch.device("cpu")
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    build(sidecar_folder(root / "in", 3), root / "t2v")
    build(root / "in", root / "normalised", normalize_latents=True)
    build(root / "in", root / "i2v", preprocess_task="i2v", model_path="tiny-i2v")
    return root


def trained(dataset, output, **options):
    output.mkdir()
    settings = {"model_path": "tiny", "data_path": dataset, "output_dir": output, "max_train_steps": 3} | options
    train(TrainSettings.parse(settings), World(0, 1, CPU))
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["t2v", "normalised"])
def test_the_true_velocity_has_no_loss_whichever_way_latents_are_stored(data, name):
    clean = torch.stack([reference.normalised(row["vae_latent"]) for row in raw_rows(data / "t2v")])

    def knows_the_answer(noisy, timestep, *_, **__):
        return [(noisy - clean) / (timestep / 1000).view(-1, 1, 1, 1, 1)]

    settings = TrainSettings(model_path="tiny", data_path=data, output_dir=data)
    objective = FlowMatching(settings, open_model("tiny", Cache()).geometry)
    batch = collate(open_dataset(data / name)[:]) | {"epoch": [0, 0, 0]}
    assert objective.losses(knows_the_answer, batch, CPU).max() < 1e-8
    assert objective.losses(lambda noisy, *_, **__: [noisy * 0], batch, CPU).min() > 1


def test_accumulation_gives_the_step_of_one_large_batch(data, tmp_path):
    whole = trained(data / "t2v", tmp_path / "whole", train_batch_size=4, learning_rate=1e-3)
    parts = trained(
        data / "t2v",
        tmp_path / "parts",
        train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        gradient_checkpointing=True,
    )
    for name in ("train_loss", "grad_norm"):
        assert [line[name] for line in parts] == pytest.approx([line[name] for line in whole], rel=1e-3)


def test_the_learning_rate_warms_up_and_falls(data, tmp_path):
    metrics = trained(
        data / "t2v", tmp_path / "run", max_train_steps=6, learning_rate=4e-4, lr_warmup_steps=2, lr_scheduler="linear"
    )
    assert [line["learning_rate"] for line in metrics] == pytest.approx([2e-4, 4e-4, 4e-4, 3e-4, 2e-4, 1e-4])


@pytest.mark.parametrize(
    ("task", "model", "pipeline"),
    [("t2v", reference.T2V, WanPipeline), ("i2v", reference.I2V, WanImageToVideoPipeline)],
)
def test_the_export_loads_in_diffusers_with_new_weights_and_the_base_models_scheduler(
    data, tmp_path, task, model, pipeline
):
    trained(data / task, tmp_path / "run", model_path=model, mixed_precision="bf16", learning_rate=1e-3)
    weight = pipeline.from_pretrained(tmp_path / "run/export").transformer.proj_out.weight
    assert 0 < (weight - load_file(model / WEIGHTS)["proj_out.weight"]).abs().max() < 4e-3
    scheduler = "scheduler/scheduler_config.json"
    assert (tmp_path / "run/export" / scheduler).read_bytes() == (model / scheduler).read_bytes()


def test_data_from_another_vae_or_task_is_refused(data, tmp_path):
    with pytest.raises(RequestError, match="another VAE"):
        trained(data / "t2v", tmp_path / "a", model_path=reference.altered(reference.T2V, tmp_path / "model", "vae"))
    with pytest.raises(RequestError, match="lacks the column first_frame_latent_bytes"):
        trained(data / "t2v", tmp_path / "b", model_path="tiny-i2v")


def test_a_loss_that_is_not_finite_stops_the_run_without_an_export(data, tmp_path):
    with pytest.raises(WorkError, match=r"not finite at step 2, on \d.mp4"):
        trained(data / "t2v", tmp_path / "run", learning_rate=1e30)
    assert not (tmp_path / "run/export").exists()
