"""Converts a decoded video frame to the RGB picture that a player would show.

That covers colour matrices, pixel aspect, cropping, rotation, deinterlacing, and tone mapping of HDR by the formulas of
ITU-R BT.2100 and BT.2390.
"""

import functools
import re
import tempfile
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.frames import Pixels, check_frame_size, check_same_shape, over_black
from fastvideo_core.media.probe import Correction

# Colour matrices, as H.273 numbers them.
_BT709 = 1
_UNTAGGED = 2
_RESERVED = 3
_YCGCO = 8
_BT2020 = 9
_SCALER_MATRICES = (0, _BT709, _UNTAGGED, 4, 5, 6, 7, _BT2020)  # those that FFmpeg's scaler can convert
_UNSUPPORTED_MATRICES = {10: "BT.2020 with constant luminance", 11: "SMPTE ST 2085", 14: "ICtCp", 15: "IPT-C2"}
_UNSUPPORTED_MATRICES |= dict.fromkeys((12, 13), "chroma-derived") | dict.fromkeys((16, 17), "YCgCo-R")

_TABLE_POINTS = 65  # on each axis of the tone-mapping lookup table. With 33, a colour may be off by 9 of 255 levels

Colours = NDArray[np.float64]

# The two HDR transfer functions, as H.273 numbers them.
PQ = 16
HLG = 18
_PEAK_NITS = 1000.0  # anything brighter is clipped, whatever peak the file's metadata gives
_WHITE_NITS = 203.0  # the level of SDR's white
# BT.2100's constants for PQ, and then for HLG.
_M1 = 2610 / 16384
_M2 = 2523 / 32
_C1 = 3424 / 4096
_C2 = 2413 / 128
_C3 = 2392 / 128
_HLG_A = 0.17883277
_HLG_B = 0.28466892
_HLG_C = 0.55991073
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_FROM_BT2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_FROM_P3 = np.array([[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]])
_TO_BT709 = {1: np.eye(3), 12: _FROM_P3}  # keyed by H.273's number for the primaries. All others count as BT.2020


class DecodedFrame(NamedTuple):
    """A PyAV frame with its pixel aspect ratio and, if it is interlaced, the frames before and after it."""

    frame: Any
    pixel_aspect: Fraction | None
    previous: Any = None
    following: Any = None

    @property
    def displayed_size(self) -> tuple[int, int]:
        return round(self.frame.width * (self.pixel_aspect or 1)), self.frame.height


