"""Writes the fixtures that every later version must open: `python -m tests.released.write_fixtures SCRATCH`.

Run it once for each format version, before its release. Manifests record SCRATCH, so choose a neutral path.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from fastvideo_core import PackedDataset
from fastvideo_core.format_version import FORMAT_VERSION
from tests.released.recipes import CLIPS, PACKING, ROLLOUTS, TRAINING, packed_samples
from tests.support.media import sidecar_folder
from tests.support.processes import as_flags, fvflow


def write(scratch):
    os.chdir(scratch)
    (sidecar_folder(Path("input"), 4) / "3.mp4").write_bytes(b"")
    Path("input/prompts.json").write_text('[{"caption": "a clip", "video_path": "0.mp4"}]')
    for name, options in (("clips", CLIPS), ("rollouts", ROLLOUTS)):
        fvflow("preprocess", *as_flags(options | {"input": "input", "output_dir": name}))
    for name, steps in (("run", 2), ("longer-run", 4)):
        fvflow("train", *as_flags(TRAINING | {"data_path": "clips", "output_dir": name, "max_train_steps": steps}))
    Path("nightly.json").write_text(json.dumps({"rollout": ROLLOUTS | {"input": "input"}}))
    fvflow("nightly", "--output-dir", "nightly", "--config", "nightly.json", "--accept")

    packs = iter(PackedDataset(PACKING, {"mine": packed_samples()}))
    next(packs)
    state = packs.state_dict()
    Path("packs.json").write_text(json.dumps({"state": state, "following": [next(packs).sample_ids for _ in range(5)]}))

    large_files = ("export", "runs", "report.html")
    machine_specific_files = ("leases", "train.log")  # these contain the host name
    shutil.rmtree("longer-run/checkpoints")
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    shutil.copytree(".", target, ignore=shutil.ignore_patterns(*large_files, *machine_specific_files))


if __name__ == "__main__":
    write(sys.argv[1])
