"""Reading a file of settings."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from fastvideo_core.config.scalars import Scalar, values_for
from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.text import decode_text

if TYPE_CHECKING:
    from fastvideo_core.config.settings import Settings

_SCALAR_TAG = "!scalar"
_DOUBLE_QUOTED = re.compile(r'"([^"\n]*)"')
_DRIVE = re.compile(r"[A-Za-z]:\\(?!\\)")  # with a backslash that is not escaped
_COMMENT = re.compile(r"[ \t]+(#.*)")
_QUOTING_ADVICE = " Put single quotes around a text that holds ': ' or begins with one of [ { * & ! % @."


def read_config(path: Path, settings: "type[Settings] | None" = None) -> dict[str, Any]:
    """Read the keys and values of a YAML or JSON file.

    With `settings`, each value is read by the type of its setting. Without, it is read as another program's file is.
    """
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
        if kind == "JSON":
            values = _json_with_scalars(text) if settings else json.loads(text)
        else:
            values = yaml.load(text, _ScalarLoader if settings else _Loader)
        limits.check_extent(values)
        if settings and isinstance(values, dict):
            values = values_for(settings, values)
            limits.check_extent(values)  # now with the length of its texts
    except (yaml.YAMLError, json.JSONDecodeError) as error:
        is_about_a_value = kind == "YAML" and "given twice" not in str(error)
        advice = _QUOTING_ADVICE if is_about_a_value else ""
        raise RequestError(f"{path} is not valid {kind}: {' '.join(str(error).split())}{advice}") from None
    except RecursionError:
        raise RequestError(f"Cannot use {path}: {limits.TOO_DEEP}.") from None
    except ValueError as error:  # also an impossible date, or a number of thousands of digits
        raise RequestError(f"Cannot use {path}: {error}.") from None
    if not isinstance(values, dict):
        raise RequestError(f"{path} must hold keys and values. The manual has examples.")
    return values


def _json_with_scalars(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"'{key}' is given twice")
        return dict(pairs)

    return json.loads(text, parse_int=Scalar, parse_float=Scalar, object_pairs_hook=without_repeats)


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


class _ScalarLoader(_Loader):
    """Leaves each value as a `Scalar`, and each key as text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return _SCALAR_TAG if kind is yaml.ScalarNode and tag != "tag:yaml.org,2002:merge" else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        return {key.text if isinstance(key, Scalar) else key: value for key, value in mapping.items()}

    def construct_typed_scalar(self, node: Any) -> Scalar:
        start = node.start_mark.index
        end = node.end_mark.index
        if node.style:
            source = self._text[start + 1 : end - 1] if node.style == '"' else ""
            return Scalar(node.value, is_quoted=True, source=source)
        comment = _COMMENT.match(self._text, end)
        return Scalar(node.value, comment=comment[1] if comment else "")

    def scan_flow_scalar(self, style: str) -> Any:
        r"""Take a text in double quotes literally if its backslashes are no escapes, as in "D:\new" or "a \(cat\)"."""
        start = self.get_mark()
        quoted = _DOUBLE_QUOTED.match(self._text, start.index)
        if not quoted or not _DRIVE.match(quoted[1]):
            try:
                return super().scan_flow_scalar(style)
            except yaml.scanner.ScannerError:
                if not quoted:
                    raise
            self.pointer = start.pointer
            self.index = start.index
            self.line = start.line
            self.column = start.column
        self.forward(len(quoted[0]))
        return yaml.ScalarToken(quoted[1], False, start, self.get_mark(), style)


_ScalarLoader.add_constructor(_SCALAR_TAG, _ScalarLoader.construct_typed_scalar)
