"""Measures curation's cut detection, speed and memory: `python -m benchmarks.curation [PART]...`.

FVFLOW_TEST_FOOTAGE names a folder with sintel-30s.mp4 of cosmos-curate and testvideo.mp4 of PySceneDetect, and
FVFLOW_TEST_CLIPS that of FastVideo's crush-smol example. PySceneDetect is taken from .venv/peers.

Whole processes are timed, on looped videos. The analysis costs about the same for any video, so a video that decodes
faster has a higher ratio to the plain decode.
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.measure import peak_mb
from benchmarks.planning import repeated
from fastvideo_core import curate_clips
from fastvideo_core.curation.duplicates import find_originals
from fastvideo_core.curation.folder import CurationFolder
from fastvideo_core.curation.shots import hard_cuts
from fastvideo_core.inputs.tables.sheet_edits import SHEET_EDITS
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from tests.support.footage import edit, rows_of, save
from tests.support.pages import pages_client

# Labelled by a model. Sintel's 360 and 361 are unclear, and count neither way.
CUTS = {"sintel-30s.mp4": [176, 286, 348, 356, 372, 523, 573, 610, 624], "testvideo.mp4": [30, 180]}
DECODE_ONLY_SCRIPT = (
    "import av, sys; video = av.open(sys.argv[1]).streams.video[0]; video.thread_type = 'AUTO'\n"
    "for _ in video.container.decode(video): pass"
)
CURATE_SCRIPT = (
    "import json, sys; from benchmarks.measure import peak_mb; from fastvideo_core import curate_clips;"
    "curate_clips(json.loads(sys.argv[1])); print(peak_mb())"
)


def footage(name: str) -> Path:
    return Path(os.environ["FVFLOW_TEST_FOOTAGE"], name)


def timed(*command: object, **env: str) -> tuple[float, float, str]:
    """Run Python with these arguments, and return the wall seconds, the CPU seconds (with children) and the output."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started = time.perf_counter()
    cpu_before = cpu()
    process = subprocess.run(
        [sys.executable, *map(str, command)], env=os.environ | env, check=True, capture_output=True
    )
    return time.perf_counter() - started, cpu() - cpu_before, process.stdout.decode()


def time_curation(video: Path, root: Path, **options: object) -> tuple[float, float, str]:
    folder = tempfile.mkdtemp(dir=root)
    return timed(
        "-c",
        CURATE_SCRIPT,
        json.dumps({"input": str(video), "output_dir": f"{folder}/out", "cache_dir": folder} | options),
    )


def cuts(root: Path) -> None:
    """Compare the detected hard cuts with the labelled ones, allowing an error of one frame."""
    uncut = sorted(Path(os.environ["FVFLOW_TEST_CLIPS"]).rglob("*.mp4"))
    for video in (*map(footage, CUTS), *uncut):
        curate_clips({"input": video, "output_dir": root / video.stem, "cache_dir": root / "cache"})
        folder = CurationFolder(str(root / video.stem))
        scan = folder.read_scan(*folder.record().digests.values(), needs_samples=True)
        found = np.flatnonzero(hard_cuts(scan.frames, 3))
        labelled = CUTS.get(video.name, [])
        hits = sum(any(abs(found - cut) <= 1) for cut in labelled)
        false_cuts = [
            at for at in found.tolist() if all(abs(at - cut) > 1 for cut in labelled) and at not in (360, 361)
        ]
        print(f"{video.name}: {hits} of {len(labelled)} hard cuts; false ones {false_cuts}")


def speed(root: Path) -> None:
    """Time curation against a plain decode and against PySceneDetect."""
    peers = os.pathsep.join([f"{sys.prefix}/peers", os.environ.get("PYTHONPATH", "")])
    for name in CUTS:
        video = repeated(footage(name), root / name, 8)
        runs = {
            "a bare decode": partial(timed, "-c", DECODE_ONLY_SCRIPT, video),
            "all four stages": partial(time_curation, video, root),
            "cuts alone": partial(time_curation, video, root, stages="cuts"),
            "scenedetect": partial(timed, "-m", "scenedetect", "-q", "-i", video, "detect-adaptive", PYTHONPATH=peers),
        }
        rounds = [{what: run()[:2] for what, run in runs.items()} for _ in range(3)]
        wall, cpu = ({what: median(each[what][at] for each in rounds) for what in runs} for at in (0, 1))
        for what, against in (("all four stages", "a bare decode"), ("cuts alone", "scenedetect")):
            print(
                f"{name} 8 times over, {what}: {wall[what]:.1f} s, {wall[what] / wall[against]:.2f}x the time of "
                f"{against}, and {cpu[what] / cpu[against]:.2f}x its CPU time"
            )


