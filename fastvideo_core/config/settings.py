"""The base of every settings model. One field gives the flag, the YAML key and the Prefect form field."""

import difflib
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

from fastvideo_core.config.file import ConfigSection, read_config
from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.locations import absolute

log = logging.getLogger(__name__)

_MAX_ERRORS_SHOWN = 20
REPORTING_KEYS = frozenset({"notify", "gpu_hour_price"})
"""The settings that say how one command reports its outcome. They change no result, and are never stored."""
FLOW_KEYS = REPORTING_KEYS | {"ray_address", "workers", "gpus_per_worker", "previews", "retries"}
"""The settings that only the Prefect flows have. A library function ignores them, with a warning."""
# Other trainers' names for our settings. Error messages suggest ours; not all mean the same, so none is an alias.
_SYNONYMS = {
    "max_train_epochs": "epochs num_epochs",
    "max_train_steps": "steps max_steps num_steps iterations",
    "learning_rate": "lr",
    "lora_rank": "rank network_dim dim",
    "lora_alpha": "alpha network_alpha",
    "init_lora": "network_weights",
    "train_batch_size": "batch_size",
    "num_inference_steps": "steps infer_steps",
    "guidance_scale": "guidance cfg_scale",
    "num_frames": "frames video_length",
    "max_height": "height",
    "max_width": "width",
    "train_fps": "fps",
    "model_path": "model dit",
    "transformer_2_path": "dit_low_noise",
    "vae_path": "vae",
    "text_encoder_path": "t5 text_encoder",
    "image_encoder_path": "clip",
    "output_dir": "output out save_path",
    "data_path": "data dataset",
    "lora": "lora_weight lora_path",
    "trigger_word": "trigger",
    "validation_prompts": "prompt prompts sample_prompts",
    "validation_lora": "lora loras",
    "VSA_sparsity": "vsa_sparsity sparsity",
    "VSA_decay_rate": "vsa_decay_rate",
}


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _split_commas(value: Any) -> Any:
    return [part.strip() for item in _as_list(value) for part in str(item).split(",") if part.strip()]


def as_text(value: Any) -> str:
    """Convert one YAML value to text. A key without a value must not become a folder named None."""
    if value is None:
        raise ValueError("it has no value. In YAML, put quotes around a text such as ~ or null")
    if isinstance(value, bool):
        raise ValueError(f"it must be text, not {str(value).lower()}. In YAML, put quotes around a word such as no")
    if isinstance(value, dict | list | tuple | set):
        raise ValueError("it must be one value. In YAML, put quotes around one that begins with [ or {, or holds ': '")
    return str(value)


def each_as_text(convert: Callable[[str], str]) -> BeforeValidator:
    """Return a validator that accepts one text or a list of texts, and applies `convert` to each."""
    return BeforeValidator(lambda value: [convert(as_text(item)) for item in _as_list(value)])


Location = Annotated[str, BeforeValidator(lambda value: absolute(as_text(value)))]
Name = Annotated[str, BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value)]
Text = Annotated[Name, BeforeValidator(as_text)]
OneOrMore = BeforeValidator(_as_list)
CommaSeparated = BeforeValidator(_split_commas)


