"""Compare ways of training by their time to the same held-out loss: `python -m tools.proving.compare MODEL FOLDER`.

Each way fine-tunes the proving model on clips of new textures. For each seed, the target is the lowest held-out loss of
dense training with the exact backward pass. The ways of one seed see the same samples and noise in the same order.
FOLDER keeps the clips and the finished runs, so that a later call trains only what is missing.

The clips are 384x256x41, and 6 of the 32 are held out. The target has a slack of 5% of the fall in the loss. Times
include the measurements of variance, which take a tenth of such short runs. VSA also needs fewer steps here, most
likely because the clips' textures are local.

These shortcuts lost, and fvflow does not have them:
- Training 100 steps at half the height and width first raised the held-out loss at the full size. It reached the target
  later than the default with all three seeds.
- Also sampling a quarter of the feed-forward layers' rows saved 3% of a step, and added 7% to the variance.
- Also sampling the rows of attention to the text saved 1% of 1.3B's arithmetic, and added 3.5% to the variance.
"""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import cyclopts
import torch

from fastvideo_core import build_dataset, train_model
from fastvideo_core.models.devices import default_device, device_name
from tools.proving import clips

EXACT = "exact"
WAYS: dict[str, dict[str, Any]] = {
    EXACT: {"exact_backward": True, "max_train_steps": 80},
    "default": {},
    "vsa": {"VSA_sparsity": 0.9, "VSA_decay_rate": 0.1},
}
_CLIPS = 32
_SLACK = 0.05  # of the fall in the loss. Without it, rounding would decide whether an equal run reaches the lowest loss
_RECIPE = {
    "max_train_steps": 160,
    "learning_rate": 3e-4,
    "lr_warmup_steps": 4,
    "ema_decay": 0.99,  # without the average, the held-out loss is too noisy to tell when it passes the target
    "held_out_samples": 6,
    "held_out_steps": 10,
    "variants": "stock",
    "wandb_mode": "disabled",
}

Steps = list[dict[str, Any]]  # the lines of a run's metrics.jsonl


class _FinishedError(Exception):
    pass


def compare(model: Path, folder: Path, *, ways: Sequence[str] = tuple(WAYS), seeds: Sequence[int] = (0, 1, 2)) -> None:
    """Train each of the WAYS with each of the SEEDS, and print how much sooner it reaches the target."""
    print(f"On {device_name(default_device())}, with {torch.get_num_threads()} threads.")
    prepare_dataset(model, folder)
    for way in ways:
        speeds = []
        for seed in seeds:
            exact = _run(model, folder, EXACT, seed)
            target = _target_of(exact)
            steps = _run(model, folder, way, seed, target, seconds=_seconds_of(exact))
            losses = ", ".join(f"{line['held_out_loss']:.4f}" for line in steps if "held_out_loss" in line)
            print(f"{way}, seed {seed}: held-out losses {losses}", flush=True)
            exact_seconds = _seconds_to_reach(target, exact)
            seconds = _seconds_to_reach(target, steps)
            assert exact_seconds
            if seconds:
                speeds.append(exact_seconds / seconds)
                print(f"  {target:.4f} after {seconds:.0f} s, against {exact_seconds:.0f} s: {speeds[-1]:.2f}x")
            else:
                print(f"  not {target:.4f} after {_seconds_of(steps):.0f} s")
        if len(speeds) == len(seeds):
            print(f"{way}: {geometric_mean(speeds):.2f}x as fast as {EXACT}", flush=True)


def prepare_dataset(model: Path, folder: Path) -> Path:
    if not (folder / "clips").exists():
        clips.write_clips(folder / "clips", _CLIPS)
    size = {"max_height": clips.HEIGHT, "max_width": clips.WIDTH, "num_frames": clips.FRAMES}
    build_dataset({"model_path": model, "input": folder / "clips", "output_dir": folder / "dataset"} | size)
    return folder / "dataset"


def _run(model: Path, folder: Path, way: str, seed: int, target: float = 0, seconds: float = math.inf) -> Steps:
    """Train until the held-out loss reaches the target, or until the steps or seconds run out."""
    run = folder / f"{way}-{seed}"
    result = folder / f"{way}-{seed}.jsonl"

    def stop_if_finished(*_: object) -> None:
        steps = _read_steps(run / "metrics.jsonl")
        if _has_reached(target, steps[-1]) or _seconds_of(steps) > seconds:
            raise _FinishedError

    if not result.exists():
        places = {"model_path": model, "data_path": folder / "dataset", "output_dir": run}
        with suppress(_FinishedError):
            train_model(_RECIPE | WAYS[way] | places | {"seed": seed}, on_progress=stop_if_finished)
        shutil.copy(run / "metrics.jsonl", result)
    return _read_steps(result)


def _read_steps(path: Path) -> Steps:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _seconds_of(steps: Steps) -> float:
    return float(sum(line["step_time"] for line in steps))


def _target_of(exact: Steps) -> float:
    losses: list[float] = [line["held_out_loss"] for line in exact if "held_out_loss" in line]
    return min(losses) + _SLACK * (losses[0] - min(losses))


def _has_reached(target: float, line: Mapping[str, Any]) -> bool:
    return bool(line.get("held_out_loss", math.inf) <= target)


def _seconds_to_reach(target: float, steps: Steps) -> float | None:
    """Add up the steps' times, measurements of variance included, and interpolate between two held-out losses."""
    elapsed = accumulate(line["step_time"] for line in steps)
    scored = [(seconds, line) for seconds, line in zip(elapsed, steps, strict=True) if "held_out_loss" in line]
    for (start, before), (end, after) in pairwise(scored):
        if _has_reached(target, after):
            remaining = (before["held_out_loss"] - target) / (before["held_out_loss"] - after["held_out_loss"])
            return float(start + remaining * (end - start))
    return None


if __name__ == "__main__":
    cyclopts.run(compare)
