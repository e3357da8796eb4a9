"""FFmpeg's filters, applied to single frames."""

import functools
import tempfile
from collections.abc import Sequence
from typing import Any

import av
import numpy as np

from fastvideo_core.media.tone_mapping import to_sdr

_TABLE_POINTS = 65  # with 33, a colour may be off by 9 levels


def deinterlaced(previous: Any, frame: Any, following: Any) -> Any:
    """Rebuild the frame's second field. Only its neighbours count, so the result is the same after any seek."""
    frames = [each if each and _kind(each) == _kind(frame) else frame for each in (previous, frame, following)]
    graph = _graph(_kind(frame), "bwdif", "mode=send_frame:parity=auto:deint=all")
    for each in frames:
        graph.push(each)
    graph.pull()
    return graph.pull()


def tone_mapped(frame: Any, transfer: int, primaries: int) -> Any:
    """Map a gbrp16le frame in PQ or HLG to SDR."""
    graph = _tone_mapper(_kind(frame), transfer, primaries)
    graph.push(frame)
    return graph.pull()


@functools.lru_cache(4)
def _tone_mapper(kind: Sequence[Any], transfer: int, primaries: int) -> Any:
    """Tabulate the mapping for lut3d. FFmpeg's tonemap filter needs zscale, which PyAV's build lacks."""
    axis = np.linspace(0, 1, _TABLE_POINTS)
    colours = np.stack(np.meshgrid(axis, axis, axis, indexing="ij")[::-1], axis=-1).reshape(-1, 3)  # red is fastest
    values = to_sdr(colours, transfer, primaries)
    with tempfile.NamedTemporaryFile("w", suffix=".cube") as table:
        table.write(f"LUT_3D_SIZE {_TABLE_POINTS}\n" + "%.5f %.5f %.5f\n" * len(values) % tuple(values.flat))
        table.flush()
        return _graph(kind, "lut3d", file=table.name, interp="tetrahedral")


def _kind(frame: Any) -> tuple[Any, ...]:
    return frame.width, frame.height, frame.format.name, int(frame.colorspace), int(frame.color_range)


def _graph(kind: Sequence[Any], name: str, arguments: str | None = None, **options: str) -> Any:
    graph = av.filter.Graph()
    source = "video_size={}x{}:pix_fmt={}:colorspace={}:range={}".format(*kind) + ":time_base=1/1000"
    graph.link_nodes(graph.add("buffer", source), graph.add(name, arguments, **options), graph.add("buffersink"))
    graph.configure()
    return graph
