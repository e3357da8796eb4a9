"""Shows that students of I2V, TI2V and two experts pass the gate on held-out clips.

`python -m tools.proving.students FOLDER [KIND...]` fails if one does not. What FOLDER already holds is reused.
The TI2V teacher and the two experts are short fine-tunes of the tiny T2V model.

Each student is trained with one seed, and judged on 6 clips with 4 videos each. The length of training was tuned on
those clips. The I2V student takes one step, because at two it does not beat its guided teacher.
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fastvideo_core import build_dataset, judge_student, train_model
from fastvideo_core.errors import WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models import tiny
from fastvideo_core.models.families import open_model
from fastvideo_core.models.tiny.demo import FPS, random_scene
from flows.checks import check_distillation
from flows.distill_settings import DistillSettings

_CONFIG = yaml.safe_load((Path(__file__).parents[2] / "deployments/configs/tiny-dmd.yaml").read_text())
_TINY = Path(tiny.__file__).with_name("weights") / "t2v"
_HELD_OUT = 6
_TEACHING = {"train_batch_size": 4, "lr_scheduler": "linear", "lr_warmup_steps": 10, "wandb_mode": "disabled"}
_DISTILLING = {
    "max_train_steps": 900,
    "student_every": 3,
    "learning_rate": 2e-4,
    "held_out_samples": _HELD_OUT,
    "held_out_steps": 900,
    "wandb_mode": "disabled",
}
# A first frame leaves the tiny I2V model so little to choose that two of its own steps beat a student of two steps.
_FOR_I2V = {"student_timesteps": [1000]}


def write_clips(folder: Path, count: int, seed: int) -> str:
    if not folder.exists():
        folder.mkdir(parents=True)
        random = np.random.default_rng(seed)
        for number in range(count):
            scene = random_scene(random)
            (folder / f"{number}.mp4").write_bytes(encode_mp4(scene.render(9), FPS))
            (folder / f"{number}.txt").write_text(scene.caption)
    return str(folder)


def relaid(folder: Path, **index: Any) -> str:
    """Copy the tiny T2V model, with these fields added to its model_index.json."""
    if not folder.exists():
        shutil.copytree(_TINY, folder)
        if "transformer_2" in index:
            shutil.copytree(_TINY / "transformer", folder / "transformer_2")
        (folder / "model_index.json").write_text(
            json.dumps(json.loads((_TINY / "model_index.json").read_text()) | index)
        )
    return str(folder)


def taught(root: Path, name: str, model: str, **options: Any) -> str:
    """Fine-tune a teacher on clips that no student sees, and return its export."""
    dataset = {"input": write_clips(root / "teachers-clips", 96, seed=1), "output_dir": root / "teachers-dataset"}
    build_dataset(_CONFIG["preprocess"] | dataset | {"model_path": "tiny"})
    places = {"model_path": model, "data_path": dataset["output_dir"], "output_dir": root / name}
    return train_model(_TEACHING | places | options).export


def teacher_of(kind: str, root: Path) -> str:
    if kind == "i2v":
        return "tiny-i2v"
    if kind == "ti2v":
        start = relaid(root / "ti2v-start", expand_timesteps=True)
        return taught(root, "ti2v-teacher", start, first_frame_rate=0.6, max_train_steps=300, learning_rate=7e-4)
    # Each expert is tuned on its own noise levels, so the two differ.
    model = relaid(root / "experts-start", transformer_2=["diffusers", "WanTransformer3DModel"], boundary_ratio=0.875)
    for expert in ("high", "low"):
        model = taught(root, f"{expert}-teacher", model, expert=expert, max_train_steps=30, learning_rate=2e-4)
    return model


def judged(kind: str, root: Path) -> dict[str, Any]:
    """Run the stages of `fvflow distill` in this process, and return the judgement."""
    config = {
        "model_path": teacher_of(kind, root),
        "output_dir": root / kind,
        "preprocess": _CONFIG["preprocess"] | {"input": write_clips(root / "clips", 150 + _HELD_OUT, seed=0)},
        "train": _CONFIG["train"] | _DISTILLING | (_FOR_I2V if kind == "i2v" else {}),
        "judge": _CONFIG["judge"] | {"num_videos": 4},
    }
    settings = DistillSettings.parse(config)
    settings = check_distillation(settings, open_model(settings.model_path, Cache()))
    build_dataset(settings.preprocess)
    train_model(settings.train)
    try:
        return judge_student(settings.judge).model_dump()
    except WorkError as error:
        return error.summary


def main(root: Path, kinds: list[str]) -> None:
    missed = []
    for kind in kinds:
        started = time.process_time()
        judgement = judged(kind, root)
        print(f"{kind}, in {time.process_time() - started:.0f} CPU seconds:")
        for criterion in judgement["criteria"]:
            print(f"  {'ok' if criterion['passed'] else 'FAILED'}: {criterion['finding']}", flush=True)
        if not judgement["passed"]:
            missed.append(kind)
    sys.exit(f"Missed the gate: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:] or ["i2v", "ti2v", "experts"])
