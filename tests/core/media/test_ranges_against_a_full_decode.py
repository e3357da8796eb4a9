"""Seeded ranges in every kind of container give the frames that decoding the whole file gives."""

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

COUNT = 250
NTSC = Fraction(30000, 1001)
UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([60, 100, 140], COUNT)]).tolist()  # in 1/3000 s
MPEG2 = {"codec": "mpeg2video", "options": {"g": "15", "bf": "2", "qmax": "4"}}
VIDEOS = {
    "h264.mp4": (NTSC, {"options": {"g": "30"}}),
    "disc.vob": (25, MPEG2),
    "uneven.mp4": (30, {"times": [tick / 3000 for tick in UNEVEN], "options": {"g": "30"}}),
}
MORE = {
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
@pytest.mark.parametrize("name", [*VIDEOS, *map(slow, MORE)])
def test_each_window_is_the_full_decodes_frames_from_the_ranges_first(tmp_path, decoders, name, unit):
    rate, options = (VIDEOS | MORE)[name]
    pictures = np.concatenate([numbered(COUNT, 16), textured(0, COUNT, 16)], axis=1)
    with av.open(str(write_video(tmp_path / name, pictures, rate, **options))) as container:
        whole = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    times = (
        [Fraction(tick, 3000) for tick in UNEVEN]
        if "uneven" in name
        else [Fraction(n) / rate for n in range(COUNT + 1)]
    )

    draw = random.Random(name + unit)
    ranges = [(0, 20), (COUNT - 20, COUNT)]
    rows = []
    ranges += [(first, min(COUNT, first + draw.randint(16, 50))) for first in draw.sample(range(COUNT - 20), 14)]
    for number, (first, end) in enumerate(ranges):
        rounded = draw.choice([math.floor, math.ceil])
        start, stop = (first, end) if unit == "frames" else (rounded(times[at] * 1000) / 1000 for at in (first, end))
        rows.append({"path": name, "caption": str(number), "start": start, "end": stop})
    (tmp_path / "t.json").write_text(json.dumps(rows))

    input = screened(tmp_path / "t.json", "/nowhere", ranges=unit, num_frames=5, clips_per_video=99).screened
    assert input.left_out == []
    for number, (first, end) in enumerate(ranges):
        frames = np.concatenate([frames_of(decoders, each) for each in input.samples if each.caption == str(number)])
        assert len(frames) == math.ceil((times[end] - times[first]) * 16) // 5 * 5
        # Where no grid tells a frame's exact time, the table's rounding can tip a choice.
        slack = Fraction(2, 1000) if "uneven" in name and unit == "seconds" else 0
        for at, frame in enumerate(frames.transpose(0, 2, 3, 1)):
            shown = {bisect.bisect_right(times, times[first] + Fraction(at, 16) + late) - 1 for late in (0, slack)}
            assert any(np.array_equal(frame, whole[each]) for each in shown if each < end), (first, end, at)
