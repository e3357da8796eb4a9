import math
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from fastvideo_core.media.probe import Clock, on_screen, retimed_count

RATES = st.sampled_from([Fraction(rate) for rate in (5, 12, 16, 24, 25, 30, 50, 60, "24000/1001", "30000/1001")])


def chosen(frames, fps, start, count):
    return [frame for frame, repeats in on_screen(frames, Fraction(fps), start, count) for _ in range(repeats)]


def test_25_to_16_fps_takes_the_frames_that_fastvideo_takes():
    frames = [(Fraction(index, 25), Fraction(1, 25), index) for index in range(20)]
    assert chosen(frames, 16, 0, 6) == [0, 1, 3, 4, 6, 7]


@given(RATES, RATES, st.sampled_from([600, 1000, 90000]), st.integers(1, 200), st.integers(0, 30))
def test_a_constant_rate_gives_floor_of_k_times_the_ratio_whatever_the_tick(rate, fps, ticks, length, start):
    clock = Clock(Fraction(1, ticks), rate)
    times = [clock.true_time(round(index / rate * ticks) * clock.tick) for index in range(length)]
    expected = [index for k in range(start, start + 40) if (index := math.floor(k * rate / fps)) < length]
    assert chosen([(time, 1 / rate, index) for index, time in enumerate(times)], fps, start, 40) == expected


@given(st.lists(st.integers(1, 400), min_size=1, max_size=40), RATES, st.integers(0, 10))
def test_a_variable_rate_gives_the_frame_on_screen_and_as_many_as_promised(milliseconds, fps, start):
    starts = [Fraction(sum(milliseconds[:index]), 1000) for index in range(len(milliseconds) + 1)]
    frames = [(starts[index], Fraction(length, 1000), index) for index, length in enumerate(milliseconds)]
    instants = [k / fps for k in range(1000) if k / fps < starts[-1]]
    expected = [max(index for index, time in enumerate(starts) if time <= instant) for instant in instants]
    assert chosen(frames, fps, start, 1000) == expected[start:]
    assert retimed_count(float(starts[-1]), float(fps)) == len(expected)


def test_reading_stops_one_frame_past_the_last_one_needed():
    frames = iter([(Fraction(index, 16), Fraction(1, 16), index) for index in range(100)])
    assert chosen(frames, 16, 0, 5) == [0, 1, 2, 3, 4]
    assert next(frames)[2] == 6
