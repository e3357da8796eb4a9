"""What `record_surface.py` recorded of the release, and what it means to be compatible with that."""

import json
from pathlib import Path

STORED = Path(__file__).with_name("format-1")

_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
_KEYED_BY_DATA = set(
    "buckets differences dropped examples failed_shards model_seconds rejections seconds states versions".split()
)


def released(name):
    return json.loads((STORED / f"surface/{name}.json").read_text())


def breaks(before, now, where=""):
    """A line for each key that has gone and each value that has changed. Keys may be added at any depth."""
    if not (isinstance(before, dict) and isinstance(now, dict)):
        is_same = before == now and isinstance(before, bool) == isinstance(now, bool)
        return [] if is_same else [f"{where} was {before!r}, and is {now!r}"]
    lines = []
    for key, value in before.items():
        path = f"{where}.{key}" if where else key
        lines += breaks(value, now[key], path) if key in now else [f"{path} has gone"]
    return lines


def fields_of(printed):
    """The JSON type of each field. An object is described by its fields, and a list by its first object."""
    if isinstance(printed, dict) and printed:
        return {
            name: "object" if name in _KEYED_BY_DATA and isinstance(value, dict) else fields_of(value)
            for name, value in printed.items()
        }
    if isinstance(printed, list) and printed and isinstance(printed[0], dict):
        return [fields_of(printed[0])]
    return _KINDS.get(type(printed), "any")


def missing_fields(fields, printed, where):
    """A field may be null, and a list empty. So may `actor_seconds` be, after a run that needed no actor."""
    if printed is None or fields == "any" or (printed == {} and where.endswith(".actor_seconds")):
        return []
    kind = fields if isinstance(fields, str) else _KINDS[type(fields)]
    if _KINDS[type(printed)] != kind:
        return [f"{where} was of type {kind}, and is {printed!r}"]
    lines = []
    if isinstance(fields, dict):
        for name, inner in fields.items():
            path = f"{where}.{name}"
            lines += missing_fields(inner, printed[name], path) if name in printed else [f"{path} has gone"]
    elif isinstance(fields, list) and printed:
        lines += missing_fields(fields[0], printed[0], f"{where}[0]")
    return lines


def assert_has_released_fields(command, printed):
    """`printed` is the parsed output of `fvflow COMMAND --json`, from a run that got to its end."""
    assert isinstance(printed, dict), printed
    lines = missing_fields(released("fields")[command], printed, command)
    assert not lines, "\n".join(lines)


def assert_still_takes(before, now, name):
    """What is new is optional, and does not come before a parameter that may be given by position."""
    positional = [each for each in before if "positional" in each]
    assert now[: len(positional)] == positional, name
    assert [each for each in before if each not in now] == [], name
    assert [each for each in now if each not in before and "=" not in each and "variadic" not in each] == [], name
