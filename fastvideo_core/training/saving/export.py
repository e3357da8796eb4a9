"""Writing the trained model as a diffusers folder."""

import hashlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn

from fastvideo_core.files.storage import copy_file, reflink
from fastvideo_core.models.exports import EXPORT_NOTE, INDEX
from fastvideo_core.models.loading import WeightFiles, empty_transformer
from fastvideo_core.models.model import Model
from fastvideo_core.models.sizes import FILE_BYTES
from fastvideo_core.models.stored_files import DIFFUSERS_STEM, SHARD_INDEX
from fastvideo_core.sampling.places import shared_name
from fastvideo_core.training.network import lora
from fastvideo_core.training.network.lora import save_file
from fastvideo_core.training.parallel import World, whole
from fastvideo_core.training.run_folder import RunFolder, full_disk_errors
from fastvideo_core.training.saving.provenance import Provenance, without_local_paths
from fastvideo_core.training.saving.publishing import check_unchanged, published
from fastvideo_core.training.saving.student_files import write_scheduler
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.stopping import Stop

_WEIGHTS = ("weights_checksum", "steps", "weights", "student")  # the fields of a note that tell its weights


def _form_of(settings: TrainSettings) -> dict[str, bool]:
    """Return the part of an export's note that its flags decide."""
    return {
        "copies": settings.export_copies,
        "symlinks": settings.export_symlinks,
        "adapter_only": settings.export_adapter_only,
    }


def has_form(note: dict[str, Any], settings: TrainSettings) -> bool:
    """Whether an export was written with these flags. The first release noted none, and wrote the whole model."""
    form = _form_of(settings)
    return form.items() <= (form | {"adapter_only": False} | note).items()


def whole_note(folder: RunFolder, name: str) -> dict[str, Any] | None:
    """Return the note of an export, unless the file that is written last is missing."""
    note = folder.read_json(f"{name}/{EXPORT_NOTE}")
    is_whole = isinstance(note, dict) and (note.get("adapter_only") or folder.storage.size(f"{name}/{INDEX}"))
    return note if is_whole else None