class Display:
    """Converts the frames of one video stream to RGB. The first frame fixes the size and orientation of all."""

    def __init__(self, stream: Any, first: DecodedFrame, *, hd_is_bt709: bool) -> None:
        self._first = first
        frame = first.frame
        self._hd_is_bt709 = hd_is_bt709
        stretch = stream.sample_aspect_ratio or first.pixel_aspect or 1
        self._scaled_size = round(frame.width * stretch), frame.height
        check_frame_size(*self._scaled_size)
        side_data = _side_data(stream)
        if "profile: 5," in side_data.get("dovi configuration record", ""):
            cause = "It is Dolby Vision profile 5, whose colours only Dolby's decoders know."
            raise RejectedError(Reason.HDR, f"{cause} Export it as HDR10 or SDR.")
        left, right, top, bottom = map(int, side_data.get("frame cropping", "0/0/0/0").split("/"))
        has_aperture = left + right + top + bottom > 0 and left + right < frame.width and top + bottom < frame.height
        self._aperture = slice(None), slice(None)  # the rows and columns that the container says to show
        if has_aperture:
            columns = slice(round(left * stretch), round((frame.width - right) * stretch))
            self._aperture = slice(top, frame.height - bottom), columns
        self._reformatter: Any = VideoReformatter()
        self._thumbnail_reformatter = VideoReformatter()
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        has_chroma = frame.format.name.startswith(("yuv", "nv", "uyv", "yuy"))
        is_hdr = frame.color_trc in (PQ, HLG)
        self.is_untagged_hd = is_hd and has_chroma and frame.colorspace == _UNTAGGED and not is_hdr
        applied = {
            Correction.DEINTERLACED: frame.interlaced_frame,
            Correction.TONE_MAPPED: is_hdr,
            Correction.APERTURE: has_aperture,
            Correction.MATRIX: frame.colorspace not in _SCALER_MATRICES,
        }
        self.corrections = tuple(correction.value for correction, applies in applied.items() if applies)
        _check_matrix(frame)

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the displayed picture."""
        # Crop and rotate an array with no channels, which gives the size without any pixels.
        height, width = self._orient(np.empty((*self._scaled_size[::-1], 0), np.uint8)[self._aperture]).shape[:2]
        return width, height

    def thumbnail(self, decoded: DecodedFrame, side: int) -> Pixels:
        frame = self._fix_matrix(self._checked_frame(decoded))
        small: Any = self._thumbnail_reformatter.reformat(frame, side, side, "rgb24", interpolation="AREA", threads=1)
        return self._orient(small.to_ndarray())

    def rgb(self, decoded: DecodedFrame) -> Pixels:
        frame = self._checked_frame(decoded)
        if frame.interlaced_frame:
            frame = _deinterlace(decoded.previous, frame, decoded.following)
        frame = self._fix_matrix(frame)
        if frame.color_trc in (PQ, HLG):
            rgb_16_bit = self._reformatter.reformat(frame, *self._scaled_size, "gbrp16le")
            pixels = as_sdr(rgb_16_bit, frame.color_trc, frame.color_primaries)
        elif any(component.is_alpha for component in frame.format.components):
            pixels = over_black(self._reformatter.reformat(frame, *self._scaled_size, "rgba").to_ndarray())
        else:
            pixels = self._reformatter.reformat(frame, *self._scaled_size, "rgb24").to_ndarray()
        return self._orient(pixels[self._aperture])

    def _checked_frame(self, decoded: DecodedFrame) -> Any:
        frame = decoded.frame
        if frame.is_corrupt:
            raise RejectedError(Reason.CORRUPT, f"Its frame at {frame.time or 0:.2f} s is damaged. Replace the file.")
        check_same_shape(self._first.displayed_size, decoded.displayed_size)
        return frame

    def _fix_matrix(self, frame: Any) -> Any:
        """Return the frame with a colour matrix that FFmpeg's scaler can convert, guessing one if it has none."""
        if frame.colorspace in (_UNTAGGED, _RESERVED):
            sdr_matrix = _BT709 if self._hd_is_bt709 and self.is_untagged_hd else _UNTAGGED
            frame.colorspace = _BT2020 if frame.color_trc in (PQ, HLG) else sdr_matrix
        _check_matrix(frame)
        return _from_ycgco(frame) if frame.colorspace == _YCGCO else frame

    def _orient(self, pixels: Pixels) -> Pixels:
        """Apply the quarter turns and mirroring of the display matrix."""
        if (matrix := self._first.frame.side_data.get("DISPLAYMATRIX")) is None:
            return pixels
        # The matrix maps (x, y) to (a x + c y, b x + d y). A negative factor mirrors its axis.
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):  # a quarter turn: x comes from c y, and y from b x
            pixels = pixels.swapaxes(0, 1)
            a = c
            d = b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def as_sdr(frame: Any, transfer: int, primaries: int) -> Pixels:
    """Tone-map an RGB frame in PQ or HLG to SDR pixels [H, W, 3]."""
    frame = frame.reformat(format="gbrp16le")
    graph = _tone_mapper(_frame_format(frame), int(transfer), int(primaries))
    graph.push(frame)
    pixels: Pixels = graph.pull().to_ndarray(format="rgb24")
    return pixels


def _check_matrix(frame: Any) -> None:
    if frame.colorspace not in (*_SCALER_MATRICES, _RESERVED, _YCGCO):
        name = _UNSUPPORTED_MATRICES.get(frame.colorspace, frame.colorspace)
        detail = f"FFmpeg cannot convert its colour matrix ({name}). Export it with BT.709's."
        raise RejectedError(Reason.UNSUPPORTED, detail)


def _from_ycgco(frame: Any) -> Any:
    """Convert YCgCo to RGB by H.273's formula. FFmpeg's scaler refuses it, and the colorspace filter gets it wrong."""
    frame.colorspace = _UNTAGGED  # hide the matrix while the scaler unpacks the planes
    is_full = frame.color_range == 2 or frame.format.name.startswith("yuvj")  # range 2 is 0-255; 1 is 16-235
    planes = frame.reformat(format="yuv444p", dst_color_range=2 if is_full else 1).to_ndarray().astype(np.float32)
    frame.colorspace = _YCGCO
    luma = planes[0]
    green, orange = planes[1:] - 128
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], axis=-1)
    rgb = rgb if is_full else (rgb - 16) * (255 / 219)
    return av.VideoFrame.from_ndarray(rgb.round().clip(0, 255).astype(np.uint8), format="rgb24")


