"""Times dataset commands on a store with 20 ms of latency: `python -m benchmarks.object_store [PART]...`.

The baseline is the first release, taken from this repository's history.

That release also builds the datasets. Their shards' indexes lack the rows' file names, so training's startup makes one
request for each row. Datasets of later releases need no such requests.

The local server shares the cores with the command. A first plan is limited by the CPU: each clip costs two requests in
botocore, and a look at its header. If anything has changed, the command holds every sample in memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import Measured, measure, peak_mb
from benchmarks.slow_s3 import BUCKET, control, slow_s3
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.models.tiny.demo import DEMO_SCENES

RELEASE = "069d9ca"
DELAY = 0.02
SIZES = (500, 5000)
MILLION = 1_000_000
CLIP = encode_mp4(DEMO_SCENES[0].render(9), 16)
SMALL = {"model_path": "tiny", "max_height": 64, "max_width": 64, "num_frames": 9}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items() if name != "model_path"]


def add_clips(folder: str, first: int, last: int) -> None:
    control(folder=folder, clip=CLIP.hex(), numbers=[first, last])


def measure_with_requests(root: Path, *arguments: object, **options: Any) -> tuple[Measured, int]:
    """Run a command with an empty cache, and count its requests."""
    control(delay=DELAY)
    result = measure(*arguments, cache=Path(tempfile.mkdtemp(dir=root)), **options)
    counts = control(delay=0)
    return result, sum(counts.values()) - counts.get("metadata bytes", 0)


def commands(root: Path) -> None:
    """Compare each command with the first release at two dataset sizes, and extrapolate to a million clips."""
    archive = subprocess.run(
        ["git", "archive", RELEASE], check=True, capture_output=True, cwd=Path(__file__).parents[1]
    )
    (release := root / "release").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, check=True, cwd=release)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "."], check=True, cwd=release)
    results: dict[str, list[Measured]] = {}

    def compare(name: str, *arguments: object, first: Callable[[], object] = lambda: None, **options: Any) -> None:
        theirs, their_requests = measure_with_requests(root, *arguments, source=release, **options)
        first()
        ours, requests = measure_with_requests(root, *arguments, **options)
        results.setdefault(name, []).append(ours)
        print(
            f"{size:>6,} clips, {name:<16} {ours}, {requests:>6,} requests; the release {theirs}, "
            f"{their_requests:>6,} requests; {theirs.seconds / ours.seconds:.1f}x"
        )

    for size in SIZES:
        add_clips(f"in-{size}", 0, size)
        output = f"s3://{BUCKET}/out-{size}"
        flags = ["--input", f"s3://{BUCKET}/in-{size}", "--output-dir", output, *FLAGS]
        compare("first plan", "plan", *flags)
        measure("preprocess", *flags, cache=root / "cache", source=release)
        training = ["--data-path", output, "--output-dir", root / "run", "--held-out-samples", 4, "--dry-run"]
        compare("training's start", "train", *training)
        compare("verify", "verify", output, model=None)
        compare(
            "unchanged rerun", "preprocess", *flags, first=partial(measure, "preprocess", *flags, cache=root / "cache")
        )
        add_clips(f"in-{size}", size, size + 1)
        changed, requests = measure_with_requests(root, "plan", *flags)
        results.setdefault("plan of one new clip", []).append(changed)
        print(f"{size:>6,} clips, plan of one new clip {changed}, {requests:,} requests")
    for name, (small, large) in results.items():
        share = (MILLION - SIZES[1]) / (SIZES[1] - SIZES[0])
        seconds, mb = (
            b + max(0, b - a) * share for a, b in ((small.seconds, large.seconds), (small.peak_mb, large.peak_mb))
        )
        print(f"extrapolated to a million clips, {name}: {seconds / 60:.1f} min, {mb / 1000:.1f} GB")


def million(root: Path) -> None:
    """Time the listing of a million clips, which is the only per-clip work of an unchanged rerun."""
    from fastvideo_core.files.listing import ListingRecord, listings_unchanged

    add_clips("million", 0, MILLION)
    control(delay=DELAY)
    started = time.perf_counter()
    listings_unchanged(ListingRecord(str(root), {("tree", f"s3://{BUCKET}/million"): ""}))
    seconds = time.perf_counter() - started
    pages = control(delay=0)["LIST"]
    print(f"listing a million clips and their captions: {seconds:.0f} s, {peak_mb():.0f} MB, {pages:,} requests")


def small_local(root: Path) -> None:
    """Time an unchanged rerun on 20 local clips, and how soon each command prints its first line."""
    (root / "clips").mkdir()
    for number in range(20):
        (root / f"clips/{number}.mp4").write_bytes(CLIP)
        (root / f"clips/{number}.txt").write_text(f"clip {number}")
    flags = ["--input", root / "clips", "--output-dir", root / "out", *FLAGS]
    measure("preprocess", *flags, cache=root / "cache")
    plan, again = (
        median(measure(name, *flags, cache=root / "cache").seconds for _ in range(5)) for name in ("plan", "preprocess")
    )
    print(f"20 local clips, unchanged: preprocess {again:.2f} s, plan {plan:.2f} s; {again / plan:.2f}x")
    waits = {}
    for command in ("--help", "status", "plan", "preprocess", "verify", "train", "run"):
        started = time.perf_counter()
        program = Path(sys.executable).with_name("fvflow")
        with subprocess.Popen([program, command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            assert process.stdout is not None
            process.stdout.readline()
            waits[command] = f"{time.perf_counter() - started:.2f} s"
            process.stdout.read()
    print("the first line:", ", ".join(f"{command} {wait}" for command, wait in waits.items()))


def updates(root: Path) -> None:
    """Add 200 clips one at a time, and measure the number of shards and the metadata written."""
    from fastvideo_core import build_dataset

    for size in (100, 1000):
        settings = SMALL | {"input": f"s3://{BUCKET}/grows-{size}", "output_dir": f"s3://{BUCKET}/grown-{size}"}
        settings |= {"cache_dir": root / "cache", "max_height": 16, "max_width": 16}
        add_clips(f"grows-{size}", 0, size)
        first = build_dataset(settings)
        written = [control()["metadata bytes"]]
        peak = 0
        for number in range(size, size + 200):
            add_clips(f"grows-{size}", number, number + 1)
            summary = build_dataset(settings)
            assert summary.written == 1
            assert summary.encoded["text"] == 1
            written.append(control()["metadata bytes"])
            peak = max(peak, summary.shards) if number > size else 0
        print(
            f"200 updates of {size:,} clips in {first.shards} shards leave {summary.shards}, and never more than {peak}"
        )
        print(f"  metadata: {median(written[1:]) / 1e3:.0f} kB for the median one, {written[0] / 1e3:.0f} kB at first")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (million, commands, small_local, updates)}
    os.environ.pop("PREFECT_API_URL", None)
    with slow_s3():
        for name in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as scratch:
                parts[name](Path(scratch))
