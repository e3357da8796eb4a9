"""Which windows a clip gives, from its header alone: the size, aspect and length filters, and the buckets."""

import math
from fractions import Fraction

from fastvideo_core.errors import RequestError
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.inputs.sample_settings import WindowSettings
from fastvideo_core.keys import uniform
from fastvideo_core.media.probe import Correction, Crop, Probe, Window
from fastvideo_core.media.timing import retimed_count
from fastvideo_core.models.geometry import Geometry


class Framing:
    """The window settings, completed with the model's defaults and checked against its geometry."""

    def __init__(self, settings: WindowSettings, geometry: Geometry, seed: int) -> None:
        self._settings, self._geometry, self._seed = WindowSettings.part_of(settings), geometry, seed
        height, width, frames, fps = geometry.native
        self.height, self.width = settings.max_height or height, settings.max_width or width
        self.frames = settings.num_frames or max(settings.frame_buckets, default=frames)
        self.fps = float(settings.train_fps or fps)
        geometry.check_side("--max-height", self.height)
        geometry.check_side("--max-width", self.width)
        for length in settings.frame_buckets:
            geometry.check_frames("One of --frame-buckets", length)
            if length > self.frames:
                raise RequestError(f"The frame bucket {length} is longer than --num-frames {self.frames}. Raise that.")
        geometry.check_frames("--num-frames", self.frames)
        self.lengths = sorted({self.frames, *settings.frame_buckets})
        self.sizes = sorted({size for aspect in settings.aspect_buckets for size in self._sizes_of(aspect)})

    def _sizes_of(self, aspect: str) -> list[tuple[int, int]]:
        if aspect == "auto":
            common = (size for ratio in ("1:1", "4:3", "3:4") for size in self._sizes_of(ratio))
            return [(self.height, self.width), (self.width, self.height), *common]
        across, down = map(int, aspect.split(":"))
        scale, multiple = math.sqrt(self.height * self.width / (across * down)), self._geometry.multiple
        least = max(multiple, self._geometry.least_side)
        height, width = (max(least, round(side * scale / multiple) * multiple) for side in (down, across))
        return [(height, width)]

    def needs_video(self, task: str) -> bool:
        """Say whether the model is always given a row's first frame, so that a still would be its own answer."""
        if task in ("i2v", "flf2v"):
            return self._geometry.takes_first_frame or not self._geometry.can_keep_first_frame
        return task == "ode_trajectory" and self._geometry.takes_first_frame

    def size(self, probe: Probe) -> tuple[int, int]:
        """Height and width."""
        return min(self.sizes, key=lambda size: _aspect_factor(probe, *size), default=(self.height, self.width))

    def corrections(self, probe: Probe) -> tuple[str, ...]:
        """Return those that the user has asked for, and that apply to the clip."""
        return (Correction.BT709.value,) if probe.is_untagged_hd and self._settings.untagged_hd == "bt709" else ()

    def windows(self, probe: Probe, clip_id: str, origin: Fraction | int = 0, crop: Crop | None = None) -> list[Window]:
        """`probe` is of the excerpt that begins at `origin` and has that `crop`."""
        settings = self._settings
        if min(probe.width, probe.height) < (settings.min_resolution or 0):
            detail = f"It is {probe.width}x{probe.height}, below --min-resolution {settings.min_resolution}."
            raise RejectedError(Reason.LOW_RESOLUTION, f"{detail} Lower that, or find a larger copy.")
        if probe.is_image:
            return [Window(0, 1, *self.size(probe), self.fps, crop=crop)]
        self._check_aspect(probe)
        self._check_not_too_long(probe)
        available = retimed_count(probe.duration, self.fps)
        frames = self._length(probe, available, clip_id)
        count = min(settings.clips_per_video, available // frames)
        starts = [number * frames for number in range(count)]
        if settings.do_temporal_sample:
            stretch = available // count
            draws = (uniform(self._seed, clip_id, f"window {number}") for number in range(count))
            starts = [number * stretch + int(draw * (stretch - frames + 1)) for number, draw in enumerate(draws)]
        return [
            Window(start, frames, *self.size(probe), self.fps, origin, crop, self.corrections(probe))
            for start in starts
        ]

    def _check_aspect(self, probe: Probe) -> None:
        factor, tolerance = _aspect_factor(probe, self.height, self.width), self._settings.aspect_tolerance
        if not self.sizes and factor > tolerance + 1e-9:
            raise RejectedError(
                Reason.ASPECT,
                f"It is {probe.width}x{probe.height}, a factor of {factor:.2f} from the shape of {self.width}x"
                f"{self.height}, and the limit is {tolerance:g}. "
                "Use --aspect-buckets auto or raise --aspect-tolerance.",
            )

    def _check_not_too_long(self, probe: Probe) -> None:
        if (tolerance := self._settings.video_length_tolerance_range) is None:
            return
        if probe.duration > (limit := tolerance * self._settings.speed_factor * self.frames / self.fps) + 1e-9:
            raise RejectedError(
                Reason.TOO_LONG,
                f"It lasts {probe.duration:.2f} s and the limit is {limit:.2f} s. "
                "Raise --video-length-tolerance-range or leave it out.",
            )

    def _length(self, probe: Probe, available: int, clip_id: str) -> int:
        if fitting := [length for length in self.lengths if length <= available]:
            return fitting[-1]
        if not available:
            raise RejectedError(Reason.TOO_SHORT, "No frame begins within its range. Mend the row.")
        longest = self._geometry.longest_within(available)
        if uniform(self._seed, clip_id, "drop short") >= self._settings.drop_short_ratio:
            return longest
        raise RejectedError(
            Reason.TOO_SHORT,
            f"Its {probe.frames} frames at {probe.fps:.4g} fps give {available} at {self.fps:g} fps, and "
            f"{self.lengths[0]} are needed. The longest length that fits is {longest}: use it as --num-frames or in "
            "--frame-buckets, or keep short clips with --drop-short-ratio 0.",
        )


def _aspect_factor(probe: Probe, height: int, width: int) -> float:
    ratio = (probe.height * width) / (probe.width * height)
    return max(ratio, 1 / ratio)
