"""What each further clip adds to the whole `preprocess` command, beside a diffusers loop on the same cores.

`python -m benchmarks.whole_command [WIDTHxHEIGHT]...`
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks import wan
from benchmarks.encoding import PlainLoop, write_clips
from benchmarks.measure import measure

_FEW = 2
_MANY = 8
_LOOPED = 2


def compare(root: Path, plain: PlainLoop, size: str) -> None:
    width, height = map(int, size.split("x"))
    clips = {
        count: write_clips(root / f"{size}-{count}", [wan.FRAMES] * count, height, width) for count in (_FEW, _MANY)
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
        ours = (seconds[_MANY] - seconds[_FEW]) / (_MANY - _FEW)
        started = time.perf_counter()
        for path in clips[_MANY][:_LOOPED]:
            plain.row(path, i2v=task == "i2v")
        theirs = (time.perf_counter() - started) / _LOOPED
        print(
            f"{task} at {size}: {ours:.2f} s for each further clip, {theirs / ours:.2f}x diffusers ({theirs:.2f} s); "
            f"{run.summary['variants']}, {run.summary['model_seconds']}",
            flush=True,
        )


def learn_digests(root: Path, model: Path) -> None:
    """A first, small run, so that no timed one has to hash the model."""
    first = write_clips(root / "first", [5], 16, 16)[0].parent
    flags = ["--input", first, "--output-dir", root / "out", "--preprocess-task", "i2v", "--num-frames", 5]
    measure("preprocess", *flags, "--max-width", 16, "--max-height", 16, cache=root / "cache", model=model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = wan.save_model(Path(scratch, "model"), wan.SMALL)
        learn_digests(Path(scratch), model)
        for each in sys.argv[1:] or ("80x48", "112x64"):
            compare(Path(scratch), PlainLoop(model), each)
