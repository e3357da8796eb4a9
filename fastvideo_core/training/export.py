"""Writing the trained model as a diffusers folder."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fastvideo_core.models.model import EXPORT_NOTE, INDEX, Model
from fastvideo_core.models.weight_files import SHARD_INDEX, STEM, WHOLE, WeightFiles
from fastvideo_core.training import lora
from fastvideo_core.training.parallel import World, whole
from fastvideo_core.training.publishing import published
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.stopping import Stop
from fastvideo_core.training.storage_faults import full_disk_errors
from fastvideo_core.training.tensor_files import save_file

_FILE_BYTES = 5 * 10**9


def _form_of(settings: TrainSettings) -> dict[str, bool]:
    """The part of an export's note that its flags decide."""
    return {
        "copies": settings.export_copies,
        "symlinks": settings.export_symlinks,
        "adapter_only": settings.export_adapter_only,
    }


def has_form(note: dict[str, Any], settings: TrainSettings) -> bool:
    """The first release did not note its flags, and always wrote the whole model."""
    form = _form_of(settings)
    return form.items() <= (form | {"adapter_only": False} | note).items()


def whole_note(folder: RunFolder, name: str) -> dict[str, Any] | None:
    """The note of an export, unless the file that is written last is missing."""
    note = folder.read_json(f"{name}/{EXPORT_NOTE}")
    is_whole = isinstance(note, dict) and (note.get("adapter_only") or folder.storage.size(f"{name}/{INDEX}"))
    return note if is_whole else None


class Exporter:
    def __init__(self, settings: TrainSettings, model: Model, component: str, world: World, stop: Stop) -> None:
        self._settings, self._model, self._component, self._world = settings, model, component, world
        self._folder, self._stop = RunFolder(settings.output_dir), stop
        self._is_local = self._folder.storage.local
        model.check_complete()  # now, since training itself may never read the parts that an export copies

    def export(self, name: str, weights: Mapping[str, nn.Parameter], note: dict[str, Any]) -> None:
        """Every rank calls this. Rank 0 holds one file's weights at a time, and never the whole model."""
        note = json.loads(json.dumps(note | _form_of(self._settings)))
        if self._world.once(lambda: whole_note(self._folder, name) == note):
            return
        trained, adapter = self._gathered(weights), None
        with full_disk_errors(self._folder.location(name)), ExitStack() as publishing:
            if self._world.rank == 0:
                target = publishing.enter_context(published(self._folder, name, self._stop.check_alone))
                on_host = ((key, weight.to("cpu", copy=True)) for key, weight in trained)
                if self._settings.lora_training:
                    adapter = lora.Lora(dict(on_host), self._settings)
                else:
                    _save_weights(on_host, target / self._component)
            for _ in trained:  # the other ranks' part in gathering
                pass

            def finish() -> None:
                if adapter:
                    adapter.save(target)
                if not self._settings.export_adapter_only:
                    if adapter:
                        _save_weights(self._merged(adapter, weights), target / self._component)
                    self._add_frozen_parts(target)
                (target / EXPORT_NOTE).write_text(json.dumps(note, indent=2))
                publishing.close()

            self._world.once(finish)

    def copied_bytes(self) -> int:
        """What each export takes on a disk for the frozen parts, which are downloaded now."""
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

    def _merged(self, adapter: lora.Lora, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        base = WeightFiles(self._model, self._component)
        for key in names:
            self._stop.check_alone()
            if not lora.is_lora(key):
                yield key, adapter.merged(key, base.read(key))

    def _frozen_files(self) -> dict[str, Path]:
        model = self._model
        frozen = [component for component in model.files if component != self._component]
        base = model.fetch(frozen)
        names = (INDEX, f"{self._component}/config.json", *(name for each in frozen for name in model.files[each]))
        return {name: (base / name).resolve() for name in names}

    def _add_frozen_parts(self, target: Path) -> None:
        """Byte for byte the base model's: FastVideo rejects the scheduler config that diffusers writes."""
        for name, source in self._frozen_files().items():
            self._stop.check_alone()
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if not self._link(name, source, target / name):
                shutil.copyfile(source, target / name)

    def _link(self, name: str, source: Path, target: Path) -> bool:
        """Configs are always copied, since people edit them. An upload reads through any link, and so needs no copy."""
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


def _save_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    folder.mkdir()
    files: list[list[str]] = []
    total = 0
    for group in _grouped(weights):
        save_file(group, folder / str(len(files)), {"format": "pt"})
        files.append(list(group))
        total += sum(weight.nbytes for weight in group.values())
    names = [f"{STEM}-{number + 1:05d}-of-{len(files):05d}.safetensors" for number in range(len(files))]
    if len(files) > 1:
        where = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": where}
        (folder / SHARD_INDEX).write_text(json.dumps(index, indent=2))
    for number, name in enumerate(names if len(files) > 1 else [WHOLE]):
        (folder / str(number)).rename(folder / name)


def _grouped(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for key, weight in weights:
        if group and size + weight.nbytes > _FILE_BYTES:
            yield group
            group, size = {}, 0
        group[key], size = weight.contiguous(), size + weight.nbytes
    yield group
