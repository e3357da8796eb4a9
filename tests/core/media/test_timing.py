"""Tests which source frames are selected when a video is resampled to another frame rate."""

import math
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from fastvideo_core.media.probe import Clock, on_screen, retimed_count

RATES = st.sampled_from([Fraction(rate) for rate in (5, 12, 16, 24, 25, 30, 50, 60, "24000/1001", "30000/1001")])


def selected_frames(frames, fps, start, count):
    """Resample `frames`, each a (start time, duration, index), and return the selected indexes."""
    return [frame for frame, repeats in on_screen(frames, Fraction(fps), start, count) for _ in range(repeats)]


def test_resampling_25_to_16_fps_selects_the_same_frames_as_fastvideo():
    frames = [(Fraction(index, 25), Fraction(1, 25), index) for index in range(20)]
    assert selected_frames(frames, 16, 0, 6) == [0, 1, 3, 4, 6, 7]


@given(RATES, RATES, st.sampled_from([600, 1000, 90000]), st.integers(1, 200), st.integers(0, 30))
def test_constant_rate_selects_floor_of_k_times_the_rate_ratio_for_any_time_base(rate, fps, ticks, length, start):
    clock = Clock(Fraction(1, ticks), rate)
    times = [clock.true_time(round(index / rate * ticks) * clock.tick) for index in range(length)]
    expected = [index for k in range(start, start + 40) if (index := math.floor(k * rate / fps)) < length]
    assert selected_frames([(time, 1 / rate, index) for index, time in enumerate(times)], fps, start, 40) == expected


@given(st.lists(st.integers(1, 400), min_size=1, max_size=40), RATES, st.integers(0, 10))
def test_variable_rate_selects_the_frame_on_screen_and_matches_retimed_count(milliseconds, fps, start):
    starts = [Fraction(sum(milliseconds[:index]), 1000) for index in range(len(milliseconds) + 1)]
    frames = [(starts[index], Fraction(length, 1000), index) for index, length in enumerate(milliseconds)]
    instants = [k / fps for k in range(1000) if k / fps < starts[-1]]
    expected = [max(index for index, time in enumerate(starts) if time <= instant) for instant in instants]
    assert selected_frames(frames, fps, start, 1000) == expected[start:]
    assert retimed_count(float(starts[-1]), float(fps)) == len(expected)


def test_reading_stops_one_frame_after_the_last_needed_frame():
    frames = iter([(Fraction(index, 16), Fraction(1, 16), index) for index in range(100)])
    assert selected_frames(frames, 16, 0, 5) == [0, 1, 2, 3, 4]
    assert next(frames)[2] == 6
