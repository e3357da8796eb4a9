"""Tests the progress lines in a log that is no terminal."""

import re
import time

import pytest

from fastvideo_core.process.meter import MeterReading
from tasks.ui import progress
from tasks.ui.progress import Bar
from tests.support.s3 import wait_until


@pytest.fixture
def printed(capsys, monkeypatch):
    """Speed the bars up, and return a function that gives all lines so far, without their times."""
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.001)
    lines = []

    def read():
        lines.extend(re.sub(r"( in)? \d:\d\d:\d\d.*", "", line) for line in capsys.readouterr().err.splitlines())
        return lines

    return read


def test_step_whose_count_stands_still_prints_one_line(printed):
    with Bar("encode", 8, lambda: 3):
        time.sleep(0.2)
    assert printed() == ["encode: 3/8"]


def test_step_without_a_count_prints_one_line(printed):
    with Bar("download"):
        wait_until(printed)
        time.sleep(0.2)
    assert printed() == ["download:"]


def test_step_prints_again_when_its_count_has_changed(printed):
    with Bar("encode", 8) as bar:
        bar.advance(2)
        wait_until(lambda: len(printed()) == 2)
        bar.advance(6)
    assert printed() == ["encode: 0/8", "encode: 2/8", "encode: 8/8"]


def test_long_training_logs_a_line_a_minute():
    seconds = []
    log = progress._ProgressLog(seconds.append, min_seconds=4)
    for step in range(3600):
        reading = MeterReading(done=step, total=3600, seconds=step, per_second=1)
        if log.is_due(reading):
            log.write_if_changed(reading, step)
    assert seconds[:2] == [5, 10]
    assert seconds[-1] - seconds[-2] == 61
