"""Renders summaries as Markdown for Prefect's UI, so that captions, file names and errors are never read as markup."""

from collections.abc import Callable, Iterable, Sequence

from fastvideo_core.downsample import shorten
from fastvideo_core.files.markdown import command_block, escape_markdown, inline_code
from fastvideo_core.summary import Block, Bullet, DataTable, Heading, InlineImages, ReportLink, ShellCommand
from tasks.ui.wording import without_backticks

_MAX_CELL_LENGTH = 1000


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
            return _escape(block)
        case Bullet(text):
            return f"- {_escape(text)}"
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
            titles = list(dict.fromkeys(title for row in rows for title in row))
            lines = [_row([row.get(title) for title in titles]) for row in rows]
            return "\n".join([_row(titles), "|---" * len(titles) + "|", *lines]) if rows else ""


def _row(cells: Sequence[object]) -> str:
    texts = (shorten("" if cell is None else str(cell), _MAX_CELL_LENGTH) for cell in cells)
    return "| " + " | ".join(_escape(text).replace("|", r"\|") for text in texts) + " |"


def _escape(text: str) -> str:
    return escape_markdown(without_backticks(text))
