"""A folder of pictures as a video."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction

from fastvideo_core.files.file import File
from fastvideo_core.files.locations import name_of, redact_url
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.files.streams import open_stream
from fastvideo_core.files.text import storable
from fastvideo_core.media.frames import Pixels, check_same_shape
from fastvideo_core.media.picture_reader import PictureReader, open_picture, squeezed
from fastvideo_core.media.probe import Probe
from fastvideo_core.media.sniff import is_picture


class SequenceReader:
    """One picture to each frame, at whatever rate is asked for. Only the pictures that are shown are opened."""

    def __init__(self, pictures: Sequence[File], fps: Fraction) -> None:
        self._pictures, self._fps = pictures, fps
        with _opened(pictures[0]) as first:
            self._first = first.probe()

    def probe(self) -> Probe:
        count = len(self._pictures)
        return replace(self._first, frames=count, duration=float(count / self._fps), fps=float(self._fps))

    def frame_times(self) -> list[Fraction]:
        return [number / self._fps for number in range(len(self._pictures) + 1)]

    def frames(self, start: Fraction) -> Iterator[tuple[Fraction, Fraction, File]]:
        for number in range(int(start * self._fps), len(self._pictures)):
            yield number / self._fps, 1 / self._fps, self._pictures[number]

    def thumbnail(self, frame: File, side: int) -> Pixels:
        return squeezed(self.rgb(frame), side)

    def rgb(self, frame: File) -> Pixels:
        with _opened(frame) as picture:
            pixels = picture.rgb(next(picture.frames(Fraction(0)))[2])
        check_same_shape((self._first.width, self._first.height), (pixels.shape[1], pixels.shape[0]))
        return pixels


@contextmanager
def _opened(file: File) -> Iterator[PictureReader]:
    try:
        with open_stream(file) as stream:
            is_picture(stream, file.size)  # names an empty file or a pointer
            with open_picture(stream) as picture:
                yield picture
    except RejectedError as error:
        which = storable(name_of(redact_url(file.url))) if file.offset is None else "in the archive"
        raise RejectedError(error.rejection.reason, f"Its picture {which}: {error.rejection.detail}") from None
