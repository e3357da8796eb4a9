"""Measures how long actors are idle between shards, and how quickly `--help` and `status` respond."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.measure import measure
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.tiny.demo import DEMO_SCENES

SHARDS = 4
PER_SHARD = 7
SIZE = 192


def main(root: Path) -> None:
    (root / "clips").mkdir()
    video = encode_mp4(DEMO_SCENES[0].render(77 + SHARDS * PER_SHARD, SIZE), 16)
    for number in range(SHARDS * PER_SHARD):  # a trailing byte makes each file new, so that nothing is reused
        (root / f"clips/{number}.mp4").write_bytes(video + b"\0\0\0\x09free" + bytes([number]))
        (root / f"clips/{number}.txt").write_text(f"clip {number}")
    flags = ["--input", root / "clips", "--output-dir", root / "out", "--samples-per-file", PER_SHARD]
    flags += ["--max-height", SIZE, "--max-width", SIZE, "--num-frames", 77]
    run = measure("preprocess", *flags, cache=root / "cache")
    seconds = run.summary["actor_seconds"]
    print(
        f"{SHARDS} shards of {seconds['busy'] / SHARDS:.1f} s in {run.seconds:.0f} s: actors idle "
        f"{seconds['idle'] / sum(seconds.values()):.2%} of the time"
    )
    for command in (["--help"], ["status", root / "out"]):
        times = []
        for _ in range(5):
            started = time.perf_counter()
            subprocess.run([Path(sys.executable).with_name("fvflow"), *command], capture_output=True, check=True)
            times.append(time.perf_counter() - started)
        print(f"fvflow {command[0]}: {median(times):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
