"""Starts the `fvflow` command, also where the user's project has modules named `flows` or `tasks`.

This is the one place outside those two packages that names them. It must be here, since they may be hidden.
"""

import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder

_PACKAGES = ("flows", "tasks")
_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))  # site-packages, or a checkout


def main() -> None:
    prefer_own_packages()
    pkgutil.resolve_name("flows.cli:entry_point")()


def prefer_own_packages() -> None:
    """Put our `flows` and `tasks` before any others on the import path, in this process and in its children.

    The user's other modules stay importable, since an extension may be among them.
    """
    position = _first_with_packages(sys.path)
    if position == len(sys.path) or os.path.samefile(sys.path[position] or os.curdir, _OUR_FOLDER):
        return
    sys.path.insert(position, _OUR_FOLDER)
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    inherited.insert(_first_with_packages(inherited), _OUR_FOLDER)
    os.environ["PYTHONPATH"] = os.pathsep.join(inherited)


def _first_with_packages(folders: Sequence[str]) -> int:
    """Return the index of the first folder that has a `flows` or a `tasks`, or else the number of folders."""
    for index, folder in enumerate(folders):
        specs = (PathFinder.find_spec(name, [folder]) for name in _PACKAGES)
        if any(spec and spec.origin for spec in specs):  # a folder without an __init__.py hides nothing
            return index
    return len(folders)
