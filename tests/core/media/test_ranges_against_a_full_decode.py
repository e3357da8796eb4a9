"""Tests that reading random ranges, in many containers, gives the same frames as decoding the whole file."""

import bisect
import json
import math
import random
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.support.datasets import screened
from tests.support.media import numbered, textured, write_video
from tests.support.numbered_clips import frames_of
from tests.support.training import slow

FRAME_COUNT = 250
NTSC = Fraction(30000, 1001)
UNEVEN_TICKS = np.cumsum([0, *np.random.default_rng(0).choice([60, 100, 140], FRAME_COUNT)]).tolist()  # in 1/3000 s
MPEG2 = {"codec": "mpeg2video", "options": {"g": "15", "bf": "2", "qmax": "4"}}
VIDEOS = {
    "h264.mp4": (NTSC, {"options": {"g": "30"}}),
    "disc.vob": (25, MPEG2),
    "uneven.mp4": (30, {"times": [tick / 3000 for tick in UNEVEN_TICKS], "options": {"g": "30"}}),
}
SLOW_VIDEOS = {
    "h264.mkv": (NTSC, {"options": {"g": "30"}}),
    "open-gop.ts": (25, {"options": {"g": "30", "x264-params": "open-gop=1"}}),
    "hevc.mov": (24, {"codec": "libx265", "options": {"g": "30", "x265-params": "log-level=none"}}),
    "hevc.ts": (24, {"codec": "libx265", "options": {"g": "30", "x265-params": "log-level=none"}}),
    "vp9.webm": (Fraction(24000, 1001), {"codec": "libvpx-vp9", "options": {"g": "30", "cpu-used": "8"}}),
    "mpeg4.avi": (25, {"codec": "mpeg4", "options": {"g": "30", "bf": "2"}}),
    "h264.avi": (25, {"options": {"g": "30"}}),
    "h264.flv": (12, {"options": {"g": "30"}}),
    "one-keyframe.mp4": (25, {"options": {"g": "999", "sc_threshold": "0"}}),
    "disc.mpg": (NTSC, MPEG2),
    "broadcast.ts": (25, MPEG2),
}


@pytest.mark.parametrize("unit", ["seconds", "frames"])
@pytest.mark.parametrize("name", [*VIDEOS, *map(slow, SLOW_VIDEOS)])
def test_windows_of_a_range_match_the_frames_of_a_full_decode(tmp_path, decoders, name, unit):
    rate, options = (VIDEOS | SLOW_VIDEOS)[name]
    pictures = np.concatenate([numbered(FRAME_COUNT, 16), textured(0, FRAME_COUNT, 16)], axis=1)
    with av.open(str(write_video(tmp_path / name, pictures, rate, **options))) as container:
        all_frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    times = (
        [Fraction(tick, 3000) for tick in UNEVEN_TICKS]
        if "uneven" in name
        else [Fraction(n) / rate for n in range(FRAME_COUNT + 1)]
    )

    # Write a table of random ranges. Times in seconds are rounded up or down to milliseconds.
    draw = random.Random(name + unit)
    ranges = [(0, 20), (FRAME_COUNT - 20, FRAME_COUNT)]
    rows = []
    ranges += [
        (first, min(FRAME_COUNT, first + draw.randint(16, 50))) for first in draw.sample(range(FRAME_COUNT - 20), 14)
    ]
    for number, (first, end) in enumerate(ranges):
        rounded = draw.choice([math.floor, math.ceil])
        start, stop = (first, end) if unit == "frames" else (rounded(times[at] * 1000) / 1000 for at in (first, end))
        rows.append({"path": name, "caption": str(number), "start": start, "end": stop})
    (tmp_path / "t.json").write_text(json.dumps(rows))

    # Compare every frame of every window with the frame that is on screen at that time.
    screening = screened(tmp_path / "t.json", "/nowhere", ranges=unit, num_frames=5, clips_per_video=99).screened
    assert screening.left_out == []
    for number, (first, end) in enumerate(ranges):
        frames = np.concatenate(
            [frames_of(decoders, each) for each in screening.samples if each.caption == str(number)]
        )
        assert len(frames) == math.ceil((times[end] - times[first]) * 16) // 5 * 5
        # At a variable frame rate, the table's rounding may select the next frame.
        slack = Fraction(2, 1000) if "uneven" in name and unit == "seconds" else 0
        for at, frame in enumerate(frames.transpose(0, 2, 3, 1)):
            shown = {bisect.bisect_right(times, times[first] + Fraction(at, 16) + late) - 1 for late in (0, slack)}
            assert any(np.array_equal(frame, all_frames[each]) for each in shown if each < end), (first, end, at)
