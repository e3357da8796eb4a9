"""The settings of a job, Ray and its actors, which the flows add to the library's, and their form in Prefect's UI.

Prefect builds the form from a JSON schema. The functions here reshape that schema, so that the form shows the few
common fields and folds the others away under `more`.
"""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field, GetJsonSchemaHandler, NonNegativeFloat, PositiveInt, field_validator, model_validator

from fastvideo_core.config.settings import Name, Settings
from fastvideo_core.files import limits
from tasks.ui.wording import help_for_form

Schema = dict[str, Any]

_MORE = "more"
_MIN_FIELDS_TO_FOLD = 4
_ANNOTATION_KEYS = ("title", "description", "default", "position")
_LIMIT_KEYS = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems minLength pattern".split()
NOTIFY_PATTERN = r"^([a-z0-9-]+/[a-z0-9-]+|[A-Z_][A-Z0-9_]*)$"  # in the form's schema too, so Prefect stores no URL


class NotifySettings(Settings):
    """Whom a long command tells when it ends."""

    heading = "Notifications and cost"
    notifies_of_success: ClassVar[bool] = True

    notify: Name | None = Field(None, json_schema_extra={"pattern": NOTIFY_PATTERN})
    """Whom to tell when the job ends: a variable that holds a URL, as ALERT_URL, or a Prefect block, as type/name."""

    @field_validator("notify")
    @classmethod
    def _check_notify(cls, target: str | None) -> str | None:
        if target is not None and not re.fullmatch(NOTIFY_PATTERN, target):
            raise ValueError(
                "give an environment variable's name without a $, such as ALERT_URL, or a Prefect block, such as "
                "slack-webhook/alerts. A URL is a secret, so it goes in the variable"
            )
        return target


class JobSettings(NotifySettings):
    """Whom a job tells when it ends, and the price of its workers' GPUs."""

    heading = NotifySettings.heading

    gpu_hour_price: NonNegativeFloat | None = None
    """What one GPU costs for an hour, in any currency. The summary then has each stage's cost."""

    @property
    def job_folder(self) -> str | None:
        """The folder that the job writes, and whose ledger counts its hours."""
        return getattr(self, "output_dir", None)


class RaySettings(JobSettings):
    """Which Ray a flow runs on."""

    heading = "Cluster"
    sources: ClassVar[tuple[str, ...]] = ()
    """The form is refused unless it has one of these fields. `stage.name` is the field of a stage."""

    ray_address: Name | None = None
    """A running Ray cluster's host:port, or auto. Default: $RAY_ADDRESS, or else (as with `local`) an embedded Ray."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Shape each flow's form in Prefect's UI. Every flow's settings inherit this."""
        schema = handler.resolve_ref_schema(handler(core_schema))
        schema.update(fold_form(schema, cls.main_flags))
        if cls.sources:
            schema.update(_requiring_one_of(cls.sources))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _unfold(cls, submitted: Any) -> Any:
        return unfold_form(submitted) if isinstance(submitted, Mapping) else submitted


class ClusterSettings(RaySettings):
    """How many actors a flow starts, and with what share of a GPU."""

    heading = "Cluster"

    workers: PositiveInt | None = None
    """How many actors do the work. Default: as many as the GPUs hold, or one for each node without GPUs."""
    gpus_per_worker: float | None = Field(None, ge=0, le=1)
    """The share of a GPU that each actor asks for. Default: 1 if the cluster has GPUs, else 0."""

    @field_validator("gpus_per_worker")
    @classmethod
    def _check_gpu_share(cls, share: float | None) -> float | None:
        if share and share < limits.MIN_GPU_SHARE:
            raise ValueError(f"it must be 0, or at least {limits.MIN_GPU_SHARE}")
        return share


def fields_of(schema: Schema) -> dict[str, Schema]:
    """Return all fields of a settings model's JSON schema, whether or not it is folded."""
    # `fold_form` stores a folded field under the pattern ^name$.
    unlisted = {pattern[1:-1]: field for pattern, field in schema.get("patternProperties", {}).items()}
    return {name: field for name, field in schema["properties"].items() if name != _MORE} | unlisted


