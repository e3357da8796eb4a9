"""Defines a scan, the stored measurements from one decode of a video, and the `Scorer` by which users add their own.

No user threshold affects a scan, so a video is never scanned twice. Here a "sample" is one of the few frames per second
that are measured in detail, and a "miniature" is a tiny grey copy of a frame, for finding duplicates.
"""

import bisect
import io
import json
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.media.probe import READER_VERSION, Probe

if TYPE_CHECKING:
    from fastvideo_core.media.frames import Pixels

VERSION = 2  # increase this number when the same video would give other numbers
SAMPLES_PER_SECOND = 4
SAMPLE_SIDE = 256
MINIATURE_SIDE = 24
BLEND_LAGS = (2, 4, 8, 16, 32)  # dissolves are looked for this many frames to either side
SETTINGS = {"version": VERSION, "reader": READER_VERSION, "samples": SAMPLES_PER_SECOND, "side": SAMPLE_SIDE}

FRAME = np.dtype(
    [
        ("start", "f8"),  # in seconds
        ("luma", "f2"),  # the mean grey level. Levels and their differences run from 0 to 255
        ("peak", "u1"),  # the highest grey level
        ("contrast", "f2"),  # the standard deviation of the grey levels
        ("change", "f2"),  # the RMS difference from the previous frame
        ("colour_change", "f2"),  # the distance from the previous frame's colour histogram, from 0 to 1
        ("likeness", "f2"),  # the correlation with the previous frame
        ("span", "f2", len(BLEND_LAGS)),  # for each lag, the RMS difference from the frame 2 * lag earlier
        ("off_blend", "f2", len(BLEND_LAGS)),  # how far the frame midway is from a blend of those two frames
        ("span_likeness", "f2", len(BLEND_LAGS)),  # the correlation of those two frames
        ("hash", "u8"),  # a perceptual hash
        ("is_passing", "?"),  # part of a sudden change, such as a flash, after which the same shot goes on
        ("is_wipe", "?"),  # the frame shows part of the previous shot beside part of the next
    ]
)
# Scans from release 0.2.0 are read only to show previews in a report on a table of that release.
V1_SETTINGS = SETTINGS | {"version": 1, "reader": 2}
_V1_FRAME = np.dtype(FRAME.descr[:-2])
SAMPLE = np.dtype(
    [
        ("frame", "i4"),
        ("bars", "i4", 4),  # pixels at the top, bottom, left and right, with any text there; negative for a black frame
        ("motion", "f4"),  # since the sample before
        ("brightness", "f4"),
        ("sharpness", "f4"),
        ("picture_end", "i8"),  # the byte offset at which its JPEG ends in the video's file of previews
    ]
)


@dataclass(frozen=True)
class Scan:
    """A video's measurements: a `FRAME` record for every frame, and a `SAMPLE` record for a few in each second."""

    probe: Probe | None  # None if the file could not be opened
    frames: NDArray[Any]
    samples: NDArray[Any]
    end: float  # the second at which the last decoded frame ends
    damage: Rejection | None = None  # why decoding stopped before the video's end

    def time_of(self, frame: int) -> float:
        return float(self.frames["start"][frame]) if frame < len(self.frames) else self.end

    def frame_at(self, seconds: float) -> int:
        """Return the first frame that begins at or after this time."""
        return bisect.bisect_left(self.frames["start"], seconds - 1e-6)  # numpy's search would copy the whole field

    def frames_within(self, milliseconds: tuple[int, int] | None) -> tuple[int, int]:
        """Return the first frame of a range and the one after its last. No range stands for the whole video."""
        if milliseconds is None:
            return 0, len(self.frames)
        first, stop = (self.frame_at(time / 1000 - 1e-3) for time in milliseconds)
        return first, stop

    def samples_within(self, first: int, stop: int) -> slice:
        """Return the samples among these frames. A range too short to contain a sample gets the last one before it."""
        low, high = (bisect.bisect_left(self.samples["frame"], frame) for frame in (first, stop))
        return slice(low, high) if low < high else slice(max(0, low - 1), low)

    def as_bytes(self) -> bytes:
        metadata = {
            "probe": self.probe.as_metadata() if self.probe else None,
            "damage": asdict(self.damage) if self.damage else None,
            "end": self.end,
            "settings": SETTINGS,
        }
        return serialize(metadata, frames=self.frames, samples=self.samples)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        metadata, arrays = deserialize(data)
        damage = metadata["damage"] and Rejection(Reason(metadata["damage"]["reason"]), metadata["damage"]["detail"])
        probe = metadata["probe"] and Probe.of(metadata["probe"])
        frames = np.frombuffer(arrays["frames"], _V1_FRAME if metadata["settings"] == V1_SETTINGS else FRAME)
        return cls(probe, frames, np.frombuffer(arrays["samples"], SAMPLE), metadata["end"], damage)


def serialize(metadata: dict[str, Any], **arrays: NDArray[Any]) -> bytes:
    """Build an annotation file: a zip (for its checksums) of about.json and each array's bytes.

    The format is not .npz, because Python 3.11 cannot parse .npz headers in several threads at once.
    """
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as file:
        file.writestr("about.json", json.dumps(metadata))
        for name, array in arrays.items():
            file.writestr(name, array.tobytes())
    return output.getvalue()


def deserialize(data: bytes) -> tuple[dict[str, Any], dict[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        arrays = {name: file.read(name) for name in file.namelist()}
    return json.loads(arrays.pop("about.json")), arrays


class Scorer(ABC):
    """Adds a column of scores to the table of clips. A clip's score is the median of its frames' scores.

    Scores are cached by the video's content and the scorer's name and `version`. Adding a scorer later costs one more
    decoding pass. With any scorer, the curation's workers ask for GPUs.
    """

    version: ClassVar[int] = 1
    """Raise this number when the same frames would give other scores."""

    @abstractmethod
    def score(self, frames: "Pixels") -> Iterable[float]:
        """Give a finite number to each of these RGB frames, a uint8 array [N, H, W, 3].

        There are up to 16, taken four a second, without black bars, and with a shorter side of at most 256 pixels.
        If this raises, the video fails, and the next run retries it.
        """


SCORERS: Extensions[Scorer] = Extensions("scorer", Scorer)  # type: ignore[type-abstract]
