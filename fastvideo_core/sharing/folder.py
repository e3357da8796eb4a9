"""The folder of shared files. It remembers what fvflow wrote, so that no other file and no edit is overwritten."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.output_folders import refusing_unwritable
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import read_json_object
from fastvideo_core.training.run_folder import RunFolder, full_disk_errors

Outcome = Literal["written", "unchanged", "edited"]

_RECORD_FILE = ".fvflow-written.json"  # holds only file names and hashes
_SAMPLE_BYTES = 1 << 22


class SharedFolder:
    def __init__(self, location: str) -> None:
        self.storage = Storage(location)
        # For each name, the key of every version that fvflow has written, with the key of what it was made from.
        self._written: dict[str, dict[str, str]] = read_json_object(location, _RECORD_FILE)

    def check_free(self, names: Iterable[str]) -> None:
        """Refuse a name that someone else's file has."""
        for name in names:
            if name not in self._written and self.storage.size(name) is not None:
                raise RequestError(
                    f"{join(self.storage.root, name)} was not written by fvflow, and is never overwritten. Move it, "
                    "or choose another --output-dir."
                )

    def write(self, name: str, source_key: str, fill: Callable[[Path], object]) -> Outcome:
        """Write a file, unless it has been edited or is already made from `source_key`."""
        versions = self._written.setdefault(name, {})
        if self.storage.size(name) is not None:
            stored_source = versions.get(_content_key(self.storage, name))
            if stored_source is None:
                return "edited"
            if stored_source == source_key:
                return "unchanged"
        root = self.storage.root
        with refusing_unwritable(root), full_disk_errors(root), self.storage.writing(name) as path:
            fill(path)
            # Recorded before the file appears, so that an interruption leaves no file that counts as someone else's.
            versions[_content_key(Storage(str(path.parent)), path.name)] = source_key
            RunFolder(root).write_json(_RECORD_FILE, self._written)
        return "written"

    def remove_unless_edited(self, name: str) -> None:
        """Delete a file if it is as fvflow wrote it."""
        is_ours = name in self._written and self.storage.size(name) is not None
        if is_ours and _content_key(self.storage, name) in self._written[name]:
            self.storage.delete(name)

    def write_bytes(self, name: str, content: bytes) -> Outcome:
        return self.write(name, hashlib.sha256(content).hexdigest(), lambda path: path.write_bytes(content))


def _content_key(storage: Storage, name: str) -> str:
    """Hash a file's size and some of its bytes. They include a safetensors header, which LoRA browsers edit."""
    size = storage.size(name) or 0
    digest = hashlib.sha256(str(size).encode())
    with storage.open(name) as stream:
        for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            stream.seek(offset)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
