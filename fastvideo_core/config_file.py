"""Reading a file of settings."""

import json
from pathlib import Path
from typing import Any

import yaml

from fastvideo_core.errors import RequestError
from fastvideo_core.files.text import decode_text


def read_config(path: Path) -> dict[str, Any]:
    """The keys and values of a YAML or JSON file."""
    try:
        text = decode_text(path.read_bytes(), str(path))
        values = json.loads(text) if path.suffix == ".json" else yaml.load(text, _UniqueKeys)
    except OSError as error:
        raise RequestError(f"Cannot read the config {path}: {error.strerror}.") from None
    except (yaml.YAMLError, json.JSONDecodeError) as error:
        kind = "JSON" if path.suffix == ".json" else "YAML"
        raise RequestError(f"{path} is not valid {kind}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise RequestError(f"{path} must hold keys and values. The manual has examples.")
    return values


class _UniqueKeys(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would silently lose a setting or a whole section."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        names = [key.value for key, _ in node.value]
        for at, (key, _) in enumerate(node.value):
            if key.value in names[:at]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        return node
