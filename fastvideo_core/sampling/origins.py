"""Opens a trained model for sampling, and finds what it was trained from.

An export's base model, teacher, initial LoRAs and dataset may have moved, so each is looked for in several locations
and verified by its content.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import read_version
from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import is_archive
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_http, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.models.exports import (
    INDEX,
    RUN_SETTINGS,
    ExportMetadata,
    changed_files,
    newest_exports,
    read_checkpoint_metadata,
    read_json_object,
)
from fastvideo_core.models.families import metadata_of, open_model, repository_of
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import DIFFUSERS_FILE, LoraFile, lora_identity, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.places import (
    cached_locations,
    export_run_folders,
    has_weights,
    is_public,
    relocate_with_run,
    saved_locations,
)
from fastvideo_core.models.repositories import CombinedRepository, Repository

log = logging.getLogger(__name__)

Weights = Mapping[str, str]  # the key of each transformer, by component


class MissingOriginError(RequestError):
    """A model that an export was trained from is nowhere to be found."""


class Origins:
    """Finds what an export was trained from. Earlier releases wrote locations in place of content keys."""

    def __init__(self, export: str, metadata: ExportMetadata, cache: Cache) -> None:
        self._export = export
        self._metadata = metadata
        self._base_name = metadata.base_model or ""
        self._cache = cache

    @classmethod
    def of(cls, model: Model, cache: Cache) -> "Origins":
        return cls(model.export or model.name, model.metadata, cache)

    @cached_property
    def base_weights(self) -> Weights:
        """The keys of the base model's transformers. Empty for an old export that was moved out of its run."""
        return self._metadata.base_weights or self._weights_from_run_folder("base")

    def base(self, remedy: str, location: str | None = None) -> Model:
        """Open the base model. `location` is where the user says it is, and `remedy` tells them how to say so."""
        return self._find_model("base model", self._base_name, self.base_weights, remedy, location)

    def teacher(self, remedy: str, location: str | None = None) -> Model:
        """Open a student's teacher, like `base`. A student that learned from rollouts was taught by its base model."""
        teacher = self._metadata.teacher
        if not teacher:
            # The rollouts may be another model's, which only the user can name.
            return open_model(location, self._cache) if location else self.base(remedy)
        weights = teacher.weights or self._weights_from_run_folder("teacher")
        return self._find_model("teacher", teacher.model_path or self._base_name, weights, remedy, location)

    def init_loras(self) -> list[LoraFile]:
        """Open the LoRAs that a student started from."""
        if self._metadata.init_lora_weights is not None:
            return [self._find_lora(digest, strength) for digest, strength in self._metadata.init_lora_weights]
        names = self._metadata.init_lora or []
        recorded = self._start_record.get("init_lora")
        for places in (names, [self._relocate(name) for name in names]):
            with suppress(RequestError):
                loras = open_loras(places, self._cache)
                if recorded in (None, [lora_identity(lora) for lora in loras]):
                    return loras
        raise RequestError(f"The LoRA that {self._export} started from is gone, or has changed.")

    def metadata_with_dataset(self) -> ExportMetadata:
        """Return the metadata with the dataset's location, and with its version only if that has the same rows."""
        metadata = self._metadata
        key = metadata.data_key
        if key:
            recorded = saved_locations(self._export, key)
            places = [*recorded, *cached_locations(key, self._cache)]
        elif path := metadata.data_path:
            places = recorded = [path, self._relocate(path), *self._dataset_of_last_attempt()]
        else:
            return metadata
        existing = list(filter(_has_files, dict.fromkeys(places)))
        for place in existing:
            if not (key and metadata.data_version) or rows_key(place, metadata.data_version) == key:
                return metadata.replace(data_path=place)
        candidates = [*(place for place in recorded if place in existing), *recorded, metadata.data_path]
        return metadata.replace(data_path=candidates[0], data_version=None)

    def _find_model(self, role: str, name: str, weights: Weights, remedy: str, location: str | None) -> Model:
        """Open the first candidate location that holds `weights`. `role` names the model in errors."""
        expected = [location] if location else self._model_locations(name, weights)
        remembered = (
            [] if location else [place for key in weights.values() for place in cached_locations(key, self._cache)]
        )
        changed = None
        failure = ""
        for place in dict.fromkeys([*expected, *remembered]):
            try:
                model = open_model(place, self._cache)
                if has_weights(model, weights, self._cache):
                    return model
            except RequestError as error:
                if location:
                    raise
                failure = failure or f" {error}"
                continue
            if place in expected:
                changed = changed or place
        if changed:
            raise RequestError(
                f"{changed} is not the {role} that {self._export} was trained with: its weights differ. Put those "
                f"weights back there, or train again. If they are in another place, {remedy}."
            )
        raise MissingOriginError(
            f"The {role} of {self._export}, which was called '{name}', cannot be found. To say where it is, "
            f"{remedy}.{failure}"
        )

    def _model_locations(self, name: str, weights: Weights) -> list[str]:
        recorded = [place for key in weights.values() for place in saved_locations(self._export, key)]
        if not self._metadata.base_weights:
            return [name, self._relocate(name), *recorded]
        return [name, *recorded] if is_public(name) and not recorded else recorded

    def _find_lora(self, digest: str, strength: float) -> LoraFile:
        for place in [*saved_locations(self._export, digest), *cached_locations(digest, self._cache)]:
            with suppress(RequestError):
                lora = open_loras([f"{place}:{strength:f}"], self._cache)[0]
                if lora_identity(lora)[0] == digest:
                    return lora
        raise RequestError(f"The LoRA that {self._export} started from is gone, or has changed.")

    @cached_property
    def _run(self) -> tuple[str, dict[str, Any]]:
        """The folder and the settings of the run that the export is in. Both are empty if it has been moved out."""
        for run in export_run_folders(self._export):
            if settings := read_json_object(run, RUN_SETTINGS):
                return run, settings
        return "", {}

    @cached_property
    def _start_record(self) -> dict[str, Any]:
        """The keys of the inputs that the run started from. The first release stored them only in checkpoints."""
        run, _ = self._run
        if not run:
            return {}
        record = read_json_object(run, "beginning.json") or next(iter(read_checkpoint_metadata(run)), {})
        return dict(record.get("identity", {}))

    def _relocate(self, place: str) -> str:
        run, settings = self._run
        return relocate_with_run(place, settings.get("output_dir", ""), run)

    def _dataset_of_last_attempt(self) -> list[str]:
        """Return the dataset in the run's settings. After a move and a resume, only they have its new location."""
        path = self._run[1].get("data_path")
        keys = [key for key, _ in self._start_record.get("data", [])]
        if isinstance(path, str) and _has_files(path) and keys == [rows_key(path, self._metadata.data_version)]:
            return [path]
        return []

    def _weights_from_run_folder(self, role: str) -> Weights:
        """Recover the weights key of an old export's "base" or "teacher" from its run.

        A run records one key: its base model's, or a combined key of base, critic and teacher if these differ.
        """
        recorded = self._start_record.get("base_weights")
        if not recorded:
            return {}
        component = "transformer_2" if self._start_record.get("expert") == "low" else "transformer"
        base = self._base_name
        taught_by = self._metadata.teacher
        teacher = (taught_by.model_path if taught_by else None) or base
        critic = self._run[1].get("critic_path") or base
        if not taught_by or base == teacher == critic:
            return {component: recorded}
        exported_names = [base, critic, teacher]
        last_used = [self._run[1].get(f"{network}_path") or base for network in ("model", "critic", "teacher")]
        has_changed = False
        for names in (exported_names, map(self._relocate, exported_names), last_used, map(self._relocate, last_used)):
            with suppress(RequestError):
                keys = [open_model(name, self._cache).identity(component) for name in names]
                if recorded == (keys[0] if len(set(keys)) == 1 else key_of(keys[0], keys[1:])):
                    return {component: keys[0 if role == "base" else 2]}
                has_changed = True
        if has_changed:
            raise RequestError(
                f"The base model, the teacher or the critic of {self._export} has changed since it was trained, and "
                "its run has not recorded which. Put the earlier weights back. If you know that it is only the "
                "critic or the teacher, copy the export out of its run, and give that copy."
            )
        return {}


