"""Measures how `fvflow plan` scales with the input, and that decoding a window does not depend on a video's length."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from benchmarks.measure import measure, write_prompts
from fastvideo_core.files.file import local_file
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.media.probe import Window
from fastvideo_core.models.tiny.demo import DEMO_SCENES

_DECODE = """
import sys
from benchmarks.measure import peak_mb
from fastvideo_core.files.listing import stat
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import read_window
from fastvideo_core.media.probe import Window
import psutil
before = peak_mb()
with Decoders() as decoders:
    read_window(decoders, stat(sys.argv[1]), Window(0, 17, 480, 832, 16), is_image=False)
    (decoder,) = psutil.Process().children()
    print(peak_mb() - before + peak_mb(decoder.pid))
"""


def plan_clips(root: Path) -> None:
    clip = encode_mp4(np.tile(DEMO_SCENES[0].render(81), (1, 8, 13, 1))[:, :480], 16)
    seconds = {}
    for count in (100, 1000):
        folder = root / f"{count} clips"
        folder.mkdir()
        for number in range(count):
            (folder / f"{number}.mp4").write_bytes(clip)
            (folder / f"{number}.txt").write_text(f"clip {number}")
        cold, warm = (
            measure("plan", "--input", folder, "--output-dir", root / "out", cache=root / "cache") for _ in range(2)
        )
        assert cold.summary["kept"] == count
        print(f"plan, {count:>9,} clips   {cold}; again, from the cache {warm}")
        seconds[count] = cold.seconds
    print(f"ten times the clips take {seconds[1000] / seconds[100]:.1f} times as long")


def plan_prompts(root: Path) -> None:
    for count in (100_000, 1_000_000):
        flags = ["--input", write_prompts(root / "prompts.txt", count), "--preprocess-task", "text_only"]
        result = measure("plan", *flags, "--output-dir", root / "out", cache=root / "cache")
        assert result.summary["kept"] == count
        print(f"plan, {count:>9,} prompts {result}")


def ranges_of_a_long_video(root: Path) -> None:
    short = root / "short.mp4"
    short.write_bytes(encode_mp4(np.tile(DEMO_SCENES[0].render(32), (1, 8, 13, 1))[:, :480], 16))
    repeated(short, root / "long.mp4", 1800)
    seconds = []
    with Decoders() as decoders:
        for origin in (0, 0, 60, 3590):  # the first starts the decoder
            started = time.perf_counter()
            window = Window(0, 81, 480, 832, 16, origin)
            decoders.decode(local_file(f"{root}/long.mp4", (root / "long.mp4").stat()), window, lambda *_: None)
            seconds.append(time.perf_counter() - started)
    early, late = (each / seconds[1] for each in seconds[2:])
    print(f"a range of an hour's video, against its first: at one minute {early:.2f}, at its end {late:.2f}")


def decode_memory(root: Path) -> None:
    short = root / "short.mp4"
    short.write_bytes(encode_mp4(np.tile(DEMO_SCENES[0].render(32), (1, 34, 60, 1))[:, :2160], 16))
    long = root / "long.mp4"
    repeated(short, long, 300)
    peaks = [float(subprocess.check_output([sys.executable, "-c", _DECODE, path])) for path in (short, long)]
    print(
        f"17 frames of 4K: {peaks[0]:.0f} MB from 2 s, {peaks[1]:.0f} MB from 10 min; ratio {peaks[1] / peaks[0]:.2f}"
    )


def repeated(source: Path, target: Path, times: int) -> Path:
    """Join copies of a video without encoding it again."""
    with av.open(str(target), "w") as output:
        for turn in range(times):
            with av.open(str(source)) as clip:
                video = clip.streams.video[0]
                stream = output.streams.video[0] if turn else output.add_stream_from_template(video)
                for packet in clip.demux(video):
                    if packet.pts is not None and packet.dts is not None and video.duration:
                        packet.pts = packet.pts + turn * video.duration
                        packet.dts = packet.dts + turn * video.duration
                        packet.stream = stream
                        output.mux(packet)
    return target


if __name__ == "__main__":
    for benchmark in (plan_clips, plan_prompts, ranges_of_a_long_video, decode_memory):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch))
