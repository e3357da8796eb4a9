"""Loads a model's transformers for sampling. If one does not fit the GPU, some of its blocks are streamed."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserInput, VelocityModel
from fastvideo_core.models.devices import free_bytes, release_memory
from fastvideo_core.models.geometry import TransformerSize
from fastvideo_core.models.loading import DTYPES, explain_out_of_memory, load_module
from fastvideo_core.models.lora.weights import apply_loras, read_loras
from fastvideo_core.models.model import Model, host_bytes
from fastvideo_core.models.offloading.denoiser import load_small_denoiser
from fastvideo_core.models.offloading.sizes import (
    HELD_BLOCKS,
    BaseLayout,
    BasePrecision,
    matrix_size,
    stored_bytes_per_weight,
)
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.text_cache import TextCache
from fastvideo_core.models.vsa.sparsity import with_stored_gates
from fastvideo_core.process.hardware import host_memory

log = logging.getLogger(__name__)

_MAX_HOST_SHARE = 0.6  # the idle expert waits in host memory only if it takes at most this share of it


class DenoiserVelocities(VelocityModel):
    """Samples with the family's denoiser. Weights that the denoiser leaves out never reach the device."""

    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self._precision = precision
        self._device = device
        self._remove_loras: Callable[[], None] = lambda: None  # none are applied yet
        self._transformer = load_module(model, "transformer", precision, torch.device("cpu"))
        self.swap_loras(model)

    def swap_loras(self, model: Model) -> bool:
        sparsity = with_stored_gates(model).sparsity
        if sparsity is not None and not hasattr(self._transformer, "sparsity"):  # it was loaded without gates
            return False
        self._remove_loras()
        self._remove_loras = apply_loras(self._transformer, read_loras(model)["transformer"])
        with explain_out_of_memory("transformer", self._precision):
            self._denoiser = model.family.denoiser(self._transformer)
            self._denoiser.sparsity = sparsity
            self._denoiser.to(self._device)
        return True

    def __call__(self, component: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        return _predict(self._denoiser, videos, self._precision, self._device)


class SmallVelocities(VelocityModel):
    """Samples with quantised or streamed blocks. Only the expert in use is loaded."""

    def __init__(
        self, model: Model, precision: Precision, device: torch.device, layout: BaseLayout, cache: Cache
    ) -> None:
        self._precision = precision
        self._device = device
        self._layout = layout
        self._cache = cache
        self._loaded: dict[str, Denoiser] = {}
        self.swap_loras(model)

    def swap_loras(self, model: Model) -> bool:
        self._model = with_stored_gates(model)
        self._loras = read_loras(model)
        self._loaded = {}
        return True

    def denoiser(self, component: str) -> Denoiser:
        """Return an expert's denoiser, which replaces the other's."""
        if component not in self._loaded:
            self._loaded = {}
            release_memory()
            self._loaded[component] = load_small_denoiser(
                self._model, component, self._loras[component], self._precision, self._device, self._layout, self._cache
            )
        return self._loaded[component]

    def __call__(self, component: str, videos: Sequence[DenoiserInput]) -> list[Tensor]:
        return _predict(self.denoiser(component), videos, self._precision, self._device)


def _predict(
    denoiser: Denoiser, videos: Sequence[DenoiserInput], precision: Precision, device: torch.device
) -> list[Tensor]:
    with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
        return [denoiser([video])[0] for video in videos]


def load_velocity_model(
    model: Model,
    precision: Precision,
    racer: Racer,
    calls: int = 0,
    tokens: int = 0,
    base_precision: BasePrecision | None = None,
) -> VelocityModel:
    """Load the transformers for sampling, in a job of about `calls` guided steps.

    `tokens` is the size of the job's largest video, and 0 means the model's native size.
    """
    model = with_stored_gates(model)
    if layout := small_layout(model, precision, racer.device, tokens, base_precision=base_precision):
        return SmallVelocities(model, precision, racer.device, layout, racer.cache)
    if model.sparsity is not None:  # only the denoiser computes VSA
        return DenoiserVelocities(model, precision, racer.device)
    specialised = model.family.velocity_model(model, precision, racer, calls, tokens)
    return specialised or DenoiserVelocities(model, precision, racer.device)


def for_one_video(model: Model, conditions: Conditions, noise: Tensor, cached_tokens: int = 0) -> Conditions:
    """Move the conditions to the device of `noise` [C, t, h, w], and add text caches if the device has room to spare.

    Call this for each video, once the transformer is loaded. `cached_tokens` is as in `needed_bytes`.
    """
    conditions = conditions.to(noise.device)
    if noise.device.type == "cuda":
        geometry = model.geometry
        size = model.family.transformer_size(model)
        branches = len(conditions.branches)
        itemsize = torch.float32.itemsize  # the widest precision
        activations = branches * size.sampling_bytes(geometry.tokens(noise.shape), itemsize)
        cached_tokens += branches * (geometry.text_length + geometry.image_tokens)
        if activations + _key_value_bytes(size, cached_tokens, itemsize) > free_bytes(noise.device):
            return conditions
    return replace(conditions, text_cache=TextCache(), negative_text_cache=TextCache())


def random_video(
    model: Model, sides: Sequence[int], device: torch.device, seed: int = 0, spans: int = 1
) -> DenoiserInput:
    """Make a random trial input. `sides` are its latent frames, rows and columns, and it has `spans` timesteps."""
    random = torch.Generator().manual_seed(seed)
    geometry = model.geometry

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device)

    noisy = randn(geometry.channels, *sides)
    shapes = {"channels": tuple(noisy.shape), "features": (geometry.image_tokens, geometry.image_dim)}
    tensors = {condition: randn(*shapes[condition.role]) for condition in geometry.conditions.required}
    audio = geometry.audio if model.uses_audio else None
    text = randn(geometry.text_length, geometry.text_dim + (audio.text_dim if audio else 0))
    video = model.family.condition(model, noisy, noisy.new_full([spans], 700.0), Conditions(text, None, tensors))
    if not (audio and video.fps):
        return video
    return replace(video, audio=randn(audio.tokens(sides[0] * geometry.temporal, video.fps), audio.channels))