def rows_key(dataset: str, version: int | None) -> str | None:
    """Key the training rows of one version of a dataset, if it has that version."""
    manifest = read_version(Storage(paths.root_of(dataset)), version) if version else None
    if manifest is None:
        return None
    return key_of([shard.content or shard.sha256 for shard in manifest.files.values() if not shard.is_validation])


def _has_files(location: str) -> bool:
    with suppress(RequestError, PermissionError):
        return bool(Storage(location).children()) or Storage(location).size("") is not None
    return False


def open_trained(model_path: str, cache: Cache) -> Model:
    """Open a model to sample from: a base model, an export, a snapshot, or the folder of a run or a pipeline.

    A LoRA's export gives its base model's transformer with that LoRA, since merged weights lose much of it in 16 bits.
    """
    newest = newest_exports(model_path) if _is_folder(model_path) else []
    exports = [repository_of(location, cache) for location in newest or [model_path]]
    export = exports[0]
    names = exports[0].names()
    metadata = metadata_of(export)
    origins = Origins(export.pinned, metadata, cache)
    if not (metadata and any(name.endswith(DIFFUSERS_FILE) for name in names)):
        model = open_model(export.pinned, cache)
        return replace(model, metadata=origins.metadata_with_dataset())
    if INDEX not in names:
        return _base_with_loras(exports, origins, cache)
    merged = replace(open_model(export.pinned, cache), metadata=origins.metadata_with_dataset())
    written = merged.metadata.files or {}
    weights = {name: key for name, key in written.items() if re.fullmatch(r"transformer(_2)?/.*\.safetensors", name)}
    changed = changed_files(merged.name, weights) if _is_folder(merged.name) else []
    if changed:
        return _fall_back_to_merged(merged, f"Its {changed[0]} has been changed since it was written.")
    try:
        return _with_separate_loras(merged, _base_with_loras(exports, origins, cache))
    except RequestError as error:
        if newest and not isinstance(error, MissingOriginError):
            raise RequestError(f"{error} For the merged model, which needs no base, give {export.pinned}.") from None
        return _fall_back_to_merged(merged, str(error))


