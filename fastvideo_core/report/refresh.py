"""Keeps a curation's report.html in step with its table. It is apart from page.py, whose imports take a second."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fastvideo_core.curation.folder import TABLE
from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import join

log = logging.getLogger(__name__)


@contextmanager
def refreshing_contact_sheet(location: str) -> Iterator[None]:
    """If the folder has a report, write it anew after the block, also after one in which some clips failed."""
    try:
        yield
    except FvflowError as error:
        if error.result:
            refresh_contact_sheet(location)
        raise
    refresh_contact_sheet(location)


def refresh_contact_sheet(location: str) -> None:
    try:
        if stat(join(location, "report.html")):
            from fastvideo_core.report.page import write_report
            from fastvideo_core.report.settings import ModelFreeReportSettings

            write_report(location, ModelFreeReportSettings())
    except storage_errors(FvflowError) as error:
        log.warning("The contact sheet does not show the new %s (%s).", TABLE, describe_error(error))
