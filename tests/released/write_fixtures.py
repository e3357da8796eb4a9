"""Writes the fixtures that every later version must open: `python -m tests.released.write_fixtures SCRATCH`.

Run it once for each format version, before its release. Manifests record SCRATCH, so choose a neutral path.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from fastvideo_core import PackedDataset
from fastvideo_core.evaluation.nightly.folder import NightlyFolder, add_to_history, new_run
from fastvideo_core.evaluation.nightly.inspector import Inspector
from fastvideo_core.executor import LocalExecutor
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.preprocess.stage import preprocess_dataset
from fastvideo_core.training.run import train_model
from flows.settings import NightlySettings, PreprocessSettings
from flows.work.nightly import NightlyConfig
from tests.released.recipes import CLIPS, PACKING, ROLLOUTS, TRAINING, packed_samples
from tests.support.media import sidecar_folder


def accept_nightly(settings):
    """Take the steps of `fvflow nightly --accept` for the case of rollouts, without Ray."""
    folder = NightlyFolder(settings.output_dir)
    run = new_run()
    config = NightlyConfig.of(settings, f"{settings.output_dir}/{folder.work(run)}")
    folder.claim()
    preprocess_dataset(config.rollout, LocalExecutor())
    inspector = Inspector(settings.output_dir, config.tolerances, settings.gate_throughput)
    add_to_history(folder, inspector.judge(run, [config.case("rollout", None)]), accept=True)


def write(scratch):
    os.chdir(scratch)
    (sidecar_folder(Path("input"), 4) / "3.mp4").write_bytes(b"")
    Path("input/prompts.json").write_text('[{"caption": "a clip", "video_path": "0.mp4"}]')
    for name, options in (("clips", CLIPS), ("rollouts", ROLLOUTS)):
        preprocess_dataset(PreprocessSettings.parse(options | {"input": "input", "output_dir": name}), LocalExecutor())
    for name, steps in (("run", 2), ("longer-run", 4)):
        train_model(TRAINING | {"data_path": "clips", "output_dir": name, "max_train_steps": steps})
    Path("nightly.json").write_text(json.dumps({"rollout": ROLLOUTS | {"input": "input"}}))
    accept_nightly(NightlySettings.parse({"output_dir": "nightly", "config": "nightly.json"}))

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
