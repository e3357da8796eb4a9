"""Writing the trained model as a diffusers folder."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn

from fastvideo_core.models.model import EXPORT_NOTE, INDEX, Model
from fastvideo_core.models.modules import empty_transformer
from fastvideo_core.models.sizes import FILE_BYTES
from fastvideo_core.models.weight_files import SHARD_INDEX, STEM, WeightFiles
from fastvideo_core.training.network import lora
from fastvideo_core.training.parallel import World, whole
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.saving.publishing import published
from fastvideo_core.training.saving.storage_faults import full_disk_errors
from fastvideo_core.training.saving.student_files import write_scheduler
from fastvideo_core.training.saving.tensor_files import save_file
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.stopping import Stop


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

    def export(
        self, name: str, weights: Mapping[str, nn.Parameter], note: dict[str, Any], *, is_snapshot: bool = False
    ) -> None:
        """Write an export, unless it is there. Every rank calls this, and rank 0 holds one file's weights at a time.

        A snapshot is the LoRA alone, for which a merged export of the same weights serves as well.
        """
        note = json.loads(json.dumps(note | _form_of(self._settings) | ({"adapter_only": True} if is_snapshot else {})))
        stored = self._world.once(lambda: whole_note(self._folder, name)) or {}
        if stored == note or (is_snapshot and stored.get("weights_checksum") == note["weights_checksum"]):
            return
        trained, adapter = self._gathered(weights), None
        with full_disk_errors(self._folder.location(name)), ExitStack() as publishing:
            if self._world.rank == 0:
                target = publishing.enter_context(published(self._folder, name, self._stop.check_alone))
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
                    self._add_frozen_parts(target)
                    if note["student"] and not note["student"]["block_frames"]:
                        write_scheduler(target, note["sampling"]["sigmas"])
                (target / EXPORT_NOTE).write_text(json.dumps(note, indent=2))
                publishing.close()

            self._world.once(finish)

    def copied_bytes(self) -> int:
        """Return what each export takes on a disk for the frozen parts, which are downloaded now."""
        if self._settings.export_adapter_only:
            return 0
        files = enumerate(self._frozen_files().items())
        with tempfile.TemporaryDirectory(
            "", ".fvflow-", self._settings.output_dir if self._is_local else None
        ) as trial:
            unlinked = (source for at, (name, source) in files if not self._link(name, source, Path(trial, str(at))))
            return sum(source.stat().st_size for source in unlinked)

    def _gathered(self, weights: Mapping[str, nn.Parameter]) -> Iterator[tuple[str, Tensor]]:
        for key, weight in weights.items():
            if weight.requires_grad:
                self._stop.check_together()
                yield key, whole(weight)

    @cached_property
    def _stock(self) -> dict[str, Tensor]:
        """The shapes of what diffusers loads, which may be more than a denoiser has."""
        return dict(empty_transformer(self._model, self._component).state_dict())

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

    def _add_frozen_parts(self, target: Path) -> None:
        """Add the base model's files byte for byte: FastVideo rejects the scheduler config that diffusers writes."""
        for name, source in self._frozen_files().items():
            self._stop.check_alone()
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if not self._link(name, source, target / name):
                shutil.copyfile(source, target / name)

    def _link(self, name: str, source: Path, target: Path) -> bool:
        """Try to link a file. Configs are copied, since people edit them. An upload reads through any link."""
        if not name.endswith(".safetensors") or (self._settings.export_copies and self._is_local):
            return False
        if self._is_local and _is_private(source, target):
            return False
        for link in (os.link, os.symlink) if self._settings.export_symlinks or not self._is_local else (os.link,):
            with suppress(OSError):
                link(source, target)
                return True
        return False


def _is_private(source: Path, target: Path) -> bool:
    """Whether fewer people may read the source than a new file, as with the weights in the first release's exports."""
    target.touch()
    readers = target.stat().st_mode & 0o444
    target.unlink()
    return bool(readers & ~source.stat().st_mode)


def _save_weights(weights: Iterable[tuple[str, Tensor]], like: Mapping[str, Tensor], folder: Path) -> None:
    """Write each file as soon as its weights have come. They are split by their sizes in `like`, as float32."""
    split = split_state_dict_into_shards_factory(
        {key: 4 * weight.numel() for key, weight in like.items()},
        get_storage_size=int,
        filename_pattern=STEM + "{suffix}.safetensors",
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
