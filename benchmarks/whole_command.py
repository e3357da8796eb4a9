"""Measures the time per extra clip of the `preprocess` command, against a diffusers loop on the same cores.

`python -m benchmarks.whole_command [WIDTHxHEIGHT]...`
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks import wan
from benchmarks.encoding import PlainLoop, write_clips
from benchmarks.measure import measure

_FEW_CLIPS = 2
_MANY_CLIPS = 8
_BASELINE_CLIPS = 2


def compare(root: Path, plain: PlainLoop, size: str) -> None:
    width, height = map(int, size.split("x"))
    clips = {
        count: write_clips(root / f"{size}-{count}", [wan.FRAMES] * count, height, width)
        for count in (_FEW_CLIPS, _MANY_CLIPS)
    }
    plain.row(write_clips(root / size, [5], height, width)[0], i2v=True)
    for task in ("t2v", "i2v"):
        seconds = {}
        for count, paths in clips.items():
            flags = ["--input", paths[0].parent, "--output-dir", root / f"{size}-{count}-{task}"]
            flags += [
                "--preprocess-task",
                task,
                "--max-width",
                width,
                "--max-height",
                height,
                "--num-frames",
                wan.FRAMES,
            ]
            run = measure("preprocess", *flags, cache=root / "cache", model=root / "model")
            seconds[count] = run.seconds
        ours = (seconds[_MANY_CLIPS] - seconds[_FEW_CLIPS]) / (_MANY_CLIPS - _FEW_CLIPS)
        started = time.perf_counter()
        for path in clips[_MANY_CLIPS][:_BASELINE_CLIPS]:
            plain.row(path, i2v=task == "i2v")
        theirs = (time.perf_counter() - started) / _BASELINE_CLIPS
        print(
            f"{task} at {size}: {ours:.2f} s for each further clip, {theirs / ours:.2f}x diffusers ({theirs:.2f} s); "
            f"{run.summary['variants']}, {run.summary['model_seconds']}",
            flush=True,
        )


def learn_digests(root: Path, model: Path) -> None:
    """Cache the model's hashes with a small run, so that no timed run has to compute them."""
    first = write_clips(root / "first", [5], 16, 16)[0].parent
    flags = ["--input", first, "--output-dir", root / "out", "--preprocess-task", "i2v", "--num-frames", 5]
    measure("preprocess", *flags, "--max-width", 16, "--max-height", 16, cache=root / "cache", model=model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = wan.save_model(Path(scratch, "model"), wan.SMALL)
        learn_digests(Path(scratch), model)
        for each in sys.argv[1:] or ("80x48", "112x64"):
            compare(Path(scratch), PlainLoop(model), each)
