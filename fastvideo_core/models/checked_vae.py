"""Runs a VAE in fp16 where that is measured to be safe, and in float32 elsewhere.

fp16 has TF32's mantissa, in which diffusers convolves on CUDA, but a far smaller range. So its rounding error is
measured once, on the user's weights and video, and its range is checked on every result.

A content key holds `checked-fp16`, and never the outcome of the check, which may differ between machines.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import key_of
from fastvideo_core.media.pixels import to_bytes
from fastvideo_core.models.defaults import CHECKED_FP16, Precision, resolve_precision
from fastvideo_core.models.devices import device_name, relative_error, release_memory
from fastvideo_core.models.encoders import CheckableVae, Vae
from fastvideo_core.models.model import Model
from fastvideo_core.models.precision_check import Fp16Findings, PrecisionCheck, VaeWork
from fastvideo_core.models.racing import Racer
from fastvideo_core.version import package_version

log = logging.getLogger(__name__)

_Kind = tuple[VaeWork, bool]  # each has its own check: the work, and whether it is on a still

_CROP_SIDE = 128  # of the square on which the error is measured, in pixels
_CROP_LATENT_FRAMES = 3
_MIN_CONTRAST = 2  # of 255. A flatter picture has few distinct values, whose rounding is a matter of luck
# Overflows cost more than fp16 saves once there are this many, and they are this share of all results.
_MANY_OVERFLOWS = 3
_MANY_OVERFLOWS_SHARE = 0.1


def load_vae(
    model: Model,
    precision: Precision,
    device: torch.device,
    cache: Cache | None,
    racer: Racer | None = None,
    clips: int = 1,
    findings: Fp16Findings | None = None,
) -> Vae:
    """Load a model's VAE in any precision. See `Family.vae` and `CheckedVae` for the other arguments."""
    on_cuda = device.type == "cuda"
    precision = resolve_precision(precision, on_cuda=on_cuda, is_vae=True)
    if precision == CHECKED_FP16:
        if on_cuda and model.family.has_checkable_vae:
            return CheckedVae(model, device, cache, racer, clips, findings)
        precision = "tf32" if on_cuda else "fp32"
    return model.family.vae(model, precision, device, racer, clips)


