"""Wan's VAE."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor, nn

from fastvideo_core.media.pixels import to_bytes, to_signed
from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.devices import relative_error, without_tf32
from fastvideo_core.models.encoders import denormalize, normalize
from fastvideo_core.models.families.wan.frame_encoder import FrameEncoder, is_supported
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import RaceCandidates, Racer
from fastvideo_core.models.variants import STOCK, VARIANTS, WINOGRAD

log = logging.getLogger(__name__)

_PROBE = (17, 3, 32, 32)
_TOLERANCE = {torch.float32: 5e-5, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_RACED = {"cuda": (17, 720, 1280), "cpu": (9, 64, 112)}  # a race's frames, and its most rows and columns
_FLOPS = 540  # for each pixel and squared base channel: Wan2.1's encoder takes 155 TFLOP for 77 frames of 832x480
_PLAIN = "streamed-4"


class WanVae:
    """A `Vae` that encodes by the fastest way that agrees with diffusers' own."""

    def __init__(
        self, model: Model, precision: Precision, device: torch.device, racer: Racer | None = None, clips: int = 1
    ) -> None:
        self._model, self._geometry, self._precision = model, model.geometry, precision
        self.module = load_module(model, "vae", precision, device)
        self._racer = racer
        self._clips = clips
        self._may_use_winograd = racer is not None
        self._encoders: dict[str, FrameEncoder] = {}
        self._wanted = WINOGRAD if WINOGRAD in self._suited() else STOCK

    @cached_property
    def variant(self) -> str:
        """The variant that is in use."""
        if self._wanted not in self._suited() or not self._agrees(self._wanted):
            return STOCK
        return self._wanted

    @torch.inference_mode()
    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        self._choose(*frames.shape[1:])
        with self._arithmetic(self.variant):
            posterior = DiagonalGaussianDistribution(self._moments(self.variant, frames.to(self.module.device)))
        return posterior.mean.float().cpu(), posterior.std.float().cpu()

    @torch.inference_mode()
    def encode_condition(self, first_frames: Tensor, length: int, last_frames: Tensor | None = None) -> Tensor:
        """Encode each first frame followed by zeros up to `length` frames, of which the last may be given too."""
        self._choose(length, *first_frames.shape[1:])
        pictures, streaming = self._input(first_frames), self._for_conditions
        with self._arithmetic(self.variant):
            if last_frames is not None and length > 1:
                videos = F.pad(pictures[:, None], (0, 0) * 3 + (0, length - 1))
                videos[:, -1] = self._input(last_frames)
                if streaming:
                    means = torch.stack([self._encoder(streaming).encode(video, length) for video in videos])
                else:
                    means = self._stock(videos.transpose(1, 2))
            elif streaming:
                means = torch.stack([self._condition(streaming, picture, length) for picture in pictures])
            else:
                means = self._stock(F.pad(pictures[:, :, None], (0, 0, 0, 0, 0, length - 1)))
        return normalize(means[:, : self._geometry.channels].float().cpu(), self._geometry)

    @torch.inference_mode()
    def decode(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        raw = denormalize(latents.float(), self._geometry)[None].to(self.module.device, self.module.dtype)
        self.module.use_tiling = tiled  # only here: it would change what encoding gives too
        try:
            return to_bytes(self.module.decode(raw).sample[0].transpose(0, 1)).cpu()
        finally:
            self.module.use_tiling = False
            self.module.clear_cache()

    def _suited(self) -> list[str]:
        """Name the variants that can run. Winograd's is written for a CPU, and would round too much in 16 bits."""
        kinds = {STOCK, "channels"}
        if is_supported(self.module):
            kinds |= {"streamed", "compiled"}
            if self._may_use_winograd and self.module.device.type == "cpu" and self.module.dtype == torch.float32:
                kinds.add("winograd")
        return [name for name in VARIANTS["vae"] if name.partition("-")[0] in kinds]

    def _choose(self, frames: int, _channels: int, height: int, width: int) -> None:
        racer, self._racer = self._racer, None
        if not racer:
            return
        config, suited = self._model.configs["vae"], self._suited()
        pixels = frames * height * width / (config.get("patch_size") or 1) ** 2
        flops = self._clips * pixels * _FLOPS * config.get("base_dim", 96) ** 2
        length, rows, columns = _RACED[racer.device.type]
        shape = [length if frames > 1 else 1, min(height, rows), min(width, columns)]
        raced = suited
        if racer.device.type == "cpu" and WINOGRAD in suited:  # there, nothing else has come near it
            raced = [name for name in suited if name.startswith((STOCK, "winograd"))]
        model, contestants = [config, self._precision], partial(self._contestants, raced, shape)
        self._wanted = racer.choose("vae", model, shape, flops, contestants, self._wanted, suited)
        racer.chosen["vae"] = self.variant
        self._encoders = {name: each for name, each in self._encoders.items() if name == self.variant}

    def _contestants(self, names: list[str], shape: list[int]) -> RaceCandidates:
        random = torch.Generator().manual_seed(0)
        clip = torch.randint(256, (1, shape[0], 3, *shape[1:]), generator=random, dtype=torch.uint8)
        clip, rounding = clip.to(self.module.device), 0.0

        def trial(name: str, frames: Tensor = clip) -> list[Tensor]:
            with self._arithmetic(name):
                return list(self._moments(name, frames).chunk(2, dim=1))

        if self._precision != "fp32":
            small, exact = clip[:, :5, :, :128, :128], WanVae(self._model, "fp32", self.module.device)
            with without_tf32():
                expected = exact._moments(STOCK, small).chunk(2, dim=1)
            rounding = relative_error(trial(STOCK, small), expected)
        return RaceCandidates({name: partial(trial, name) for name in names}, rounding)

    @contextmanager
    def _arithmetic(self, variant: str) -> Iterator[None]:
        """Set TF32 and, for any variant but stock, let cuDNN time its own kernels once for each shape."""
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, variant != STOCK
        try:
            with without_tf32(except_convolutions=self._precision == "tf32"):
                yield
        finally:
            torch.backends.cudnn.benchmark = before

    def _moments(self, variant: str, frames: Tensor) -> Tensor:
        """Return the means and then the log variances, for uint8 [B, T, 3, H, W] on the device."""
        if _is_streamed(variant):
            return torch.stack([self._encoder(variant).encode(map(self._input, clip), len(clip)) for clip in frames])
        return self._stock(self._input(frames).transpose(1, 2), channels_last=variant != STOCK)

    def _stock(self, videos: Tensor, *, channels_last: bool = False) -> Tensor:
        for layer in self.module.encoder.modules():
            if isinstance(layer, nn.Conv3d):
                layout = torch.channels_last_3d if channels_last else torch.contiguous_format
                with torch.inference_mode(False):
                    layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
        try:
            moments: Tensor = self.module.encode(videos).latent_dist.parameters
        finally:  # after running out of memory, diffusers would keep two frames of every layer on the device
            self.module.clear_cache()
        return moments

    def _encoder(self, variant: str) -> FrameEncoder:
        if variant not in self._encoders:
            kind, size = variant.partition("-")[0], int(variant.partition("-")[2])
            self._encoders[variant] = (
                FrameEncoder(self.module, winograd=size)
                if kind == "winograd"
                else FrameEncoder(self.module, chunk=size, compiles=kind == "compiled")
            )
        return self._encoders[variant]

    def _input(self, frames: Tensor) -> Tensor:
        return to_signed(frames.to(self.module.device)).to(self.module.dtype)

    def _condition(self, variant: str, picture: Tensor, length: int) -> Tensor:
        return self._encoder(variant).encode([picture, torch.zeros_like(picture)][:length], length)

    @cached_property
    def _for_conditions(self) -> str | None:
        """The streamed variant for conditions, if there is one. It skips their zeros, so it always wins."""
        if _is_streamed(self.variant):
            return self.variant
        return _PLAIN if is_supported(self.module) and self._agrees(_PLAIN) else None

    @torch.inference_mode()
    @without_tf32()
    def _agrees(self, variant: str) -> bool:
        """Tell whether on these very weights a variant gives what stock does, for a clip and for a condition."""
        if not _is_streamed(variant):
            return True
        clip = self._input(torch.randint(256, _PROBE, generator=torch.Generator().manual_seed(0), dtype=torch.uint8))
        stock = self._stock(torch.stack([clip, F.pad(clip[:1], (0, 0) * 3 + (0, len(clip) - 1))]).transpose(1, 2))
        ours = torch.stack(
            [self._encoder(variant).encode(clip, len(clip)), self._condition(variant, clip[0], len(clip))]
        )
        error = float((ours - stock)[:, : self._geometry.channels].abs().max())
        if not error <= _TOLERANCE[self.module.dtype]:
            log.warning("The faster VAE encoder is off by %.1e on these weights, so the stock one is used.", error)
        return error <= _TOLERANCE[self.module.dtype]


def _is_streamed(variant: str) -> bool:
    return variant not in (STOCK, "channels-last")
