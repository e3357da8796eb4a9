"""Reads still images, animated images and folders of frames with Pillow, behind the `FrameReader` interface."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from typing import Any, BinaryIO

import av
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from fastvideo_core.files.file import File, open_stream
from fastvideo_core.files.locations import name_of, redact_url
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.files.text import storable
from fastvideo_core.media import frames
from fastvideo_core.media.display import HLG, PQ, as_sdr
from fastvideo_core.media.frames import FrameReader, Pixels, TimedFrame, check_frame_size, check_same_shape, over_black
from fastvideo_core.media.probe import Correction, Probe

_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000", "QOI", "TGA")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the further frames of a JPEG or TIFF are previews and pages
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
# AVIF's colour tag, then PNG's. Each captures the primaries and then the transfer function.
_COLOUR_TAG = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # `check_frame_size` applies the limit, with a reason code


@contextmanager
def open_picture(stream: BinaryIO) -> Iterator["PictureReader"]:
    head = stream.read(4096)
    stream.seek(0)
    try:
        image: Any = Image.open(stream, formats=_FORMATS)
        with image:
            check_frame_size(*image.size)
            # Camera raw files (DNG, NEF, ARW) are TIFFs whose first image is marked as a preview.
            if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:
                detail = "It begins with a preview, as a camera's raw image does. Convert it to PNG or JPEG."
                raise RejectedError(Reason.UNSUPPORTED, detail)
            yield PictureReader(image, _hdr_tags(image, head))
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        if getattr(error, "errno", None) or isinstance(error, TimeoutError | ConnectionError):
            raise  # the storage failed, not the picture
        reason = Reason.TRUNCATED if "truncated" in str(error).lower() else Reason.CORRUPT
        cause = "its header is unreadable" if isinstance(error, UnidentifiedImageError) else error
        raise RejectedError(reason, f"The image is damaged ({cause}). Replace the file.") from None


class PictureReader(FrameReader):
    """The frames of a still or animated image."""

    def __init__(self, image: Any, hdr: tuple[int, int] | None) -> None:
        self._image = image
        self._hdr = hdr  # the transfer function and primaries; None for SDR
        # An animated PNG may start with a still for viewers that cannot animate. That frame is skipped.
        self._fallback_frames = int(image.format == "PNG" and image.default_image)
        self._animated = image.format in _ANIMATED and getattr(image, "is_animated", False)

    def probe(self) -> Probe:
        width, height = self._image.size
        # For a TIFF, Pillow has already applied the orientation to the size.
        if self._image.format != "TIFF" and self._image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
        applied = {
            Correction.TONE_MAPPED: self._hdr,
            Correction.FALLBACK_PICTURE: self._fallback_frames,
            Correction.FLOAT_LEVELS: self._image.mode == "F",
        }
        corrections = tuple(correction.value for correction, applies in applied.items() if applies)
        if not self._animated:
            return Probe(width, height, corrections=corrections)
        lengths = [length for _, length, _ in self.frames(Fraction(0))]
        duration = sum(lengths)
        fps = float(len(lengths) / duration)
        is_steady = len(set(lengths)) == 1
        return Probe(width, height, len(lengths), float(duration), fps, is_steady=is_steady, corrections=corrections)

    def frames(self, start: Fraction) -> Iterator[TimedFrame]:
        if not self._animated:
            yield Fraction(0), Fraction(1), self._image
            return
        time = Fraction(0)
        for frame in islice(ImageSequence.Iterator(self._image), self._fallback_frames, None):
            copy = frame.copy()
            milliseconds = frame.info.get("duration", 0)
            shown = milliseconds if milliseconds > 10 else 100  # browsers show such short frames for 100 ms
            length = Fraction(shown).limit_denominator(1000) / 1000
            yield time, length, copy
            time += length

    def rgb(self, frame: Any) -> Pixels:
        image = ImageOps.exif_transpose(frame)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.mode == "F" and np.asarray(image).max() <= 1:  # floats up to 1, which `convert` would make black
            image = Image.fromarray((np.asarray(image) * 255).round().clip(0, 255).astype(np.uint8))
        alpha = np.asarray(image.convert("RGBA"))[..., 3:] if image.has_transparency_data else None
        if self._hdr:
            pixels = as_sdr(av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")), format="rgb24"), *self._hdr)
        else:
            pixels = np.asarray(_to_srgb(image))
        return pixels if alpha is None else over_black(np.concatenate([pixels, alpha], axis=-1))


def _hdr_tags(image: Any, head: bytes) -> tuple[int, int] | None:
    """Return an HDR picture's transfer function and primaries. A picture with a gain map (tmap) counts as SDR."""
    tags = None
    found = _COLOUR_TAG.search(head)
    if profile := image.info.get("nclx_profile"):
        tags = profile["transfer_characteristics"], profile["color_primaries"]
    elif found and image.format in ("AVIF", "PNG") and b"tmap" not in head[:64]:
        tags = ord(found[2] or found[4]), ord(found[1] or found[3])
    return tags if tags and tags[0] in (PQ, HLG) else None


def _to_srgb(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        source = image if image.mode in ("RGB", "CMYK", "L") else image.convert("RGB")
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB") or source
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


class SequenceReader(FrameReader):
    """Reads a folder of pictures as a video at the requested frame rate. Only the pictures needed are opened."""

    def __init__(self, pictures: Sequence[File], fps: Fraction) -> None:
        self._pictures = pictures
        self._fps = fps
        with _open_frame_file(pictures[0]) as first:
            self._first_probe = first.probe()

    def probe(self) -> Probe:
        count = len(self._pictures)
        return replace(self._first_probe, frames=count, duration=float(count / self._fps), fps=float(self._fps))

    def frames(self, start: Fraction) -> Iterator[TimedFrame]:
        for number in range(int(start * self._fps), len(self._pictures)):
            yield number / self._fps, 1 / self._fps, self._pictures[number]

    def rgb(self, frame: File) -> Pixels:
        with _open_frame_file(frame) as picture:
            _, _, image = next(picture.frames(Fraction(0)))
            pixels = picture.rgb(image)
        check_same_shape((self._first_probe.width, self._first_probe.height), (pixels.shape[1], pixels.shape[0]))
        return pixels


@contextmanager
def _open_frame_file(file: File) -> Iterator[PictureReader]:
    try:
        with open_stream(file) as stream:
            frames.is_picture(stream, file.size)  # called only to reject an empty file or a Git LFS pointer as such
            with open_picture(stream) as picture:
                yield picture
    except RejectedError as error:
        name = storable(name_of(redact_url(file.url))) if file.offset is None else "in the archive"
        raise RejectedError(error.rejection.reason, f"Its picture {name}: {error.rejection.detail}") from None
