"""Reading a file of settings."""

import json
from pathlib import Path
from typing import Any

import yaml

from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.text import decode_text


def read_config(path: Path) -> dict[str, Any]:
    """Read the keys and values of a YAML or JSON file."""
    kind = "JSON" if path.suffix == ".json" else "YAML"
    try:
        with path.open("rb") as stream:
            data = stream.read(limits.MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > limits.MAX_CONFIG_BYTES:
        raise RequestError(
            f"{path} is past the limit of {limits.MAX_CONFIG_BYTES:,} bytes for a config. Check that it is the file "
            "that you mean, and list samples in a table instead."
        )
    text = decode_text(data, str(path))
    try:
        values = json.loads(text) if kind == "JSON" else yaml.load(text, _Loader)
        limits.check_extent(values)
    except (yaml.YAMLError, json.JSONDecodeError) as error:
        raise RequestError(f"{path} is not valid {kind}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise RequestError(f"Cannot use {path}: {limits.TOO_DEEP}.") from None
    except ValueError as error:  # also an impossible date, or a number of thousands of digits
        raise RequestError(f"Cannot use {path}: {error}.") from None
    if not isinstance(values, dict):
        raise RequestError(f"{path} must hold keys and values. The manual has examples.")
    return values


class _Loader(yaml.SafeLoader):
    """Counts values before they are built, since PyYAML copies what `<<` merges."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values, self._depth = 0, 0
        self._sizes: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        if self._depth > limits.MAX_NESTING:
            raise ValueError(limits.TOO_DEEP)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and node not in self._sizes:
            raise ValueError("an alias lies within the value that it stands for")
        self._values += self._sizes[node] if is_alias else 1
        self._sizes[node] = self._values - before
        if self._values > limits.MAX_VALUES:
            raise ValueError(f"with its aliases written out, {limits.TOO_MANY}")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key. PyYAML would keep the last, and silently lose a setting or a whole section."""
        node, names = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        return node
