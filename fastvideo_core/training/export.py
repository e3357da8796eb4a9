"""Writing the trained model as a diffusers folder."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from fastvideo_core.models.model import EXPORT_NOTE, INDEX, Model
from fastvideo_core.models.weight_files import SHARD_INDEX, STEM, WHOLE, WeightFiles
from fastvideo_core.training import lora
from fastvideo_core.training.parallel import World, whole
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings

_FILE_BYTES = 5 * 10**9


class Exporter:
    def __init__(self, settings: TrainSettings, model: Model, component: str, world: World) -> None:
        self._settings, self._model, self._component, self._world = settings, model, component, world
        self._folder = RunFolder(settings.output_dir)
        model.check_complete()  # now, since training itself may never read the parts that an export copies

    def export(self, name: str, weights: Mapping[str, nn.Parameter], note: dict[str, Any]) -> None:
        """Every rank calls this. Rank 0 holds one file's weights at a time, and never the whole model."""
        note = json.loads(json.dumps(note))
        if self._world.once(lambda: self._is_current(name, note)):
            return
        trained = ((key, whole(weight)) for key, weight in weights.items() if weight.requires_grad)
        if self._world.rank == 0:
            with self._published(name) as target:
                on_host = ((key, weight.to("cpu", copy=True)) for key, weight in trained)
                if self._settings.lora_training:
                    adapter, base = lora.Lora(dict(on_host), self._settings), WeightFiles(self._model, self._component)
                    adapter.save(target)
                    on_host = ((key, adapter.merged(key, base.read(key))) for key in weights if not lora.is_lora(key))
                _save_weights(on_host, target / self._component)
                self._add_frozen_parts(target)
                (target / EXPORT_NOTE).write_text(json.dumps(note, indent=2))
        for _ in trained:  # the other ranks' part in gathering
            pass
        self._world.gather(None)

    def _is_current(self, name: str, note: dict[str, Any]) -> bool:
        return self._folder.read_json(f"{name}/{EXPORT_NOTE}") == note and bool(
            self._folder.objects.size(f"{name}/{INDEX}")
        )

    def _add_frozen_parts(self, target: Path) -> None:
        """Byte for byte the base model's: FastVideo rejects the scheduler config that diffusers writes."""
        model = self._model
        frozen = [component for component in model.files if component != self._component]
        base = model.fetch(frozen)
        for name in (INDEX, f"{self._component}/config.json", *(name for each in frozen for name in model.files[each])):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            # Configs are always copied, since people edit them.
            if self._settings.export_copies or not name.endswith(".safetensors"):
                shutil.copyfile(base / name, target / name)
            else:
                _link((base / name).resolve(), target / name)

    @contextmanager
    def _published(self, name: str) -> Iterator[Path]:
        """A folder to fill. An earlier export stays until this one is whole; in an object store, until it is ready."""
        objects = self._folder.objects
        if objects.local:
            final, partial, previous = (Path(objects.root, each) for each in (name, ".export.partial", ".export.old"))
            for leftover in (partial, previous):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            yield partial
            with suppress(FileNotFoundError):
                final.rename(previous)
            partial.rename(final)
            shutil.rmtree(previous, ignore_errors=True)
            return
        with tempfile.TemporaryDirectory(prefix="fvflow-") as scratch:
            yield Path(scratch)
            objects.delete(f"{name}/{INDEX}")  # without it, nothing takes the folder for a model
            self._folder.remove(name)
            for path in sorted(filter(Path.is_file, Path(scratch).rglob("*")), key=lambda path: path.name == INDEX):
                objects.upload(path, f"{name}/{path.relative_to(scratch)}")


def _link(source: Path, target: Path) -> None:
    for link in (os.link, os.symlink):
        with suppress(OSError):
            return link(source, target)
    shutil.copyfile(source, target)


def _save_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    folder.mkdir()
    files: list[list[str]] = []
    total = 0
    for group in _grouped(weights):
        save_file(group, folder / str(len(files)), metadata={"format": "pt"})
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
