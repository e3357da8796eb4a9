"""Installs an example from the extension guide as if it were a user's own package."""

import sys
import tomllib
from contextlib import contextmanager

import pytest

from fastvideo_core.config.extensions import Extensions
from tests.support.manual import code_below

PAGE = "docs/guides/extending.md"


def example(heading):
    """Return the Python code and the entry points under a heading of the guide."""
    return code_below(PAGE, heading), tomllib.loads(code_below(PAGE, heading, "toml"))["project"]["entry-points"]


@contextmanager
def installed(folder, code, entry_points):
    """Write a package's files as pip would, and make it importable in this process and its children."""
    (module,) = {value.partition(":")[0] for group in entry_points.values() for value in group.values()}
    info = folder / f"{module}-1.0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (folder / f"{module}.py").write_text(code)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
            for group, points in entry_points.items()
        )
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        _clear_entry_point_caches()
        try:
            yield
        finally:
            sys.modules.pop(module, None)
            _clear_entry_point_caches()


def _clear_entry_point_caches():
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("fastvideo_core.") else ():
            if type(value) is Extensions:
                vars(value).pop("_entry_points", None)
