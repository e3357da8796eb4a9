"""Gives the second file of a clip, which is its mask or its control, the window and the crop of that clip."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from fractions import Fraction

from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, RejectedError, Rejection
from fastvideo_core.media.probe import Crop, Probe, Window, exact_rate

_MAX_STRETCH = 1.02  # between the aspect ratios of the two files. A smaller copy has rounded sides
_MAX_MISSING_FRAMES = 1.5


class PairedKind(StrEnum):
    """What a second file is to its clip. The value is the word for it in messages and in cache keys."""

    MASK = "mask"
    CONTROL = "control"

    @property
    def reason(self) -> Reason:
        return Reason.BAD_MASK if self == PairedKind.MASK else Reason.BAD_CONTROL

    def unreadable(self, rejection: Rejection) -> Rejection:
        return Rejection(self.reason, f"Its {self} cannot be read. {rejection.detail}")


def frames_to_time(clip: Probe, paired: Probe) -> range:
    """Return the frames of a clip whose times `paired_window` needs: all of them, if only the clip's rate varies."""
    is_needed = clip.is_steady is False and paired.is_steady and not paired.is_image
    return range(paired.frames + 2 if is_needed else 0)  # the last two tell whether the clip ends with the second file


def paired_window(
    kind: PairedKind, window: Window, clip: Probe, paired: Probe, times: Mapping[int, Fraction]
) -> Window:
    """Return the part of a second file that matches a window of its clip, or raise `RejectedError`.

    Both probes are of whole files. A video with as many frames as its clip is matched frame by frame, and else by time.
    `times` has the start of each of `frames_to_time` that the clip has, and then the clip's end.
    """
    stretch = (paired.width * clip.height) / (paired.height * clip.width)
    if not 1 / _MAX_STRETCH <= stretch <= _MAX_STRETCH:
        detail = f"It is {clip.width}x{clip.height}, and its {kind} is {paired.width}x{paired.height}."
        raise RejectedError(kind.reason, f"{detail} Make the {kind} again, in the same shape.")
    window = replace(window, crop=window.crop and _scaled_crop(window.crop, clip, paired), corrections=())
    if paired.is_image:
        return replace(window, start=0, frames=1, origin=0)
    if clip.is_image:
        detail = f"It is a picture, and its {kind} is a video."
        raise RejectedError(kind.reason, f"{detail} Give it a picture as its {kind}.")
    if frames_to_time(clip, paired) and max(times) == paired.frames:
        starts = [times[number] for number in range(paired.frames)]
        shown = (bisect_right(starts, time) - 1 for time in _output_times(window))
        return replace(window, source_times=tuple((number + 0.5) / paired.fps for number in shown))
    if paired.frames == clip.frames and clip.is_steady is not False:
        speed = exact_rate(paired.fps) / exact_rate(clip.fps)
        return replace(window, fps=float(exact_rate(window.fps) * speed), origin=window.origin / speed)
    if abs(paired.duration - clip.duration) <= _MAX_MISSING_FRAMES / min(clip.fps, paired.fps):
        return window
    raise RejectedError(
        kind.reason,
        f"It has {clip.frames} frames in {clip.duration:.2f} s, and its {kind} has {paired.frames} in "
        f"{paired.duration:.2f} s. Give the {kind} the same frames or the same duration, or use one picture for all "
        "frames.",
    )


def with_one_picture_per_frame(file: File, window: Window) -> tuple[File, Window]:
    """Retime a folder of frames. It was probed as one picture a second, and is read one to a frame."""
    if not file.pictures:
        return file, window
    times = window.source_times or _output_times(window)
    pictures = tuple(file.pictures[min(int(time), len(file.pictures) - 1)] for time in times)
    return replace(file, pictures=pictures), replace(window, start=0, origin=0, source_times=())


def _output_times(window: Window) -> Iterator[Fraction]:
    return (window.origin + (window.start + number) / exact_rate(window.fps) for number in range(window.frames))


def _scaled_crop(crop: Crop, clip: Probe, paired: Probe) -> Crop:
    x = crop.x * paired.width // clip.width
    y = crop.y * paired.height // clip.height
    width = max(1, crop.width * paired.width // clip.width)
    height = max(1, crop.height * paired.height // clip.height)
    return Crop(x, y, width, height)
