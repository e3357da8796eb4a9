"""The default cases of the nightly regression test. A case is one tiny model with its data and training settings."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.models.tiny.demo import DEMO_SCENES, SIZE, random_scene, write_clips

# The names of the cases: those that overfit a model, those that distil one, and one that only stores teacher rollouts.
TRAINED = ("t2v", "i2v")
DISTILLED = ("dmd", "self_forcing")
ROLLOUT = "rollout"

_FRAMES = 9


@dataclass(frozen=True)
class NightlyCase:
    """One case of a nightly run, and its settings. Its stages write into a folder that has the case's name."""

    name: str
    settings: dict[str, Any]  # keyed by "STAGE.SETTING", such as "train.learning_rate"
    min_ssim: float | None = None
    validation_seconds: float | None = None
    measures: MeasureSettings = field(default_factory=MeasureSettings)


def write_tiny_clips(location: str) -> None:
    """Write the default cases' clips: two, so that the model must heed its caption."""
    write_clips(location, DEMO_SCENES[::2], _FRAMES)


def tiny_cases(clips: str) -> dict[str, dict[str, Any]]:
    """Return the settings of each default case, by name. `clips` is the folder that `write_tiny_clips` filled."""
    preprocess = {"input": clips, "max_height": SIZE, "max_width": SIZE, "num_frames": _FRAMES}
    validation = {"num_inference_steps": 10, "guidance_scale": 1, "min_ssim": 0.4, "transformer_precision": "fp32"}

    def overfit(model: str, steps: int, learning_rate: float) -> dict[str, Any]:
        train = {"max_train_steps": steps, "learning_rate": learning_rate, "lr_scheduler": "linear", "flow_shift": 8}
        train |= {"lr_warmup_steps": 20, "train_batch_size": 2, "training_cfg_rate": 0}
        train |= {"mixed_precision": "no", "nproc_per_node": 1}
        return {"model_path": model, "preprocess": preprocess, "train": train, "validation": validation}

    return {
        **{name: _tiny_distillation(name) for name in DISTILLED},
        "t2v": overfit("tiny", 300, 6e-3),
        "i2v": overfit("tiny-i2v", 120, 4e-3),
        ROLLOUT: {"model_path": "tiny", **preprocess, "num_inference_steps": 8, "guidance_scale": 2},
    }


def _tiny_distillation(objective: str) -> dict[str, Any]:
    """Return the settings of a short distillation.

    The student cannot reach the teacher's detail, but must come nearer to the teacher than `fvflow judge`'s other
    candidates. In so short a run, a causal student does so reliably only if it samples in a single step.
    """
    random = np.random.default_rng(0)
    is_causal = objective == "self_forcing"
    train: dict[str, Any] = {"objective": objective, "student_every": 2, "train_batch_size": 2}
    if is_causal:
        train |= {"student_timesteps": "1000", "guidance_scale": 3, "max_train_steps": 200, "block_frames": 1}
    else:
        train |= {"student_timesteps": "1000,500", "guidance_scale": 4, "max_train_steps": 320}
    train |= {"learning_rate": 1e-4, "critic_learning_rate": 6e-4, "betas": "0,0.999", "critic_betas": "0,0.999"}
    train |= {"weight_decay": 1e-4, "max_grad_norm": 1.0}
    start = {"rollouts": {"num_inference_steps": 8}, "ode_init": {"max_train_steps": 30, "learning_rate": 5e-4}}
    judge = {"num_inference_steps": 10, "num_videos": 4, "min_detail": 0.3, "min_diversity": 0.3}
    return {
        "model_path": "tiny",
        "prompts": [random_scene(random).caption for _ in range(4)],
        "preprocess": {"max_height": SIZE, "max_width": SIZE, "num_frames": _FRAMES},
        **(start if is_causal else {}),
        "train": train | {"lr_scheduler": "linear", "mixed_precision": "no", "nproc_per_node": 1},
        "judge": judge | {"transformer_precision": "fp32"},
    }
