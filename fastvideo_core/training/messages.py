"""The lines that ranks print. People read them under their own torchrun, and our launcher follows them."""

import logging
import re
from collections.abc import Iterator
from typing import Literal

from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.files.text import printable

Kind = Literal["step", "note", "refused", "failed", "stalled", "stopped"]

SUPERVISED = "FVFLOW_SUPERVISED"  # in the environment of the ranks that our launcher follows

_LINE = re.compile(r"\[fvflow\] (step|note|refused|failed|stalled|stopped): (.*)")


def line(kind: Kind, text: str) -> str:
    return f"[fvflow] {kind}: {printable(' '.join(text.splitlines()))}\n"


def say(kind: Kind, text: str) -> None:
    print(line(kind, text), end="", flush=True)  # one write, or ranks would mingle


def say_error(error: FvflowError) -> None:
    say("refused" if isinstance(error, RequestError) else "failed", str(error))


def parse_lines(output: str) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each of our lines in the ranks' output."""
    return ((match[1], match[2]) for match in _LINE.finditer(output))


class Notes(logging.Handler):
    """Prints the library's warnings as a rank's notes."""

    def emit(self, record: logging.LogRecord) -> None:
        say("note", record.getMessage())
