"""Show that an in-context LoRA learns to follow its control: `python -m tools.proving.control MODEL OUTPUT_DIR`.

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
from tools.proving.discs import CAPTION, FPS, FRAMES, SIDE, Disc

_UNSEEN = 12
_MAX_ERROR_SHARE = 0.5  # of the distance from the other clips' paths


def prove(model: Path, output_dir: Path, *, clips: int = 96, steps: int = 1200, downscale: int = 1) -> None:
    """Train a LoRA on computed edges, and measure how far each generated disc is from its control's."""
    rng = np.random.default_rng(1)
    footage = output_dir / "footage"
    rows = [{"video": _write_clip(Disc.random(rng), footage / f"{number}.mp4")} for number in range(clips)]
    (footage / "dataset.json").write_text(json.dumps([row | {"caption": CAPTION} for row in rows]))
    unseen = [Disc.random(rng) for _ in range(_UNSEEN)]
    controls = [_write_clip(disc, output_dir / f"unseen/{number}.mp4") for number, disc in enumerate(unseen)]
    prompts = output_dir / "unseen/prompts.json"
    prompts.write_text(json.dumps([{"caption": CAPTION, "control": name} for name in controls]))

    size = {"max_height": SIDE, "max_width": SIDE, "num_frames": FRAMES, "train_fps": FPS}
    control = {"compute_control": "edges", "control_downscale": downscale}
    build_dataset({"model_path": model, "input": footage, "output_dir": output_dir / "data", **size, **control})
    lora = {"lora_rank": 32, "learning_rate": 3e-3, "max_train_steps": steps, "export_adapter_only": True}
    train_model({"model_path": model, "data_path": output_dir / "data", "output_dir": output_dir / "run", **lora})

    paths = np.stack([_path_of(disc.render()) for disc in unseen])
    errors = {}
    for name, strength in (("base model", 0), ("LoRA", 1)):
        settings: dict[str, Any] = {
            "model_path": model,
            "lora": f"{output_dir / 'run'}:{strength}",
            "with_audio": False,
        }
        settings |= {"height": SIDE, "width": SIDE, "fps": FPS, "guidance_scale": 1, "num_inference_steps": 12}
        videos = generate_from_prompts(settings | {"prompt_file": prompts, "output_dir": output_dir / "videos"}).videos
        generated = np.stack([_path_of(PreviewVideo.from_mp4(Path(each.video).read_bytes()).frames) for each in videos])
        distances = np.linalg.norm(generated[:, None] - paths[None], axis=-1).mean(-1)  # [video, control]
        own = distances.diagonal().mean()
        others = distances[~np.eye(_UNSEEN, dtype=bool)].mean()
        nearest = (distances.argmin(1) == np.arange(_UNSEEN)).sum()
        print(
            f"{name}: {own:.1f} px from its own control, {others:.1f} from the others; nearest in {nearest}/{_UNSEEN}"
        )
        errors[name] = own / others
    if not errors["LoRA"] < _MAX_ERROR_SHARE < errors["base model"]:
        raise SystemExit("The LoRA has not learned to follow its control.")


def _write_clip(disc: Disc, path: Path) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_bytes(encode_mp4(disc.render(), FPS))
    return path.name


def _path_of(frames: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return the disc's centre in each frame, [T, 2]: that of the pixels which differ most from the background."""
    background = np.median(frames, axis=(1, 2), keepdims=True)
    difference = np.linalg.norm(frames - background, axis=-1)
    is_disc = difference >= difference.max(axis=(1, 2), keepdims=True) / 2
    return np.stack([np.argwhere(frame).mean(0) for frame in is_disc])


if __name__ == "__main__":
    cyclopts.run(prove)
