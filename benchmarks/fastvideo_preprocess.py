"""Times the `preprocess` command against FastVideo 0.2.1's script, on the same clips, model, flags and cores.

`python -m benchmarks.fastvideo_preprocess [WIDTHxHEIGHT [FRAMES]]`

Both programs run in batches of one. Their times include their startup, but not our one-time hashing of the weights.
tests/core/dataset/test_fastvideo_parity.py compares their output.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import wan
from benchmarks.encoding import write_clips
from benchmarks.fastvideo_launcher import as_arguments, model_for_fastvideo, run_fastvideo, write_merge
from benchmarks.measure import measure
from benchmarks.race import ON_CUDA, largest_difference
from benchmarks.whole_command import learn_digests
from fastvideo_core import open_dataset

_FEW_CLIPS = 2
_MANY_CLIPS = 6
_TENSORS = {"t2v": ("vae_latent", "text_embedding")}
_TENSORS["i2v"] = (*_TENSORS["t2v"], "first_frame_latent", "clip_feature")


def device() -> str:
    name = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    return f"{len(os.sched_getaffinity(0))} cores of {name or 'a CPU'} ({torch.backends.cpu.get_cpu_capability()})"


def differences(ours: Path, theirs: Path, task: str) -> str:
    """Describe the largest difference in each tensor between the two datasets."""
    sides = [sorted(open_dataset(each)[:], key=lambda row: row["caption"]) for each in (ours, theirs)]
    return ", ".join(
        f"{name} {largest_difference(*([row[name] for row in rows] for rows in sides)):.1e}" for name in _TENSORS[task]
    )


def compare(root: Path, task: str, merges: dict[int, Path], size: dict[str, int]) -> None:
    model = model_for_fastvideo(root / "model", root, task)
    ours = {}
    theirs = {}
    for count, merge in merges.items():
        flags = size | {"data_merge_path": merge, "preprocess_task": task, "train_fps": 16}
        flags |= {"samples_per_file": count, "flush_frequency": count, "preprocess_video_batch_size": 1}
        our_output = root / f"ours-{task}-{count}"
        their_output = root / f"theirs-{task}-{count}"
        arguments = as_arguments(flags | {"output_dir": our_output, "encode_like": "fastvideo"})
        ours[count] = measure("preprocess", *arguments, cache=root / "cache", model=root / "model").seconds
        started = time.perf_counter()
        run_fastvideo(flags | {"output_dir": their_output, "model_path": model})
        theirs[count] = time.perf_counter() - started
        _report(f"{task}, the whole command on {count} clips", ours[count], theirs[count])
    _report(
        f"{task}, each further clip",
        *((each[_MANY_CLIPS] - each[_FEW_CLIPS]) / (_MANY_CLIPS - _FEW_CLIPS) for each in (ours, theirs)),
    )
    print(f"{task}, largest differences: {differences(our_output, their_output, task)}", flush=True)


def _report(work: str, ours: float, theirs: float) -> None:
    ratio = f"{theirs / ours:.2f}x" if min(ours, theirs) > 0 else "too noisy to compare with"
    print(f"{work}: {ours:.2f} s, {ratio} FastVideo ({theirs:.2f} s)", flush=True)


def main(size: str = "80x48", frames: str | int = wan.FRAMES) -> None:
    if ON_CUDA:
        sys.exit("FastVideo runs on the CPU here, and so must we. Set CUDA_VISIBLE_DEVICES to nothing.")
    width, height = map(int, size.split("x"))
    print(f"{size}x{frames} in fp32 on {device()}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        merges = {}
        learn_digests(root, wan.save_model(root / "model", wan.SMALL))
        for count in (_FEW_CLIPS, _MANY_CLIPS):
            clips = write_clips(root / f"clips-{count}", [int(frames)] * count, height, width)
            merges[count] = write_merge({clip: clip.with_suffix(".txt").read_text() for clip in clips})
        for task in _TENSORS:
            compare(root, task, merges, {"max_width": width, "max_height": height, "num_frames": int(frames)})


if __name__ == "__main__":
    main(*sys.argv[1:])
