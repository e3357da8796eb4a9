"""The demo's clips and settings, and what counts as having learned them."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.tiny.scenes import DEMO_SCENES, Scene

SIZE, FRAMES, FPS = 64, 17, 16
MARGIN = 0.2


def write_clips(location: str, scenes: Sequence[Scene] = DEMO_SCENES, frames: int = FRAMES) -> str:
    """Write each scene and its caption to a folder that holds nothing else, and return the folder."""
    storage = Storage(location)
    names = {f"{scene.texture}.{suffix}" for scene in scenes for suffix in ("mp4", "txt")}
    storage.check_is_ours("the demo", names.issuperset)
    for scene in scenes:
        storage.write(f"{scene.texture}.mp4", encode_mp4(scene.render(frames, SIZE), FPS))
        storage.write(f"{scene.texture}.txt", scene.caption.encode())
    return location


def config(clips: str) -> dict[str, Any]:
    """Return the settings with which the tiny model overfits the clips."""
    return {
        "model_path": "tiny",
        "preprocess": {
            "input": clips,
            "max_height": SIZE,
            "max_width": SIZE,
            "num_frames": FRAMES,
            "samples_per_file": 2,
        },
        "train": {
            "max_train_steps": 800,
            "train_batch_size": 4,
            "learning_rate": 6e-3,
            "flow_shift": 8,
            "lr_scheduler": "linear",
            "lr_warmup_steps": 20,
            "training_cfg_rate": 0,
            "mixed_precision": "no",
            "nproc_per_node": 1,
        },
        "validation": {
            "num_inference_steps": 20,
            "guidance_scale": 1,
            "min_ssim": 0.6,
            "compare_with_base": False,  # the demo does that itself, with the worker that scores its other controls
            "transformer_precision": "fp32",
        },
    }


def has_learned(ssim: float, controls: Mapping[str, float]) -> bool:
    """Tell whether the score is clearly above those that a model could get without learning the clips."""
    return (
        ssim >= max(controls["ssim_untrained"], controls["ssim_wrong_clip"]) + MARGIN and ssim > controls["ssim_flat"]
    )
