"""The two tiny configs of `fvflow distill`, over three seeds, against their targets.

Each student is judged on 8 prompts with 6 videos each, by its energy distance from the teacher's videos at 20 guided
steps.

The Self-Forcing config's ODE initialisation is short, at 50 steps. With 80 or 300 steps, the initialisation alone
reaches a distance of 0.24 to 0.38, because it fits the tiny teacher's own samples. Self-Forcing then restores the
detail, but only matches that distance, and the gate requires a student to beat its initialisation.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml

from fastvideo_core import build_dataset, judge_student, train_model
from fastvideo_core.errors import WorkError
from fastvideo_core.models.devices import default_device, device_name
from flows.distill_settings import DistillSettings

CONFIGS = Path(__file__).parents[1] / "deployments/configs"
_SEEDS = (0, 1, 2)
_MAX_TRAINING_SECONDS = 600


def distilled(name: str, root: Path, **train: Any) -> tuple[dict[str, Any], float]:
    """Run a config's stages in this process, and return the student's evaluation and the total training seconds."""
    config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    run = root / "-".join(map(str, train.values()))
    config["train"] |= {"output_dir": str(run / "train"), "wandb_mode": "disabled"} | train
    if "ode_init" in config:
        config["ode_init"] |= {"output_dir": str(root / f"ode_init-{train.get('seed')}"), "seed": train.get("seed", 42)}
    settings = DistillSettings.parse(config | {"output_dir": str(root)})
    Path(settings.prompts_file).parent.mkdir(parents=True, exist_ok=True)
    Path(settings.prompts_file).write_text(json.dumps([{"caption": prompt} for prompt in settings.prompts]))
    for dataset in settings.datasets.values():
        build_dataset(dataset)
    seconds = sum((done := train_model(each)).steps * (done.avg_step_time or 0) for each in settings.runs.values())
    try:
        return judge_student(settings.judge).model_dump(), seconds
    except WorkError as error:
        return error.summary, seconds


def main(names: list[str]) -> None:
    print(f"On {device_name(default_device())}, with {torch.get_num_threads()} threads:")
    missed = []
    for name in names:
        with tempfile.TemporaryDirectory() as root:
            for seed in _SEEDS:
                judged, seconds = distilled(name, Path(root), seed=seed)
                distances = ", ".join(f"{who} {each['energy_distance']:.3f}" for who, each in judged["scores"].items())
                shares = "detail {detail:.2f}, motion {motion:.2f}, diversity {diversity:.2f}"
                shares = shares.format(**judged["scores"]["student"])
                print(f"{name}, seed {seed}, {seconds:.0f} s of training: {distances}; {shares}", flush=True)
                missed += [
                    f"{name}, seed {seed}: {each['finding']}" for each in judged["criteria"] if not each["passed"]
                ]
                missed += [f"{name}, seed {seed}: over {_MAX_TRAINING_SECONDS} s"] * (seconds > _MAX_TRAINING_SECONDS)
    sys.exit("Missed:\n" + "\n".join(missed) if missed else 0)


if __name__ == "__main__":
    main(sys.argv[1:] or ["tiny-dmd", "tiny-self-forcing"])
