"""Writes the fixtures of what formats 2 and 3 added: `python -m tests.released.write_jobs SCRATCH`.

Run it once for each format version, after `write_fixtures`. Records name SCRATCH, so choose a neutral path,
and remove it afterwards.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from fastvideo_core import compare_snapshots, curate_clips, generate_from_prompts, judge_student
from fastvideo_core.curation.sheet import Sheet
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import WorkError
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.training.run import train_model
from tests.released.recipes import (
    CURATION,
    ENDS,
    FOLDERS,
    IN_CONTEXT,
    JUDGING,
    LTX2,
    PAIR,
    SAMPLING,
    SNAPSHOTS,
    STUDENT,
    TRAINING,
    write_experts,
)
from tests.support.controls import write_table
from tests.support.datasets import build
from tests.support.folders import left_half, write_photo, write_picture
from tests.support.footage import edit, endpoint, film, shot
from tests.support.ltx2 import write_ltx2
from tests.support.media import sidecar_folder, textured, write_video
from tests.support.published import write_published
from tests.support.sound import write_clip
from tests.support.training import trained


def write_sheet_edit():
    """Edit a caption on the contact sheet, and then save the older table over it, as a spreadsheet would."""
    shutil.copytree("curated", "judged")
    older = Path("judged/clips.csv").read_bytes()
    sheet = Sheet(os.path.abspath("judged"))
    sheet.edit(sheet.content().keys[2], "caption", "from the sheet")
    Path("judged/clips.csv").write_bytes(older)


def write_folders():
    write_photo(Path("folders"), "rex.png", "rex")
    write_picture(Path("folders/masks/rex.png"), left_half())
    write_photo(Path("folders/dogs"), "dog.png", "a dog")
    build("folders", "weighted", **FOLDERS)
    for name, steps in (("weighted-run", 2), ("longer-weighted-run", 4)):
        trained("weighted", Path(name).resolve(), **TRAINING, max_train_steps=steps)
    for name in ("weighted-run/export", "longer-weighted-run/export", "longer-weighted-run/checkpoints"):
        shutil.rmtree(name)


def write_sound_and_control():
    write_clip(Path("paired/clip.mp4"))
    write_video(Path("paired/depth.mp4"), textured(0, 16, 64, 64))
    write_table(Path("paired"), [{"video": "clip.mp4", "reference_video": "depth.mp4", "caption": "a red disc"}])
    build("paired", "sound-and-control", **LTX2)
    trained("sound-and-control", Path("in-context").resolve(), **IN_CONTEXT)
    shutil.rmtree("in-context/checkpoints")


def write_pair():
    model = write_experts(Path("experts"))
    train_model(PAIR)
    shutil.rmtree(model)


def write(scratch):
    os.chdir(scratch)
    film(Path("footage/a.mp4"), shot(1), shot(2), shot(3))
    with endpoint(lambda frames: "a pan") as server:
        curate_clips(CURATION | {"captioner": server.url})
        edit("curated", 0, caption="my own words")
        edit("curated", 1, keep="false")
        curate_clips(CURATION | {"captioner": server.url})
    write_sheet_edit()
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

    write_folders()
    write_pair()

    write_published(Path("flf2v"), "2.1-flf2v")
    build("input", "ends", **ENDS)
    write_ltx2(Path("ltx2"))
    build("input", "other-family", **LTX2)
    write_sound_and_control()
    for name in ("flf2v", "ltx2", "longer-student/checkpoints", "longer-student/export", "lora/checkpoints"):
        shutil.rmtree(name)
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}-jobs")
    shutil.copytree(".", target, ignore=shutil.ignore_patterns("report.html", "leases", "train.log", "comfyui_*"))


if __name__ == "__main__":
    write(sys.argv[1])
