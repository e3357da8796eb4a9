"""Tests the periodic progress lines that are printed while a step is silent."""

import re

from tasks.ui.progress import Bar
from tests.support.s3 import wait_until


def test_innermost_progress_bar_prints_periodically_during_a_silent_step(capsys):
    lines = []
    with Bar("command"), Bar("encode", 8, lambda: 3):
        wait_until(lambda: lines.extend(capsys.readouterr().err.splitlines()) or len(lines) > 1, 60)
    assert [re.sub(r"\d:\d\d:\d\d", "TIME", line) for line in lines] == ["encode: 3/8 in TIME"] * 2