def _side_data(stream: Any) -> dict[str, str]:
    """Read the stream's side data from FFmpeg's description of the file, which is the only place that PyAV shows it."""
    av.logging.set_level(av.logging.INFO)
    try:
        description = stream.container.dumps_format()
    finally:
        av.logging.set_level(None)
    pattern = rf"(?m)^ +Stream #0:{stream.index}\b.*\n(?:    .*\n)*?    Side data:\n((?:      .*\n)*)"
    match = re.search(pattern, description)
    return {name.lower(): value for name, value in re.findall(r" +([^:\n]+): (.*)", match[1] if match else "")}


def _deinterlace(previous: Any, frame: Any, following: Any) -> Any:
    """Rebuild the frame's second field from its two neighbours alone, so the result is the same after any seek."""
    frame_format = _frame_format(frame)
    graph = _filter_graph(frame_format, "bwdif", "mode=send_frame:parity=auto:deint=all")
    for source in (previous, frame, following):
        graph.push(source if source and _frame_format(source) == frame_format else frame)
    graph.pull()  # discard the filter's output for the previous frame
    return graph.pull()


@functools.lru_cache(4)
def _tone_mapper(frame_format: Sequence[Any], transfer: int, primaries: int) -> Any:
    """Build a lut3d filter that maps HDR to SDR. FFmpeg's tonemap filter needs zscale, which PyAV's build lacks."""
    axis = np.linspace(0, 1, _TABLE_POINTS)
    colours = np.stack(np.meshgrid(axis, axis, axis, indexing="ij")[::-1], axis=-1).reshape(-1, 3)  # red is fastest
    values = _map_to_sdr(colours, transfer, primaries)
    with tempfile.NamedTemporaryFile("w", suffix=".cube") as table:
        table.write(f"LUT_3D_SIZE {_TABLE_POINTS}\n" + "%.5f %.5f %.5f\n" * len(values) % tuple(values.flat))
        table.flush()
        return _filter_graph(frame_format, "lut3d", file=table.name, interp="tetrahedral")


def _frame_format(frame: Any) -> tuple[Any, ...]:
    return frame.width, frame.height, frame.format.name, int(frame.colorspace), int(frame.color_range)


def _filter_graph(frame_format: Sequence[Any], name: str, arguments: str | None = None, **options: str) -> Any:
    graph = av.filter.Graph()
    source = "video_size={}x{}:pix_fmt={}:colorspace={}:range={}".format(*frame_format) + ":time_base=1/1000"
    graph.link_nodes(graph.add("buffer", source), graph.add(name, arguments, **options), graph.add("buffersink"))
    graph.configure()
    return graph


def _map_to_sdr(signal: Colours, transfer: int, primaries: int) -> Colours:
    """Map RGB [N, 3] in [0, 1] to BT.709 with gamma 2.4. The largest channel is rolled off, which keeps the hue."""
    nits = _pq_to_nits(signal) if transfer == PQ else _hlg_to_nits(signal)
    nits = (nits @ _TO_BT709.get(primaries, _FROM_BT2020).T).clip(0)
    largest = nits.max(axis=1, keepdims=True).clip(1e-9)
    mapped: Colours = (nits * _roll_off(largest) / largest / _WHITE_NITS).clip(0, 1) ** (1 / 2.4)
    return mapped


def _roll_off(nits: Colours) -> Colours:
    """Compress the highlights with BT.2390's curve, so that the peak brightness becomes SDR's white."""
    peak, white = _nits_to_pq(np.array([_PEAK_NITS, _WHITE_NITS]))
    level = (_nits_to_pq(nits) / peak).clip(0, 1)
    max_level = white / peak
    knee = 1.5 * max_level - 0.5
    t = (level - knee) / (1 - knee)
    spline = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * max_level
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
    nits: Colours = _PEAK_NITS * scene * (scene @ _BT2020_LUMA)[:, None] ** 0.2  # a system gamma of 1.2
    return nits
