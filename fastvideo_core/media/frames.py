"""The interface that the video and image readers share, and their checks of files and frames.

`is_picture` also rejects a faulty file, from its first bytes and its container structure, before any decoder opens it.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.files import limits
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.probe import Probe

Pixels = NDArray[np.uint8]
Samples = NDArray[np.float32]  # stereo sound [2, N], from -1 to 1
TimedFrame = tuple[Fraction, Fraction, Any]  # start time and duration in seconds, and the reader's own frame object

_MAX_STRETCH = 1.03  # between frames' aspect ratios. A video call may lower its resolution and round each side
_MASK_GRID = 64  # about this many pixels along the longer side tell a mask from footage
_MAX_MASK_COLOURS = 8  # as many as a ramp from black to white has
_NOISE_LEVELS = 2
_RINGING_LEVELS = 24  # how far compression moves the black and the white beside an edge
_MAX_STRAY_SHARE = 0.01  # of a mask's pixels may have further colours, or texture
_MAX_SOFT_DETAIL_SHARE = 0.04  # for texture, if most pixels are black or white. Small blurred shapes look like it

_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|file ['\w/]|\[playlist\]|<\?xml[^>]*>\s*<MPD|<MPD)")
_IMAGE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|BM|RIFF....WEBP|P[1-6]\s|qoif"
    rb"|II[*+]\x00|MM\x00[*+]"  # TIFF and BigTIFF
    rb"|....jP  |\xff\x4f\xff\x51"  # JPEG 2000, in its container or bare
    rb"|.\x00[\x02\x03\x0a\x0b]\x00{5}.{8}[\x08\x10\x18\x20]"  # TGA, which has no signature but its header's form
    rb"|....ftyp(avi[fso]|hei[cxms]|hev[cxms]|mif[12]|msf1)",
    re.DOTALL,
)
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")  # the box types that an mp4 or mov can start with
_UNSUPPORTED_IMAGES = {
    "a JPEG XL": re.compile(rb"\xff\x0a|\0\0\0\x0cJXL "),
    "an OpenEXR": re.compile(rb"v/1\x01"),
    "a Photoshop": re.compile(rb"8BPS"),
    "a DPX": re.compile(rb"SDPX|XPDS"),
    "a Radiance HDR": re.compile(rb"#\?(RADIANCE|RGBE)"),
    "a DirectDraw": re.compile(rb"DDS \x7c"),
    "a camera's raw": re.compile(rb"II\*\0....CR\x02|....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0", re.DOTALL),
}
_MATROSKA = b"\x1a\x45\xdf\xa3"  # the signature of mkv and webm
_SEGMENT = b"\x18\x53\x80\x67"  # the id of the Matroska element that holds all streams


class Sound(NamedTuple):
    """The sound of a video. It begins with the first frame."""

    samples: Samples
    rate: int  # samples per second


class FrameReader(Protocol):
    """An open clip, from which frames can be read by time."""

    def probe(self) -> Probe: ...

    def frame_times(self) -> list[Fraction]:
        """List when each frame begins, and then when the last ends."""
        return [Fraction(0), *(time + length for time, length, _ in self.frames(Fraction(0)))]

    def frames(self, start: Fraction) -> Iterator[TimedFrame]:
        """Yield the frames in order, beginning with one that is on screen no later than `start`."""

    def rgb(self, frame: Any) -> Pixels:
        """Convert a frame to [H, W, 3], as a player shows it."""

    def thumbnail(self, frame: Any, side: int) -> Pixels:
        """Squeeze a frame into a small square. It is upright, but its colours may be rough."""
        from PIL import Image  # only on demand, to start quickly

        return np.asarray(Image.fromarray(self.rgb(frame)).resize((side, side), Image.Resampling.BOX))


def check_frame_size(width: int, height: int) -> None:
    if width * height > limits.MAX_FRAME_PIXELS:
        detail = f"Its frames are {width}x{height}, past the limit of {limits.MAX_FRAME_PIXELS:,} pixels."
        raise RejectedError(Reason.FRAME_TOO_LARGE, f"{detail} Scale it down.")


def check_same_shape(first: tuple[int, int], later: tuple[int, int]) -> None:
    """Refuse a frame, given as width and height, that would have to be stretched to the first one's size."""
    stretch = (first[0] * later[1]) / (first[1] * later[0])  # one aspect ratio over the other
    if not 1 / _MAX_STRETCH < stretch < _MAX_STRETCH:
        detail = "Its frames change from {}x{} to {}x{}. Cut it into one file for each shape.".format(*first, *later)
        raise RejectedError(Reason.SHAPE_CHANGES, detail)


