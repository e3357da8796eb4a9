"""Generates videos with the quirks of phone, broadcast and disc recordings."""

import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.support.media import GREEN, numbered, solid, write_video


def write_yuv(path, planes, pix_fmt="yuv444p", count=1, **tags):
    """A lossless video of these planes [3, H, W], with the given colour tags."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=16)
        (stream.height, stream.width) = planes.shape[1:]
        stream.pix_fmt = pix_fmt
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for _ in range(count):
            frame = av.VideoFrame(stream.width, stream.height, pix_fmt)
            for plane, values in zip(frame.planes, planes, strict=True):
                rows = np.frombuffer(plane, planes.dtype).reshape(stream.height, -1)
                rows[:, : stream.width] = values
            for name, value in tags.items():
                setattr(frame, name, value)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def sliding_bar(count, step=3):
    frames = np.zeros((count, 32, 64, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[:, np.arange(number * step, number * step + 12) % 64] = 255
    return frames


def write_interlaced(path, fields, fps=16, order="tff"):
    """Write an interlaced video, weaving each pair of pictures into one frame."""
    woven = fields[::2].copy()
    later = slice(int(order == "tff"), None, 2)
    woven[:, later] = fields[1::2][:, later]
    graph = av.filter.Graph()
    source = graph.add_buffer(width=woven.shape[2], height=woven.shape[1], format="rgb24", time_base=Fraction(1, fps))
    graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink")).configure()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", fps, {"x264-params": f"{order}=1", "g": "12", "crf": "8"})
        stream.height, stream.width = woven.shape[1:3]
        for number, pixels in enumerate(woven):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number
            graph.push(frame)
            container.mux(stream.encode(graph.pull()))
        container.mux(stream.encode())
    return path


def write_joined(path, parts, offsets, fps=16, codec="libx264"):
    """Write several recordings concatenated byte by byte, with timestamps that start at `offsets`."""
    data = b""
    for frames, offset in zip(parts, offsets, strict=True):
        options = {"g": "12"} | ({"bf": "2", "qmax": "3"} if codec != "libx264" else {})
        muxer = {"output_ts_offset": str(offset)}
        data += write_video(path, frames, fps, codec=codec, options=options, muxer=muxer).read_bytes()
    path.write_bytes(data)
    return path


def write_with_aperture(path, frames, margin=16):
    """An mp4 with green above and below the frames, which a `clap` box hides."""
    count, height, width, _ = frames.shape
    green = solid(GREEN, count, margin, width)
    data = bytearray(write_video(path, np.concatenate([green, frames, green], axis=1)).read_bytes())
    box = struct.pack(">I4s8I", 40, b"clap", width, 1, height, 1, 0, 1, 0, 1)
    at = data.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):  # the index comes last in the file
        at = data.index(kind, at)
        struct.pack_into(">I", data, at - 4, (size := struct.unpack_from(">I", data, at - 4)[0]) + len(box))
    data[at - 4 + size : at - 4 + size] = box
    path.write_bytes(data)
    return path


def write_apng_with_fallback(path, count=12):
    """Write an animated PNG of numbered frames, whose still fallback picture shows the number 255."""
    fallback, *frames = (Image.fromarray(each) for each in numbered(256)[[255, *range(count)]])
    fallback.save(path, save_all=True, append_images=frames, default_image=True, duration=62.5)
    return path
