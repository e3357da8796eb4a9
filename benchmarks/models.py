"""Times the library against plain loops, on CUDA if available: `python -m benchmarks.models [CASE]...`.

It needs only `fastvideo_core`. A GPU gets the full models and frames, and a CPU fewer layers and smaller frames.

fvflow's worker code and the plain loop take turns, and the medians are reported. Timing starts after a warm-up and the
choice of kernel variants.
"""

import argparse
import importlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import wan
from benchmarks.race import FIGURES, ON_CUDA
from fastvideo_core.models.devices import default_device, device_name, release_memory

# Maps each case to its module, which is imported only when the case runs.
CASES = {
    "doctor": "races",
    "preprocessing": "encoding",
    "text": "encoding",
    "vae_checks": "vae_precision",
    "vae_speed": "vae_precision",
    "decoding": "reading",
    "rows": "reading",
    "rollout": "rollouts",
    "solvers": "rollouts",
    "draft": "drafts",
    "step_caches": "drafts",
    "step": "training",
    "backward_shares": "backward",
    "training_memory": "training",
    "packing": "training",
    "vsa": "vsa",
    "vae_memory": "vae_memory",
    "decoding_memory": "vae_memory",
    "small_card": "small_card",
}


def run(names: list[str], root: Path, trained_model: str) -> None:
    scale = replace(wan.FULL if ON_CUDA else wan.SMALL, trained_model=trained_model)
    print(f"On {device_name(default_device())}, with {torch.get_num_threads()} threads: {scale}.")
    if not (root / "model").exists():
        wan.save_model(root / "model", scale)
    for name in names:
        getattr(importlib.import_module(f"benchmarks.{CASES[name]}"), name)(root, scale)
        release_memory()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--root", type=Path, help="a folder that keeps the model and the races between calls")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    parser.add_argument("--trained-model", default="tiny", help="the model on which errors are measured")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"There is no case {min(unknown)}. Choose from {', '.join(CASES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run(arguments.cases or list(CASES), arguments.root or Path(scratch), arguments.trained_model)
        finally:
            if arguments.json:
                arguments.json.write_text(json.dumps(FIGURES))
