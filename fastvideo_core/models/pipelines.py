"""Checks that a model's model_index.json asks for a way of sampling that its family implements."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from fastvideo_core.errors import RequestError
from fastvideo_core.models.exports import INDEX

if TYPE_CHECKING:
    from fastvideo_core.models.model import Model

_INERT_FIELDS = ("workload_type",)


def is_switched_on(value: Any) -> bool:
    """Tell whether a config's value asks for anything. null, false, 0, -1 and empty values conventionally do not."""
    return bool(value) and value != -1


def pipeline_class(model: Model, classes: Collection[str], fields: Collection[str] = ()) -> str | None:
    """Return the class that the index names, if any. Refuse any class or field but these."""
    name: str | None = model.index.get("_class_name")
    if name is not None and name not in classes:
        raise RequestError(
            f"The {INDEX} of {model.name} names the pipeline {name}, whose way of sampling fvflow does not "
            f"implement. Use a model for one of {', '.join(classes)}."
        )
    for field, value in model.index.items():
        is_known = field.startswith("_") or field in fields or field in _INERT_FIELDS
        if not is_known and not _is_component(value) and is_switched_on(value):
            raise RequestError(
                f"The {INDEX} of {model.name} sets {field} to {value}, which fvflow does not implement. Use another "
                "model, or delete that field if it does not change how the model is sampled."
            )
    return name


def _is_component(value: Any) -> bool:
    """A component is given as its library and its class, or as two nulls."""
    return isinstance(value, list) and len(value) >= 2 and all(isinstance(each, str | None) for each in value[:2])
