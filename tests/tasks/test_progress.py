import re

from tasks.ui.progress import Bar
from tests.support.s3 import wait_until


def test_a_step_that_says_nothing_is_spoken_for_by_the_innermost_bar(capsys):
    said = []
    with Bar("command"), Bar("encode", 8, lambda: 3):
        wait_until(lambda: said.extend(capsys.readouterr().err.splitlines()) or len(said) > 1, 60)
    assert [re.sub(r"\d:\d\d:\d\d", "TIME", line) for line in said] == ["encode: 3/8 in TIME"] * 2
