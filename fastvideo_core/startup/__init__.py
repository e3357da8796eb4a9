"""Starts the `fvflow` command, also where the user's project has modules named `flows` or `tasks`.

If such a module hides one of our packages, this folder goes first on the import path. Its flows.py and tasks.py each
load our package of that name. Putting site-packages first would not do, since Prefect removes it from PYTHONPATH.
"""

import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_THIS_FOLDER = str(Path(__file__).parent)
_OUR_PACKAGES = str(Path(__file__).parents[2])  # site-packages, or a checkout


def main() -> None:
    prefer_own_packages()
    pkgutil.resolve_name("flows.cli:entry_point")()


def prefer_own_packages() -> None:
    """Make `flows` and `tasks` mean ours, in this process and in its children. Other modules are found as before."""
    if _THIS_FOLDER not in sys.path and (_is_hidden("flows") or _is_hidden("tasks")):
        sys.path.insert(0, _THIS_FOLDER)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_THIS_FOLDER, os.environ.get("PYTHONPATH")]))


def _is_hidden(package: str) -> bool:
    found = PathFinder.find_spec(package)
    return found is not None and found.origin != os.path.join(_OUR_PACKAGES, package, "__init__.py")


def load_own_package(name: str) -> None:
    """Load our package in place of the module `name`, which is being imported."""
    spec = PathFinder.find_spec(name, [_OUR_PACKAGES])
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
