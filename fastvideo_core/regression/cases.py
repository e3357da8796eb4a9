"""A case is one model and dataset that the nightly works through. These are the default ones."""

from dataclasses import dataclass
from typing import Any

from fastvideo_core.models.tiny.demo import SIZE

TRAINED = ("t2v", "i2v")
ROLLOUT = "rollout"


@dataclass(frozen=True)
class Case:
    """What a case was asked for. Its stages wrote to dataset/, train/ and validation/ in a folder of its name."""

    name: str
    settings: dict[str, Any]  # as stage.name
    min_ssim: float | None = None
    validation_seconds: float | None = None


def tiny_cases(clips: str) -> dict[str, dict[str, Any]]:
    preprocess = {"input": clips, "max_height": SIZE, "max_width": SIZE, "num_frames": 9}
    train = {
        "max_train_steps": 300,
        "train_batch_size": 4,
        "learning_rate": 4e-3,
        "flow_shift": 8,
        "lr_scheduler": "linear",
        "lr_warmup_steps": 20,
        "training_cfg_rate": 0,
        "mixed_precision": "no",
        "nproc_per_node": 1,
    }
    validation = {"num_inference_steps": 10, "guidance_scale": 1, "min_ssim": 0.45, "transformer_precision": "fp32"}
    stages = {"preprocess": preprocess, "train": train, "validation": validation}
    return {
        "t2v": {"model_path": "tiny", **stages},
        "i2v": {"model_path": "tiny-i2v", **stages},
        ROLLOUT: {"model_path": "tiny", **preprocess, "num_inference_steps": 8, "guidance_scale": 2},
    }
