"""Writes a component that came from single files as a diffusers or transformers file, for a merged export."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from fastvideo_core.models.headers import NUMBER_FORMATS, StoredTensor, encode_header, unquantised_format
from fastvideo_core.models.stored_weights import read_weight


def write_unquantised(tensors: Mapping[str, StoredTensor], target: Path, check_stop: Callable[[], None]) -> str:
    """Write a safetensors file, and return its SHA-256. Unlike `save_file`, this holds one weight at a time."""
    formats = {name: unquantised_format(tensor) for name, tensor in tensors.items()}
    widest_first = sorted(tensors, key=lambda name: -NUMBER_FORMATS[formats[name]][1])  # keeps each tensor aligned
    start = encode_header({name: (formats[name], tensors[name].shape) for name in widest_first}, {"format": "pt"})

    digest = hashlib.sha256(start)
    with target.open("wb") as stream:
        stream.write(start)
        for name in widest_first:
            check_stop()
            dtype_name, _ = NUMBER_FORMATS[formats[name]]
            values = read_weight(tensors[name], dtype=getattr(torch, dtype_name))
            content = values.reshape(-1).view(torch.uint8).numpy().data
            stream.write(content)
            digest.update(content)
    return digest.hexdigest()