class _Crop(NamedTuple):
    """A square of a video's pixels, by its top left corner."""

    top: int
    left: int

    def of(self, video: Tensor, scale: int = 1) -> Tensor:
        """Cut the square out of [..., H, W], in which one value stands for `scale` pixels each way."""
        rows = slice(self.top // scale, (self.top + _CROP_SIDE) // scale)
        columns = slice(self.left // scale, (self.left + _CROP_SIDE) // scale)
        return video[..., rows, columns]


class _Call(NamedTuple):
    """One call of the VAE, and a small part of it on which errors can be measured."""

    work: VaeWork
    is_still: bool  # a still passes no layer that mixes frames, so it proves nothing about videos
    compute: Callable[[CheckableVae], Sequence[Tensor]]
    frames_of: Callable[[Sequence[Tensor]], Tensor]  # from the result, the part's uint8 [T, 3, H, W] before cropping
    compute_part: Callable[[CheckableVae, _Crop], Tensor]

    @property
    def kind(self) -> _Kind:
        return self.work, self.is_still


class CheckedVae:
    """A `Vae` that computes in fp16 if that is within twice TF32's error, and else in TF32.

    A result that overflows is computed again in fp32. The fp16 weights are dropped first, so this needs no more memory
    than a VAE in fp32.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        cache: Cache | None,
        racer: Racer | None = None,
        clips: int = 1,
        findings: Fp16Findings | None = None,
    ) -> None:
        """`cache` remembers the checks. Give None if the input is made up, since its errors then say too little."""
        self._model = model
        self._device = device
        self._cache = cache
        self._racer = racer
        self._clips = clips
        self.findings = findings or Fp16Findings()
        self._checks: dict[_Kind, PrecisionCheck] = {}
        self._flat_so_far: set[_Kind] = set()  # the kinds that had no video yet on which to measure
        self._loaded: dict[Precision, CheckableVae] = {}
        self._fp16_results = 0
        self._crop_frames = 1 + (_CROP_LATENT_FRAMES - 1) * model.geometry.temporal

    @cached_property
    def module(self) -> Any:
        """diffusers' autoencoder in float32, since nothing checks what a caller computes with it."""
        return self._vae("tf32").module

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        first = max(0, (frames.shape[1] - self._crop_frames) // 2)  # a clip may fade in and out
        middle = frames[0, first : first + self._crop_frames]
        call = _Call(
            "encoding",
            is_still=len(middle) == 1,
            compute=lambda vae: vae.encode(frames),
            frames_of=lambda _: middle,
            # The mean and the std count together, as they do in a sample from the posterior.
            compute_part=lambda vae, crop: torch.cat(vae.encode(crop.of(middle)[None])),
        )
        mean, deviation = self._run(call)
        return mean, deviation

    def encode_condition(self, first_frames: Tensor, length: int, last_frames: Tensor | None = None) -> Tensor:
        def compute_part(vae: CheckableVae, crop: _Crop) -> Tensor:
            last = None if last_frames is None else crop.of(last_frames[:1])
            # Most of a condition is flat, so only the latent frames that show the pictures are measured.
            return vae.encode_condition(crop.of(first_frames[:1]), min(length, 1 + self._model.geometry.temporal), last)

        call = _Call(
            "encoding conditions",
            is_still=length == 1,
            compute=lambda vae: [vae.encode_condition(first_frames, length, last_frames)],
            frames_of=lambda _: first_frames[:1],
            compute_part=compute_part,
        )
        return self._run(call)[0]

    def decode(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        start = latents[:, :_CROP_LATENT_FRAMES]
        call = _Call(
            "decoding",
            is_still=latents.shape[1] == 1,
            compute=lambda vae: [vae.decode_to_floats(latents, tiled=tiled)],
            frames_of=lambda result: to_bytes(result[0][: self._crop_frames]).cpu(),
            compute_part=lambda vae, crop: vae.decode_to_floats(crop.of(start, self._model.geometry.spatial)),
        )
        return to_bytes(self._run(call)[0]).cpu()

    def _run(self, call: _Call) -> Sequence[Tensor]:
        check = self._checks.get(call.kind)
        if self._overflows_often or (check and not check.passed):
            return call.compute(self._vae("tf32"))
        if call.kind in self._flat_so_far:
            result = call.compute(self._vae("tf32"))
            if _crop_with_most_contrast(call.frames_of(result)) is None:
                return result
            del result
            self._flat_so_far.remove(call.kind)
            self._unload()

        # The whole call comes before any check, so that the VAE picks its variant for the real size.
        result = call.compute(self._vae("fp16"))
        self._fp16_results += 1
        is_finite = all(tensor.isfinite().all() for tensor in result)
        if is_finite:
            check = check or self._check(call, result)
            if check and check.passed:
                return result

        del result
        self._unload()
        if not is_finite:
            self._count_overflow(call.work)
            return call.compute(self._load("fp32"))
        if check is None:
            self._flat_so_far.add(call.kind)
            self._loaded["tf32"] = self._load("tf32")  # with no race, since fp16 is likely to take over soon
        return call.compute(self._vae("tf32"))

    def _unload(self) -> None:
        self._loaded.clear()
        release_memory()

    @property
    def _overflows_often(self) -> bool:
        return self.findings.overflows >= max(_MANY_OVERFLOWS, _MANY_OVERFLOWS_SHARE * self._fp16_results)

    def _count_overflow(self, work: VaeWork) -> None:
        self.findings.overflows += 1
        log.warning("The VAE overflowed in fp16 while %s, so this result is computed again in fp32.", work)
        if self._overflows_often:
            log.warning("The VAE overflows too often in fp16, so it goes on in TF32.")

    def _check(self, call: _Call, result: Sequence[Tensor]) -> PrecisionCheck | None:
        """Recall or measure the errors of this kind of call. Return None if the video is too flat to measure on."""
        variant = self._racer and self._racer.chosen.get("decoding" if call.work == "decoding" else "vae")
        machine = [device_name(self._device), torch.__version__, package_version()]
        key = "vae precision:" + key_of(self._model.identity("vae"), call.kind, variant, machine)
        stored = self._cache and self._cache.get(key)
        if stored:
            check = PrecisionCheck.model_validate(stored)
        else:
            crop = _crop_with_most_contrast(call.frames_of(result))
            if crop is None:
                return None
            check = self._measure(call, crop)
            release_memory()
            if self._cache:
                self._cache.remember({key: check.model_dump()})
        if not check.passed:
            log.warning("fp16 is not exact enough for this VAE, so it is %s.", check)
        self._checks[call.kind] = check
        self.findings.checks.append(check)
        return check

    def _measure(self, call: _Call, crop: _Crop) -> PrecisionCheck:
        in_fp16 = call.compute_part(self._vae("fp16"), crop)
        exact_vae = self._load("fp32")
        exact = call.compute_part(exact_vae, crop)
        with _EmulatedTf32():
            in_tf32 = call.compute_part(exact_vae, crop)
        return PrecisionCheck.of(call.work, relative_error([in_fp16], [exact]), relative_error([in_tf32], [exact]))

    def _vae(self, precision: Precision) -> CheckableVae:
        """Return a VAE that stays loaded, and that picks its fastest variant in this precision."""
        if precision not in self._loaded:
            self._loaded[precision] = self._load(precision, self._racer)
        return self._loaded[precision]

    def _load(self, precision: Precision, racer: Racer | None = None) -> CheckableVae:
        return cast(CheckableVae, self._model.family.vae(self._model, precision, self._device, racer, self._clips))


def _crop_with_most_contrast(frames: Tensor) -> _Crop | None:
    """Pick a square of uint8 [T, 3, H, W], or None if all are flat."""

    def contrast(crop: _Crop) -> float:
        """Return how far a tenth of the pixels are from their frame's median colour. A small logo does not count."""
        pixels = crop.of(frames).flatten(2).float()
        distances = (pixels - pixels.median(dim=2, keepdim=True).values).abs()
        return float(distances.amax(dim=1).quantile(0.9))

    tops, lefts = (range(0, max(1, side - _CROP_SIDE + 1), _CROP_SIDE) for side in frames.shape[2:])
    best = max((_Crop(top, left) for top, left in product(tops, lefts)), key=contrast)
    return best if contrast(best) >= _MIN_CONTRAST else None


class _EmulatedTf32(TorchFunctionMode):
    """Rounds the inputs and weights of float32 convolutions as TF32 does, so that every card has the same yardstick."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function in (torch.conv2d, torch.conv3d, F.linear):  # a streamed encoder convolves in time by `linear`
            args = [*map(round_to_tf32, args[:2]), *args[2:]]
        return function(*args, **(kwargs or {}))


def round_to_tf32(values: Tensor) -> Tensor:
    """Round float32 to the nearest number with a 10-bit mantissa, which clears its lowest 13 bits."""
    return ((values.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