def memory(root: Path) -> None:
    """Compare curation's peak memory on one minute and one hour of video."""
    for minutes in (1, 60):
        seconds, _, peak = time_curation(
            repeated(footage("sintel-30s.mp4"), root / f"{minutes}.mp4", 2 * minutes), root
        )
        print(f"{minutes} min of video: {float(peak):.0f} MB, in {seconds:.0f} s")


def duplicates(root: Path) -> None:
    """Time the duplicate search on a million synthetic clips, and measure its recall.

    Each clip's hash drifts by one bit per frame. A copy is trimmed by up to a third, and has 1 to 4 bits flipped.
    """
    random = np.random.default_rng(0)
    count = 1_000_000
    frames = 96
    copies = 100_000

    def bits(*shape: int) -> np.ndarray:
        return np.uint64(1) << random.integers(0, 64, shape, np.uint64)

    hashes = []
    for _ in range((count - copies) // 10_000):
        steps = bits(10_000, frames)
        steps[:, 0] = random.integers(0, 2**64, 10_000, np.uint64)
        hashes += list(np.bitwise_xor.accumulate(steps, axis=1))
    for at in range(copies):
        trimmed = hashes[at][random.integers(frames // 3) :]
        hashes.append(trimmed ^ np.bitwise_xor.reduce(bits(len(trimmed), 1 + at % 4), axis=1))
    started = time.perf_counter()
    found = find_originals(hashes, [len(each) / 24 for each in hashes], 6)
    right = np.array([found.get(count - copies + at) == at for at in range(copies)])
    recall = ", ".join(f"{right[at::4].mean():.1%} at {at + 1}" for at in range(4))
    print(f"{count:,} clips of 4 s: {time.perf_counter() - started:.0f} s, {peak_mb():.0f} MB with their hashes")
    print(f"  copies found, by bits off: {recall}; false ones {len(found) - right.sum()}")


def contact_sheet(root: Path) -> None:
    """Measure the CPU time of the report and of the served sheet of 10,000 clips, each with a preview of its own."""
    out = root / "out"
    curate_clips({"input": footage("sintel-30s.mp4"), "output_dir": out, "cache_dir": root / "cache"})
    rows = [row for row in rows_of(out) if row["keep"] == "true"]
    caption = "A girl with red hair walks through the snow, as the camera follows her from behind. " * 4
    many = []
    for number in range(10_000):
        row = rows[number % len(rows)]
        start = f"{float(row['start']) + number % 97 / 500:.3f}"
        many.append(row | {"file_name": f"/footage/{number}.mp4", "caption": caption, "start": start})
    save(out, many)

    def timed(label: str, work: Callable[[], Any]) -> Any:
        started = time.process_time()
        result = work()
        size = f", {len(result.content) / 1e3:,.0f} kB" if hasattr(result, "content") else ""
        print(f"  {label}: {time.process_time() - started:.2f} s{size}")
        return result

    print("10,000 clips, in CPU time:")
    summary = timed("the report", lambda: write_report(str(out), ReportSettings()))
    print(f"  the report has {summary.bytes / 1e6:.1f} MB")
    client = pages_client(root / "records")
    url = client.post("/api/pages", json={"location": str(out)}).json()["url"]
    overview = timed("the overview", lambda: client.get(url))
    sheet = re.findall(r'href="([^"]+/clips)\?', overview.text)[0]
    timed("the first page, which reads the table", lambda: client.get(sheet))
    page = timed("another page", lambda: client.get(f"{sheet}?page=200")).text
    known = {"X-Known-Parts": ",".join(re.findall(r'data-digest="(\w+)"', page))}
    clips = re.findall(r'data-clip="([^"]+)"', page)
    for clip in clips[:2]:
        timed("dropping a clip", partial(client.post, clip, json={"keep": False})).raise_for_status()
    timed("showing that", lambda: client.get(f"{sheet}?page=200", headers=known))

    journal = out / SHEET_EDITS
    journal.write_text(journal.read_text() * 5000)
    edit(out, 0, caption="by hand")
    timed("the page after a spreadsheet has saved the table", lambda: client.get(f"{sheet}?page=200", headers=known))
    for clip in clips[2:4]:
        timed("dropping a clip after 10,000 edits", partial(client.post, clip, json={"keep": False}))
    assert sum(row["keep"] == "false" for row in rows_of(out)) == 4


if __name__ == "__main__":
    parts = {part.__name__: part for part in (duplicates, cuts, speed, memory, contact_sheet)}
    for name in sys.argv[1:] or parts:
        if name != "duplicates" and not {"FVFLOW_TEST_FOOTAGE", "FVFLOW_TEST_CLIPS"} <= os.environ.keys():
            print(f"{name}: skipped, since FVFLOW_TEST_FOOTAGE or FVFLOW_TEST_CLIPS is not set")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