class Settings(ConfigSection):
    """Frozen settings that refuse unknown keys and outsized values."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, hide_input_in_errors=True, allow_inf_nan=False
    )

    heading: ClassVar[str] = "Options"
    """The title under which `--help-all` shows the fields that this class declares, not those it inherits."""
    main_flags: ClassVar[tuple[str, ...]] = ()
    """The fields that most people need. `--help` and Prefect's form show only these and the required ones."""
    ignored_keys: ClassVar[frozenset[str]] = frozenset()
    """FastVideo's settings that are accepted, with a notice that they do nothing."""
    refused: ClassVar[Mapping[str, str]] = {}
    """Settings that users expect but that do not exist, each with advice on what to do instead."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        values = {cls.field_name(str(key)): item for key, item in value.items()}
        for name in sorted(values.keys() & cls.ignored_keys):
            warn_ignored_setting(name)
            del values[name]
        cls.extended_for(values).check_keys(values)
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _check_extent(cls, value: Any) -> Any:
        limits.check_extent(value)
        return value

    @field_validator("*")
    @classmethod
    def _check_limits(cls, value: Any, field: ValidationInfo) -> Any:
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, int | float):
                limits.check_number(str(field.field_name), item)
            elif isinstance(item, str) and len(item) > limits.MAX_SETTING_CHARACTERS:
                raise ValueError(f"it is past the limit of {limits.MAX_SETTING_CHARACTERS:,} characters")
            elif isinstance(item, str) and "\0" in item:
                raise ValueError("it holds a NUL character")
        return value

    @classmethod
    def extended_for(cls, values: Mapping[str, Any]) -> type[Self]:
        """Return this class with any further fields that the values call for, such as those of a training method."""
        return cls

    @classmethod
    def check_keys(cls, names: Iterable[str]) -> None:
        for name in names:
            if name not in cls.model_fields:
                name = shorten(name, 100)
                raise ValueError(f"there is no setting '{name}'.{cls.advice_for_unknown(name, cls.model_fields)}")

    @classmethod
    def advice_for_unknown(cls, unknown: str, names: Collection[str], spell: Callable[[str], str] = str) -> str:
        """Return advice to append to the error on an unknown setting, or "". `spell` formats a name, as `flag` does."""
        if unknown in cls.refused:
            return f" {cls.refused[unknown]}"
        synonyms = [name for name, others in _SYNONYMS.items() if name in names and unknown in others.split()]
        close = synonyms or difflib.get_close_matches(unknown.lower(), names, 1, 0.8)
        return f" Did you mean '{spell(close[0])}'?" if close else ""

    @classmethod
    def heading_of(cls, name: str) -> str:
        """Return the heading of the nearest class that declares the field and sets a heading itself."""
        declaring = (base for base in cls.__mro__ if "heading" in vars(base) and name in inspect.get_annotations(base))
        return str(vars(next(declaring, Settings))["heading"])

    @classmethod
    def extract_from(cls, extended: "Settings") -> Self:
        """Take just this model's fields from a model that extends it."""
        values = {name: getattr(extended, name) for name in cls.extended_for(dict(extended)).model_fields}
        return cast(Self, cls.model_construct(extended.model_fields_set & values.keys(), **values))

    def is_given(self, name: str) -> bool:
        """Tell whether the user set this field, even to its default. None and an empty list count as not set."""
        return name in self.model_fields_set and getattr(self, name) not in (None, (), [])

    @classmethod
    def coerce(cls, value: "Settings | Mapping[str, Any]") -> Self:
        """Convert a library function's argument, a mapping or settings, to this class. `FLOW_KEYS` are dropped."""
        if isinstance(value, cls):
            return cls.extract_from(value)
        values = {cls.field_name(str(key)): item for key, item in dict(value).items()}
        for name in sorted(values.keys() & FLOW_KEYS.difference(cls.model_fields)):
            log.warning("%s is a setting of the flow, and does nothing in this process.", name)
            del values[name]
        return cls.parse(values)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls.parse(read_config(path, cls))

    @classmethod
    def parse(cls, values: Mapping[str, Any], spell: Callable[[str], str] = str) -> Self:
        """Validate a config's keys and values, raising a `RequestError` that names each invalid one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise RequestError(describe_validation_error(error, spell)) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def warn_ignored_setting(name: str) -> None:
    log.warning("%s is accepted for FastVideo's sake and does nothing.", flag(name))


def suggest_name(name: str, names: Iterable[str]) -> str:
    """Return " Did you mean ...?" to append to a message, or nothing if no name is near."""
    return "".join(f" Did you mean '{match}'?" for match in difflib.get_close_matches(name, list(names), 1, 0.4))


def describe_validation_error(error: ValidationError, spell: Callable[[str], str]) -> str:
    """Write one sentence for each invalid setting. `spell` formats a setting's name, for example as a flag."""
    sentences = []
    for problem in error.errors()[:_MAX_ERRORS_SHOWN]:
        setting = ".".join(part for part in problem["loc"] if isinstance(part, str))
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        sentence = f"Invalid {spell(setting) if setting else 'settings'}: {reason}"
        if problem["type"] == "missing":
            sentence = f"{spell(setting)} is required"
        sentences.append(sentence if sentence.endswith("?") else f"{sentence}.")
    return " ".join(sentences)