def over_black(rgba: Pixels) -> Pixels:
    """Blend RGBA over black. Transparent pixels often hide leftover colour, which a player does not show."""
    blended: Pixels = ((rgba[..., :3].astype(np.uint16) * rgba[..., 3:] + 127) // 255).astype(np.uint8)
    return blended


def could_be_mask(frame: Pixels) -> bool:
    """Say whether a frame [H, W, 3] has few colours and no texture. A mask may be soft, and need not be grey."""
    step = max(1, max(frame.shape) // _MASK_GRID)
    pixels = frame[::step, ::step].astype(np.int16)
    colours = np.bincount((pixels // 32 @ [64, 8, 1]).ravel())  # counts the pixels of each of 8 x 8 x 8 colours
    if np.sort(colours)[:-_MAX_MASK_COLOURS].sum() > _MAX_STRAY_SHARE * colours.sum():
        return False
    # Across a mask's edge the level only rises or only falls, whereas texture has peaks and dips.
    levels = pixels.max(axis=2)
    slopes = np.diff(levels)
    directions = np.sign(slopes) * (abs(slopes) > _NOISE_LEVELS)
    is_texture = directions[:, 1:] * directions[:, :-1] < 0
    from_black_or_white = np.minimum(levels, 255 - levels)
    if np.median(from_black_or_white) > _NOISE_LEVELS:
        return bool(is_texture.sum() <= _MAX_STRAY_SHARE * levels.size)
    is_texture &= from_black_or_white[:, 1:-1] > _RINGING_LEVELS
    return bool(is_texture.sum() <= _MAX_SOFT_DETAIL_SHARE * levels.size)


def is_picture(stream: BinaryIO, size: int) -> bool:
    """Say whether this is a still or animated image rather than a video. Raises if it is plainly neither."""
    head = stream.read(256)
    if not head:
        raise RejectedError(Reason.EMPTY, "The file has 0 bytes. Copy or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise RejectedError(Reason.LFS_POINTER, f"It is a Git LFS pointer of {size} bytes. Run `git lfs pull`.")
    if _PLAYLIST.match(head):
        raise RejectedError(Reason.PLAYLIST, "It is a playlist or concat script. List the clips themselves.")
    for kind, signature in _UNSUPPORTED_IMAGES.items():
        if signature.match(head):
            raise RejectedError(Reason.UNSUPPORTED, f"It is {kind} image. Convert it to PNG or JPEG.")
    picture = bool(_IMAGE.match(head))
    if head[4:8] in _FIRST_BOXES and not picture:
        _check_mp4_boxes(stream, size)
    elif head.startswith(_MATROSKA) and _SEGMENT in head:
        _check_matroska_segment(head, head.index(_SEGMENT) + len(_SEGMENT), size)
    stream.seek(0)
    return picture


def _truncation_error(size: int, declared: int) -> RejectedError:
    return RejectedError(Reason.TRUNCATED, f"It ends after {size:,} of {declared:,} bytes. Copy or download it again.")


def _check_mp4_boxes(stream: BinaryIO, size: int) -> None:
    """Refuse an mp4 or mov that is truncated or has no index, by walking its top-level boxes."""
    offset = 0
    seen = set[bytes]()
    while offset + 8 <= size and not {b"moov", b"mdat"} <= seen:
        stream.seek(offset)
        header = stream.read(16)
        length = int.from_bytes(header[:4])
        kind = header[4:8]
        if length == 1:  # a 64-bit length follows
            length = int.from_bytes(header[8:])
        elif length == 0:  # the box runs to the end of the file
            length = size - offset
        if offset + length > size and kind in (*_FIRST_BOXES, b"moof"):
            raise _truncation_error(size, offset + length)
        if length < 8:
            break
        seen.add(kind)
        offset += length
    if b"moov" not in seen:
        detail = "The mp4 has no index (moov box), as when a recording is interrupted. Export it again."
        raise RejectedError(Reason.NO_INDEX, detail)


def _check_matroska_segment(head: bytes, offset: int, size: int) -> None:
    """Refuse a Matroska file that is shorter than its segment, whose length is written in `head` at `offset`."""
    # The first byte's leading zeros give the field's width in bytes. A length of all one bits means unknown.
    width = 9 - int.from_bytes(head[offset : offset + 1]).bit_length()
    mask = (1 << 7 * width) - 1
    length = int.from_bytes(head[offset : offset + width]) & mask
    if length != mask and offset + width + length > size:
        raise _truncation_error(size, offset + width + length)
