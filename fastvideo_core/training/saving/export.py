"""Exporting the trained model as a diffusers folder, with metadata that says what it was trained from."""

import hashlib
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from numpy.typing import NDArray
from torch import Tensor, nn

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import name_of
from fastvideo_core.files.storage import copy_file, reflink
from fastvideo_core.format_version import FORMAT_VERSION
from fastvideo_core.keys import key_of
from fastvideo_core.models.defaults import apply_shift
from fastvideo_core.models.exports import INDEX, DiffusersSampling, ExportMetadata
from fastvideo_core.models.families import open_model
from fastvideo_core.models.geometry import FILE_BYTES
from fastvideo_core.models.loading import WeightFiles, empty_transformer
from fastvideo_core.models.lora.files import lora_identity, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.places import save_locations, shared_name, transformer_keys
from fastvideo_core.models.single_files.converting import write_unquantised
from fastvideo_core.models.single_files.repository import LINK
from fastvideo_core.models.stored_files import DIFFUSERS_STEM, SHARD_INDEX, whole_weight_file
from fastvideo_core.sampling.origins import rows_key
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.training.network.lora import TrainedLora, save_file
from fastvideo_core.training.network.sparsity import as_trained
from fastvideo_core.training.parallel import World, gather_tensor
from fastvideo_core.training.run_folder import RunFolder, full_disk_errors
from fastvideo_core.training.saving.disk import converted_bytes
from fastvideo_core.training.saving.publishing import check_unchanged, publish_export
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.stopping import StopRequest

_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
_SHIFTS = np.geomspace(0.01, 100, 100_001)[:, None]  # the candidates that `_fit_shift` tries
_WEIGHT_FIELDS = {"weights_checksum", "steps", "weights", "student", "vsa_sparsity"}  # they identify the weights
_PATH_SETTING = re.compile(r"_?name_or_path|\w+_file")
_ABSOLUTE_PATH = re.compile(r"/|~/|[A-Za-z]:[\\/]|\\\\|file://")


