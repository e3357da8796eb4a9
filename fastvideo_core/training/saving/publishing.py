"""Publishing an export safely. An earlier export is removed only once the new one is complete in the same storage."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import INDEX, METADATA_FILE, changed_files, file_key, read_metadata
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE
from fastvideo_core.process.scratch import ScratchFolder
from fastvideo_core.training.run_folder import EXPORT, EXPORT_NAME, RunFolder, retry_during_outage

_PARTIAL = ".export.partial"  # the folder in which a new export is staged
_MOVES = ".export.moves.json"  # exists in an object store while a complete export is moved out of _PARTIAL


@contextmanager
def publish_export(folder: RunFolder, name: str, check_stop: Callable[[], None]) -> Iterator[Path]:
    """Yield a local folder to fill, and make it the export `name`. `check_stop` may raise before each upload.

    Files that the user has added to an earlier export of that name stay.
    """
    recover_exports(folder)
    check_unchanged(folder, name)
    if not folder.storage.local:
        with ScratchFolder() as scratch:
            staged = scratch / name
            staged.mkdir()
            yield staged
            _record_files(staged)
            _check_names_are_free(folder, name, staged)
            _upload(staged, folder, name, check_stop)
        return
    final = Path(folder.storage.root, name)
    new = final.with_name(_PARTIAL)
    previous = final.with_name(f".{name}.old")
    new.mkdir()
    try:
        yield new
        _record_files(new)
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb") as stream:
                os.fsync(stream.fileno())
        _check_names_are_free(folder, name, new)
        _copy_user_files(final, new, set(folder.own_export_files(name)))
        with suppress(FileNotFoundError):
            final.rename(previous)
        new.rename(final)
    finally:
        recover_exports(folder)  # deletes the previous export, or puts it back after a failure


def keep_as_snapshot(folder: RunFolder, before_step: int) -> None:
    """Copy the LoRA of an earlier final export to its step's snapshot, unless there is one, before it is replaced."""
    metadata = folder.export_metadata(EXPORT)
    name = f"{EXPORT}-{metadata.steps}"
    lora_files = {DIFFUSERS_FILE, COMFYUI_FILE}.intersection(metadata.files or (), folder.storage.children(EXPORT))
    if DIFFUSERS_FILE not in lora_files or (metadata.steps or 0) >= before_step or folder.storage.children(name):
        return
    with publish_export(folder, name, check_stop=lambda: None) as target:
        for file in lora_files:
            (target / file).write_bytes(folder.storage.read(f"{EXPORT}/{file}"))
        metadata.replace(adapter_only=True).write(target)


def check_unchanged(folder: RunFolder, name: str) -> None:
    """Refuse to replace an export in which the user has changed a file."""
    export = folder.location(name)
    if changed := changed_files(export, read_metadata(export).files or {}):
        raise _user_file_error(export, changed[0])


def recover_exports(folder: RunFolder) -> None:
    """Finish or undo a replacement that was cut short."""
    if folder.storage.local:
        for previous in Path(folder.storage.root).iterdir():
            if match := re.fullmatch(rf"\.({EXPORT_NAME.pattern})\.old", previous.name):
                final = previous.with_name(match[1])
                if final.exists():
                    shutil.rmtree(previous, ignore_errors=True)
                else:
                    previous.rename(final)
    elif moves := folder.read_json(_MOVES):
        _move_into_place(folder, moves["name"], moves["files"], moves.get("obsolete", []))
    folder.remove(_PARTIAL)


def _user_file_error(export: str, file: str) -> RequestError:
    return RequestError(
        f"{export}/{file} is not the file that fvflow wrote there, and a new export would replace it. Rename {export} "
        "to keep it as it is, or remove that file. Then repeat the command."
    )


def _files_in(export: Path) -> list[str]:
    return sorted(str(path.relative_to(export)) for path in export.rglob("*") if path.is_file())


def _record_files(export: Path) -> None:
    """List the export's files in its metadata, so that they can later be told apart from files that the user adds."""
    storage = Storage(str(export))
    files = {name: file_key(storage, name) for name in _files_in(export) if name != METADATA_FILE}
    read_metadata(str(export)).replace(files=files).write(export)


def _check_names_are_free(folder: RunFolder, name: str, new: Path) -> None:
    """Refuse a file that the user has added to an export if the `new` one needs its name."""
    added = folder.storage.sizes(name).keys() - set(folder.own_export_files(name))
    if conflicts := added.intersection(_files_in(new)):
        raise _user_file_error(folder.location(name), min(conflicts))


def _copy_user_files(old: Path, new: Path, generated_files: set[str]) -> None:
    """Link or copy the files and folders that the user added to the old export into the new one."""
    for root, folders, files in os.walk(old):
        relative = Path(root).relative_to(old)
        if not folders and not files:
            (new / relative).mkdir(parents=True, exist_ok=True)
        linked_folders = [child for child in folders if Path(root, child).is_symlink()]
        for name in (*files, *linked_folders):
            if str(relative / name) not in generated_files and not (new / relative / name).exists():
                (new / relative).mkdir(parents=True, exist_ok=True)
                try:
                    os.link(Path(root, name), new / relative / name, follow_symlinks=False)
                except OSError:
                    shutil.copy2(Path(root, name), new / relative / name, follow_symlinks=False)


def _upload(source: Path, folder: RunFolder, name: str, check_stop: Callable[[], None]) -> None:
    # Upload the metadata and model_index.json last, since they mark an export as complete.
    files = sorted(_files_in(source), key=lambda file: (file == INDEX, file == METADATA_FILE))
    replaces = bool(folder.storage.sizes(name))
    for file in files:
        check_stop()
        retry_during_outage(partial(folder.storage.upload, source / file, f"{_PARTIAL if replaces else name}/{file}"))
    if replaces:
        obsolete = sorted(set(folder.own_export_files(name)).difference(files))
        folder.write_json(_MOVES, {"name": name, "files": files, "obsolete": obsolete})
        _move_into_place(folder, name, files, obsolete)


def _move_into_place(folder: RunFolder, name: str, files: list[str], obsolete: list[str]) -> None:
    storage = folder.storage
    staged_files = storage.sizes(_PARTIAL)
    for marker in {INDEX, METADATA_FILE}.intersection(staged_files):
        storage.delete(f"{name}/{marker}")
    for file in obsolete:
        storage.delete(f"{name}/{file}")
    for file in files:
        if file in staged_files:
            storage.move(f"{_PARTIAL}/{file}", f"{name}/{file}")
    storage.delete(_MOVES)
