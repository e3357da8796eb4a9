"""Tests that combine curation, clip ranges, distillation and other models with the features of test_combinations.py."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

from fastvideo_core import compare_snapshots, generate_from_prompts, generate_videos, judge_student, open_dataset
from fastvideo_core.dataset.cleanup import collect_garbage
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from tests.support import reference
from tests.support.datasets import NOTHING, build, live_files, raw_rows
from tests.support.footage import curate, film, shot
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder, textured, write_sample, write_video
from tests.support.published import write_published
from tests.support.training import assert_identical, column, in_step, metrics, trained

STUDENT = {"student_every": 1, "student_timesteps": "1000,500", "block_frames": 1}
FP8 = {"lora_rank": 2, "base_precision": "fp8"}
TWO_STEPS = {"num_inference_steps": 2}

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_path_for(name):
    write = write_ltx2 if name == "ltx2" else lambda folder: write_published(folder, name)
    return name if name == "tiny" else str(write(Path("model").resolve()))


def train_and_check_resume(data, run, **options):
    """Train two steps with a restart in between, and check the losses against an uninterrupted run."""
    for folder, steps in ((run, 1), (run, 2), ("straight", 2)):
        trained(data, folder, **options, max_train_steps=steps)
    assert column(metrics(run), "train_loss") == column(metrics(Path("straight").resolve()), "train_loss")


def test_clip_range_and_crop_determine_the_bucket():
    video = reference.frames(write_video(Path("in/day.mp4"), textured(0, 48, 64, 96)), 48)
    Path("in/t.csv").write_text(
        "video,start_frame,num_frames,crop,caption\nday.mp4,3,12,32x32+8+0,square\nday.mp4,30,6,16x64+40+0,tall"
    )
    build("in", "data", aspect_buckets="1:1,1:4", frame_buckets="5")
    expected = {"square": video[3:12, :, :32, 8:40], "tall": video[30:35, :, :, 40:56]}
    rows = {row["caption"]: row for row in open_dataset("data")}
    for name, frames in expected.items():
        reference.assert_close(rows[name]["vae_latent"], reference.posterior(frames).mean[0])
    assert len(trained("data", Path("run").resolve(), pack_tokens=30)) == 3


def test_curated_shot_is_conditioned_on_its_own_first_frame():
    video = reference.frames(film(Path("raw/a.mp4"), shot(1), shot(2)), 48)
    Path("raw/a.txt").write_text("a pan")
    curate("raw", "curated")
    build("curated/clips.csv", "data", model_path="tiny-i2v", preprocess_task="i2v", max_height=64, max_width=96)
    for row, first in zip(open_dataset("data"), (0, 24), strict=True):
        reference.assert_close(row["first_frame_latent"], reference.condition(video[first : first + 9]))
        reference.assert_close(row["clip_feature"], reference.clip_feature(video[first:]))
    trained("data", Path("run").resolve(), model_path="tiny-i2v")
    assert len(generate_videos({"model_path": "run", "output_dir": "videos"} | TWO_STEPS).videos) == 2


def test_comparison_videos_play_at_the_training_frame_rate():
    write_video(Path("in/a.mp4"), textured(0, 20), fps=32)
    build("in", "data", default_caption="a clip")
    trained("data", Path("run").resolve(), lora_rank=2)
    compare_snapshots({"run": "run"} | TWO_STEPS)
    assert {PreviewVideo.from_mp4(path.read_bytes()).fps for path in Path("run/comparison").rglob("*.mp4")} == {16}


def test_bucket_is_never_smaller_than_the_model_can_decode():
    write_sample(Path("in"), "a.mp4", "a", height=32, width=128)
    build("in", "data", model_path=model_path_for("ltx2"), max_height=64, max_width=64, aspect_buckets="4:1")
    assert [(row["height"], row["width"]) for row in open_dataset("data")] == [(64, 128)]


def test_training_is_unaffected_by_concurrent_shard_merging_and_gc(output):
    def update():
        write_sample(clips, "new.mp4", "new")
        assert build(clips, output)["merged_shards"] == 12
        collect_garbage(output)

    build(clips := sidecar_folder(Path("in"), 12), output, samples_per_file=1)
    run = {"max_train_steps": 14, "dataloader_num_workers": 0}
    trained(output, uninterrupted := Path("straight").resolve(), **run)
    with in_step(2, update):
        trained(output, disturbed := Path("run").resolve(), **run)
    assert_identical(uninterrupted, disturbed)
    assert collect_garbage(output).removed_files >= 12
    assert len(live_files(output)) == 2
    assert len(raw_rows(output)) == 13


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny", {"objective": "dmd", "pack_tokens": 30, "mixed_precision": "bf16"} | FP8),
        ("tiny", {"objective": "self_forcing", "loader": "streaming", "gradient_checkpointing": True} | FP8),
        ("2.2-ti2v", {"objective": "dmd", "lora_rank": 2, "validation_steps": 2}),
        ("2.2-ti2v", {"objective": "self_forcing", "num_latent_t": 2}),
    ],
    ids=["dmd+fp8+packs+bf16", "self_forcing+fp8+streaming+recomputed", "ti2v+dmd+watched", "ti2v+self_forcing+cut"],
)
def test_student_resumes_generates_and_is_judged(bucket, model, options):
    write_sample(clips := sidecar_folder(Path("in"), 3), "short.mp4", "short", count=5)
    build(
        clips,
        f"{bucket}/data",
        model_path=(model := model_path_for(model)),
        frame_buckets="5",
        storage_dtype="bfloat16",
    )
    options = STUDENT | options | {"model_path": model, "ema_decay": 0.5, "held_out_samples": 1}
    train_and_check_resume(f"{bucket}/data", run := f"{bucket}/run", **options)
    assert len(generate_from_prompts({"model_path": run, "output_dir": "videos", "prompt": "a disc"}).videos) == 1
    with suppress(WorkError):  # after two steps, the verdict is chance
        judge_student({"model_path": run, "output_dir": f"{bucket}/judged", "num_videos": 2, "num_inference_steps": 4})
    scores = json.loads(Storage(f"{bucket}/judged").read("judgement.json"))["scores"]
    assert 0 < scores["student"]["detail"] != scores["unguided"]["detail"]


@pytest.mark.parametrize(("model", "task"), [("ltx2", "flf2v"), ("2.1-flf2v", "flf2v"), ("2.2-ti2v", "i2v")])
def test_curation_to_lora_comparison_works_for_other_models(bucket, model, task):
    film(Path("raw/a.mp4"), shot(1), shot(2), shot(3, 40))
    film(Path("raw/b.mp4"), shot(4, 48, height=96, width=64), fps=32)
    for name in "ab":
        Path(f"raw/{name}.txt").write_text(f"a {name}")
    curate("raw", "curated")

    # Build the dataset. Adding a trigger word encodes only the captions again.
    options = {"model_path": (model := model_path_for(model)), "preprocess_task": task, "storage_dtype": "bfloat16"}
    options |= {
        "max_height": 64,
        "max_width": 96,
        "num_frames": 17,
        "aspect_buckets": "3:2,2:3",
        "clips_per_video": 2,
        "train_fps": 16,
    }
    data = f"{bucket}/dataset"
    assert build("curated/clips.csv", data, **options)["rows"] == 5
    assert build("curated/clips.csv", data, **options, trigger_word="disc")["encoded"] == NOTHING | {"text": 2}
    assert verify_dataset(data).problems == []

    # Train a LoRA, compare its snapshots and write the report.
    options = {"model_path": model, "lora_rank": 2, "snapshot_steps": 1, "held_out_samples": 1, "ema_decay": 0.5}
    options |= {"loader": "streaming", "mixed_precision": "bf16", "validation_steps": 2, "validation_sampling_steps": 2}
    train_and_check_resume(data, run := f"{bucket}/train", **options)
    compared = compare_snapshots({"run": run} | TWO_STEPS).model_dump()
    assert {cell["step"] for cell in compared["cells"]} == {0, 1, 2}
    assert compared["best_step"] in (0, 1, 2)
    assert {"dataset", "training"} <= set(write_report(bucket, ReportSettings()).sections)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("ltx2", {"objective": "dmd"}, "LTX-2 .* Leave out --objective dmd"),
        ("ltx2", {"pack_tokens": 64}, "LTX-2 .* Leave out --pack-tokens"),
        ("2.1-flf2v", {"objective": "self_forcing"}, "is given its last frame"),
        ("2.1-i2v", {"objective": "self_forcing"}, "first frame"),
        ("2.2-t2v", {"objective": "self_forcing"}, "two experts"),
        ("tiny", {"objective": "dmd", "base_precision": "fp8"}, "--lora-rank"),
    ],
    ids=lambda each: json.dumps(each) if isinstance(each, dict) else each[:9],
)
def test_unsupported_combination_is_refused_before_any_work(model, options, reason):
    with pytest.raises(RequestError, match=reason):
        trained("data", "run", model_path=model_path_for(model), **options)
    assert not Path("run").exists()