class Exporter:
    """Writes a run's exports: the trained weights, beside the base model's frozen parts."""

    def __init__(self, settings: TrainSettings, model: Model, component: str, world: World, stop: StopRequest) -> None:
        self._settings = settings
        self._model = model
        self._component = component
        self._frozen_components = [other for other in model.files if other != component]
        self._world = world
        self._folder = RunFolder(settings.output_dir)
        self._stop = stop
        model.check_complete()  # now, since training itself may never read the parts that an export copies
        self._provenance = world.once(lambda: Provenance(settings, model, component))

    def export(
        self, name: str, weights: Mapping[str, nn.Parameter], metadata: ExportMetadata, *, is_snapshot: bool = False
    ) -> None:
        """Write an export, unless it is there. Every rank calls this, and rank 0 holds one file's weights at a time.

        A snapshot holds only the LoRA, and is skipped if a full export of that name has the same weights. It is small,
        so it is finished even after a stop signal.
        """
        adapter_only = is_snapshot or self._settings.export_adapter_only
        with_locations = metadata.replace(format_version=FORMAT_VERSION, adapter_only=adapter_only)
        metadata = self._world.once(lambda: self._provenance.shareable(with_locations, self._model, self._settings))
        if self._world.once(lambda: self._is_written(name, metadata, is_snapshot=is_snapshot)):
            return
        self._world.once(lambda: check_unchanged(self._folder, name))
        if not metadata.adapter_only and self._settings.lora_training:
            self._world.once(lambda: self._provenance.check_base(self._model))
        check_stop = (lambda: None) if is_snapshot else self._stop.check_alone
        trained = self._gather_trained(weights, may_stop=not is_snapshot)
        adapter = None
        with full_disk_errors(self._folder.location(name)), ExitStack() as publishing:
            if self._world.rank == 0:
                target = publishing.enter_context(publish_export(self._folder, name, check_stop))
                on_host = ((key, weight.to("cpu", copy=True)) for key, weight in trained)
                if self._settings.lora_training:
                    adapter = TrainedLora(dict(on_host), self._settings)
                else:
                    frozen = self._read_base_weights({key for key, weight in weights.items() if weight.requires_grad})
                    _save_weights(chain(on_host, frozen), self._all_weights, target / self._component)
            for _ in trained:  # rank 0 has consumed this generator above. The other ranks join its gathers here
                pass

            def finish() -> None:
                self._write_remaining_files(target, metadata, adapter)
                publishing.close()  # leaves `publish_export`, which moves the export into place

            self._world.once(finish)

    def copied_bytes(self) -> int:
        """Return the disk space that each export needs for the frozen components. This downloads them if necessary."""
        if self._settings.export_adapter_only:
            return 0
        output = self._settings.output_dir if self._folder.storage.local else None
        with tempfile.TemporaryDirectory(prefix=".fvflow-", dir=output) as trial:
            copied = [source for name, source in self._frozen_files().items() if not self._is_linked(name)]
            size = sum(source.stat().st_size for source in copied if not reflink(source, Path(trial, "copy")))
        return size + converted_bytes(self._model, self._component)

    def _is_written(self, name: str, metadata: ExportMetadata, *, is_snapshot: bool) -> bool:
        """Whether the export has these weights already. Rewriting it could change the bytes that identify its LoRA."""
        stored = self._folder.complete_export_metadata(name)
        if not stored or stored.weights_checksum != metadata.weights_checksum:
            return False
        if is_snapshot:
            return True
        has_same_parts = metadata.adapter_only or shared_name(stored.base_model or "") == metadata.base_model
        stored_weights = stored.model_dump(mode="json", include=_WEIGHT_FIELDS)
        has_same_weights = stored_weights == metadata.model_dump(mode="json", include=_WEIGHT_FIELDS)
        return has_same_weights and has_same_parts and stored.adapter_only == metadata.adapter_only

    def _write_remaining_files(self, target: Path, metadata: ExportMetadata, adapter: TrainedLora | None) -> None:
        """Write all that needs no other rank: a LoRA's files and merged weights, the frozen parts and the metadata."""
        if adapter:
            adapter.save(target, self._model.family, metadata)
        if not metadata.adapter_only:
            if adapter:
                merged = ((key, adapter.merged(key, weight)) for key, weight in self._read_base_weights())
                _save_weights(merged, self._all_weights, target / self._component)
            originals = self._add_frozen_parts(target)
            unused: dict[str, str] = {}  # the digests of the files that are left out, on which stored keys may depend
            for component in self._frozen_components:
                unused |= self._model.unused_digests(component, may_download=False)
            metadata = metadata.replace(original_digests=originals, unused_files=unused)
            if metadata.sampling and metadata.student and not metadata.student["block_frames"]:
                write_scheduler(target, metadata.sampling.sigmas)
        metadata.write(target)

    def _gather_trained(self, weights: Mapping[str, nn.Parameter], *, may_stop: bool) -> Iterator[tuple[str, Tensor]]:
        for key, weight in weights.items():
            if weight.requires_grad:
                if may_stop:
                    self._stop.check_together()
                yield key, gather_tensor(weight)

    @cached_property
    def _all_weights(self) -> dict[str, Tensor]:
        """Every weight of an exported transformer: what diffusers loads, and any extra weights that FastVideo adds."""
        base = WeightFiles(self._model, self._component)
        weights = dict(empty_transformer(as_trained(self._settings, self._model), self._component).state_dict())
        return weights | {name: base.read(name) for name in base.names_for_fastvideo()}

    def _read_base_weights(self, skip: Container[str] = ()) -> Iterator[tuple[str, Tensor]]:
        base = WeightFiles(self._model, self._component)
        for key in self._all_weights:
            if key not in skip:
                if not skip:  # merging a LoRA runs in `World.once`, which passes a stop on to the other ranks
                    self._stop.check_alone()
                yield key, base.read(key)

    def _frozen_files(self) -> dict[str, Path]:
        """Return the base model's files that an export copies, by their names in the export."""
        base = self._model.fetch(self._frozen_components)
        names = [INDEX, f"{self._component}/config.json"]
        names += [name for component in self._frozen_components for name in self._model.files[component]]
        links = {f"{component}/{LINK}" for component in self._model.single_files}  # their weights are converted
        return {name: (base / name).resolve() for name in names if name not in links}

    def _add_frozen_parts(self, target: Path) -> dict[str, str]:
        """Add the base model's files byte for byte: FastVideo rejects the scheduler config that diffusers writes.

        Only single files, and configs with a local path, are changed. Return a map from their new digests to the old.
        """
        originals = dict(self._model.metadata.original_digests)
        for name, source in self._frozen_files().items():
            self._stop.check_alone()
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if self._is_linked(name):
                (target / name).symlink_to(source)
            elif name.endswith(".json"):
                content = source.read_bytes()
                cleaned = without_local_paths(name, content)
                (target / name).write_bytes(cleaned)
                if cleaned != content:
                    originals[hashlib.sha256(cleaned).hexdigest()] = hashlib.sha256(content).hexdigest()
            else:
                copy_file(source, target / name)
        for component in self._model.single_files.keys() - {self._component}:
            converted = target / component / whole_weight_file(self._model.index[component][0])
            digest = write_unquantised(self._model.stored_tensors(component), converted, self._stop.check_alone)
            (originals[digest],) = self._model.repository.digests([f"{component}/{LINK}"])
        return originals

    def _is_linked(self, name: str) -> bool:
        """Weights that are to be uploaded need no local copy: the upload reads through a link."""
        return name.endswith(".safetensors") and not self._folder.storage.local


