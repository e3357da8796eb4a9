"""Writing the trained model as a diffusers folder."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from fastvideo_core.models.model import INDEX, Model
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import EXPORT_NOTE, RunFolder
from fastvideo_core.training.settings import TrainSettings

_WEIGHTS = "diffusion_pytorch_model{suffix}.safetensors"


def export(transformer: Any, model: Model, settings: TrainSettings, folder: RunFolder, world: World) -> None:
    """Every rank calls this. The export appears whole, and only then replaces an earlier one."""
    weights = get_model_state_dict(transformer, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if world.rank != 0:
        return
    partial, previous = (folder.export.with_name(f".export.{stage}") for stage in ("partial", "previous"))
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)

    # The other files stay byte for byte the base model's: FastVideo rejects the scheduler config that diffusers writes.
    frozen = [component for component in model.files if component != "transformer"]
    base = model.fetch(frozen)
    for name in (INDEX, "transformer/config.json", *(name for each in frozen for name in model.files[each])):
        _share(base / name, partial / name)
    _save_weights(weights, partial / "transformer")
    note = {"base_model": model.name, "data_path": settings.data_path, "steps": settings.max_train_steps}
    (partial / EXPORT_NOTE).write_text(json.dumps(note, indent=2))

    if folder.export.exists():
        folder.export.rename(previous)
    partial.rename(folder.export)
    shutil.rmtree(previous, ignore_errors=True)


def _share(source: Path, target: Path) -> None:
    """Weights are hard-linked where the disk allows it. Configs are copied, since people edit them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".safetensors":
        try:
            return os.link(source.resolve(), target)
        except OSError:
            pass
    shutil.copyfile(source, target)


def _save_weights(weights: dict[str, Any], folder: Path) -> None:
    split = split_torch_state_dict_into_shards(weights, filename_pattern=_WEIGHTS, max_shard_size="5GB")
    for file, names in split.filename_to_tensors.items():
        save_file({name: weights[name].contiguous() for name in names}, folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{_WEIGHTS.format(suffix='')}.index.json").write_text(json.dumps(index, indent=2))
