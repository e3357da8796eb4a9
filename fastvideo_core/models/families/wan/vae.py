"""Wan's VAE. It encodes with diffusers' own code or with a faster variant that is checked to give the same latents."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from fastvideo_core.media.pixels import to_bytes, to_signed
from fastvideo_core.models.channels_last import set_layout
from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.devices import relative_error, without_tf32
from fastvideo_core.models.encoders import denormalize, normalize
from fastvideo_core.models.families.wan.fp16 import convert_to_fp16, fuse_activations
from fastvideo_core.models.families.wan.frame_encoder import FrameEncoder, is_supported
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import RaceCandidates, Racer
from fastvideo_core.models.variants import STOCK, VARIANTS, WINOGRAD

log = logging.getLogger(__name__)

_CHECK_CLIP_SHAPE = (17, 3, 32, 32)  # of the clip on which a variant is compared with diffusers
_TOLERANCE = {torch.float32: 5e-5, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_RACE_SIZE = {"cuda": (17, 720, 1280), "cpu": (9, 64, 112)}  # a race's frames, and its maximum height and width
_RACED_LATENT_FRAMES = 3  # in the race of decoding
_RACED_LATENT_SIDE = 64
_FLOPS = 540  # for each pixel and squared base channel: Wan2.1's encoder takes 155 TFLOP for 77 frames of 832x480
_DEFAULT_STREAMED = "streamed-4"
_CHANNELS_LAST = "channels-last"


class WanVae:
    """A `CheckableVae` that encodes with the fastest variant that agrees with diffusers' own (the stock variant)."""

    def __init__(
        self, model: Model, precision: Precision, device: torch.device, racer: Racer | None = None, clips: int = 1
    ) -> None:
        self._model = model
        self._precision = precision
        self.module = load_module(model, "vae", "fp32" if precision == "fp16" else precision, device)
        if precision == "fp16":
            convert_to_fp16(self.module)
        self._racer = racer
        self._decoding_racer = racer if precision == "fp16" else None  # only in fp16 has decoding any variants
        self._clips = clips  # about how many the job will encode, which decides whether a race (benchmark) pays
        self._usable = self._usable_variants()
        self._encoders: dict[str, FrameEncoder] = {}
        self._preferred = WINOGRAD if WINOGRAD in self._usable else STOCK
        self._tunes_kernels = True
        if precision == "fp16":
            self._preferred = _DEFAULT_STREAMED if _DEFAULT_STREAMED in self._usable else _CHANNELS_LAST

    @cached_property
    def variant(self) -> str:
        if self._matches_stock(self._preferred):
            return self._preferred
        return _CHANNELS_LAST if self._precision == "fp16" else STOCK

    @torch.inference_mode()
    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        self._choose_variant(*frames.shape[1:])
        with self._cudnn_settings(self.variant):
            moments = self._moments(self.variant, frames.to(self.module.device))
        posterior = DiagonalGaussianDistribution(moments.float())  # a small std would underflow in fp16
        return posterior.mean.cpu(), posterior.std.cpu()

    @torch.inference_mode()
    def encode_condition(self, first_frames: Tensor, length: int, last_frames: Tensor | None = None) -> Tensor:
        """Encode videos of `length` frames that are all zeros, except for the first frame and any last frame."""
        self._choose_variant(length, *first_frames.shape[1:])
        images = self._to_pixels(first_frames)
        variant = self._condition_variant
        with self._cudnn_settings(self.variant):  # as in `encode`, even where conditions use another variant
            if last_frames is not None and length > 1:
                videos = F.pad(images[:, None], (0, 0) * 3 + (0, length - 1))
                videos[:, -1] = self._to_pixels(last_frames)
                if variant:
                    means = torch.stack([self._encoder(variant).encode(video, length) for video in videos])
                else:
                    means = self._encode_stock(videos.transpose(1, 2))
            elif variant:
                means = torch.stack([self._encode_image(variant, image, length) for image in images])
            else:
                means = self._encode_stock(F.pad(images[:, :, None], (0, 0, 0, 0, 0, length - 1)))
        return normalize(means[:, : self._model.geometry.channels].float().cpu(), self._model.geometry)

    def decode(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        return to_bytes(self.decode_to_floats(latents, tiled=tiled)).cpu()

    @torch.inference_mode()
    def decode_to_floats(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        raw = denormalize(latents.float(), self._model.geometry)[None].to(self.module.device, self.module.dtype)
        self._choose_decoding_variant(raw)
        return self._decode_raw(raw, tiled=tiled)

    def _decode_raw(self, raw: Tensor, *, tiled: bool = False) -> Tensor:
        self.module.use_tiling = tiled  # only while decoding, since tiling would change the encoder's output too
        try:
            with self._cudnn_settings(STOCK):
                video: Tensor = self.module.decode(raw).sample[0]
        finally:
            self.module.use_tiling = False
            self.module.clear_cache()
        return video.transpose(0, 1)

    def _usable_variants(self) -> list[str]:
        """Name the variants that can run. Winograd's is written for a CPU, and would round too much in 16 bits."""
        kinds = {STOCK, "channels"}  # a kind is a variant's name up to its first hyphen
        if is_supported(self.module):
            kinds |= {"streamed", "compiled"}
            # Without a racer, `encode` uses stock even on a CPU.
            if self._racer and self.module.device.type == "cpu" and self.module.dtype == torch.float32:
                kinds.add("winograd")
        return [name for name in VARIANTS["vae"] if name.partition("-")[0] in kinds]

    def _choose_variant(self, frames: int, _channels: int, height: int, width: int) -> None:
        """Choose the variant on the first call, for clips of this size."""
        racer = self._racer
        if not racer:
            return
        self._racer = None  # so that later calls return above
        config = self._model.configs["vae"]
        usable = self._usable
        pixels = frames * height * width / (config.get("patch_size") or 1) ** 2
        flops = self._clips * pixels * _FLOPS * config.get("base_dim", 96) ** 2
        length, rows, columns = _RACE_SIZE[racer.device.type]
        shape = [length if frames > 1 else 1, min(height, rows), min(width, columns)]
        raced = usable
        if racer.device.type == "cpu" and WINOGRAD in usable:  # on a CPU, no other variant has come near Winograd's
            raced = [name for name in usable if name.startswith((STOCK, "winograd"))]
        make_candidates = partial(self._race_candidates, raced, shape)
        speed_factors = [config, self._precision]  # part of the key under which the race's result is cached
        self._preferred = racer.choose("vae", speed_factors, shape, flops, make_candidates, self._preferred, usable)
        racer.chosen["vae"] = self.variant
        # A job that is too short for a race is also too short to repay cuDNN's timing of its kernels.
        self._tunes_kernels = bool(racer.pinned("vae")) or any(race.path == "vae" for race in racer.races)
        self._encoders = {name: encoder for name, encoder in self._encoders.items() if name == self.variant}

    def _choose_decoding_variant(self, raw: Tensor) -> None:
        """Choose the decoder's variant on the first call, racing on the start of these latents [1, C, t, h, w]."""
        racer = self._decoding_racer
        if not racer:
            return
        self._decoding_racer = None
        geometry = self._model.geometry
        start = raw[:, :, :_RACED_LATENT_FRAMES, :_RACED_LATENT_SIDE, :_RACED_LATENT_SIDE]
        pixels = raw[0, 0].numel() * geometry.temporal * geometry.spatial**2
        flops = self._clips * self._model.family.vae_flops(self._model, pixels)[1]

        def trial(name: str) -> list[Tensor]:
            fuse_activations(self.module.decoder, compiles=name != STOCK)
            return [self._decode_raw(start)]

        def make_candidates() -> RaceCandidates:
            exact = WanVae(self._model, "fp32", self.module.device)._decode_raw(start.float())
            trials = {name: partial(trial, name) for name in VARIANTS["decoding"]}
            return RaceCandidates(trials, relative_error(trial(STOCK), [exact]))

        chosen = racer.choose("decoding", self._model.configs["vae"], start.shape[2:], flops, make_candidates)
        fuse_activations(self.module.decoder, compiles=chosen != STOCK)

    def _race_candidates(self, names: list[str], shape: list[int]) -> RaceCandidates:
        random = torch.Generator().manual_seed(0)
        clip = torch.randint(256, (1, shape[0], 3, *shape[1:]), generator=random, dtype=torch.uint8)
        clip = clip.to(self.module.device)
        rounding = 0.0  # stock's own relative error at this precision, measured against fp32

        def trial(name: str, frames: Tensor = clip) -> list[Tensor]:
            with self._cudnn_settings(name):
                return list(self._moments(name, frames).chunk(2, dim=1))

        if self._precision != "fp32":
            small = clip[:, :5, :, :128, :128]
            exact = WanVae(self._model, "fp32", self.module.device)
            with without_tf32():
                expected = exact._moments(STOCK, small).chunk(2, dim=1)
            rounding = relative_error(trial(STOCK, small), expected)
        return RaceCandidates({name: partial(trial, name) for name in names}, rounding)

    @contextmanager
    def _cudnn_settings(self, variant: str) -> Iterator[None]:
        """Set TF32 and, for any variant but stock, let cuDNN time its own kernels once for each shape."""
        previous = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = variant != STOCK and self._tunes_kernels
        try:
            with without_tf32(except_convolutions=self._precision == "tf32"):
                yield
        finally:
            torch.backends.cudnn.benchmark = previous

    def _moments(self, variant: str, frames: Tensor) -> Tensor:
        """Return the means and then the log variances, for uint8 [B, T, 3, H, W] on the device."""
        if _uses_frame_encoder(variant):
            encoder = self._encoder(variant)
            return torch.stack([encoder.encode(map(self._to_pixels, clip), len(clip)) for clip in frames])
        return self._encode_stock(self._to_pixels(frames).transpose(1, 2), channels_last=variant != STOCK)

    def _encode_stock(self, videos: Tensor, *, channels_last: bool = False) -> Tensor:
        set_layout(self.module.encoder, channels_last=channels_last)
        try:
            moments: Tensor = self.module.encode(videos).latent_dist.parameters
        finally:  # after running out of memory, diffusers would keep two frames of every layer on the device
            self.module.clear_cache()
        return moments

    def _encoder(self, variant: str) -> FrameEncoder:
        if variant not in self._encoders:
            kind, size = variant.split("-")
            if kind == "winograd":
                self._encoders[variant] = FrameEncoder(self.module, winograd=int(size))
            else:
                self._encoders[variant] = FrameEncoder(self.module, chunk=int(size), compiles=kind == "compiled")
        return self._encoders[variant]

    def _to_pixels(self, frames: Tensor) -> Tensor:
        return to_signed(frames.to(self.module.device)).to(self.module.dtype)

    def _encode_image(self, variant: str, image: Tensor, length: int) -> Tensor:
        """Encode an image followed by zeros. The streamed encoder repeats the one zero frame that it is given."""
        return self._encoder(variant).encode([image, torch.zeros_like(image)][:length], length)

    @cached_property
    def _condition_variant(self) -> str | None:
        """The streamed variant for conditions, if one is usable. It skips their zero frames, so it is the fastest."""
        if _uses_frame_encoder(self.variant):
            return self.variant
        return _DEFAULT_STREAMED if is_supported(self.module) and self._matches_stock(_DEFAULT_STREAMED) else None

    @torch.inference_mode()
    @without_tf32()
    def _matches_stock(self, variant: str) -> bool:
        """Tell whether a variant gives stock's latents with these weights, for a clip, a condition and a photo."""
        if not _uses_frame_encoder(variant):
            return True
        random = torch.Generator().manual_seed(0)
        clip = self._to_pixels(torch.randint(256, _CHECK_CLIP_SHAPE, generator=random, dtype=torch.uint8))
        length = len(clip)
        first_frame_only = F.pad(clip[:1], (0, 0) * 3 + (0, length - 1))
        expected = self._encode_stock(torch.stack([clip, first_frame_only]).transpose(1, 2))
        encoded_clip = self._encoder(variant).encode(clip, length)
        actual = torch.stack([encoded_clip, self._encode_image(variant, clip[0], length)])
        photo = self._encoder(variant).encode(clip[:1], 1)  # a causal VAE gives it the clip's first latent frame
        differences = torch.cat([*(actual - expected), photo - expected[0, :, :1]], dim=1)
        means = slice(self._model.geometry.channels)
        error = float(differences[means].abs().max())
        if self.module.dtype != torch.float32:  # in 16 bits, the last bit of a large latent is already a large error
            error /= max(1, float(expected[:, means].abs().max()))
        if error <= _TOLERANCE[self.module.dtype]:
            return True
        log.warning("The faster VAE encoder is off by %.1e on these weights, so diffusers' is used.", error)
        return False


def _uses_frame_encoder(variant: str) -> bool:
    """True for the streamed, compiled and Winograd variants. The other two run diffusers' encoder."""
    return variant not in (STOCK, _CHANNELS_LAST)
