"""Runs the GPU tests and benchmarks, and writes one JSON file: `python -m benchmarks.gpu [PART]...`.

Each part is a process of its own, and is ended after 8 minutes. A later call adds its parts to the same file.

It builds the full-size models with seeded weights, and needs no network, Prefect, Ray or S3. Besides torch,
transformers, pyarrow and pytest, it needs diffusers, peft, av, pydantic, platformdirs, tenacity, torchdata and
pytorch-msssim.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from fastvideo_core.models.devices import default_device, device_name

PARTS = {
    "tests": [],
    "races": ["doctor"],
    "training": ["step", "packing"],
    "backward": ["backward_shares"],
    "preprocessing": ["preprocessing", "text"],
    "vae": ["vae_checks", "vae_speed"],
    "vsa": ["vsa"],
    "rollout": ["rollout"],
    "draft": ["draft"],
    "memory": ["training_memory", "vae_memory", "decoding_memory"],
    "small_card": ["small_card"],
}
_TIMEOUT_SECONDS = 470


def run_part(name: str, root: Path) -> dict[str, Any]:
    result_file = root / f"{name}.out"
    started = time.perf_counter()
    arguments = ["benchmarks.models", *PARTS[name], "--root", str(root), "--json", str(result_file)]
    if name == "tests":
        arguments = ["pytest", "-q", "-m", "gpu", "tests/gpu", "--ignore=tests/gpu/test_assignment.py"]  # it needs Ray
        arguments.append(f"--junitxml={result_file}")
    try:
        passed = (
            subprocess.run([sys.executable, "-m", *arguments], timeout=_TIMEOUT_SECONDS, check=False).returncode == 0
        )
    except subprocess.TimeoutExpired:
        passed = False
    figures = []
    if result_file.exists():
        figures = (
            [ElementTree.parse(result_file).getroot()[0].attrib]
            if name == "tests"
            else json.loads(result_file.read_text())
        )
    return {"passed": passed, "seconds": round(time.perf_counter() - started), "figures": figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    machine = {"device": device_name(default_device()), "torch": torch.__version__}
    names = arguments.parts or list(PARTS)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            results[name] = machine | run_part(name, Path(scratch))
            arguments.output.write_text(json.dumps(results, indent=1))
    return not all(results[name]["passed"] for name in names)


if __name__ == "__main__":
    sys.exit(main())
