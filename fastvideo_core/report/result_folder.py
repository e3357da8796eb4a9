"""The folder of a comparison or a judgement: a subfolder of videos, a summary in JSON, and report.html."""

from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import read_record

_SUMMARY_FIELDS = {"generated", "reused", "report"}


def check_result_folder(location: str, videos: str, summary: str) -> None:
    """Refuse a folder that is someone else's, or in which a file of theirs has a name that the results need."""
    names = Storage(location).children()
    if not names or read_record(location, summary).keys() >= _SUMMARY_FIELDS:
        return
    in_the_way = {summary, "report.html"}.intersection(names) if videos in names else names
    if in_the_way:
        raise RequestError(f"{location} holds other files, such as {min(in_the_way)}. Choose another --output-dir.")
