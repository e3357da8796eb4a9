"""Deinterlacing and tone mapping of single frames. HDR becomes SDR by the formulas of ITU-R BT.2100 and BT.2390."""

import functools
import tempfile
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

_TABLE_POINTS = 65  # with 33, a colour may be off by 9 levels

Colours = NDArray[np.float64]

PQ, HLG = 16, 18  # as H.273 numbers transfers
_PEAK, _WHITE = 1000.0, 203.0  # nits: the brightest that is told apart, and what becomes SDR's white
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_FROM_BT2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_FROM_P3 = np.array([[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]])
_TO_BT709 = {1: np.eye(3), 12: _FROM_P3}  # by H.273's primaries. Any other is taken for BT.2020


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


def to_sdr(signal: Colours, transfer: int, primaries: int) -> Colours:
    """Map RGB [N, 3] in [0, 1] to BT.709 with gamma 2.4. The largest channel is rolled off, which keeps the hue."""
    nits = _pq_to_nits(signal) if transfer == PQ else _hlg_to_nits(signal)
    nits = (nits @ _TO_BT709.get(primaries, _FROM_BT2020).T).clip(0)
    largest = nits.max(axis=1, keepdims=True).clip(1e-9)
    mapped: Colours = (nits * _rolled_off(largest) / largest / _WHITE).clip(0, 1) ** (1 / 2.4)
    return mapped


def _rolled_off(nits: Colours) -> Colours:
    peak, white = _nits_to_pq(np.array([_PEAK, _WHITE]))
    level, most = (_nits_to_pq(nits) / peak).clip(0, 1), white / peak
    knee = 1.5 * most - 0.5
    t = (level - knee) / (1 - knee)
    spline = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * most
    return _pq_to_nits(np.where(level < knee, level, spline) * peak)


def _pq_to_nits(signal: Colours) -> Colours:
    root = signal ** (1 / _M2)
    nits: Colours = 10000 * ((root - _C1).clip(0) / (_C2 - _C3 * root)) ** (1 / _M1)
    return nits


def _nits_to_pq(nits: Colours) -> Colours:
    power = (nits / 10000) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2


def _hlg_to_nits(signal: Colours) -> Colours:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    nits: Colours = _PEAK * scene * (scene @ _BT2020_LUMA)[:, None] ** 0.2  # a system gamma of 1.2
    return nits
