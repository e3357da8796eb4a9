"""Reads the user's example pictures, those of --keep-like and --drop-like."""

from collections.abc import Iterator
from contextlib import closing

from fastvideo_core.config.settings import flag
from fastvideo_core.curation.folder import DIGEST_LENGTH, Annotation, CurationFolder
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.worker import WorkItem
from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import make_readable
from fastvideo_core.files.fetch import cached_digest
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import RejectedError, Rejection
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.entry import is_image
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.media.decoder import Decoders


class _PictureSource(SourceSettings):
    @property
    def needs_captions(self) -> bool:
        return False


def example_items(setting: str, settings: CurationSettings, model_key: str, folder: CurationFolder) -> list[WorkItem]:
    """Return a work item for each picture of a setting. A bad picture is refused now, and not after hours of work."""
    cache = settings.cache
    items = []
    with closing(Decoders(settings.decode_timeout)) as decoders:
        for name, file in _list_pictures(setting, settings):
            digest = cached_digest(file, cache)
            annotation = Annotation.embedding(digest[:DIGEST_LENGTH], "embedding", model_key)
            try:
                if folder.read(annotation) is None:
                    decoders.probe(make_readable(file, cache))
            except RejectedError as error:
                raise _unreadable(name, setting, error.rejection) from None
            items.append(WorkItem(file, annotation))
    return items


def _list_pictures(setting: str, settings: CurationSettings) -> Iterator[tuple[str, File]]:
    for location in getattr(settings, setting):
        try:
            entries = read_entries(_PictureSource(input=[location], splits=("all",)), settings.cache)
        except RequestError as error:
            raise RequestError(f"Cannot read the pictures of {flag(setting)}. {error}") from None
        entries = [entry for entry in entries if not entry.is_unused]
        if not entries:
            raise RequestError(f"{location} holds no picture for {flag(setting)}. Give a picture or a folder of them.")
        for entry in entries:
            if entry.problem:
                raise _unreadable(entry.file_name, setting, entry.problem)
            if not entry.file or not (entry.file.pictures or is_image(entry.file_name)):
                raise RequestError(
                    f"{entry.file_name} of {flag(setting)} is not a picture. Save frames as PNG or JPEG."
                )
            # A folder of numbered pictures is listed as one video.
            yield from ((entry.file_name, file) for file in entry.file.pictures or [entry.file])


def _unreadable(name: str, setting: str, problem: object) -> RequestError:
    cause = problem.detail if isinstance(problem, Rejection) else problem
    return RequestError(f"Cannot read {name} of {flag(setting)}. {cause} Replace it, or leave it out.")
