"""Texts that training needs besides the rows'. Each is encoded once on a machine, so a resumed run loads no encoder."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import key_of
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import release_memory
from fastvideo_core.models.settings import resolve_precision
from fastvideo_core.models.tf32 import without_tf32


def encoded_text(text: str, model: Model, device: torch.device, cache: Cache) -> Tensor:
    """Return the embedding of the text exactly as it is given, without cleaning it."""

    def encode(path: Path) -> None:
        precision = resolve_precision("auto", on_cuda=device.type == "cuda")
        with without_tf32():
            embedding = model.family.text_encoder(model, precision, device).encode([text])[0]
        release_memory()
        path.write_bytes(save({"text": embedding}))

    key = key_of(model.family.cleaned(text), model.identity(*model.family.encoder_components["text"]), device.type)
    return load_file(cache.once(f"texts/{key}.safetensors", encode))["text"]
