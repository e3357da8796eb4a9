"""Writes the fixtures of the commands added in format 2: `python -m tests.released.write_jobs SCRATCH`.

Run it once for each format version, after `write_fixtures`. Records name SCRATCH, so choose a neutral path,
and remove it afterwards.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from fastvideo_core import compare_snapshots, curate_clips, generate_from_prompts, judge_student
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import WorkError
from fastvideo_core.format_version import FORMAT_VERSION
from tests.released.recipes import CURATION, ENDS, JUDGING, LTX2, SAMPLING, SNAPSHOTS, STUDENT
from tests.support.datasets import build
from tests.support.footage import edit, endpoint, film, shot
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder
from tests.support.published import write_published
from tests.support.training import trained


def write(scratch):
    os.chdir(scratch)
    film(Path("footage/a.mp4"), shot(1), shot(2), shot(3))
    with endpoint(lambda frames: "a pan") as server:
        curate_clips(CURATION | {"captioner": server.url})
        edit("curated", 0, caption="my own words")
        edit("curated", 1, keep="false")
        curate_clips(CURATION | {"captioner": server.url})
    build("curated/clips.csv", "ranges", max_width=48, keep_columns="motion")
    verify_dataset(os.path.abspath("ranges"))

    sidecar_folder(Path("input"), 1)
    build("input", "clips")
    for name, steps in (("student", 2), ("longer-student", 4)):
        trained("clips", Path(name).resolve(), **STUDENT, max_train_steps=steps)
    with suppress(WorkError):
        judge_student(JUDGING)
    trained("clips", Path("lora").resolve(), **SNAPSHOTS)
    compare_snapshots(SAMPLING | {"run": "lora"})
    generate_from_prompts(SAMPLING | {"model_path": "lora/export-1", "output_dir": "videos"})

    for name, options, model in (
        ("ends", ENDS, write_published(Path("flf2v"), "2.1-flf2v")),
        ("other-family", LTX2, write_ltx2(Path("ltx2"))),
    ):
        build("input", name, **options)
        shutil.rmtree(model)
    for name in ("longer-student/checkpoints", "longer-student/export", "lora/checkpoints"):
        shutil.rmtree(name)
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}-jobs")
    shutil.copytree(".", target, ignore=shutil.ignore_patterns("report.html", "leases", "train.log", "comfyui_*"))


if __name__ == "__main__":
    write(sys.argv[1])
