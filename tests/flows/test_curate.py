"""`fvflow curate` on Prefect and Ray, and as the first stage of a pipeline."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from fastvideo_core import open_dataset, train_model
from fastvideo_core.errors import RequestError
from flows.settings import PipelineSettings
from tests.support.datasets import NOTHING
from tests.support.footage import edit, endpoint, film, rows_of, save, shot
from tests.support.manual import code_below, run_shell, shell_blocks
from tests.support.media import write_times
from tests.support.processes import EMBEDDED, ONLINE, REPORT_IMPORTS, Run, fvflow
from tests.support.vision import picture_model, text_model
from tests.support.web import http_status

SMALL_CAPTIONER = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def test_curate_runs_on_actors_and_refiltering_needs_neither_prefect_nor_ray(tmp_path, services, served):
    film(tmp_path / "in/a.mp4", shot(1), shot(2), shot(3, 4))
    flags = ["curate", "--input", tmp_path / "in", "--output-dir", tmp_path / "out", "--json"]

    # The captioning endpoint answers its first request with HTTP 400.
    answers = iter([400])
    with endpoint(lambda frames: next(answers, "a pan")) as server:
        flags += ["--captioner", server.url, "--captioner-model", "seer"]
        first = fvflow(*flags, env=services).json
    assert [first[name] for name in ("videos", "clips", "kept", "dropped", "decoded")] == [1, 3, 2, 1, 1]
    assert [row["caption"] for row in rows_of(tmp_path / "out")] == ["a pan", "a pan", ""]
    assert len(server.asked) == 3

    # The flow run has a table of the clips by reason.
    (run,) = served.request(
        "/flow_runs/filter", {"flows": {"name": {"any_": ["curate"]}}, "sort": "START_TIME_DESC", "limit": 1}
    )
    assert [(row["reason"], row["clips"]) for row in served.table(run["id"], "clips")] == [
        ("kept", 2),
        ("too_short", 1),
    ]

    # It links to the folder's own page.
    link = re.search(r"\((http[^)]+)\)", served.artifacts(run["id"])["live-page"]["data"])[1]
    assert http_status(link, served.headers) == 200

    # Drop a clip in the table and run again: nothing is decoded, and no heavy library is imported.
    edit(tmp_path / "out", 0, keep="false")
    again = fvflow(*flags, env=EMBEDDED, program=(sys.executable, "-c", REPORT_IMPORTS))
    assert again.json["kept"] == 1
    assert again.json["decoded"] == 0
    assert "imported:\n" in again.stderr


@pytest.mark.slow
def test_pictures_phrases_and_captions_are_embedded_on_actors(tmp_path, services):
    film(tmp_path / "in/a.mp4", shot(1), shot(2))
    (tmp_path / "in/a.txt").write_text("a pan")
    Image.fromarray(shot(2)[12]).save(tmp_path / "wanted.png")
    flags = ["curate", "--input", tmp_path / "in", "--output-dir", tmp_path / "out", "--json", "--check-captions"]
    flags += ["--embedder", picture_model(tmp_path / "pictures"), "--text-model", text_model(tmp_path / "texts")]
    flags += ["--keep-like", tmp_path / "wanted.png", "--likeness-threshold", "0", "--match-threshold=-100"]
    fvflow(*flags, "--keep-showing", "a hill, at dusk", "--keep-showing", "a lake", env=services)
    first, second = rows_of(tmp_path / "out")
    assert float(second["keep_like"]) > float(first["keep_like"])
    assert first["keep_showing"] != second["keep_showing"]
    assert first["caption_fit"] != second["caption_fit"]

    # The embeddings are stored, so one of the phrases alone needs no worker.
    again = fvflow(
        *flags, "--keep-showing", "a hill, at dusk", env=EMBEDDED, program=(sys.executable, "-c", REPORT_IMPORTS)
    )
    assert "imported:\n" in again.stderr


def test_pipeline_with_curate_preprocesses_the_curated_clips():
    config = {"model_path": "tiny", "output_dir": "/out", "workers": 2, "curate": {"input": "/raw"}}
    settings = PipelineSettings.parse(config)
    assert settings.preprocess.input == ["/out/curation/clips.csv"]
    assert settings.curate.workers == 2
    assert PipelineSettings.parse(settings.model_dump(mode="json")) == settings
    with pytest.raises(RequestError, match="would not read what curate keeps"):
        PipelineSettings.parse(config | {"preprocess": {"input": "/clips"}})


@pytest.mark.slow
def test_killed_curate_run_keeps_the_captions_it_already_received(tmp_path, services):
    film(tmp_path / "in/a.mp4", *(shot(seed, 16) for seed in range(12)))
    flags = ["curate", "--input", tmp_path / "in", "--output-dir", tmp_path / "out", "--json"]

    def answer(frames):
        if len(server.asked) > 8:
            run.process.send_signal(signal.SIGKILL)
            return 400
        return "a pan"

    with endpoint(answer) as server:
        run = Run(*flags, "--captioner", server.url, env=services)
        assert run.finish().status == -signal.SIGKILL
        server.answer = lambda frames: "a pan"
        summary = fvflow(*flags, "--captioner", server.url, env=services).json

    # Eight of the twelve captions arrived before the kill.
    assert summary["kept"] == 12
    assert summary["captioned"] == 4


@pytest.mark.slow
def test_real_models_caption_clips_and_detect_a_mirrored_duplicate(tmp_path, real_footage):
    """Curation runs in a separate process, which is allowed to download the models from the Hub."""
    import av
    import numpy as np

    with av.open(real_footage / "testvideo.mp4") as video:
        frames = [
            each.to_ndarray(format="rgb24", width=640, height=360)
            for at, each in enumerate(video.decode())
            if at in (100, 280)
        ]
    for name, frame in {"a leaf": frames[0], "deer": frames[1], "deer mirrored": frames[1][:, ::-1]}.items():
        film(tmp_path / f"in/{name}.mp4", np.stack([frame] * (20 if "mirrored" in name else 24)))
    (tmp_path / "in/a leaf.txt").write_text("a leaf")
    settings = {
        "input": str(tmp_path / "in"),
        "output_dir": str(tmp_path / "out"),
        "min_motion": 0,
        "caption_frames": 1,
    }
    settings |= {"picture_model": "facebook/dinov2-small", "captioner": SMALL_CAPTIONER, "caption_tokens": 30}
    fvflow(program=(sys.executable, "-c", f"from fastvideo_core import *; curate_clips({settings})"), env=ONLINE)
    rows = {Path(row["file_name"]).stem: row for row in rows_of(tmp_path / "out")}
    assert {name: row["reason"] for name, row in rows.items()} == {
        "a leaf": "",
        "deer": "",
        "deer mirrored": "duplicate",
    }
    assert "deer" in rows["deer"]["caption"].lower()
    assert rows["deer"]["caption_by"] == f"model:{SMALL_CAPTIONER}"


@pytest.mark.slow
def test_raw_footage_guide_trains_and_compares_a_lora_and_picks_up_a_caption_edit(tmp_path, real_footage):
    shutil.copytree(real_footage, tmp_path / "footage")
    (tmp_path / "footage.yaml").write_text(config := code_below("docs/guides/raw-footage.md", "Run it", "yaml"))
    (script,) = shell_blocks("docs/guides/raw-footage.md", {"run footage.yaml": "run footage.yaml --json > run.json"})
    env = EMBEDDED | ONLINE | {"OMP_NUM_THREADS": str(os.cpu_count())}
    out = tmp_path / "film"

    def run():
        run_shell(script, tmp_path, env)
        kept = [row for row in rows_of(out / "curation") if row["keep"] == "true"]
        assert sorted(row["caption"] for row in open_dataset(str(out / "dataset"))) == sorted(
            row["caption"] for row in kept
        )
        return json.loads((tmp_path / "run.json").read_text()), kept

    # The first run goes from the footage to a comparison.
    summary, kept = run()
    assert {row["caption_by"] for row in kept} == {f"model:{SMALL_CAPTIONER}"}
    assert summary["curate"]["videos"] == 4
    assert len(kept) == 6
    assert summary["preprocess"]["rejected"] == 0
    assert [0 < video["ssim_mean"] != video["base_ssim_mean"] for video in summary["videos"]] == [True, True]
    assert {cell["step"] for cell in summary["compare"]["cells"]} == {0, 10, 20}
    stored_videos = write_times(out / "comparison/cells")
    again, _ = run()
    assert [again["curate"]["decoded"], again["compare"]["generated"]] == [0, 0]
    assert write_times(out / "comparison/cells") == stored_videos
    assert again["train"]["resumed_from"] == 20
    assert fvflow("report", out, "--previews", 0, "--json").json["sections"][0] == "curation"

    # Edit a caption and restart training: only that caption is encoded again.
    edit(out / "curation", rows_of(out / "curation").index(kept[0]), caption="my own words")
    (tmp_path / "footage.yaml").write_text(config.replace("train:\n", "train:\n  on_change: restart\n"))
    summary, kept = run()
    assert summary["curate"]["decoded"] == 0
    assert summary["preprocess"]["encoded"] == NOTHING | {"text": 1}
    assert kept[0]["caption"] == "my own words"
    assert summary["train"]["steps"] == 20
    assert summary["train"]["resumed_from"] == 0


@pytest.mark.slow
def test_pipeline_trains_only_on_kept_clips_after_edits_renames_and_interruptions(tmp_path, real_footage, services):
    footage = Path(shutil.copytree(real_footage, tmp_path / "footage"))
    out = tmp_path / "film"
    footage.chmod(0o755)
    train = {"lora_rank": 4, "learning_rate": 1e-3, "max_train_steps": 200, "snapshot_steps": 100}
    train |= {"checkpointing_steps": 5, "held_out_samples": 1, "variants": "stock"}
    config = {
        "model_path": "tiny",
        "output_dir": str(out),
        "curate": {"input": str(footage)},
        "preprocess": {"max_height": 32, "max_width": 32, "num_frames": 9, "aspect_buckets": "auto"}
        | {"default_caption": "a scene", "force": True},
        "train": train,
        "validation": {"max_samples": 1, "num_inference_steps": 2},
        "compare": {"num_inference_steps": 2},
    }

    def start(**changes):
        (tmp_path / "job.json").write_text(json.dumps(config | {"train": train | changes}))
        return Run("run", tmp_path / "job.json", "--json", env=services)

    def stop_in_training(run):
        def checkpoints():
            return {path.stat().st_mtime_ns for path in out.glob("train/checkpoints/*/checkpoint.json")}

        before = checkpoints()
        run.wait_for(lambda: checkpoints() - before)
        run.process.send_signal(signal.SIGTERM)
        assert run.finish().status != 0

    # Run until the first checkpoint.
    stop_in_training(start())

    # In the clip table, drop one clip, delete another, and caption the rest of that film.
    rows = rows_of(out / "curation")
    dropped, deleted, *remaining = [row for row in rows if row["keep"] == "true" and "sintel" in row["file_name"]]
    dropped["keep"] = "false"
    rows.remove(deleted)
    expected = {("sintel-30s.mp4", "a scene")}  # the pan over rooftops, under the film's old name
    for row in remaining:
        row["caption"] = f"the shot at {row['start']}"
        expected.add(("phone-pq.mp4", row["caption"]))
    save(out / "curation", rows)

    # Swap the names of two source files.
    (footage / "sintel-30s.mp4").rename(footage / "film.mp4")
    (footage / "phone-pq.mp4").rename(footage / "sintel-30s.mp4")
    (footage / "film.mp4").rename(footage / "phone-pq.mp4")

    # The data has changed, so resuming is refused.
    refused = start().finish()
    assert refused.status == 2
    assert "restart" in refused.json["error"]

    # Restart, interrupt again, and resume to the end.
    stop_in_training(start(on_change="restart"))
    summary = start().finish().json

    stopped_at = summary["train"]["resumed_from"]
    assert stopped_at > 0
    assert {cell["step"] for cell in summary["compare"]["cells"]} == {0, stopped_at, 100, 200}
    stored = [(Path(row["file_name"]).name, row["caption"]) for row in open_dataset(str(out / "dataset"))]
    assert sorted(stored) == sorted(expected)
    # A run that never saw the dropped clips, and was never stopped, ends with the same weights.
    train_model(train | {"model_path": "tiny", "data_path": out / "dataset", "output_dir": tmp_path / "unstopped"})
    loras = [
        load_file(run / "export/pytorch_lora_weights.safetensors") for run in (out / "train", tmp_path / "unstopped")
    ]
    torch.testing.assert_close(*loras, atol=1e-4, rtol=0)
