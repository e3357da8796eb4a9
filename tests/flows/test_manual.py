"""Runs the shell examples of the manual pages that no other test covers, with the tiny model in place of Wan."""

import json
import shutil
import signal

import pytest

from benchmarks.published import write_configs
from fastvideo_core import open_dataset
from fastvideo_core.files.locations import filesystem
from fastvideo_core.files.storage import Storage
from tests.support import reference
from tests.support.datasets import assert_same_rows, build, live_files
from tests.support.manual import WAN, run_shell, shell_blocks, start_shell
from tests.support.media import sidecar_folder, write_sample
from tests.support.training import OWN_NETWORK, QUICK, metrics, needs_own_network

SMALL = "tiny --max-height 32 --max-width 32 --num-frames 9"

pytestmark = pytest.mark.slow


def test_large_datasets_guide_resumes_repairs_and_updates_a_dataset_in_s3(tmp_path, bucket, services):
    changes = {"s3://my-bucket": bucket, WAN: f"{SMALL} --samples-per-file 2"}
    first, after_a_crash, repair, update = shell_blocks("docs/guides/large-datasets.md", changes)
    clips = sidecar_folder(tmp_path / "clips", 40)
    data = f"{bucket}/data"
    (fs, root) = filesystem(bucket)
    fs.put(str(clips), f"{root}/clips", recursive=True)

    # Kill the build after two shards. The next run does not encode the finished shards again.
    run = start_shell(first, tmp_path, services)
    run.wait_for(lambda: len(Storage(data).children("_fvflow/staged/receipts")) >= 2)
    run.signal_everything(signal.SIGKILL)
    assert run.finish().status == -signal.SIGKILL
    finished = len(Storage(data).children("_fvflow/staged/receipts"))
    resumed = run_shell(f"{after_a_crash.strip()} --json > resumed.json", tmp_path, services)
    assert 0 < json.loads((tmp_path / "resumed.json").read_text())["encoded"]["vae"] <= 40 - 2 * finished, resumed

    # Flip one bit. The repair encodes only the damaged latent.
    damaged = bytearray(fs.cat_file(shard := live_files(data)[3]))
    damaged[600] ^= 1  # in the first row's latent
    fs.pipe_file(shard, bytes(damaged))
    assert "Encoded: vae 1, text 0" in run_shell(repair, tmp_path, services).stdout

    # Add a clip and edit a caption. The update encodes only those.
    write_sample(clips, "new.mp4", "a new clip")
    (clips / "7.txt").write_text("another caption")
    for name in ("new.mp4", "new.txt", "7.txt"):
        fs.put_file(str(clips / name), f"{root}/clips/{name}")
    assert "Encoded: vae 1, text 2" in run_shell(update, tmp_path, services).stdout
    assert Storage(data).sizes("_fvflow/retired") == {}
    assert "<video" in (tmp_path / "report.html").read_text()
    build(clips, tmp_path / "fresh")
    assert_same_rows(data, tmp_path / "fresh")


def test_fastvideo_migration_guide_builds_a_dataset_from_a_merge_file(tmp_path, services):
    sidecar_folder(tmp_path / "data/videos", 1)
    (tmp_path / "data/a.json").write_text('[{"path": "0.mp4", "cap": ["a clip"]}]')
    (tmp_path / "data/merge.txt").write_text("data/videos,data/a.json")
    changes = {WAN: "tiny", "480 --max_width 832 --num_frames 77": "32 --max_width 32 --num_frames 9"}
    run_shell("".join(shell_blocks("docs/guides/from-fastvideo.md", changes)), tmp_path, services)
    assert [row["caption"] for row in open_dataset(str(tmp_path / "data/processed"))] == ["a clip"]


def test_reference_examples_write_verdicts_and_calibrate_rollouts(tmp_path):
    for name, frames in (("short.mp4", 9), ("long.mp4", 81)):
        write_sample(tmp_path / "clips", name, "a clip", count=frames, height=32, width=56)
    run_shell("".join(shell_blocks("docs/reference/inputs.md")), tmp_path)
    verdicts = map(json.loads, (tmp_path / "verdicts.jsonl").read_text().splitlines())
    assert {each["file_name"]: each["reason"] for each in verdicts} == {"long.mp4": "ok", "short.mp4": "too_short"}
    (tmp_path / "prompts.txt").write_text("a red disc\n")
    printed = run_shell("".join(shell_blocks("docs/reference/formats.md", {WAN: SMALL})), tmp_path).stdout
    assert "adams" in printed
    assert "for one worker" in printed


def test_reference_examples_plan_memory_train_an_fp8_lora_and_pack_samples(tmp_path, services):
    # The training page: a dry run for a 14B model, then a LoRA.
    large = "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
    write_configs(large, tmp_path / large)
    changes = {"Wan-AI/Wan2.2-T2V-A14B-Diffusers": "tiny --max-train-steps 2 --validation-sampling-steps 2"}
    dry_run, lora = shell_blocks("docs/reference/training.md", changes)
    assert json.loads(run_shell(f"{dry_run.strip()} --json", tmp_path).stdout)["fits"]
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "out")
    run_shell(lora, tmp_path, services)
    assert (tmp_path / "lora/export/comfyui_lora.safetensors").stat().st_size

    # The packing page.
    shutil.move(tmp_path / "out", tmp_path / "video-dataset")
    build(tmp_path / "in", tmp_path / "image-dataset", num_frames=1)
    (packs,) = shell_blocks("docs/reference/packing.md")
    assert json.loads(run_shell(f"{packs.strip()} --json", tmp_path).stdout)["samples"] == 2 * 3 + 2


def test_clusters_guide_trains_under_the_users_own_torchrun(tmp_path):
    """The page's other commands need Slurm or Kubernetes. tests/deployments checks what they are given."""
    needs_own_network()
    _, _, torchrun = shell_blocks("docs/guides/clusters.md")
    build(sidecar_folder(tmp_path / "in", 2), tmp_path / "data")
    (tmp_path / "settings.yaml").write_text(json.dumps(QUICK | {"data_path": "data", "output_dir": "run"}))
    run_shell(torchrun, tmp_path, {"GLOO_SOCKET_IFNAME": "lo"}, OWN_NETWORK)
    assert metrics(tmp_path / "run")[-1]["step"] == 3


def test_pretraining_script_writes_every_weights_file_of_the_tiny_models(tmp_path):
    (pretrain,) = shell_blocks("CONTRIBUTING.md")
    run_shell(f"{pretrain.strip()} --steps 3", tmp_path)
    written = {path.relative_to(tmp_path / "new-weights") for path in tmp_path.rglob("*.safetensors")}
    assert written == {path.relative_to(reference.WEIGHTS) for path in reference.WEIGHTS.rglob("*.safetensors")}
