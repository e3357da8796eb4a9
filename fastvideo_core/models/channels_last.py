"""The memory layout of a VAE's convolutions."""

import torch
from torch import nn


def set_layout(network: nn.Module, *, channels_last: bool) -> None:
    """Lay out the weights of convolutions, whose outputs then follow. Tensor cores compute with channels last."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            last = torch.channels_last if isinstance(layer, nn.Conv2d) else torch.channels_last_3d
            layout = last if channels_last else torch.contiguous_format
            with torch.inference_mode(False):
                layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
