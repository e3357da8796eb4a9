"""Writes tables of clips with controls, as ltx-trainer's datasets have them."""

import json

import numpy as np

from tests.support.media import textured, write_video

SIZE = {"max_height": 64, "max_width": 64, "num_frames": 9, "train_fps": 16}


def write_lossless(path, frames, fps=16):
    """Write a .mkv whose frames decode to exactly these."""
    return write_video(path, np.ascontiguousarray(frames), fps, codec="ffv1", pix_fmt="bgr0")


def write_table(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dataset.json").write_text(json.dumps(rows))
    return folder


def paired_folder(folder, count, side=64):
    """Write videos/N.mkv, references/N.mkv and their table. Control N is `textured(100 + N)`."""
    rows = []
    for number in range(count):
        row = {"video": f"videos/{number}.mkv", "reference_video": f"references/{number}.mkv", "caption": "a red disc"}
        write_lossless(folder / row["video"], textured(number, 9, side, side))
        write_lossless(folder / row["reference_video"], textured(100 + number, 9, side, side))
        rows.append(row)
    return write_table(folder, rows)
