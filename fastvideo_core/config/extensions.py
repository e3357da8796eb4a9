"""What users install beside the library: their own layouts, parts, methods and families, and pip's extras."""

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
    """All extensions of one kind: ours, found by listing their folder, and users', found by their entry points.

    Each is imported only when it is asked for, so a broken one harms no other.
    """

    kind: str  # such as "part": ours are each module's `PART`, and users' the entry points of `fvflow.parts`
    base: type[Extension]
    package: str | None = None  # where ours are: a folder with one in each module or subpackage, or one module

    @cached_property
    def _points(self) -> dict[str, list[EntryPoint]]:
        group, points = f"fvflow.{self.kind}s".replace("ys", "ies"), dict[str, list[EntryPoint]]()
        for name, target in sorted(self._builtin_targets().items()):
            points[name] = [EntryPoint(name, target, group)]
        for point in entry_points(group=group):
            points.setdefault(point.name, []).append(point)
        return points

    def _builtin_targets(self) -> dict[str, str]:
        if not self.package:
            return {}
        module = importlib.import_module(self.package)
        if hasattr(module, "__path__"):
            names = [each.name for each in pkgutil.iter_modules(module.__path__)]
            return {name: f"{self.package}.{name}:{self.kind.upper()}" for name in names}
        names = [name for name, value in vars(module).items() if isinstance(value, self.base)]
        return {name.lower(): f"{self.package}:{name}" for name in names}

    @property
    def names(self) -> list[str]:
        return sorted(self._points)

    @property
    def are_all_builtin(self) -> bool:
        return all(point.dist is None for points in self._points.values() for point in points)

    @cached_property
    def builtin(self) -> list[Extension]:
        ours = (points[0] for points in self._points.values() if points[0].dist is None)
        return [point.load() for point in ours]

    def load(self, name: str) -> Extension:
        if name not in self._points:
            raise RequestError(
                f"There is no {self.kind} '{name}'.{suggest_name(name, self.names)} Installed: "
                f"{', '.join(self.names) or 'none'}. For one of your own, install its package on every machine."
            )
        point, *rivals = self._points[name]
        if rivals:
            raise RequestError(
                f"Both {point.value} and {rivals[0].value} are the {self.kind} '{name}'. Rename the entry point of "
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
    """Refuse `purpose`, which begins the message, if a top-level module is not installed. It imports nothing."""
    if find_spec(module) is None:
        raise RequestError(
            f"{purpose} needs {_PACKAGES.get(module, module)}, which is not installed. On every node, run: "
            f"pip install 'fastvideo-flows[{extra}]'"
        )
