"""The files of an input, each with what its rows or caption files say of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.files.text import storable
from fastvideo_core.inputs.addresses import Addresses
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import Entry, Unused
from fastvideo_core.inputs.unused import UnusedFiles


@dataclass(frozen=True, slots=True)
class Video:
    """A video, a picture or a folder of frames. It has a `file` or a `problem`."""

    address: str  # as the table names it
    entries: Sequence[Entry]
    file: File | None
    problem: Rejection | Failure | None = None


def list_videos(settings: CurationSettings) -> tuple[list[Video], UnusedFiles]:
    entries, addresses = read_entries(settings, settings.cache), Addresses(settings.cache)
    if prompt := next((each for each in entries if each.is_prompt), None):
        raise RequestError(
            f"{prompt.file_name} lists prompts without videos, so there is nothing to curate. Name a table's path "
            "column with --path-column, or give the folder of the videos."
        )
    by_address = defaultdict[str, list[Entry]](list)
    for entry in entries:
        if not entry.is_unused:
            by_address[addresses.of(entry.file) if entry.file else entry.file_name].append(entry)
    if not by_address:
        raise RequestError("The input holds no video or picture. Check --input, and --splits.")
    videos = [_video(address, by_address[address]) for address in sorted(by_address)]
    return videos, UnusedFiles.of(each for each in entries if each.is_unused)


def _video(address: str, entries: Sequence[Entry]) -> Video:
    if (shown := storable(redact_url(address))) != address or address != address.strip():
        detail = "A table cannot hold its name, or its URL has a query or a password. Rename it, or download it."
        return Video(shown.strip(), entries, None, Rejection(Reason.UNSUPPORTED, detail))
    file, problem = entries[0].file, entries[0].problem
    return Video(address, entries, file, None if file or isinstance(problem, Unused) else problem)
