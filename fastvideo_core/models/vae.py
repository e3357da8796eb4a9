"""The VAE. It takes and returns CPU tensors, and encodes by the fastest way that agrees with diffusers' own."""

import logging
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from fastvideo_core.media.pixels import to_bytes, to_signed
from fastvideo_core.models.frame_encoder import FrameEncoder, is_supported
from fastvideo_core.models.latents import denormalize, normalize
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import load_module
from fastvideo_core.models.settings import Convolutions, Precision
from fastvideo_core.models.tf32 import without_tf32

log = logging.getLogger(__name__)

_PROBE = (17, 3, 32, 32)
_TOLERANCE = {torch.float32: 5e-5, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class Vae:
    def __init__(
        self,
        model: Model,
        precision: Precision,
        device: torch.device,
        convolutions: Convolutions = "stock",
    ) -> None:
        """On CUDA, Winograd's convolutions have not been measured, so auto leaves them."""
        self._geometry = model.geometry
        self.module = load_module(model, "vae", precision, device)
        self._wants_winograd = convolutions == "winograd" or (convolutions == "auto" and device.type == "cpu")
        self._arithmetic = partial(without_tf32, except_convolutions=precision == "tf32")

    @property
    def convolutions(self) -> Convolutions:
        """Those that are in use."""
        return "winograd" if self._winograd else "stock"

    @torch.inference_mode()
    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [B, T, 3, H, W], the posterior's raw mean and deviation, each [B, C, t, h, w]."""
        with self._arithmetic():
            if self._winograd:
                moments = torch.stack([self._winograd.encode(map(self._input, clip), len(clip)) for clip in frames])
                posterior = DiagonalGaussianDistribution(moments)
            else:
                posterior = self._stock(self._input(frames).transpose(1, 2))
        return posterior.mean.float().cpu(), posterior.std.float().cpu()

    @torch.inference_mode()
    def encode_condition(self, first_frames: Tensor, length: int) -> Tensor:
        """From uint8 [B, 3, H, W], the normalised latents of each frame followed by zeros up to `length` frames."""
        pictures = self._input(first_frames)
        with self._arithmetic():
            if encoder := self._winograd or self._plain:
                means = torch.stack([self._condition(encoder, picture, length) for picture in pictures])
            else:
                means = self._stock(F.pad(pictures[:, :, None], (0, 0, 0, 0, 0, length - 1))).mean
        return normalize(means.float().cpu(), self._geometry)

    @torch.inference_mode()
    def decode(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        """From normalised [C, t, h, w], uint8 [T, 3, H, W]."""
        raw = denormalize(latents.float(), self._geometry)[None].to(self.module.device, self.module.dtype)
        self.module.use_tiling = tiled  # only here: it would change what encoding gives too
        try:
            return to_bytes(self.module.decode(raw).sample[0].transpose(0, 1)).cpu()
        finally:
            self.module.use_tiling = False
            self.module.clear_cache()

    def _stock(self, videos: Tensor) -> DiagonalGaussianDistribution:
        try:
            return self.module.encode(videos).latent_dist
        finally:  # after running out of memory, diffusers would keep two frames of every layer on the device
            self.module.clear_cache()

    def _input(self, frames: Tensor) -> Tensor:
        return to_signed(frames.to(self.module.device)).to(self.module.dtype)

    def _condition(self, encoder: FrameEncoder, picture: Tensor, length: int) -> Tensor:
        return encoder.encode([picture, torch.zeros_like(picture)][:length], length)[: self._geometry.channels]

    @cached_property
    def _winograd(self) -> FrameEncoder | None:
        # In 16 bits, its transforms would round away most of the result.
        return self._checked(winograd=True) if self._wants_winograd and self.module.dtype == torch.float32 else None

    @cached_property
    def _plain(self) -> FrameEncoder | None:
        return self._checked(winograd=False)

    @torch.inference_mode()
    @without_tf32()
    def _checked(self, *, winograd: bool) -> FrameEncoder | None:
        """Our encoder, if on these very weights it gives what the stock one does for a clip and for a condition."""
        if not is_supported(self.module):
            return None
        encoder, random = FrameEncoder(self.module, winograd=winograd), torch.Generator().manual_seed(0)
        clip = self._input(torch.randint(256, _PROBE, generator=random, dtype=torch.uint8))
        videos = torch.stack([clip, F.pad(clip[:1], (0, 0) * 3 + (0, len(clip) - 1))]).transpose(1, 2)
        stock = self._stock(videos).mean
        ours = [
            encoder.encode(clip, len(clip))[: self._geometry.channels],
            self._condition(encoder, clip[0], len(clip)),
        ]
        if (error := float((torch.stack(ours) - stock).abs().max())) <= _TOLERANCE[self.module.dtype]:
            return encoder
        log.warning("The faster VAE encoder is off by %.1e on these weights, so the stock one is used.", error)
        return None
