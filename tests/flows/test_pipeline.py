"""`demo`, `run`, `train` and `validate` on real Prefect, Ray and torchrun."""

import json
import re
import shutil
import signal
import site
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import train
from tests.support import reference
from tests.support.datasets import build, raw_rows
from tests.support.media import sidecar_folder, write_sample
from tests.support.processes import EMBEDDED, Run, fvflow

PROJECT = Path(__file__).parents[2]


def installed(kind, folder):
    """`fvflow` from a new environment, which borrows only the dependencies of this one."""

    def call(*command):
        subprocess.run(command, check=True, capture_output=True, cwd=folder)

    source = f"git+{PROJECT.as_uri()}"
    if kind == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", folder, PROJECT)
        (source,) = folder.glob("*.whl")
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "install", "--no-deps", source)
    (next(folder.glob("env/lib/*/site-packages")) / "dependencies.pth").write_text(site.getsitepackages()[0])
    return folder / "env/bin/fvflow"


@pytest.mark.parametrize("kind", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_installed_demo_learns_its_clips_offline_beside_a_tasks_py_and_cleans_up(tmp_path, tmp_path_factory, kind):
    (tmp_path / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py", "fastvideo_core.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')")
    trace = tmp_path / "trace"
    watch = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto,sendmmsg", "-s0", "-o", trace] * bool(
        shutil.which("strace")
    )
    run = Run(
        "demo", "--json", env=EMBEDDED, cwd=tmp_path, program=(*watch, installed(kind, tmp_path_factory.mktemp(kind)))
    )
    result = run.finish()
    run.assert_nothing_is_left()
    assert result.status == 0, result.stderr

    scores = result.json
    assert scores["passed"]
    assert scores["ssim_mean"] >= max(scores["ssim_untrained"], scores["ssim_wrong_clip"]) + 0.2
    assert scores["ssim_reconstruction"] > scores["ssim_mean"] > scores["ssim_flat"] + 0.2
    assert [reference.frames(video["video"], 99).shape for video in scores["videos"]] == [(17, 3, 64, 64)] * 4
    if watch:
        addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]*)"', trace.read_text()))
        assert "127.0.0.1" in addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_whole_dag_runs_on_real_clips_with_one_logical_gpu(tmp_path, real_clips, services):
    height, width, frames = 240, 416, 5
    config = {
        "model_path": "tiny",
        "output_dir": str(tmp_path),
        "gpus_per_worker": 1,
        "preprocess": {
            "input": str(real_clips / "validation.json"),
            "max_height": height,
            "max_width": width,
            "num_frames": frames,
        },
        "train": {"max_train_steps": 2},
        "validation": {"validation_dataset_file": str(real_clips / "validation.json"), "num_inference_steps": 2},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    summary = fvflow("run", tmp_path / "run.yaml", "--json", env=services).json
    assert (summary["passed"], summary["preprocess"]["written"], summary["train"]["steps"]) == (True, 3, 2)
    for metric in ("ssim", "ms_ssim"):
        assert 0 <= summary[f"{metric}_min"] <= summary[f"{metric}_mean"] <= summary[f"{metric}_max"] < 1
    for row in raw_rows(tmp_path / "dataset"):
        video = reference.frames(real_clips / row["file_name"], frames, height, width)
        reference.assert_close(row["vae_latent"], reference.posterior(video).mean[0])
        reference.assert_close(row["text_embedding"], reference.text(row["caption"]))


@pytest.mark.slow
def test_the_real_clips_match_diffusers_at_their_full_size(tmp_path, real_clips):
    build(real_clips / "validation.json", tmp_path, max_height=480, max_width=832, num_frames=77)
    rows = raw_rows(tmp_path)
    assert [row["vae_latent"].shape for row in rows] == [(16, 20, 60, 104)] * 3
    for row in rows:
        reference.assert_close(
            row["vae_latent"], reference.posterior(reference.frames(real_clips / row["file_name"], 77)).mean[0]
        )


@pytest.fixture
def dataset(tmp_path):
    """With two lengths, so that ranks get batches of different shapes."""
    write_sample(sidecar_folder(tmp_path / "in", 2), "short.mp4", "short", count=5)
    build(tmp_path / "in", tmp_path / "data", frame_buckets="5")
    return tmp_path / "data"


def test_two_ranks_reach_the_weights_of_one_process(tmp_path, dataset, services):
    flags = ["--model_path", "tiny", "--data_path", dataset, "--max_train_steps", 4, "--learning_rate", 1e-4]
    summary = fvflow(
        "train",
        *flags,
        "--output_dir",
        tmp_path / "two",
        "--num_gpus",
        2,
        "--train_batch_size",
        2,
        "--json",
        env=services,
    ).json
    (tmp_path / "one").mkdir()
    alone = {"output_dir": tmp_path / "one", "max_train_steps": 4, "learning_rate": 1e-4, "train_batch_size": 4}
    train(TrainSettings(model_path="tiny", data_path=dataset, **alone), World(0, 1, torch.device("cpu")))

    one, two = (
        [json.loads(line) for line in (tmp_path / run / "metrics.jsonl").read_text().splitlines()]
        for run in ("one", "two")
    )
    for name in ("train_loss", "grad_norm"):
        assert [line[name] for line in two] == pytest.approx([line[name] for line in one], rel=1e-3)
    name = "transformer/diffusion_pytorch_model.safetensors"
    torch.testing.assert_close(
        load_file(f"{summary['export']}/{name}"), load_file(tmp_path / "one/export" / name), atol=3e-5, rtol=0
    )


def test_an_untrained_model_fails_the_gate(tmp_path, dataset, services):
    flags = ["--data-path", dataset, "--output-dir", tmp_path / "videos", "--num-inference-steps", 2, "--min-ssim", 0.5]
    summary = fvflow("validate", "--model-path", "tiny", *flags, "--json", env=services, status=1).json
    assert (summary["passed"], len(summary["videos"])) == (False, 3)
    assert json.loads((tmp_path / "videos/ssim.json").read_text())["ssim_mean"] == summary["ssim_mean"] < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_stopping_training_ends_torchrun_and_its_ranks(tmp_path, dataset, services, how):
    flags = ["--model-path", "tiny", "--data-path", dataset, "--max-train-steps", 10**6, "--nproc-per-node", 2]
    run = Run("train", *flags, "--output-dir", tmp_path / "run", env=services)
    run.wait_for((tmp_path / "run/metrics.jsonl").exists)
    run.process.send_signal(how)
    assert "Traceback" not in run.finish().stderr
    run.assert_nothing_is_left()


@pytest.mark.slow
def test_a_ranks_refusal_reaches_the_user_as_one_message(tmp_path, dataset, services):
    flags = ["--model-path", "tiny-i2v", "--data-path", dataset, "--output-dir", tmp_path / "run"]
    assert "lacks the column first_frame_latent_bytes" in fvflow("train", *flags, env=services, status=2).stderr
