"""Finding extensions by name (layouts, parts, methods, families), both built in and installed as entry points."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Generic, TypeVar

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.errors import RequestError

Extension = TypeVar("Extension")
_PACKAGES = {"cv2": "opencv-python-headless"}  # where pip's name is not the module's


@dataclass(frozen=True)
class Extensions(Generic[Extension]):
    """All extensions of one kind. Built-in ones are found in `package`, and users' through their entry points.

    An extension is imported only when it is asked for, so a broken one harms no other.
    """

    kind: str  # such as "part": a built-in module then defines `PART`, and the entry point group is `fvflow.parts`
    base: type[Extension]
    package: str | None = None  # a package with one built-in extension in each module, or one module with all

    @cached_property
    def _entry_points(self) -> dict[str, list[EntryPoint]]:
        group = f"fvflow.{self.kind}s".replace("ys", "ies")  # the plural of family
        points = {name: [EntryPoint(name, target, group)] for name, target in sorted(self._builtin_targets().items())}
        for point in entry_points(group=group):
            points.setdefault(point.name, []).append(point)
        return points

    def _builtin_targets(self) -> dict[str, str]:
        """Map each built-in extension's name to its `module:attribute`, the form of an entry point's value."""
        if not self.package:
            return {}
        module = importlib.import_module(self.package)
        if hasattr(module, "__path__"):  # only a package has this attribute
            names = [found.name for found in pkgutil.iter_modules(module.__path__)]
            return {name: f"{self.package}.{name}:{self.kind.upper()}" for name in names}
        names = [name for name, value in vars(module).items() if isinstance(value, self.base)]
        return {name.lower(): f"{self.package}:{name}" for name in names}

    @property
    def names(self) -> list[str]:
        return sorted(self._entry_points)

    @property
    def are_all_builtin(self) -> bool:
        return all(point.dist is None for points in self._entry_points.values() for point in points)

    @cached_property
    def builtin(self) -> list[Extension]:
        """The built-in extensions, imported. Their entry points belong to no installed distribution (`dist`)."""
        return [points[0].load() for points in self._entry_points.values() if points[0].dist is None]

    def load(self, name: str) -> Extension:
        if name not in self._entry_points:
            raise RequestError(
                f"There is no {self.kind} '{name}'.{suggest_name(name, self.names)} Installed: "
                f"{', '.join(self.names) or 'none'}. For one of your own, install its package on every machine."
            )
        point, *duplicates = self._entry_points[name]
        if duplicates:
            raise RequestError(
                f"Both {point.value} and {duplicates[0].value} are the {self.kind} '{name}'. Rename the entry point of "
                "the second, or uninstall its package."
            )
        try:
            extension = point.load()
        except (ImportError, AttributeError) as error:
            raise RequestError(
                f"The {self.kind} '{name}' cannot be imported from {point.value} ({error}). Install its package again."
            ) from error
        if not isinstance(extension, self.base):
            raise RequestError(
                f"{point.value} is not an instance of fastvideo_core.{self.base.__name__}. Point the entry point "
                f"'{name}' at one."
            )
        return extension


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raise if a top-level module of a pip extra is missing, without importing it. `purpose` begins the message."""
    if find_spec(module) is None:
        raise RequestError(
            f"{purpose} needs {_PACKAGES.get(module, module)}, which is not installed. On every node, run: "
            f"pip install 'fastvideo-flows[{extra}]'"
        )
