"""The captions of remote caption files, remembered so that an unchanged one costs no request."""

from collections.abc import Iterable

from fastvideo_core.files.file import File
from fastvideo_core.files.locations import is_local
from fastvideo_core.inputs.entry import Reader
from fastvideo_core.inputs.listed import Listed
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.keys import key_of

_VERSION = 2  # raise it when the same file gives other captions


class KnownCaptions:
    """What is known of one batch of caption files. A file that says more than captions is always read."""

    def __init__(self, reader: Reader, files: Iterable[File]) -> None:
        decisive = reader.settings.model_dump(include=SourceSettings.model_fields.keys() - {"input", "media_root"})
        how = key_of(_VERSION, decisive, reader.settings.takes)
        self._keys = {file: f"captions:{key_of(how, file.fingerprint)}" for file in files if not is_local(file.url)}
        self._reader, self._known = reader, reader.facts.recall(self._keys.values(), reader.cache)
        self._learned: dict[str, list[tuple[str, ...]]] = {}
        self.has_all = len(self._known) == len(self._keys)

    def rows_of(self, file: File) -> list[Listed] | None:
        if (rows := self._known.get(self._keys.get(file, ""))) is None:
            return None
        self._reader.opened.add(file.place)
        return [Listed("", tuple(captions)) for captions in rows]

    def add(self, file: File, rows: list[Listed]) -> None:
        if file in self._keys and not any(row.problem or any(row.details) for row in rows):
            self._learned[self._keys[file]] = [row.captions for row in rows]

    def save(self) -> None:
        self._reader.facts.learn(self._learned, self._reader.cache)
