"""Loads a denoiser for sampling on a small machine: with quantised blocks, streamed blocks, or both."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Denoiser, run_block_directly
from fastvideo_core.models.loading import DTYPES, WeightFiles, empty_transformer, explain_out_of_memory, stays_float32
from fastvideo_core.models.lora.weights import LoraWeights, TensorChange, apply_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.matrices import to_matrix_layer
from fastvideo_core.models.offloading.placing import place_block
from fastvideo_core.models.offloading.sizes import BaseLayout, spread_evenly
from fastvideo_core.models.offloading.streaming import BlockStream


@torch.inference_mode(False)
@torch.no_grad()
def load_small_denoiser(
    model: Model,
    component: str,
    loras: Sequence[LoraWeights],
    precision: Precision,
    device: torch.device,
    layout: BaseLayout,
    cache: Cache,
) -> Denoiser:
    """Load one transformer with its LoRAs. The matrices of its blocks never pass through the process's own memory."""
    files = WeightFiles(model, component)
    with init_empty_weights(include_buffers=False):
        transformer = empty_transformer(model, component, "cpu")
    stand_ins = _read_all_but_matrices(transformer, model, files, DTYPES[precision], loras)
    apply_loras(transformer, loras)

    denoiser = model.family.denoiser(transformer)
    indices = spread_evenly(layout.streamed_blocks, len(denoiser.blocks))
    streamed = [denoiser.blocks[index] for index in indices]
    with explain_out_of_memory(component, precision):
        for block in denoiser.blocks:
            layers = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
            names = {layer: stand_ins[layer.weight] for layer in layers if layer.weight in stand_ins}
            matrices = {to_matrix_layer(layer, device): files.stored(name) for layer, name in names.items()}
            place_block(matrices, layout.precision, cache, is_streamed=block in streamed)
        denoiser.to(device)
    stream = BlockStream(streamed, device)

    def run_streamed(block: nn.Module, *args: Any) -> Tensor:
        output: Tensor = stream.run(block, partial(run_block_directly, block, *args))
        return output

    denoiser.run_blocks(run_streamed, indices)
    return denoiser


def _read_all_but_matrices(
    transformer: Any, model: Model, files: WeightFiles, dtype: torch.dtype, loras: Sequence[LoraWeights]
) -> dict[Tensor, str]:
    """Fill an empty transformer. Each matrix of a block gets a stand-in that takes no memory. Return their names.

    A matrix to which a LoRA adds a whole difference is read like any other weight.
    """
    changed = {
        name
        for lora in loras
        for name, changes in lora.differences.items()
        if any(isinstance(change, TensorChange) for change in changes)
    }
    stand_ins = dict[Tensor, str]()
    for name, empty in list(transformer.named_parameters()):
        layer_name, _, attribute = name.rpartition(".")
        layer = transformer.get_submodule(layer_name)
        is_matrix = isinstance(layer, nn.Linear) and attribute == "weight"
        if is_matrix and name.startswith(f"{model.family.blocks_name}.") and name not in changed:
            weight = nn.Parameter(torch.zeros((), dtype=dtype).expand(empty.shape), requires_grad=False)
            stand_ins[weight] = name
        else:
            values = files.read(name).to(torch.float32 if stays_float32(type(transformer), name) else dtype)
            weight = nn.Parameter(values, requires_grad=False)
        setattr(layer, attribute, weight)
    transformer.eval()
    return stand_ins
