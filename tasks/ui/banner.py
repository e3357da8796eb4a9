"""Adds banner.html to the copy of Prefect's UI that `fvflow serve` serves.

A run's page has room for no message above its timeline, so the cause of a failure would lie below the first screen.
"""

from pathlib import Path

_MARK = "<!-- fvflow -->"


def add_banner(ui_folder: Path) -> None:
    """Append the banner to the page of each of Prefect's UIs, in place of that from an earlier start."""
    banner = Path(__file__).with_suffix(".html").read_text()
    for page in ui_folder.glob("*/index.html"):
        page.write_text(page.read_text().partition(_MARK)[0] + _MARK + banner)