def fold_form(schema: Schema, main: Sequence[str], hidden: Collection[str] = ()) -> Schema:
    """Return a schema whose form shows the required fields and `main`, omits `hidden`, and folds the rest away.

    Every field stays valid as a top-level key, through `patternProperties`, which the UI does not show.
    """
    fields = copy.deepcopy(fields_of(schema))
    for field in fields.values():
        if "description" in field:
            field["description"] = help_for_form(field["description"], fields)
    shown = [name for name in dict.fromkeys([*schema.get("required", ()), *main]) if name not in hidden]
    rest = [name for name in fields if name not in shown and name not in hidden]
    if len(rest) < _MIN_FIELDS_TO_FOLD:
        shown = shown + rest
        rest = []
    properties = {name: fields[name] for name in shown}
    if rest:
        others = {"type": "object", "properties": _with_positions({name: fields[name] for name in rest})}
        choices = [{"type": "null", "title": "Defaults"}, others | {"title": "Show", "additionalProperties": False}]
        annotations = {"title": "More settings", "description": f"{len(rest)} others, which most runs leave alone."}
        properties[_MORE] = annotations | {"anyOf": choices, "default": None}
    unlisted = {f"^{name}$": field for name, field in fields.items() if name not in shown}
    names = {}
    if not schema.get("additionalProperties"):
        names["propertyNames"] = {"enum": [*fields, _MORE]}  # so that a wrong key is answered with the right ones
    properties = copy.deepcopy(properties)  # the folded fields are also among the unlisted ones
    for field in [*properties.values(), *unlisted.values()]:
        _move_limits_out_of_choices(field)
        _make_minimum_inclusive(field)
    return schema | names | {"properties": _with_positions(properties), "patternProperties": unlisted}


def _move_limits_out_of_choices(field: Schema) -> None:
    """Move the limits of a field's choices, such as "None" and "int", to the field itself.

    A value past a limit would otherwise fit no choice, and Prefect would say only that, and not name the limit.
    """
    choices = field.get("anyOf", ())
    kinds = [str(choice.get("type")).replace("integer", "number") for choice in choices]
    for choice, kind in zip(choices, kinds, strict=True):
        if kinds.count(kind) == 1:  # outside, a limit applies to every value of its type
            field.update(_take_limits(choice))
            if choice.get("required"):  # it also stays in the choice, whose fields the form would call optional
                field["required"] = choice["required"]
    for inner in field.get("properties", {}).values():
        _move_limits_out_of_choices(inner)


def _take_limits(schema: Schema) -> Schema:
    """Remove the limits from a schema and from its fields, and return a schema that has only those limits."""
    _move_limits_out_of_choices(schema)
    _make_minimum_inclusive(schema)
    found = {key: schema.pop(key) for key in _LIMIT_KEYS if key in schema}
    fields = {f"^{name}$": field for name, field in schema.get("properties", {}).items()}
    for pattern, field in (fields | schema.get("patternProperties", {})).items():
        if of_field := _take_limits(field):
            found.setdefault("patternProperties", {})[pattern] = of_field  # which the UI does not show
    return found


def _make_minimum_inclusive(schema: Schema) -> None:
    """Have 0 refused as "less than the minimum of 1", and not as "less than or equal to the minimum of 0"."""
    if schema.get("type") == "integer" and "exclusiveMinimum" in schema:
        schema["minimum"] = schema.pop("exclusiveMinimum") + 1


def _requiring_one_of(sources: Sequence[str]) -> Schema:
    """Return a schema that asks for the first of these fields, unless one of the others has a value."""

    def has_value(name: str, *inner: str) -> Schema:
        value = has_value(*inner) if inner else {"type": ["string", "array", "object"], "minItems": 1}
        return {"type": "object", "required": [name], "properties": {name: value}}

    first, *others = (source.split(".") for source in sources)
    alternatives = [has_value(*path) for path in others] + [has_value(_MORE, *path) for path in others]
    rule = {"if": {"anyOf": alternatives}, "else": has_value(*first)}
    # A deployment's own parameters may be incomplete. Prefect checks them without `required`, which makes this true.
    return {"if": {"required": ["no such field"]}, "else": rule}


def allow_single_values(schema: Schema) -> Schema:
    """Let a folded schema take one value where it asks for a list, as a config file may."""

    def widen(field: Schema, single: Schema) -> Schema:
        annotations = {key: field[key] for key in _ANNOTATION_KEYS if key in field}
        choices = field.get("anyOf") or [{key: field[key] for key in field if key not in annotations}]
        is_list = any(choice.get("type") == "array" for choice in choices)
        return annotations | {"anyOf": [*choices, single]} if is_list else field

    kinds = {"properties": "string", "patternProperties": ["string", "number", "boolean"]}  # the UI shows only one type
    return schema | {
        place: {name: widen(field, {"type": kind}) for name, field in schema[place].items()}
        for place, kind in kinds.items()
    }


def unfold_form(submitted: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the values that a form has sent, with those under `more` moved to the top level."""
    values = dict(submitted)
    more = values.get(_MORE)
    if isinstance(more, Mapping | None):
        values.pop(_MORE, None)
        values |= more or {}
    return values


def _with_positions(fields: Mapping[str, Schema]) -> dict[str, Schema]:
    return {name: field | {"position": position} for position, (name, field) in enumerate(fields.items())}
