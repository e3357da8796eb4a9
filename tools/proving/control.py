"""Show that an in-context LoRA learns to follow its control: `python -m tools.proving.control MODEL WORK_DIR`.

MODEL is the small LTX-2 of `tools.proving.ltx2`. All clips have one caption, so only the control can tell a model where
the disc goes. The script fails unless the videos of unseen clips follow their own controls better than the others'.
"""

import json
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from numpy.typing import NDArray

from fastvideo_core import build_dataset, generate_from_prompts, train_model
from fastvideo_core.media.encoding import PreviewVideo, encode_mp4
from fastvideo_core.media.frames import Pixels
from tools.proving.discs import CAPTION, FPS, FRAMES, SIDE, Disc

_CLIPS = 128
_UNSEEN = 12
_MAX_ERROR_SHARE = 0.5  # of the distance from the other controls' paths, and of the base model's from its own


def prove(model: Path, work_dir: Path, *, steps: int = 600) -> None:
    """Train a LoRA on depth maps, and measure how far each generated disc is from its control's."""
    rng = np.random.default_rng(1)
    table = _write_table([Disc.random(rng) for _ in range(_CLIPS)], work_dir / "footage")
    unseen = [Disc.random(rng) for _ in range(_UNSEEN)]
    rows = json.loads(_write_table(unseen, work_dir / "unseen").read_text())
    prompts = work_dir / "unseen/prompts.json"
    prompts.write_text(json.dumps([{"caption": CAPTION, "control": row["reference_video"]} for row in rows]))

    size = {"max_height": SIDE, "max_width": SIDE, "num_frames": FRAMES, "train_fps": FPS}
    build_dataset({"model_path": model, "input": table, "output_dir": work_dir / "data", **size})
    train_model(
        {
            "model_path": model,
            "data_path": work_dir / "data",
            "output_dir": work_dir / "run",
            "lora_rank": 32,
            "learning_rate": 3e-3,
            "lr_scheduler": "cosine",
            "train_batch_size": 4,
            "max_train_steps": steps,
            "flow_shift": 8,  # as at the real model's size. The disc's place is settled at high noise
            "export_adapter_only": True,
            "wandb_mode": "disabled",
        }
    )

    paths = np.stack([_path_of(disc.render()) for disc in unseen])
    errors = {}
    for name, strength in (("base model", 0), ("LoRA", 1)):
        settings: dict[str, Any] = {"model_path": model, "lora": f"{work_dir / 'run'}:{strength}", "with_audio": False}
        settings |= {"height": SIDE, "width": SIDE, "fps": FPS, "guidance_scale": 1, "num_inference_steps": 12}
        videos = generate_from_prompts(settings | {"prompt_file": prompts, "output_dir": work_dir / "videos"}).videos
        generated = np.stack([_path_of(PreviewVideo.from_mp4(Path(each.video).read_bytes()).frames) for each in videos])
        distances = np.linalg.norm(generated[:, None] - paths[None], axis=-1).mean(-1)  # [video, control], in pixels
        own = distances.diagonal().mean()
        others = distances[~np.eye(_UNSEEN, dtype=bool)].mean()
        nearest = (distances.argmin(1) == np.arange(_UNSEEN)).sum()
        print(f"{name}: {own:.1f} px from its own control, and {others:.1f} from the others.")
        print(f"{name}: nearest to its own control in {nearest} of {_UNSEEN} videos.")
        errors[name] = own, others
    own, others = errors["LoRA"]
    untrained, _ = errors["base model"]  # which is drawn a little towards a bright disc among its tokens
    if own > _MAX_ERROR_SHARE * min(others, untrained):
        raise SystemExit("The LoRA has not learned to follow its control.")


def _write_table(discs: list[Disc], folder: Path) -> Path:
    """Write the clips and their table. Each gets a depth map, which shows no colour."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, disc in enumerate(discs):
        frames = disc.render()
        row = {"caption": CAPTION, "video": f"{number}.mp4", "reference_video": f"{number}_depth.mp4"}
        (folder / row["video"]).write_bytes(encode_mp4(frames, FPS))
        depth = np.repeat(255 * _is_disc(frames).astype(np.uint8)[..., None], 3, axis=-1)
        (folder / row["reference_video"]).write_bytes(encode_mp4(depth, FPS))
        rows.append(row)
    table = folder / "dataset.json"
    table.write_text(json.dumps(rows))
    return table


def _is_disc(frames: Pixels) -> NDArray[np.bool_]:
    """Mark the pixels [T, H, W] that differ most from their frame's background."""
    background = np.median(frames, axis=(1, 2), keepdims=True)
    difference = np.linalg.norm(frames - background, axis=-1)
    return np.asarray(difference >= difference.max(axis=(1, 2), keepdims=True) / 2)


def _path_of(frames: Pixels) -> NDArray[np.float64]:
    """Return the disc's centre in each frame, [T, 2]."""
    return np.stack([np.argwhere(frame).mean(0) for frame in _is_disc(frames)])


if __name__ == "__main__":
    cyclopts.run(prove)