class Exporter:
    """Writes a run's exports: the trained weights, beside the base model's frozen parts."""

    def __init__(self, settings: TrainSettings, model: Model, component: str, world: World, stop: Stop) -> None:
        self._settings, self._model, self._component, self._world = settings, model, component, world
        self._folder, self._stop = RunFolder(settings.output_dir), stop
        self._is_local = self._folder.storage.local
        model.check_complete()  # now, since training itself may never read the parts that an export copies
        self._provenance = world.once(lambda: Provenance.of(settings, model, component))

    def export(
        self, name: str, weights: Mapping[str, nn.Parameter], note: dict[str, Any], *, is_snapshot: bool = False
    ) -> None:
        """Write an export, unless it is there. Every rank calls this, and rank 0 holds one file's weights at a time.

        A snapshot is the LoRA alone, for which a merged export of the same weights serves as well. It is small, so it
        is finished even after a signal.
        """
        located = note
        note = self._world.once(lambda: self._provenance.recorded(located, self._model, self._settings))
        note |= _form_of(self._settings)
        if is_snapshot:
            note["adapter_only"] = True
        note = json.loads(json.dumps(note))
        if self._world.once(lambda: self._is_written(name, note, is_snapshot=is_snapshot)):
            return
        self._world.once(lambda: check_unchanged(self._folder, name))
        if not note["adapter_only"] and self._settings.lora_training:
            self._world.once(lambda: self._provenance.check_base(self._model))
        check_stop = (lambda: None) if is_snapshot else self._stop.check_alone
        trained, adapter = self._gathered(weights, may_stop=not is_snapshot), None
        with full_disk_errors(self._folder.location(name)), ExitStack() as publishing:
            if self._world.rank == 0:
                target = publishing.enter_context(published(self._folder, name, check_stop))
                on_host = ((key, weight.to("cpu", copy=True)) for key, weight in trained)
                if self._settings.lora_training:
                    adapter = lora.Lora(dict(on_host), self._settings)
                else:
                    untouched = self._from_the_base({key for key, each in weights.items() if each.requires_grad})
                    _save_weights(chain(on_host, untouched), self._stock, target / self._component)
            for _ in trained:  # the other ranks' part in gathering
                pass

            def finish() -> None:
                if adapter:
                    adapter.save(target, self._model.family, note)
                if not note["adapter_only"]:
                    if adapter:
                        merged = ((key, adapter.merged(key, weight)) for key, weight in self._from_the_base())
                        _save_weights(merged, self._stock, target / self._component)
                    if originals := self._add_frozen_parts(target):
                        note["original_digests"] = originals
                    if unused := self._unused_digests():
                        note["unused_files"] = unused
                    if note["student"] and not note["student"]["block_frames"]:
                        write_scheduler(target, note["sampling"]["sigmas"])
                (target / EXPORT_NOTE).write_text(json.dumps(note, indent=2))
                publishing.close()

            self._world.once(finish)

    def copied_bytes(self) -> int:
        """Return what each export takes on a disk for the frozen parts, which are downloaded now."""
        if self._settings.export_adapter_only:
            return 0
        output = self._settings.output_dir if self._is_local else None
        with tempfile.TemporaryDirectory(prefix=".fvflow-", dir=output) as trial:
            return sum(
                source.stat().st_size
                for name, source in self._frozen_files().items()
                if not self._is_linked(name) and not reflink(source, Path(trial, "copy"))
            )

    def _is_written(self, name: str, note: dict[str, Any], *, is_snapshot: bool) -> bool:
        """An export that has these weights stays as it is: later runs know its LoRA's file by its bytes."""
        stored = whole_note(self._folder, name)
        if not stored or stored.get("weights_checksum") != note["weights_checksum"]:
            return False
        if is_snapshot:
            return True
        has_same_parts = note["adapter_only"] or shared_name(stored["base_model"]) == note["base_model"]
        has_same_weights = all(stored.get(field) == note.get(field) for field in _WEIGHTS)
        return has_same_weights and has_same_parts and has_form(stored, self._settings)

    def _gathered(self, weights: Mapping[str, nn.Parameter], *, may_stop: bool) -> Iterator[tuple[str, Tensor]]:
        for key, weight in weights.items():
            if weight.requires_grad:
                if may_stop:
                    self._stop.check_together()
                yield key, whole(weight)

    @cached_property
    def _stock(self) -> dict[str, Tensor]:
        """The shapes of what diffusers loads, which may be more than a denoiser has, and of what FastVideo adds."""
        base = WeightFiles(self._model, self._component)
        stock = dict(empty_transformer(self._model, self._component).state_dict())
        return stock | {name: base.read(name) for name in base.unused()}

    def _from_the_base(self, without: Container[str] = ()) -> Iterator[tuple[str, Tensor]]:
        base = WeightFiles(self._model, self._component)
        for key in self._stock:
            if key not in without:
                if not without:  # a merge, for which the other ranks wait to hear how it went
                    self._stop.check_alone()
                yield key, base.read(key)

    def _frozen_files(self) -> dict[str, Path]:
        model = self._model
        frozen = [component for component in model.files if component != self._component]
        base = model.fetch(frozen)
        names = (INDEX, f"{self._component}/config.json", *(name for each in frozen for name in model.files[each]))
        return {name: (base / name).resolve() for name in names}

    def _add_frozen_parts(self, target: Path) -> dict[str, str]:
        """Add the base model's files byte for byte: FastVideo rejects the scheduler config that diffusers writes.

        Only a config with a local path in it is changed. Return the digest that each of those had, by its new one.
        """
        originals = dict(self._model.note.get("original_digests", {}))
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
        return originals

    def _unused_digests(self) -> dict[str, str]:
        """Return the digests of the frozen parts' files that are left out, on which stored keys may depend."""
        digests: dict[str, str] = {}
        for component in self._model.files:
            if component != self._component:
                digests |= self._model.unused_digests(component, may_download=False)
        return digests

    def _is_linked(self, name: str) -> bool:
        """Configs are always copied, since people edit them. An upload reads through a link, and stores a copy."""
        is_asked = self._settings.export_symlinks and not self._settings.export_copies
        return name.endswith(".safetensors") and (is_asked or not self._is_local)


def _save_weights(weights: Iterable[tuple[str, Tensor]], like: Mapping[str, Tensor], folder: Path) -> None:
    """Write each file as soon as its weights have come. They are split by their sizes in `like`, as float32."""
    split = split_state_dict_into_shards_factory(
        {key: 4 * weight.numel() for key, weight in like.items()},
        get_storage_size=int,
        filename_pattern=DIFFUSERS_STEM + "{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    folder.mkdir()
    waiting, total = defaultdict[str, dict[str, Tensor]](dict), 0
    for key, weight in weights:
        file = split.tensor_to_filename[key]
        waiting[file][key], total = weight.contiguous(), total + weight.nbytes
        if len(waiting[file]) == len(split.filename_to_tensors[file]):
            save_file(waiting.pop(file), folder / file, {"format": "pt"})
    assert not waiting
    if split.is_sharded:
        index = {"metadata": {"total_size": total}, "weight_map": split.tensor_to_filename}
        (folder / SHARD_INDEX).write_text(json.dumps(index, indent=2))
