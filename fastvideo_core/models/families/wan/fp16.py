"""Converts diffusers' Wan VAE to fp16, with as few roundings as that allows."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from fastvideo_core.models.channels_last import set_layout
from fastvideo_core.models.families.wan.frame_encoder import activation


def convert_to_fp16(vae: Any) -> None:
    """Convert a float32 VAE in place. An overflow in any layer then reaches the result as NaN or infinity."""
    for layer in list(vae.modules()):
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.half()
        elif isinstance(layer, wan.WanAttentionBlock):
            layer.norm.half()
            layer.to_qkv.register_forward_hook(_infinity_to_nan)
        elif isinstance(layer, wan.WanResidualBlock):
            layer.norm1 = _NormAndSilu(layer.norm1)
            layer.norm2 = _NormAndSilu(layer.norm2)
            layer.nonlinearity = nn.Identity()
        elif isinstance(layer, wan.WanEncoder3d | wan.WanDecoder3d):
            layer.norm_out = _NormAndSilu(layer.norm_out)
            layer.nonlinearity = nn.Identity()
    vae.decoder.conv_out.register_forward_hook(_infinity_to_nan)
    set_layout(vae.decoder, channels_last=True)


def fuse_activations(network: nn.Module, *, compiles: bool) -> None:
    """Make each norm and its SiLU one compiled kernel, in a network that `convert_to_fp16` has converted."""
    activate = activation(compiles=compiles)
    for layer in network.modules():
        if isinstance(layer, _NormAndSilu):
            layer.activate = activate


class _NormAndSilu(nn.Module):
    """Wan's norm and the SiLU after it, in float32. It rounds once, where diffusers' layers round four times."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.gamma = norm.gamma
        self.scale = norm.scale
        self.activate: Callable[..., None] = activation(compiles=False)
        self.register_buffer("_gain", norm.gamma.flatten() * norm.scale, persistent=False)
        self.register_buffer("_no_bias", torch.zeros_like(norm.gamma.flatten()), persistent=False)

    def forward(self, video: Tensor) -> Tensor:
        source = video.movedim(1, -1).contiguous()  # no copy, if the channels are last in memory already
        target = torch.empty_like(source)
        self.activate(source.flatten(0, -2), target.flatten(0, -2), self._no_bias, self._gain)
        return target.movedim(-1, 1)


def _infinity_to_nan(_layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    """A hook for the layers before a softmax or a clamp, which can turn infinity into a finite number, but not NaN."""
    return output.masked_fill(output.isinf(), torch.nan)
