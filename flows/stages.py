"""A config with a section for each stage of a flow: what the sections inherit, and their form in Prefect's UI."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import GetJsonSchemaHandler

from fastvideo_core.config.settings import Location, Settings
from fastvideo_core.files.locations import absolute, join
from fastvideo_core.models.families.settings import ModelSettings
from tasks.settings import ClusterSettings, fields_of, folded, unfolded, with_single_values


class StagedSettings(ClusterSettings, ModelSettings):
    """Settings whose top level reaches each stage."""

    stages: ClassVar[Mapping[str, type[Settings]]]  # by section

    output_dir: Location

    @property
    def stages_in_order(self) -> dict[str, Settings]:
        """The settings of each stage that runs, by its name in the summary."""
        raise NotImplementedError

    @property
    def given_models(self) -> list[str]:
        """The paths of the models that the stages use and do not make themselves."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Ask only once for what the stages inherit, and fill in no default that would override it."""
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        for name in cls.stages:
            field = schema["properties"][name]
            stage = copy.deepcopy(handler.resolve_ref_schema(field.get("anyOf", [field])[0]))
            fields = fields_of(stage)
            hidden = fields.keys() & {*cls.model_fields, "data_path", "dry_run", "run"}
            for key in hidden | (fields.keys() & cls.chained_keys(name)):
                fields[key].pop("default", None)
            stage["required"] = [key for key in stage["required"] if key not in hidden | cls.chained_keys(name)]
            main = [key for key in ("input", *cls.shown_keys(name)) if key in fields]
            main = [key for key in main if key != "validation_dataset_file" or name == "preprocess"]
            own = {key: value for key, value in field.items() if key != "$ref"} | {"title": name}
            form = with_single_values(folded(stage, main, hidden))
            if "anyOf" in field:
                choices = [{"type": "null", "title": "No"}, form | {"title": "Yes"}]
                choices += [{"type": "boolean", "title": "With defaults"}] if name == "compare" else []
                schema["properties"][name] = own | {"anyOf": choices}
            else:
                schema["properties"][name] = form | own
        schema["required"] = ["model_path", "output_dir"]
        schema.update(folded(schema, cls.main_flags))
        return schema

    @classmethod
    def chained_keys(cls, section: str) -> set[str]:
        """Name the keys that a section may get from another."""
        return {"objective", "block_frames"} | ({"input"} if section == "preprocess" else set())

    @classmethod
    def shown_keys(cls, section: str) -> tuple[str, ...]:
        return cls.stages[section].main_flags


class Sections:
    """The values of a config, while its sections are filled in."""

    def __init__(self, kind: type[StagedSettings], given: Mapping[Any, Any]) -> None:
        self._kind = kind
        self.top = {kind.field_name(str(key)): value for key, value in unfolded(given).items()}

    def require(self, *names: str) -> None:
        self._kind.check_keys(self.top)
        if absent := [name for name in names if not self.top.get(name)]:
            raise ValueError(f"the config needs {' and '.join(absent)}")

    def folder(self, name: str) -> str:
        return join(absolute(str(self.top["output_dir"])), name)

    def own(self, name: str) -> dict[str, Any]:
        """Return what a section says itself."""
        own = self.top.get(name) or {}
        own = own.model_dump() if isinstance(own, Settings) else own
        if not isinstance(own, dict):
            raise ValueError(f"'{name}' must hold keys and values, indented below it")
        if own.get("ray_address", self.top.get("ray_address")) != self.top.get("ray_address"):
            raise ValueError(f"the stages share one Ray, so move ray_address from '{name}' to the top level")
        return {self._kind.stages[name].field_name(str(key)): value for key, value in unfolded(own).items()}

    def fill(self, name: str, /, **chained: Any) -> str:
        """Lay a section's own values over the `chained` ones and the top level's, and return its output folder."""
        inherited = {key: value for key, value in self.top.items() if key in self._kind.stages[name].model_fields}
        self.top[name] = inherited | chained | self.own(name)
        return absolute(str(self.top[name]["output_dir"]))
