"""The manual's own code and commands, for the tests that run them."""

import os
import re
from pathlib import Path

from tests.support.processes import FVFLOW, Run

PROJECT = Path(__file__).parents[2]
WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


def code_below(page, heading, language="python"):
    """Return the first code block in this language under a level-2 heading of a page."""
    section = re.search(rf"(?ms)^## {heading}\n(.*?)(?=^## |\Z)", (PROJECT / page).read_text())[1]
    return re.search(rf"(?s)```{language}\n(.*?)```", section)[1]


def shell_blocks(page, changes=None):
    """Return a page's shell blocks, after applying the text replacements in `changes`.

    Callers unpack or join all the blocks, so that a new block cannot go untested.
    """
    text = (PROJECT / page).read_text()
    for old, new in (changes or {}).items():
        assert old in text
        text = text.replace(old, str(new))
    return re.findall(r"(?s)```sh\n(.*?)```", text)


def start_shell(script, cwd, env=None, prefix=()):
    env = (env or {}) | {"PATH": f"{FVFLOW.parent}:{os.environ['PATH']}"}
    return Run(script, program=(*prefix, "bash", "-euc"), cwd=cwd, env=env)


def run_shell(script, cwd, env=None, prefix=()):
    result = start_shell(script, cwd, env, prefix).finish()
    assert result.status == 0, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stdout + result.stderr
    return result
