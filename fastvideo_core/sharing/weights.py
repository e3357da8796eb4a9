"""Writes a snapshot as one 16-bit safetensors file, under the names that the model's authors and ComfyUI use."""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.models.families import open_model
from fastvideo_core.models.headers import encode_header
from fastvideo_core.models.loading import WeightFiles, empty_transformer
from fastvideo_core.models.lora.weights import read_lora
from fastvideo_core.sharing.selection import Selection, Snapshot

Readers = Mapping[str, Callable[[], Tensor]]  # by name. A whole transformer is never held in memory

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}


def write_weights(selection: Selection, snapshot: Snapshot, header: Mapping[str, str], path: Path) -> None:
    """Write a LoRA, or a whole transformer. A LoRA's alpha / rank is multiplied in, since some loaders ignore it."""
    model = selection.model
    original_name = model.family.original_name
    pairs = read_lora(snapshot.lora, model, snapshot.component).pairs if snapshot.lora else {}
    readers: dict[str, Callable[[], Tensor]] = {}
    if selection.is_lora:
        for layer, (down, up, scale) in pairs.items():
            readers[f"diffusion_model.{original_name(layer)}.lora_A.weight"] = down.float
            readers[f"diffusion_model.{original_name(layer)}.lora_B.weight"] = partial(up.float().mul, scale)
        rank = str(max(len(pair.down) for pair in pairs.values()))
        header = {**header, "ss_network_dim": rank, "ss_network_alpha": rank}
    else:
        # Each export of a pair has only its own expert trained.
        source = model if snapshot.lora else open_model(snapshot.location, selection.cache)
        files = WeightFiles(source, snapshot.component)

        def read_merged(name: str) -> Tensor:
            weight = files.read(name).float()
            pair = pairs.get(name.removesuffix(".weight"))
            return torch.addmm(weight, pair.up.float(), pair.down.float(), alpha=pair.scale) if pair else weight

        for name in empty_transformer(model, snapshot.component).state_dict():
            readers[original_name(name)] = partial(read_merged, name)
    save_in_16_bits(readers, header, path)


def save_in_16_bits(readers: Readers, metadata: Mapping[str, str], path: Path) -> None:
    """Write the tensors in fp16 or bf16, whichever is nearer to them. Each is read twice: to choose, and to write.

    fp16 has 8 times less error within its range, but overflows at 65,504 and loses digits below 0.00006. The
    safetensors library would hold all tensors in memory, and could not put their hash into the header.
    """
    errors = dict.fromkeys(_DTYPES, 0.0)
    shapes = {}
    for name in sorted(readers):
        tensor = readers[name]()
        if not tensor.isfinite().all():
            raise RequestError(f"The weight {name} is not finite, so training had diverged. Give an earlier --step.")
        shapes[name] = list(tensor.shape)
        for label, dtype in _DTYPES.items():
            errors[label] += _squared_relative_error(tensor, dtype)
    label = min(errors, key=errors.__getitem__)

    digest = hashlib.sha256()
    with path.open("wb") as file:
        file.write(_header_with_hash(shapes, label, metadata, digest.hexdigest()))  # only its length matters so far
        for name in shapes:
            data = readers[name]().to(_DTYPES[label]).contiguous().view(torch.int16).numpy().tobytes()
            digest.update(data)
            file.write(data)
        file.seek(0)
        file.write(_header_with_hash(shapes, label, metadata, digest.hexdigest()))


def _squared_relative_error(tensor: Tensor, dtype: torch.dtype) -> float:
    norm = float(tensor.norm())
    return (float((tensor.to(dtype).float() - tensor).norm()) / norm) ** 2 if norm else 0.0


def _header_with_hash(shapes: Mapping[str, list[int]], dtype: str, metadata: Mapping[str, str], digest: str) -> bytes:
    hashes = {"modelspec.hash_sha256": f"0x{digest}", "sshs_model_hash": digest}
    return encode_header({name: (dtype, shape) for name, shape in shapes.items()}, {**metadata, **hashes})
