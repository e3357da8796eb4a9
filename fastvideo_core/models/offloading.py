"""Sampling with a transformer that does not fit the GPU: its blocks wait in host memory."""

import logging
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Denoiser, run_plainly
from fastvideo_core.models.devices import free_bytes
from fastvideo_core.models.loading import DTYPES
from fastvideo_core.models.model import Model

log = logging.getLogger(__name__)


def must_offload(model: Model, precision: Precision, device: torch.device, tokens: int, cached_tokens: int = 0) -> bool:
    """Decide whether the blocks wait in host memory, and say so if they do. The arguments are `needed_bytes`'s."""
    if device.type != "cuda" or needed_bytes(model, precision, tokens, cached_tokens) <= free_bytes(device):
        return False
    log.warning("The transformer does not fit this GPU in %s, so its blocks wait in host memory.", precision)
    return True


def needed_bytes(model: Model, precision: Precision, tokens: int, cached_tokens: int = 0) -> int:
    """Estimate the GPU memory for one transformer at work, beside the VAE and any image encoder.

    The largest video has so many `tokens`, or the model's own size at 0. A causal student keeps the keys and values
    of `cached_tokens`.
    """
    geometry = model.geometry
    if not tokens:
        height, width, frames, _ = geometry.native
        tokens = geometry.tokens(geometry.latent_shape(frames, height, width))
    size = model.family.transformer_size(model)
    itemsize = DTYPES[precision].itemsize
    transformer = itemsize * size.total + size.sampling_bytes(tokens, itemsize)
    cache = 2 * itemsize * size.layers * size.width * cached_tokens
    return transformer + cache + model.family.decoding_bytes(model, tokens) + _image_encoder_bytes(model)


def _image_encoder_bytes(model: Model) -> int:
    """Count the layers of a vision transformer, which is loaded in float32."""
    if not (config := model.configs.get("image_encoder")):
        return 0
    width = config["hidden_size"]
    weights: int = config["num_hidden_layers"] * width * (4 * width + 2 * config["intermediate_size"])
    return 4 * weights


def offload_blocks(denoiser: Denoiser, device: torch.device) -> None:
    """Move a denoiser from the host to the device, except for its blocks, which are copied there for each call."""
    in_blocks = set(denoiser.blocks.modules())
    for layer in denoiser.modules():
        if layer not in in_blocks:
            layer._apply(lambda tensor: tensor.to(device), recurse=False)

    def run_with_copy(block: Any, *arguments: Any) -> Tensor:
        tables = [table for layer in block.modules() for table in (layer._parameters, layer._buffers)]
        on_host = [(table, name, tensor) for table in tables for name, tensor in table.items() if tensor is not None]
        try:
            for table, name, tensor in on_host:
                table[name] = tensor.to(device)
            return run_plainly(block, *arguments)
        finally:
            for table, name, tensor in on_host:
                table[name] = tensor

    denoiser.run_blocks(run_with_copy)
