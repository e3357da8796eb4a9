"""File names and captions that hold control characters stay text, wherever they are printed."""

import re
import sys

import pytest

from fastvideo_core.files.text import printable
from fastvideo_core.training.messages import print_message
from tests.support.media import sidecar_folder
from tests.support.processes import SMALL_FLAGS, Run, fvflow

NAME = "a\x1b[2J\x1b]0;title\x07\x9b31m\r\u202eb"
SPELLED = r"a\x1b[2J\x1b]0;title\x07\x9b31m\r\u202eb"
TERMINAL = {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "300"}

_PROGRESS = """
import sys
from tasks.ui.progress import Bar, console
with Bar("encode", 2) as bar:
    bar.advance(1, sys.argv[1])
try:
    raise ValueError(sys.argv[1])
except ValueError:
    console.print_exception()
"""

_FLOW = """
import logging, sys
from fastvideo_core.config.settings import Settings
from flows.flow import flow

@flow("failing")
def failing(settings: Settings):
    logging.getLogger("fastvideo_core.inputs").warning("noted %s", sys.argv[1])
    raise ValueError(sys.argv[1])

failing(Settings())
"""


def assert_spelled(output, times=1):
    """The only codes are colours, and those that redraw a progress bar."""
    rest = re.sub(r"\x1b\[[\d;]*m|\x1b\[\?25[hl]|\x1b\[2K", "", output)
    assert rest.replace("\n", "").isprintable(), ascii(rest)
    assert rest.count(SPELLED) >= times, rest


@pytest.mark.parametrize("env", [{}, TERMINAL], ids=["log", "terminal"])
def test_a_rejected_clips_name_cannot_rewrite_the_screen(tmp_path, env):
    folder = sidecar_folder(tmp_path / "in", 1)
    (folder / f"{NAME}\nGate passed.mp4").write_bytes(b"")
    result = fvflow("plan", *SMALL_FLAGS, "--input", folder, "--output-dir", tmp_path / "out", env=env)
    assert_spelled(result.stdout + result.stderr)
    assert "\nGate" not in result.stdout


def test_an_error_is_text_and_json_keeps_the_name_as_it_is(tmp_path):
    flags = ["--input", tmp_path / NAME, "--output-dir", tmp_path / "out", "--json"]
    result = fvflow("plan", *SMALL_FLAGS, *flags, status=2, env=TERMINAL)
    assert_spelled(result.stderr)
    assert NAME in result.json["error"]
    assert result.stdout.strip().isprintable()


@pytest.mark.parametrize("env", [{}, TERMINAL], ids=["log", "terminal"])
def test_progress_and_tracebacks_are_text(env):
    result = Run(NAME, program=(sys.executable, "-c", _PROGRESS), env=env).finish()
    assert_spelled(result.stderr)
    assert "ValueError" in result.stderr


@pytest.mark.slow
def test_a_flows_log_and_traceback_are_text(served):
    result = Run(NAME, program=(sys.executable, "-c", _FLOW), env=served.env).finish()
    assert f"noted {SPELLED}" in result.stderr
    assert_spelled(result.stderr, times=3)


def test_what_a_rank_says_is_text(capsys):
    print_message("note", NAME.replace("\r", r"\r"))
    assert_spelled(capsys.readouterr().out)


def test_ordinary_text_in_any_script_is_left_alone():
    text = "一只猫 naïve می\u200cخواهم שלום 👩\u200d🚀 [red] C:\\clips\nsecond line"
    assert printable(text) == text
