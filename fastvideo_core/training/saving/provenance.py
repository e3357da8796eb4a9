"""What an export says of where it came from: by content and by public names, never by a location."""

import json
import re
from dataclasses import dataclass
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import name_of
from fastvideo_core.keys import key_of
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import lora_identity, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.places import record_locations, shared_name, transformer_keys
from fastvideo_core.sampling.origins import rows_key
from fastvideo_core.training.settings import TrainSettings

_PATH_SETTING = re.compile(r"_?name_or_path|\w+_file")
_ABSOLUTE_PATH = re.compile(r"/|~/|[A-Za-z]:[\\/]|\\\\|file://")


@dataclass(frozen=True)
class Provenance:
    """The keys of what a run starts from, taken when it starts."""

    base_weights: dict[str, str]  # by component
    teacher_weights: dict[str, str]
    init_loras: list[list[Any]]  # each one's digest and strength
    places: dict[str, str]  # by key

    @classmethod
    def of(cls, settings: TrainSettings, model: Model, component: str) -> "Provenance":
        base_weights = transformer_keys(model, [component], settings.cache)
        teacher_weights, places = {}, {}
        teacher_path = settings.method.starting_paths(settings).get("teacher")
        if teacher_path:
            teacher = open_model(teacher_path, settings.cache)
            teacher_weights = transformer_keys(teacher, [component], settings.cache)
            places[teacher_weights[component]] = teacher.name
        loras = open_loras(settings.init_lora, settings.cache)
        places |= {lora_identity(lora)[0]: lora.name for lora in loras}
        places[base_weights[component]] = model.name
        return cls(base_weights, teacher_weights, list(map(lora_identity, loras)), places)

    def check_base(self, model: Model) -> None:
        """An export reads the base model's weights once more, perhaps days after training did."""
        if any(model.identity(component) != key for component, key in self.base_weights.items()):
            raise RequestError(
                f"The weights of {model.name} have changed while the run was training, so they cannot go into its "
                "export. Put the earlier ones back, and repeat the command."
            )

    def recorded(self, metadata: ExportMetadata, model: Model, settings: TrainSettings) -> ExportMetadata:
        """Record the metadata's locations in the run's folder, and return it with content keys in their place."""
        dataset = metadata.data_path
        assert dataset
        data_key = rows_key(dataset, metadata.data_version) or key_of(dataset)
        record_locations(settings.output_dir, self.places | {data_key: dataset}, settings.cache)
        shared = metadata.replace(
            data_path=None,
            data_key=data_key,
            base_model=shared_name(model.name),
            base_weights=self.base_weights,
            loras_in_base=model.merged_loras,
        )
        teacher = metadata.teacher
        if teacher and teacher.model_path:
            by_content = {"model_path": shared_name(teacher.model_path), "weights": self.teacher_weights}
            shared = shared.replace(teacher=teacher.model_copy(update=by_content))
        if metadata.init_lora is not None:
            names = list(map(shared_name, metadata.init_lora))
            shared = shared.replace(init_lora=names, init_lora_weights=self.init_loras)
        return shared


def without_local_paths(name: str, content: bytes) -> bytes:
    """Return one of a model's configs without the paths that diffusers and transformers leave in what they save."""
    is_config = name_of(name) == "model_index.json" or name.endswith("config.json")
    try:
        config = json.loads(content) if is_config else None
    except ValueError:
        return content
    cleaned = _cleaned(config)
    return content if cleaned == config else json.dumps(cleaned, indent=2).encode()


def _cleaned(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _cleaned(value) for key, value in config.items() if not _is_local_path(key, value)}


def _is_local_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH_SETTING.fullmatch(key) and _ABSOLUTE_PATH.match(value))