def _save_weights(weights: Iterable[tuple[str, Tensor]], template: Mapping[str, Tensor], folder: Path) -> None:
    """Write each file as soon as its weights have come. They are split by their sizes in `template`, as float32."""
    split = split_state_dict_into_shards_factory(
        {key: 4 * weight.numel() for key, weight in template.items()},
        get_storage_size=int,
        filename_pattern=DIFFUSERS_STEM + "{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    folder.mkdir()
    pending = defaultdict[str, dict[str, Tensor]](dict)
    total = 0
    for key, weight in weights:
        file = split.tensor_to_filename[key]
        pending[file][key] = weight.contiguous()
        total += weight.nbytes
        if len(pending[file]) == len(split.filename_to_tensors[file]):
            save_file(pending.pop(file), folder / file, {"format": "pt"})
    assert not pending
    if split.is_sharded:
        index = {"metadata": {"total_size": total}, "weight_map": split.tensor_to_filename}
        (folder / SHARD_INDEX).write_text(json.dumps(index, indent=2))


def diffusers_sampling(student: Student) -> DiffusersSampling:
    """Describe how to sample a student, for people and for other programs."""
    how = "Start from noise. At each sigma, predict the clean video as x - sigma v, and noise it afresh to the next."
    scheduler = None
    if student.block_frames:
        how += (
            f" Do so for {student.block_frames} latent frames at a time, attending to the earlier ones through keys "
            "and values that were cached at timestep 0. diffusers has no such sampler; `fvflow generate` has."
        )
    else:
        _, error = _fit_shift(student.sigmas)
        how += f" In diffusers, the merged export's scheduler does that, within {error:.1f} of each timestep."
        scheduler = _scheduler_config(student.sigmas)
    steps = len(student.sigmas)
    return DiffusersSampling(
        how=how, sigmas=student.sigmas, num_inference_steps=steps, guidance_scale=1, scheduler=scheduler
    )


def _scheduler_config(sigmas: list[float]) -> dict[str, Any]:
    """Configure a scheduler that adds fresh noise at each step. Pipelines take no sigmas, so a shift is fitted."""
    shift, _ = _fit_shift(sigmas)
    config = {"_class_name": _SCHEDULER, "stochastic_sampling": True, "shift": shift}
    return config | {"shift_terminal": sigmas[-1] if len(sigmas) > 1 else None}


def write_scheduler(export: Path, sigmas: list[float]) -> None:
    (export / "scheduler/scheduler_config.json").write_text(json.dumps(_scheduler_config(sigmas), indent=2))
    index = json.loads((export / INDEX).read_bytes()) | {"scheduler": ["diffusers", _SCHEDULER]}
    (export / INDEX).write_text(json.dumps(index, indent=2))


def _fit_shift(sigmas: list[float]) -> tuple[float, float]:
    """Return the shift that brings diffusers' scheduler nearest to the sigmas, and its largest error in timesteps."""
    if len(sigmas) < 3:
        return 1.0, 0.0
    # The scheduler shifts its lowest level once, spaces all evenly, shifts them, and stretches them to the last sigma.
    even_levels = 1 - np.linspace(0, 1, len(sigmas)) * (1 - apply_shift(0.001, _SHIFTS))
    levels: NDArray[np.float64] = apply_shift(even_levels, _SHIFTS)
    stretched = 1 - (1 - levels) * (1 - sigmas[-1]) / (1 - levels[:, -1:])
    errors = 1000 * np.abs(stretched - sigmas).max(axis=1)
    return float(_SHIFTS[errors.argmin(), 0]), float(errors.min())


class Provenance:
    """Content keys of what a run starts from. Exports get shared, so they record these keys instead of local paths."""

    def __init__(self, settings: TrainSettings, model: Model, component: str) -> None:
        self.base_weights = transformer_keys(model, [component], settings.cache)  # by component
        self.teacher_weights: dict[str, str] = {}
        self.places: dict[str, str] = {}  # the location of each model and LoRA, by its content key
        teacher_path = settings.method.starting_paths(settings).get("teacher")
        if teacher_path:
            teacher = open_model(teacher_path, settings.cache)
            self.teacher_weights = transformer_keys(teacher, [component], settings.cache)
            self.places[self.teacher_weights[component]] = teacher.name
        loras = open_loras(settings.init_lora, settings.cache)
        self.init_loras = list(map(lora_identity, loras))  # each one's digest and strength
        self.places |= {lora_identity(lora)[0]: lora.name for lora in loras}
        self.places[self.base_weights[component]] = model.name

    def check_base(self, model: Model) -> None:
        """Refuse to export if the base weights have changed. An export reads them again, perhaps days after loading."""
        if any(model.identity(component) != key for component, key in self.base_weights.items()):
            raise RequestError(
                f"The weights of {model.name} have changed while the run was training, so they cannot go into its "
                "export. Put the earlier ones back, and repeat the command."
            )

    def shareable(self, metadata: ExportMetadata, model: Model, settings: TrainSettings) -> ExportMetadata:
        """Record the metadata's locations in the run's folder, and return it with content keys in their place."""
        dataset = metadata.data_path
        assert dataset
        data_key = rows_key(dataset, metadata.data_version) or key_of(dataset)
        save_locations(settings.output_dir, self.places | {data_key: dataset}, settings.cache)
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
    cleaned = _drop_local_paths(config)
    return content if cleaned == config else json.dumps(cleaned, indent=2).encode()


def _drop_local_paths(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    paths = {key for key, value in config.items() if isinstance(value, str) and _ABSOLUTE_PATH.match(value)}
    dropped = set(filter(_PATH_SETTING.fullmatch, paths))
    return {key: _drop_local_paths(value) for key, value in config.items() if key not in dropped}