def small_layout(
    model: Model,
    precision: Precision,
    device: torch.device,
    tokens: int,
    cached_tokens: int = 0,
    base_precision: BasePrecision | None = None,
) -> BaseLayout | None:
    """Decide how to hold the blocks, and warn if some are streamed. None means as ordinary weights, for all experts.

    `tokens` and `cached_tokens` are as in `needed_bytes`.
    """
    itemsize = DTYPES[precision].itemsize
    stored = [stored_bytes_per_weight(model, component) for component in model.transformers]
    matrices = [matrix_size(stored_bytes, base_precision, itemsize) for stored_bytes in stored]
    if device.type != "cuda":
        return BaseLayout(base_precision) if base_precision else None

    size = model.family.transformer_size(model)
    block_bytes = size.block * max(matrix.on_device for matrix in matrices)
    needed = needed_bytes(model, precision, tokens, cached_tokens)
    free = free_bytes(device)
    holds_idle_expert = len(model.transformers) < 2 or host_bytes(model, precision) <= _MAX_HOST_SHARE * host_memory()
    if not base_precision and needed <= free and holds_idle_expert:
        return None
    saved = size.layers * (itemsize * size.block - block_bytes)
    excess = needed - saved + itemsize * size.block - free  # with room to widen matrices, and for LoRAs
    if excess <= 0:
        return BaseLayout(base_precision)
    streamed = min(size.layers, HELD_BLOCKS + math.ceil(excess / block_bytes))
    log.warning("The transformer does not fit this GPU, so %d of its %d blocks are streamed.", streamed, size.layers)
    return BaseLayout(base_precision, streamed)


def needed_bytes(model: Model, precision: Precision, tokens: int, cached_tokens: int = 0) -> int:
    """Estimate the GPU memory for sampling with one transformer, including the VAE and any image encoder.

    `tokens` is the size of the largest video, and 0 means the model's native size. A causal student also keeps the keys
    and values of `cached_tokens`.
    """
    geometry = model.geometry
    if not tokens:
        height, width, frames, _ = geometry.native
        tokens = geometry.tokens(geometry.latent_shape(frames, height, width))
    size = model.family.transformer_size(model)
    itemsize = DTYPES[precision].itemsize
    transformer = itemsize * size.total + size.sampling_bytes(tokens, itemsize)
    kv_cache = _key_value_bytes(size, cached_tokens, itemsize)
    total = transformer + kv_cache + model.family.decoding_bytes(model, tokens)
    if config := model.configs.get("image_encoder"):  # a vision transformer, which is loaded in float32
        width = config["hidden_size"]
        weights: int = config["num_hidden_layers"] * width * (4 * width + 2 * config["intermediate_size"])
        total += 4 * weights
    return total


def _key_value_bytes(size: TransformerSize, tokens: int, itemsize: int) -> int:
    return 2 * itemsize * size.layers * size.width * tokens
