"""Writes a fixture dataset of inputs that release 0.1.0 decoded wrongly. SCRATCH is recorded, so use a neutral path.

    python -m tests.released.write_misread SCRATCH
    fvflow preprocess --model-path tiny --max-height 32 --max-width 32 --num-frames 5 --train-fps 4 \\
        --clips-per-video 9 --aspect-buckets 1:1 --samples-per-file 64 --output-dir SCRATCH/dataset \\
        --input SCRATCH/input/files --input SCRATCH/input/tables

Run the second command with release 0.1.0. Then copy SCRATCH to format-1-misread.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import odd_media
from tests.support.media import numbered, textured, write_video


def write(root):
    files = root / "files"
    tables = root / "tables"
    for seed, name in enumerate(["plain.mp4", "plain.mkv", "test/held.mp4"]):
        write_video(files / name, textured(seed, 20))
    Image.fromarray(textured(3, 1)[0]).save(files / "plain.jpg")
    odd_media.write_interlaced(files / "interlaced.ts", odd_media.sliding_bar(40))
    odd_media.write_with_aperture(files / "aperture.mp4", textured(4, 20, 32, 48))
    odd_media.write_apng_with_fallback(files / "animated.png", 20)
    odd_media.write_joined(files / "joined.ts", np.split(numbered(60), [30]), (0, 3600))
    odd_media.write_joined(files / "turned.ts", [numbered(20, 32, 48), numbered(20, 48, 32)], (0, 1.25))
    write_video(files / "disc.mpg", numbered(250), 25, codec="mpeg2video", options={"g": "15", "qmax": "4"})
    for clip in list(files.rglob("*.*")):
        clip.with_suffix(".txt").write_text(clip.stem)
    write_video(tables / "day.mp4", textured(5, 40))
    (tables / "metadata.csv").write_text("video,start,end,caption\nday.mp4,0,1.25,dawn\nday.mp4,1.25,2.5,dusk\n")


if __name__ == "__main__":
    write(Path(sys.argv[1], "input"))
