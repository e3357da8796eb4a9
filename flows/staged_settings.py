"""The base of a config that has a section for each stage, such as that of `fvflow run` or `fvflow distill`."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import GetJsonSchemaHandler

from fastvideo_core.config.settings import REPORTING_KEYS, Location, Settings
from fastvideo_core.files.locations import absolute, join
from fastvideo_core.models.families.settings import ModelSettings, with_components_in_model_path
from tasks.settings import ClusterSettings, JobSettings, allow_single_values, fields_of, fold_form, unfold_form


class StagedSettings(ClusterSettings, ModelSettings):
    """A config with a section for each stage of a flow. Every section inherits the keys at the top level."""

    stages: ClassVar[Mapping[str, type[Settings]]]  # the settings class of each section

    output_dir: Location

    @property
    def stages_in_order(self) -> dict[str, JobSettings]:
        """The settings of each stage that runs, by its name in the summary."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Shape the form in Prefect's UI: ask once for what stages inherit, and add no default that overrides it."""
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        for name in cls.stages:
            field = schema["properties"][name]
            stage = copy.deepcopy(handler.resolve_ref_schema(field.get("anyOf", [field])[0]))
            fields = fields_of(stage)
            # Hide the keys that a section inherits from the top level, or that a staged flow decides by itself.
            hidden = fields.keys() & {*cls.model_fields, "data_path", "dry_run", "run"}
            for key in hidden | (fields.keys() & cls.chained_keys(name)):
                fields[key].pop("default", None)
            stage["required"] = [key for key in stage["required"] if key not in hidden | cls.chained_keys(name)]
            main = [key for key in ("input", *cls.shown_keys(name)) if key in fields]
            main = [key for key in main if key != "validation_dataset_file" or name == "preprocess"]
            attributes = {key: value for key, value in field.items() if key != "$ref"} | {"title": name}
            form = allow_single_values(fold_form(stage, main, hidden))
            if "anyOf" in field:
                choices = [{"type": "null", "title": "No"}, form | {"title": "Yes"}]
                if name in ("compare", "evaluate"):
                    choices.append({"type": "boolean", "title": "With defaults"})
                schema["properties"][name] = attributes | {"anyOf": choices}
            else:
                schema["properties"][name] = form | attributes
        schema["required"] = ["model_path", "output_dir"]
        schema.update(fold_form(schema, cls.main_flags))
        return schema

    @classmethod
    def chained_keys(cls, section: str) -> set[str]:
        """Name the keys that a section may get from another section, and that the form therefore must not require."""
        inputs = {"preprocess": {"input"}, "evaluate": {"videos", "reference"}}
        return {"objective", "block_frames", *inputs.get(section, ())}

    @classmethod
    def shown_keys(cls, section: str) -> tuple[str, ...]:
        """Name the keys of a section that the form shows without unfolding."""
        return cls.stages[section].main_flags


class Sections:
    """The raw values of a staged config, while the inherited and derived keys of its sections are filled in."""

    def __init__(self, settings_class: type[StagedSettings], values: Mapping[Any, Any]) -> None:
        self._class = settings_class
        # The config's top level, in which each section is the value of its stage's name.
        top = {settings_class.field_name(str(key)): value for key, value in unfold_form(values).items()}
        self.top = with_components_in_model_path(top)  # so that a stage that takes an export inherits no component

    def require(self, *names: str) -> None:
        self._class.check_keys(self.top)
        if missing := [name for name in names if not self.top.get(name)]:
            raise ValueError(f"the config needs {' and '.join(missing)}")

    def folder(self, name: str) -> str:
        return join(absolute(str(self.top["output_dir"])), name)

    def explicit(self, name: str) -> dict[str, Any]:
        """Return the keys that the user wrote in a section."""
        section = self.top.get(name) or {}
        section = section.model_dump() if isinstance(section, Settings) else section
        if not isinstance(section, dict):
            raise ValueError(f"'{name}' must hold keys and values, indented below it")
        if section.get("ray_address", self.top.get("ray_address")) != self.top.get("ray_address"):
            raise ValueError(f"the stages share one Ray, so move ray_address from '{name}' to the top level")
        keys = {self._class.stages[name].field_name(str(key)): value for key, value in unfold_form(section).items()}
        for key in sorted(REPORTING_KEYS):
            if keys.get(key) not in (None, self.top.get(key)):
                raise ValueError(f"{key} applies to the whole job, so move it from '{name}' to the top level")
        return keys

    def fill(self, name: str, /, **chained: Any) -> str:
        """Complete a section, and return its output folder. Precedence: its own keys, `chained`, the top level."""
        inherited = {key: value for key, value in self.top.items() if key in self._class.stages[name].model_fields}
        self.top[name] = inherited | chained | self.explicit(name)
        return absolute(str(self.top[name]["output_dir"]))
