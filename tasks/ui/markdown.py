"""Renders summaries as Markdown for Prefect's UI, so that captions, file names and errors are never read as markup."""

import re
from collections.abc import Callable, Iterable, Sequence

from fastvideo_core.downsample import shorten
from fastvideo_core.files.text import storable
from fastvideo_core.summary import Block, Bullet, DataTable, Heading, InlineImages, ReportLink, ShellCommand

_MAX_CELL_LENGTH = 1000
_MARKUP = re.compile(r"""[^\w ,.:;()'"/=%+-]|\b_|_\b|://|www\.|^\W|^\d+[.)] """)


def as_markdown(blocks: Iterable[Block], report_url: Callable[[str], str | None]) -> str:
    """Render a summary's blocks. `report_url` gives the address at which a browser can open a report, if any."""
    text = ""
    previous = None
    for block in blocks:
        continues_list = isinstance(block, Bullet) and isinstance(previous, Bullet)
        text += "\n" if continues_list else "\n\n"
        text += _paragraph(block, report_url)
        previous = block
    return text.strip()


def _paragraph(block: Block, report_url: Callable[[str], str | None]) -> str:
    match block:
        case str():
            return escape_markdown(block)
        case Bullet(text):
            return f"- {escape_markdown(text)}"
        case Heading(text):
            return f"### {escape_markdown(text)}"
        case ShellCommand(purpose, command):
            return f"{escape_markdown(purpose)}:\n\n{command_block(command)}"
        case ReportLink(location):
            url = report_url(location)
            return f"**[Report]({url})**: {inline_code(location)}" if url else f"**Report**: {inline_code(location)}"
        case InlineImages(images):
            return " ".join(f"![{label}]({uri})" for label, uri in images)
        case DataTable(rows):
            titles = list(rows[0]) if rows else []
            return "\n".join([_row(titles), "|---" * len(titles) + "|", *(_row(list(row.values())) for row in rows)])


def _row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(escape_markdown(str(cell)).replace("|", r"\|") for cell in cells) + " |"


def escape_markdown(text: str) -> str:
    """Put into one code span all words from the first to the last that could be taken for Markdown."""
    words = text.split()
    # The padding keeps the patterns for a line's start from matching any word but the first.
    padded = [f"a {word}" if index else f"{word} " for index, word in enumerate(words)]
    marked = [index for index, word in enumerate(padded) if _MARKUP.search(word)]
    if not marked:
        return " ".join(words)
    start = marked[0]
    stop = marked[-1] + 1
    return " ".join([*words[:start], inline_code(" ".join(words[start:stop])), *words[stop:]])


def table_cell(value: str | float | None) -> str | float | None:
    """Quote a cell only if necessary: one of Prefect's two UIs reads cells as Markdown, and the other does not."""
    if not isinstance(value, str):
        return value
    text = shorten(value, _MAX_CELL_LENGTH)
    return inline_code(text) if _MARKUP.search(text) else text


def inline_code(text: str) -> str:
    """Quote text for Markdown, on one line. Unlike backslashes, a code span also stops bare links."""
    text = storable(" ".join(text.split()))
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if text else ""


def command_block(command: str) -> str:
    fence = _fence(command, 3)
    return f"{fence}sh\n{storable(command)}\n{fence}"


def _fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
