"""Still and animated images, through Pillow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.frames import Pixels, check_frame_size, over_black
from fastvideo_core.media.probe import Probe

_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "AVIF")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the further frames of a JPEG or TIFF are previews and pages
_QUARTER_TURNS = (5, 6, 7, 8)

Image.MAX_IMAGE_PIXELS = None  # `check_frame_size` applies the limit, with a reason code


@contextmanager
def open_picture(stream: BinaryIO) -> Iterator["PictureReader"]:
    try:
        with Image.open(stream, formats=_FORMATS) as image:
            check_frame_size(*image.size)
            yield PictureReader(image)
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        if getattr(error, "errno", None) or isinstance(error, TimeoutError | ConnectionError):
            raise  # the storage failed, not the picture
        reason = Reason.TRUNCATED if "truncated" in str(error).lower() else Reason.CORRUPT
        cause = "its header is unreadable" if isinstance(error, UnidentifiedImageError) else error
        raise RejectedError(reason, f"The image is damaged ({cause}). Replace the file.") from None


class PictureReader:
    """The frames of a still or animated image."""

    def __init__(self, image: Any) -> None:
        self._image = image
        self._animated = image.format in _ANIMATED and getattr(image, "is_animated", False)

    def probe(self) -> Probe:
        width, height = self._image.size
        # Pillow has already turned a TIFF's size.
        if self._image.format != "TIFF" and self._image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
        if not self._animated:
            return Probe(width, height)
        lengths = [length for _, length, _ in self.frames(Fraction(0))]
        return Probe(width, height, len(lengths), float(sum(lengths)), float(len(lengths) / sum(lengths)))

    def frames(self, start: Fraction) -> Iterator[tuple[Fraction, Fraction, Any]]:
        if not self._animated:
            yield Fraction(0), Fraction(1), self._image
            return
        time = Fraction(0)
        for frame in ImageSequence.Iterator(self._image):
            copy = frame.copy()
            milliseconds = frame.info.get("duration", 0)
            length = (
                Fraction(milliseconds if milliseconds > 10 else 100).limit_denominator(1000) / 1000
            )  # as browsers do
            yield time, length, copy
            time += length

    def rgb(self, frame: Any) -> Pixels:
        image = ImageOps.exif_transpose(frame)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        alpha = np.asarray(image.convert("RGBA"))[..., 3:] if image.has_transparency_data else None
        pixels = np.asarray(_in_srgb(image))
        return pixels if alpha is None else over_black(np.concatenate([pixels, alpha], axis=-1))


def _in_srgb(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        source = image if image.mode in ("RGB", "CMYK", "L") else image.convert("RGB")
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode="RGB") or source
        except ImageCms.PyCMSError:
            pass  # viewers ignore a broken profile too
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
