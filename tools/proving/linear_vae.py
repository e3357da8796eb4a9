"""An LTX-2 VAE that reconstructs smooth clips without any training, because its weights make it linear.

The skip paths of diffusers' layers average the video to cells of 8 x 8 pixels and 2 frames, and then move each token's
64 cells into its channels. The latents are the principal components of those. Beside red, green and blue there is a
fourth channel with a large constant. It makes each norm a division by a constant, and leaves SiLU in its linear range.
"""

from typing import Any

import torch
from diffusers import AutoencoderKLLTX2Video
from torch import Tensor

CHANNELS = 48
_COLOUR_VALUES = 3 * 64  # in a token
_CONSTANT = 1000.0  # a norm divides by half of this, and SiLU halves small values
_CAUSAL_CENTRE = (..., 2, 1, 1)  # the tap of a convolution's kernel that reads the output's own position
_LOG_VARIANCE = -20.0


@torch.no_grad()
def linear_vae(clips: Tensor) -> Any:
    """Return the VAE that best reconstructs these clips, [B, 3, T, H, W] in [-1, 1]."""
    vae: Any = AutoencoderKLLTX2Video(
        latent_channels=CHANNELS,
        block_out_channels=(4, 4, 32, 256),
        layers_per_block=(0,) * 5,
        decoder_block_out_channels=(4, 32, 256),
        decoder_layers_per_block=(0, 0, 1, 0),
        upsample_factor=(1, 8, 8),
        upsample_residual=(False, True, True),
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    for parameter in vae.parameters():
        parameter.zero_()
    _average_patches(vae.encoder.conv_in.conv)

    cells: list[Tensor] = []
    hook = vae.encoder.mid_block.register_forward_hook(lambda _module, _inputs, output: cells.append(output))
    for clip in clips:
        vae.encode(clip[None])
    hook.remove()
    tokens = torch.cat(cells)[:, :_COLOUR_VALUES].movedim(1, -1).flatten(0, -2)
    variances, directions = torch.linalg.eigh(tokens.T.cov())
    components = directions[:, -CHANNELS:]
    vae.latents_mean.copy_(tokens.mean(0) @ components)
    vae.latents_std.fill_(variances[-CHANNELS:].mean().sqrt())  # one for all, so that faint components stay faint

    vae.encoder.conv_out.conv.weight[_CAUSAL_CENTRE][:CHANNELS, :_COLOUR_VALUES] = _CONSTANT * components.T
    vae.encoder.conv_out.conv.bias[CHANNELS] = _LOG_VARIANCE
    vae.decoder.conv_in.conv.weight[_CAUSAL_CENTRE][:_COLOUR_VALUES] = components
    vae.decoder.conv_in.conv.bias[_COLOUR_VALUES:] = _CONSTANT
    _interpolate_cells(vae.decoder.up_blocks[-1].upsamplers[0].conv.conv)
    vae.decoder.conv_out.conv.weight[_CAUSAL_CENTRE][:, :3] = _CONSTANT * torch.eye(3).repeat_interleave(16, dim=0)
    return vae


def _average_patches(convolution: Any) -> None:
    """Give each colour's mean over 4 x 4 pixels to a quarter of the channels, and the constant to the rest."""
    quarter = CHANNELS // 4
    means = torch.eye(3).repeat_interleave(16, dim=1) / 16
    convolution.weight[_CAUSAL_CENTRE][: 3 * quarter] = means.repeat_interleave(quarter, dim=0)
    convolution.bias[3 * quarter :] = _CONSTANT


def _interpolate_cells(convolution: Any) -> None:
    """Double the rows and the columns bilinearly, and repeat each frame."""
    in_space = torch.tensor([[0.25, 0.75, 0.0], [0.0, 0.75, 0.25]])
    in_time = torch.tensor([[0.0, 0.0, 1.0], [0.0, 0.0, 1.0]])
    kernel = torch.einsum("oi,ft,ry,cx->ofrcityx", torch.eye(4), in_time, in_space, in_space)
    convolution.weight.copy_(kernel.flatten(0, 3))
