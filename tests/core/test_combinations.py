"""End-to-end tests of feature combinations, from input clips to a generated video."""

import itertools
import json
import random
from pathlib import Path

import pytest
from PIL import Image

from fastvideo_core import generate_videos
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from tests.support.datasets import assert_same_rows, build
from tests.support.media import textured, write_sample
from tests.support.training import assert_identical, trained

ROLLOUT = {"preprocess_task": "ode_trajectory", "num_inference_steps": 4, "guidance_scale": 1, "block_frames": 1}
TASKS = {
    "t2v": {"model_path": "tiny"},
    "i2v": {"model_path": "tiny-i2v", "preprocess_task": "i2v"},
    "ode": {"model_path": "tiny", **ROLLOUT},
    "i2v-ode": {"model_path": "tiny-i2v", **ROLLOUT},
}
PREPROCESSING = {
    "buckets": {"aspect_buckets": "1:1,1:2", "frame_buckets": "5"},
    "bf16-storage": {"storage_dtype": "bfloat16"},
    "normalised": {"normalize_latents": True, "latent_sampling": "sample"},
    "windows": {"clips_per_video": 2, "do_temporal_sample": True},
    "prompts": {"validation_dataset_file": "in/prompts.json"},
}
TRAINING = {
    "lora": {"lora_rank": 2},
    "packing": {"pack_tokens": 30},
    "streaming": {"loader": "streaming"},
    "bf16": {"mixed_precision": "bf16"},
    "ema": {"ema_decay": 0.5},
    "held-out": {"held_out_samples": 1},
    "cut": {"num_latent_t": 2},
    "recomputed": {"gradient_checkpointing": True},
    "watched": {"validation_steps": 2, "validation_sampling_steps": 1},
}
FEATURES = [*PREPROCESSING, *TRAINING, "s3"]
INCOMPATIBLE = {"packing", "streaming"}
FIRST = [("i2v", "buckets", "bf16-storage", "lora", "packing", "s3")]


def pairwise_combinations(chosen):
    """Return the combinations to add to `chosen` so that each feature is paired with every feature and task."""
    generator = random.Random(0)
    more = []
    uncovered_pairs = {*itertools.combinations(FEATURES, 2), *itertools.product(TASKS, FEATURES)} - {
        ("packing", "streaming")
    }
    for each in chosen:
        uncovered_pairs -= set(itertools.combinations(each, 2))
    while uncovered_pairs:
        candidates = [
            (generator.choice(list(TASKS)), *(name for name in FEATURES if generator.random() < 0.55))
            for _ in range(200)
        ]
        allowed = (each for each in candidates if not INCOMPATIBLE.issubset(each))
        more.append(max(allowed, key=lambda each: len(uncovered_pairs.intersection(itertools.combinations(each, 2)))))
        uncovered_pairs -= set(itertools.combinations(more[-1], 2))
    return more


def options_of(features, table):
    return {name: value for feature in features for name, value in table.get(feature, {}).items()}


@pytest.mark.slow
@pytest.mark.parametrize("features", [*FIRST, *pairwise_combinations(FIRST)], ids="+".join)
def test_feature_combination_works_end_to_end(request, tmp_path, monkeypatch, features):
    monkeypatch.chdir(tmp_path)
    root = request.getfixturevalue("bucket") if "s3" in features else tmp_path
    clips = Path("in")
    task = TASKS[features[0]]
    for name, size in {"a": {}, "b": {}, "long": {"count": 21}, "short": {"count": 5}, "tall": {"height": 64}}.items():
        write_sample(clips, f"{name}.mp4", name, **size)
    Image.fromarray(textured(1)[0]).save("in/still.png")
    Path("in/still.txt").write_text("still")
    Path("in/prompts.json").write_text(json.dumps([{"caption": "long", "video_path": "long.mp4"}]))

    # Build the dataset.
    options = task | options_of(features, PREPROCESSING)
    build(clips, f"{root}/dataset", **options)

    # After the input is edited, an incremental update equals a fresh build.
    Path("in/a.txt").write_text("another caption")
    Path("in/b.mp4").unlink()
    write_sample(clips, "new.mp4", "new")
    encoded = build(clips, f"{root}/dataset", **options)["encoded"]
    assert encoded["vae"] == 1
    assert encoded["text"] == 2
    build(clips, tmp_path / "fresh", **options)
    assert_same_rows(f"{root}/dataset", tmp_path / "fresh", tolerance=0.02 if "bf16-storage" in features else 1e-4)
    assert verify_dataset(f"{root}/dataset").problems == []

    # A resumed run equals an uninterrupted run.
    options = {"model_path": task["model_path"]} | options_of(features, TRAINING)
    options |= {"objective": "ode_init", "block_frames": 1} if "ode" in features[0] else {}
    for run, steps in ((f"{root}/train", 1), (f"{root}/train", 2), (tmp_path / "straight", 2)):
        trained(f"{root}/dataset", run, **options, max_train_steps=steps)
    assert_identical(f"{root}/train", tmp_path / "straight")

    # The export validates, and the report covers the dataset and the run.
    validation_settings = {"model_path": f"{root}/train/export", "output_dir": f"{root}/videos"}
    if "ode" not in features[0]:  # a student takes its own number of steps
        validation_settings["num_inference_steps"] = 1
    assert all(-1 <= video.ssim_mean < 1 for video in generate_videos(validation_settings).videos)
    assert {"dataset", "training"} <= set(write_report(str(root), ReportSettings()).sections)


def test_packing_with_streaming_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(RequestError, match="--pack-tokens needs --loader map"):
        trained(tmp_path / "data", tmp_path / "run", **options_of(INCOMPATIBLE, TRAINING))
    assert list(tmp_path.iterdir()) == []
