"""Tests that control characters in file names and captions are escaped wherever they are printed."""

import re
import sys

import pytest

from fastvideo_core.files.text import printable
from fastvideo_core.training.messages import print_message
from tests.support.media import sidecar_folder
from tests.support.processes import SMALL_FLAGS, Run, fvflow

UNSAFE_NAME = "a\x1b[2J\x1b]0;title\x07\x9b31m\r\u202eb"
ESCAPED_NAME = r"a\x1b[2J\x1b]0;title\x07\x9b31m\r\u202eb"
TERMINAL = {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "300"}

_PROGRESS_SCRIPT = """
import sys
from tasks.ui.progress import Bar, console
with Bar("encode", 2) as bar:
    bar.advance(1, sys.argv[1])
try:
    raise ValueError(sys.argv[1])
except ValueError:
    console.print_exception()
"""

_FAILING_FLOW_SCRIPT = """
import logging, sys
from flows.flow import flow
from tasks.settings import JobSettings

@flow("failing")
def failing(settings: JobSettings):
    logging.getLogger("fastvideo_core.inputs").warning("noted %s", sys.argv[1])
    raise ValueError(sys.argv[1])

failing(JobSettings())
"""


def assert_escaped(output, times=1):
    """Assert that the name appears escaped, and that the only control codes are for colours and progress bars."""
    rest = re.sub(r"\x1b\[[\d;]*m|\x1b\[\?25[hl]|\x1b\[2K", "", output)
    assert rest.replace("\n", "").isprintable(), ascii(rest)
    assert rest.count(ESCAPED_NAME) >= times, rest


@pytest.mark.parametrize("env", [{}, TERMINAL], ids=["log", "terminal"])
def test_name_of_a_rejected_clip_is_escaped(tmp_path, env):
    folder = sidecar_folder(tmp_path / "in", 1)
    (folder / f"{UNSAFE_NAME}\nGate passed.mp4").write_bytes(b"")
    result = fvflow("plan", *SMALL_FLAGS, "--input", folder, "--output-dir", tmp_path / "out", env=env)
    assert_escaped(result.stdout + result.stderr)
    assert "\nGate" not in result.stdout


def test_error_message_is_escaped_while_json_keeps_the_original_name(tmp_path):
    flags = ["--input", tmp_path / UNSAFE_NAME, "--output-dir", tmp_path / "out", "--json"]
    result = fvflow("plan", *SMALL_FLAGS, *flags, status=2, env=TERMINAL)
    assert_escaped(result.stderr)
    assert UNSAFE_NAME in result.json["error"]
    assert result.stdout.strip().isprintable()


@pytest.mark.parametrize("env", [{}, TERMINAL], ids=["log", "terminal"])
def test_progress_bars_and_tracebacks_are_escaped(env):
    result = Run(UNSAFE_NAME, program=(sys.executable, "-c", _PROGRESS_SCRIPT), env=env).finish()
    assert_escaped(result.stderr)
    assert "ValueError" in result.stderr


@pytest.mark.slow
def test_flow_logs_and_tracebacks_are_escaped(served):
    result = Run(UNSAFE_NAME, program=(sys.executable, "-c", _FAILING_FLOW_SCRIPT), env=served.env).finish()
    assert f"noted {ESCAPED_NAME}" in result.stderr
    assert_escaped(result.stderr, times=3)


def test_messages_from_a_training_rank_are_escaped(capsys):
    print_message("note", UNSAFE_NAME.replace("\r", r"\r"))
    assert_escaped(capsys.readouterr().out)


def test_ordinary_text_in_any_writing_system_is_not_escaped():
    text = "一只猫 naïve می\u200cخواهم שלום 👩\u200d🚀 [red] C:\\clips\nsecond line"
    assert printable(text) == text