def loras_of(export: Repository, cache: Cache) -> list[LoraFile]:
    """Open an export's LoRA, or its pair. The first release named the expert only in the export's metadata."""
    place = str(export.fetch([])) if is_archive(name_of(export.pinned)) else export.pinned
    expert = metadata_of(export).expert
    return [replace(lora, expert=expert or lora.expert) for lora in open_loras([place], cache)]


def _is_folder(model_path: str) -> bool:
    return not (is_public(model_path) or is_http(model_path) or is_archive(name_of(model_path)))


def _base_with_loras(exports: Sequence[Repository], origins: Origins, cache: Cache) -> Model:
    """Open the base model with the LoRAs of `exports`: one export, or one for each expert of an unfinished pair."""
    location = exports[0].pinned
    loras = [lora for export in exports for lora in loras_of(export, cache)]
    base = origins.base(
        f"run `fvflow generate --model-path BASE --lora {location}` once. That also tries the LoRA on any other base"
    )
    trained_on = {component: key for lora in loras for component, key in lora.metadata.base_weights.items()}
    if not has_weights(base, trained_on, cache):
        raise RequestError(
            f"{base.name} is no longer the base model of both LoRAs of {location}: an expert's weights differ. Put "
            "those weights back, or train again. To use the LoRAs on it all the same, give each as --lora."
        )
    metadata = origins.metadata_with_dataset()
    if len(exports) == len(EXPERTS):
        metadata = metadata.replace(expert=None)
    return replace(base, metadata=metadata, export=location, loras=tuple(loras))


def _with_separate_loras(merged: Model, base: Model) -> Model:
    """Take only the trained transformer from the base, since the user may have given the export another VAE."""
    trained = tuple({component for lora in base.loras for component in lora.components(base.transformers)})
    return replace(
        merged,
        repository=CombinedRepository(merged.repository, base.repository, trained),
        files=merged.files | {component: base.files[component] for component in trained},
        loras=base.loras,
        merged_loras=base.merged_loras,
    )


def _fall_back_to_merged(merged: Model, reason: str) -> Model:
    log.warning("The merged weights of %s are sampled, in place of its base model and LoRA. %s", merged.name, reason)
    return replace(merged, why_merged=reason)
