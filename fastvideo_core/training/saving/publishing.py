"""Putting an export in its place. An earlier one goes only when the new one is whole in the same storage."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fastvideo_core.models.model import EXPORT_NOTE, INDEX
from fastvideo_core.training.run_folder import EXPORT_NAME, RunFolder
from fastvideo_core.training.saving.storage_faults import patiently

_PARTIAL = ".export.partial"
_MOVES = ".export.moves.json"  # in an object store: the export in _PARTIAL is whole, and on its way to its place


@contextmanager
def published(folder: RunFolder, name: str, check: Callable[[], None]) -> Iterator[Path]:
    """Yield a local folder to fill, and make it the export `name`. `check` precedes each upload, and may raise."""
    recover(folder)
    if not folder.storage.local:
        with tempfile.TemporaryDirectory(prefix="fvflow-") as scratch:
            yield Path(scratch)
            _upload(Path(scratch), folder, name, check)
        return
    final, new, previous = (Path(folder.storage.root, each) for each in (name, _PARTIAL, f".{name}.old"))
    new.mkdir()
    try:
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb") as stream:
                os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            final.rename(previous)
        new.rename(final)
    finally:
        recover(folder)


def recover(folder: RunFolder) -> None:
    """Finish or undo a replacement that was cut short."""
    if folder.storage.local:
        for previous in Path(folder.storage.root).iterdir():
            if match := re.fullmatch(rf"\.({EXPORT_NAME.pattern})\.old", previous.name):
                if (final := previous.with_name(match[1])).exists():
                    shutil.rmtree(previous, ignore_errors=True)
                else:
                    previous.rename(final)
    elif moves := folder.read_json(_MOVES):
        _move_in(folder, moves["name"], moves["files"])
    folder.remove(_PARTIAL)


def _upload(source: Path, folder: RunFolder, name: str, check: Callable[[], None]) -> None:
    found = (str(path.relative_to(source)) for path in source.rglob("*") if path.is_file())
    files = sorted(found, key=lambda file: (file == INDEX, file == EXPORT_NOTE))  # these two mark a folder as whole
    replaces = bool(folder.storage.sizes(name))
    for file in files:
        check()
        patiently(partial(folder.storage.upload, source / file, f"{_PARTIAL if replaces else name}/{file}"))
    if replaces:
        folder.write_json(_MOVES, {"name": name, "files": files})
        _move_in(folder, name, files)


def _move_in(folder: RunFolder, name: str, files: list[str]) -> None:
    storage = folder.storage
    waiting = storage.sizes(_PARTIAL)
    for marker in {INDEX, EXPORT_NOTE}.intersection(waiting):
        storage.delete(f"{name}/{marker}")
    for file in storage.sizes(name).keys() - set(files):
        storage.delete(f"{name}/{file}")
    for file in files:
        if file in waiting:
            storage.move(f"{_PARTIAL}/{file}", f"{name}/{file}")
    storage.delete(_MOVES)
