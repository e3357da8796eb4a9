"""Overfits two LoRAs on purpose, and checks that `fvflow compare` picks a step before the copying begins.

`python -m benchmarks.best_step [FOLDER]`. FOLDER keeps the runs, so that a later call repeats nothing.

Where copying begins is found without anything of `compare`: from the pixels of videos with other seeds. The clips are
drawn by a program, so we know how near to a training clip a new clip of the same subject can come by chance.

The threshold for a copy was set on the run whose held-out clips share takes with its training clips. The tiny model
looks like its clips only once it copies them, so likeness decides neither pick.
"""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastvideo_core import build_dataset, compare_snapshots, generate_from_prompts, open_dataset, train_model
from fastvideo_core.evaluation.best_step import rank_steps
from fastvideo_core.evaluation.comparison_summary import GridCell
from fastvideo_core.media.encoding import decode_mp4, encode_mp4
from fastvideo_core.media.frames import Pixels
from fastvideo_core.models.tiny.demo import DIRECTIONS, FPS, random_scene
from tools.proving.clips import render

_SIZE = 64
_FRAMES = 9
_CLIPS = 12
# By a run's name: how many clips are cut from each take, and how many clips are held out.
_RUNS = {"separate-takes": (1, 8), "shared-takes": (3, 3)}
_CUT_FRAMES = 3  # between the starts of two clips of one take
_NEW_CLIPS = 200  # that show how near a clip comes by chance
_SNAPSHOT_STEPS = 200
_TRAINING = {
    "lora_rank": 32,
    "max_train_steps": 1600,
    "snapshot_steps": _SNAPSHOT_STEPS,
    "train_batch_size": 4,
    "learning_rate": 4e-3,
    "lr_warmup_steps": 400,
    "lr_scheduler": "linear",
    "flow_shift": 8,
    "training_cfg_rate": 0,
    "mixed_precision": "no",
    "variants": "stock",
    "wandb_mode": "disabled",
}
_SAMPLING = {"num_inference_steps": 8, "guidance_scale": 1, "variants": "stock"}
_MODELS = {"picture_model": "facebook/dinov2-small", "text_model": "google/siglip-base-patch16-224"}


def _draw(take: int, cut: int = 0) -> tuple[Pixels, str]:
    """Return a clip of the subject, which is red discs over blue and white checks, and its caption."""
    rng = np.random.default_rng(take)
    direction = list(DIRECTIONS)[take % len(DIRECTIONS)]
    scene = replace(random_scene(rng, ["checks"]), dark="blue", light="white", disc="red", direction=direction)
    start = 16 + cut * _CUT_FRAMES
    return render(scene, rng, height=128)[start : start + _FRAMES, 32 : 32 + _SIZE, 64 : 64 + _SIZE], scene.caption


def overfit(root: Path, clips_of_take: int, held_out: int) -> Path:
    (root / "clips").mkdir(parents=True, exist_ok=True)
    for number in range(_CLIPS):
        frames, caption = _draw(*divmod(number, clips_of_take))
        (root / f"clips/{number}.mp4").write_bytes(encode_mp4(np.ascontiguousarray(frames), FPS))
        (root / f"clips/{number}.txt").write_text(caption)
    size = {"max_height": _SIZE, "max_width": _SIZE, "num_frames": _FRAMES}
    build_dataset({"model_path": "tiny", "input": root / "clips", "output_dir": root / "dataset"} | size)
    places = {"model_path": "tiny", "data_path": root / "dataset", "output_dir": root / "run"}
    train_model(_TRAINING | places | {"held_out_samples": held_out})
    return root / "run"


def _read(video: Path | str) -> Pixels:
    frames, _ = decode_mp4(Path(video).read_bytes())
    return frames


def _pattern(frames: Pixels) -> NDArray[np.float64]:
    """Return the pixels without their mean colour, at length 1. The product of two is their correlation."""
    centred = (frames - frames.mean(axis=(0, 1, 2))).ravel()
    return np.asarray(centred / np.linalg.norm(centred))


def copies_by_step(root: Path) -> dict[int, int]:
    """Count each step's videos that correlate more with a training clip than any new clip of the subject does."""
    held_out = json.loads((root / "run/export/fvflow.json").read_text())["held_out"]
    rows = [row for row in open_dataset(root / "dataset") if row["id"] not in held_out]
    clips = np.stack([_pattern(_read(root / "clips" / row["file_name"])) for row in rows])
    by_chance = max((clips @ _pattern(_draw(_CLIPS + number)[0])).max() for number in range(_NEW_CLIPS))
    print(f"{_NEW_CLIPS} new clips correlate with one of the {len(clips)} training clips by at most {by_chance:.2f}.")

    settings = {"prompt": sorted({row["caption"] for row in rows}), "num_videos": 4, "seed": 1000}
    settings |= {"height": _SIZE, "width": _SIZE, "num_frames": _FRAMES}
    counts = {}
    for step in range(_SNAPSHOT_STEPS, _TRAINING["max_train_steps"] + 1, _SNAPSHOT_STEPS):
        places = {"model_path": root / f"run/export-{step}", "output_dir": root / f"videos/{step}"}
        videos = generate_from_prompts(_SAMPLING | settings | places).videos
        nearest = [(clips @ _pattern(_read(video.video))).max() for video in videos]
        counts[step] = sum(correlation > by_chance for correlation in nearest)
        print(f"Step {step}: {counts[step]} of {len(videos)} videos are copies. The nearest has {max(nearest):.2f}.")
    return counts


def check(root: Path, clips_of_take: int, held_out: int) -> None:
    run = overfit(root, clips_of_take, held_out)
    copies = copies_by_step(root)
    if not any(copies.values()):
        sys.exit("The run did not overfit, so it shows nothing.")
    onset = min(step for step, count in copies.items() if count)
    comparison = compare_snapshots({"run": run} | _SAMPLING | _MODELS)
    if comparison.not_measured:
        sys.exit(f"Not measured: {comparison.not_measured}")
    for row in comparison.trade_off().values():
        print(", ".join(f"{name} {value}" for name, value in row.items() if value))
    print(f"Copying begins at step {onset}. compare's first copy is at step {_first_copy(comparison.cells)}.")
    for name, step in comparison.leaders.items():
        print(f"{name} alone would pick step {step}.")

    without_models = {"output_dir": root / "without-models", "video_store": run / "comparison/cells"}
    plain = compare_snapshots({"run": run} | _SAMPLING | without_models | dict.fromkeys(_MODELS))
    picks = {
        "with everything": comparison.best_step,
        "without the loss, as if no row were held out": rank_steps(comparison.cells, {}).best_step,
        "without the models, as without a network": plain.best_step,
        "with neither": rank_steps(plain.cells, {}).best_step,
    }
    for evidence, step in picks.items():
        print(f"compare {evidence}: step {step}")
    if max(picks.values()) >= onset:
        sys.exit("compare picked a step that copies.")


def _first_copy(cells: Sequence[GridCell]) -> int | None:
    return min((cell.step for cell in cells if cell.is_copy), default=None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
        for run_name, (clips_of_each_take, held_out_clips) in _RUNS.items():
            print(f"{run_name}:")
            check(folder / run_name, clips_of_each_take, held_out_clips)
