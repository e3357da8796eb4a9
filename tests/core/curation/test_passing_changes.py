"""Tests that overlays, flashes and text in black bars are not taken for cuts, while real cuts are still found."""

from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.footage import FPS, curate, film, rows_of, shot

HEIGHT = 108
WIDTH = 192
TWO_SHOTS = [(0, 32), (32, 48)]
WHITE = (255, 255, 255)


def two_shots(height=HEIGHT, width=WIDTH, speed=1):
    return np.concatenate([shot(1, 32, height, width, speed), shot(2, 16, height, width, speed)])


def draw_text(frames, text, left, bottom, size=0.4, thickness=1):
    for frame in frames:
        cv2.putText(frame, text, (left, bottom), cv2.FONT_HERSHEY_SIMPLEX, size, WHITE, thickness)


def adjust_brightness(frames, gain, offset=0):
    frames[:] = np.clip(frames * np.reshape(gain, (-1, 1, 1, 1)) + np.reshape(offset, (-1, 1, 1, 1)), 0, 255)


def lower_third(frames):
    frames[10:22, 72:104, :170] = (20, 40, 160)
    draw_text(frames[10:22], "Jane Doe", 10, 96, 0.8, 2)


def passer_by(frames):
    """Sweep a dark object across the lens."""
    for step, frame in enumerate(frames[12:18], 1):
        frame[:, max(0, 70 * step - 300) : 70 * step] = 8


# Each function changes the first of two shots in place.
DISTURBANCES = {
    "a subtitle": lambda frames: draw_text(frames[10:22], "We should go home", 10, 100, 0.55, 2),
    "a title": lambda frames: draw_text(frames[10:22], "ONE", 20, 80, 2.5, 7),
    "a lower third": lower_third,
    "a white flash": lambda frames: adjust_brightness(frames[14:17], 0, 255),
    "a flash that dies away": lambda frames: adjust_brightness(frames[12:22], 1, 220 * 0.6 ** np.arange(10)),
    "a light switched on": lambda frames: adjust_brightness(frames[:16], 0.3),
    "a step of the exposure": lambda frames: adjust_brightness(frames[16:32], 1.35),
    "something before the lens": passer_by,
}


def jump_cut():
    frames = shot(1, 48, HEIGHT, WIDTH, speed=0).copy()
    figure = shot(2, 1, 80, 36)[0]
    for number, frame in enumerate(frames):
        left = (30 if number < 32 else 110) + number // 2
        frame[24:104, left : left + 36] = figure
    return frames


def under_a_banner():
    frames = two_shots()
    adjust_brightness(frames[:32], 0.5)
    frames[:, 74:] = 200 * (shot(3, 1, 34, WIDTH)[0] > 128)
    return frames


def later_in_the_same_pan():
    frames = shot(1, 120, HEIGHT, WIDTH)
    return np.concatenate([frames[:32], frames[-16:]])


SUBTLE_CUTS = {"a jump cut": jump_cut, "under a banner": under_a_banner, "later in the same pan": later_in_the_same_pan}


def wiped():
    """Return two shots joined by a wipe. Frames 20 to 26 show both."""
    frames = shot(2, 48, HEIGHT, WIDTH).copy()
    for number, frame in enumerate(shot(1, 27, HEIGHT, WIDTH)):
        edge = max(0, 24 * (number - 19))
        frames[number, :, edge:] = frame[:, edge:]
    return frames


def dipped_to_black():
    frames = shot(1, 48, HEIGHT, WIDTH, speed=0).copy()
    adjust_brightness(frames[20:29], np.abs(np.linspace(-0.8, 0.8, 9)))
    return frames


def letterboxed(decorate):
    """Return two shots with bars above and below, changed by `decorate`, and the expected crop."""
    frames = np.pad(two_shots(), ((0, 0), (24, 24), (0, 0), (0, 0)))
    decorate(frames)
    return frames, "192x108+0+24"


def pillarboxed(decorate):
    """Return two shots with bars at the sides, changed by `decorate`, and the expected crop."""
    frames = np.pad(two_shots(width=108), ((0, 0), (0, 0), (42, 42), (0, 0)))
    decorate(frames)
    return frames, "108x108+42+0"


def logo_and_timecode(frames):
    frames[:, :16, 152:] = 240
    for number in range(len(frames)):
        draw_text(frames[number : number + 1], f"00:01:{number:02}", 4, 150, 0.6, 2)


OVERLAYS_IN_BARS = {
    "subtitles": lambda: letterboxed(lambda frames: draw_text(frames[10:40], "We should go home", 10, 149, 0.55, 2)),
    "across the edge": lambda: letterboxed(lambda frames: draw_text(frames[10:40], "Go home", 50, 138, 0.6, 2)),
    "a logo and a timecode": lambda: letterboxed(logo_and_timecode),
    "a logo in a pillar": lambda: pillarboxed(lambda frames: frames[10:, 6:40, 156:186].fill(240)),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Curate all the test videos in one run, and return their rows by file stem."""
    root = tmp_path_factory.mktemp("passing")
    for name, disturb in DISTURBANCES.items():
        frames = two_shots()
        disturb(frames)
        film(root / f"in/{name}.mp4", frames)
    for name, make in SUBTLE_CUTS.items():
        film(root / f"in/{name}.mp4", make())
    for name, make in OVERLAYS_IN_BARS.items():
        film(root / f"in/{name}.mp4", make()[0])
    frames, _ = letterboxed(lambda frames: frames[24:32].fill(0))
    draw_text(frames, "We should go home", 10, 149, 0.55, 2)
    film(root / "in/subtitled black.mp4", frames)
    film(root / "in/wipe.mp4", wiped())
    film(root / "in/dip.mp4", dipped_to_black())
    curate(root / "in", root / "out", stages="cuts,bars", cache_dir=root / "cache")
    by_name = defaultdict(list)
    for row in rows_of(root / "out"):
        by_name[Path(row["file_name"]).stem].append(row)
    return by_name


def frame_ranges(rows):
    return [(round(float(row["start"]) * FPS), round(float(row["end"]) * FPS)) for row in rows]


@pytest.mark.parametrize("name", [*DISTURBANCES, *OVERLAYS_IN_BARS])
def test_temporary_change_within_a_shot_is_not_a_cut(rows, name):
    assert frame_ranges(rows[name]) == TWO_SHOTS


@pytest.mark.parametrize("name", SUBTLE_CUTS)
def test_cut_is_detected_when_part_of_the_picture_stays_the_same(rows, name):
    assert frame_ranges(rows[name]) == TWO_SHOTS


@pytest.mark.parametrize("name", OVERLAYS_IN_BARS)
def test_overlays_in_black_bars_are_cropped_with_the_bars(rows, name):
    _, expected_crop = OVERLAYS_IN_BARS[name]()
    assert {row["crop"] for row in rows[name]} == {expected_crop}


@pytest.mark.parametrize(("name", "stop"), [("wipe", 27), ("dip", 29)])
def test_short_transition_is_trimmed_from_both_shots(rows, name, stop):
    (_, before), (after, _) = frame_ranges(rows[name])
    assert 18 <= before <= 20
    assert stop <= after <= stop + 2


def test_black_frames_are_trimmed_despite_a_subtitle_in_the_bar(rows):
    assert frame_ranges(rows["subtitled black"]) == [(0, 24), (32, 48)]
