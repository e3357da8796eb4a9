"""Generates the clips that tests read."""

from fractions import Fraction

import av
import numpy as np

from fastvideo_core.files.listing import stat
from fastvideo_core.media.encoding import REPEATABLE_X264
from fastvideo_core.media.pixels import read_window
from fastvideo_core.media.probe import Window

RED = (255, 0, 0)
GREEN = (0, 255, 0)
BLUE = (0, 0, 255)


def write_video(
    path, frames, fps=16, *, codec="libx264", pix_fmt="yuv420p", times=None, options=None, muxer=None, prepare=None
):
    """`frames` is RGB or RGBA [T, H, W, C]; `times` gives each frame's start, and then the end, in seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxer or {}) as container:
        default = {"crf": "8", "preset": "veryfast", **REPEATABLE_X264} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=Fraction(fps), options=default | (options or {}))
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pix_fmt
        ticks = times and [round(time * 3000) for time in times]
        if times:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 3000)
        if prepare:
            prepare(stream)
        packets = []
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), format="rgba" if pixels.shape[2] == 4 else "rgb24"
            )
            if times:
                frame.pts = ticks[index]
                frame.time_base = Fraction(1, 3000)
            packets += stream.encode(frame)
        for packet in packets + stream.encode():
            if times:
                packet.duration = ticks[ticks.index(packet.pts) + 1] - packet.pts
            container.mux(packet)
    return path


def solid(colour, count=9, height=32, width=32):
    return np.broadcast_to(np.array(colour, np.uint8), (count, height, width, len(colour)))


def numbered(count, height=32, width=32):
    """Frames that show their own index as eight black or white bars, which survives any codec."""
    bits = (np.arange(count)[:, None] >> (np.arange(width) * 8 // width)) & 1
    return np.broadcast_to((bits * 255).astype(np.uint8)[:, None, :, None], (count, height, width, 3))


def numbers_in(frames):
    """Read the frame indexes back from `numbered` frames, given as [T, 3, H, W]."""
    width = frames.shape[-1]
    bars = frames[:, 1, frames.shape[2] // 2, width // 16 :: width // 8] > 127
    return (bars.numpy() << np.arange(8)).sum(axis=1).tolist()


def textured(seed, count=9, height=32, width=32):
    """Return frames [T, H, W, 3] of random coloured blocks that move one pixel per frame."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, (width + count) // 8 + 1, 3), np.uint8)
    wide = blocks.repeat(8, axis=0).repeat(8, axis=1)
    return np.stack([wide[:height, shift : shift + width] for shift in range(count)])


def write_sample(folder, name, caption, seed=None, **size):
    """Write a clip and its caption file. The clip's content is seeded by `seed`, or else by its name."""
    path = write_video(folder / name, textured(list(name.encode()) if seed is None else seed, **size))
    path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def sidecar_folder(folder, count, **size):
    """Write clips 0.mp4, 1.mp4 and so on, each with its caption in a .txt file beside it, and return the folder."""
    for number in range(count):
        write_sample(folder, f"{number}.mp4", f"clip number {number}", **size)
    return folder


def window_of(decoders, path, frames=1, fps=16, start=0):
    """Decode frames at their displayed size, as uint8 [T, 3, H, W]."""
    file = stat(str(path))
    probe = decoders.probe(file)
    return read_window(decoders, file, Window(start, frames, probe.height, probe.width, fps), is_image=probe.is_image)


def write_times(folder):
    """Return when each video under `folder` was written. The folder must hold at least one video."""
    times = {path: path.stat().st_mtime_ns for path in folder.rglob("*.mp4")}
    assert times
    return times
