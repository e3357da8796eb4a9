"""The --state-dir of `fvflow serve`, which only its owner can open."""

import os
from pathlib import Path

import platformdirs

from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import is_clutter
from fastvideo_core.files.locations import is_local
from tasks.runtime.passwords import new_password

_DATABASE = "prefect.db"


def claim_state_folder(given: str | None) -> Path:
    """Create the folder, or close an existing one to other users. One that holds other files is refused."""
    if given and not is_local(given):
        raise RequestError("The server's database must be on a disk. Give a folder as --state-dir.")
    folder = Path(given or platformdirs.user_data_path("fvflow") / "serve").absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = sorted(path.name for path in folder.iterdir() if not is_clutter(path.name))
    if given and names and _DATABASE not in names:
        raise RequestError(
            f"{folder} holds files that `fvflow serve` did not write ({', '.join(names[:3])}). "
            "Choose a new or empty --state-dir."
        )
    _make_private(folder)
    if _DATABASE not in names:
        (folder / _DATABASE).touch(mode=0o600)  # SQLite takes an empty file, and gives its journals the same mode
    for file in folder.glob(f"{_DATABASE}*"):
        _make_private(file)
    return folder


def password_file(folder: Path) -> Path:
    """Return the file that holds the server's password, which is generated at the first start."""
    file = folder / "password"
    file.touch(mode=0o600)
    _make_private(file)
    if not file.read_text().strip():
        file.write_text(f"{new_password()}\n")
    return file


def _make_private(path: Path) -> None:
    if path.stat().st_uid != os.getuid():
        raise RequestError(f"{path} belongs to another user. Give a new folder as --state-dir.")
    path.chmod(0o700 if path.is_dir() else 0o600)
    if path.stat().st_mode & 0o077:
        raise RequestError(
            f"The filesystem of {path} cannot close it to other users. Give a --state-dir on another disk."
        )
