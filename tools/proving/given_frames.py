"""Show that LTX-2 learns to follow given frames: `python -m tools.proving.given_frames MODEL WORK_DIR`.

MODEL is that of `tools.proving.ltx2`, which knows only text. fvflow trains a LoRA on clips with their first frames and
keyframes, and generates videos from the frames of unseen clips. Those have one caption and the same colours, so only
the given frame tells them apart. The script fails unless each kind of frame draws the video towards its own clip.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cyclopts
import numpy as np
from PIL import Image

from fastvideo_core import build_dataset, generate_from_prompts, train_model
from fastvideo_core.media.encoding import PreviewVideo, encode_mp4
from tools.proving.discs import CAPTION, FPS, FRAMES, SIDE, Disc

_TRAINING_CLIPS = 256
_UNSEEN_CLIPS = 12
_MAX_ERROR_RATIO = 0.5  # of a video's error against its own clip, to its mean error against the others
_MIN_WINS = 0.9  # the share of pairs in which a video is nearer to its own clip than to the other


class Trial(NamedTuple):
    field: str  # of a prompt, for the picture
    frame: int
    scored: slice  # the frames near it, but never a first frame, which is copied
    shares_start: bool  # whether all clips begin alike, and their first frame is given too


_TRIALS = {
    "first frame": Trial("image_path", 0, slice(1, 5), shares_start=False),
    "keyframe 16": Trial("keyframe_16", 16, slice(13, 20), shares_start=True),
    "keyframe 20, never trained": Trial("keyframe_20", 20, slice(17, 24), shares_start=True),
    "last frame": Trial("last_image_path", FRAMES - 1, slice(FRAMES - 5, FRAMES), shares_start=True),
}


def prove(model: Path, work_dir: Path, *, steps: int = 500) -> None:
    """Train in WORK_DIR, and print how near the videos are to their own clips, before and after."""
    export = _train(model, work_dir, steps)
    has_passed = True
    print("| Given | Model | Error against its own clip | Against the others | Pairs won |\n|---|---|---|---|---|")
    for name, trial in _TRIALS.items():
        for label, folder in {"base": model, "LoRA": export}.items():
            errors = _errors(folder, trial, work_dir / trial.field)
            own = errors.diagonal()
            others = errors[~np.eye(_UNSEEN_CLIPS, dtype=bool)].reshape(_UNSEEN_CLIPS, -1)
            wins = (own[:, None] < others).mean()
            print(f"| {name} | {label} | {own.mean():.0f} | {others.mean():.0f} | {wins:.0%} |", flush=True)
            if folder == export:
                has_passed &= own.mean() < _MAX_ERROR_RATIO * others.mean() and wins >= _MIN_WINS
    if not has_passed:
        sys.exit("The videos do not follow their own frames.")


def _train(model: Path, work_dir: Path, steps: int) -> Path:
    clips = work_dir / "clips"
    if not clips.exists():
        clips.mkdir(parents=True)
        rng = np.random.default_rng(1)
        for number in range(_TRAINING_CLIPS):
            (clips / f"{number:03}.mp4").write_bytes(encode_mp4(Disc.random(rng).render(), FPS))
            (clips / f"{number:03}.txt").write_text(CAPTION)
    size = {"max_height": SIDE, "max_width": SIDE, "num_frames": FRAMES, "train_fps": FPS}
    data = work_dir / "data"
    build_dataset({"model_path": model, "input": clips, "output_dir": data, "preprocess_task": "flf2v", **size})
    paths = {"model_path": model, "data_path": data, "output_dir": work_dir / "run", "wandb_mode": "disabled"}
    lora = {"lora_rank": 32, "learning_rate": 2e-3, "lr_scheduler": "cosine", "train_batch_size": 4}
    return Path(train_model(paths | lora | {"max_train_steps": steps}).export)


def _errors(model: Path, trial: Trial, folder: Path) -> np.ndarray:
    """Return the mean squared error of each generated video (rows) against each unseen clip (columns)."""
    rng = np.random.default_rng(2)
    discs = [replace(Disc.random(rng), background="blue", colour="yellow") for _ in range(_UNSEEN_CLIPS)]
    if trial.shares_start:
        discs = [replace(disc, start=(SIDE / 2, SIDE / 2)) for disc in discs]
    clips = np.stack([disc.render() for disc in discs])

    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(clips[0, 0]).save(folder / "start.png")
    prompts = []
    for number, clip in enumerate(clips):
        Image.fromarray(clip[trial.frame]).save(folder / f"{number}.png")
        prompts.append({"caption": CAPTION, "image_path": "start.png"} | {trial.field: f"{number}.png"})
    (folder / "prompts.json").write_text(json.dumps(prompts))
    paths = {"model_path": model, "prompt_file": folder / "prompts.json", "output_dir": folder / "videos"}
    size = {"height": SIDE, "width": SIDE, "num_frames": FRAMES, "fps": FPS}
    sampling = {"guidance_scale": 1, "num_inference_steps": 10, "with_audio": False}
    generated = generate_from_prompts(paths | size | sampling).videos

    videos = [PreviewVideo.from_mp4(Path(video.video).read_bytes()).frames[trial.scored] for video in generated]
    references = clips[:, trial.scored].astype(np.float32)
    return np.stack([np.square(references - video).mean(axis=(1, 2, 3, 4)) for video in videos])


if __name__ == "__main__":
    cyclopts.run(prove)
