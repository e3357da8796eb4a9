"""Turns sound into LTX-2's audio latents by a mel spectrogram and a VAE, and back by that VAE and a vocoder."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from fastvideo_core.media.frames import Sound
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.model import Model

_FFT_SIZE = 1024
_MIN_MAGNITUDE = 1e-5  # what silence is raised to, before the logarithm


def log_mel_spectrogram(samples: Tensor, rate: int, hop: int, bins: int) -> Tensor:
    """Return [2, frames, bins] for sound [2, N]. Frame k is centred on sample k * hop."""
    samples = F.pad(samples, (0, max(0, _FFT_SIZE - samples.shape[1])))  # or it would be too short to be reflected
    window = torch.hann_window(_FFT_SIZE, device=samples.device)
    magnitudes = torch.stft(samples, _FFT_SIZE, hop, window=window, return_complex=True).abs()
    filters = mel_filter_bank(_FFT_SIZE // 2 + 1, bins, 0, rate / 2, rate, norm="slaney", mel_scale="slaney")
    return (magnitudes.mT @ magnitudes.new_tensor(filters)).clamp(min=_MIN_MAGNITUDE).log()


class Ltx2AudioCodec:
    """An `AudioCodec` in float32. Both networks are small, and each loads when it is first used."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._device = device

    @cached_property
    def _vae(self) -> Any:
        return load_module(self._model, "audio_vae", "fp32", self._device)

    @cached_property
    def _vocoder(self) -> Any:
        return load_module(self._model, "vocoder", "fp32", self._device)

    def encode(self, samples: Tensor) -> Tensor:
        vae = self._vae
        config = vae.config
        with torch.inference_mode(), without_tf32():
            mel = log_mel_spectrogram(
                samples.to(vae.device), config.sample_rate, config.mel_hop_length, config.mel_bins
            )
            means = vae.encode(mel[None]).latent_dist.mode()[0]  # [channels, tokens, bins]
            latents: Tensor = (means.transpose(0, 1).flatten(1) - vae.latents_mean) / vae.latents_std
        return latents.cpu()

    def spectrogram(self, latents: Tensor) -> Tensor:
        """Decode latents to the log mel spectrogram [2, frames, bins] that the vocoder takes."""
        vae = self._vae
        with torch.inference_mode(), without_tf32():
            raw = latents.to(vae.device).view(-1, len(vae.latents_mean)) * vae.latents_std + vae.latents_mean
            mel: Tensor = vae.decode(raw.unflatten(1, (vae.config.latent_channels, -1)).transpose(0, 1)[None]).sample[0]
        return mel

    def decode(self, latents: Tensor) -> Sound:
        mel = self.spectrogram(latents)
        vocoder = self._vocoder
        with torch.inference_mode(), without_tf32():
            samples = vocoder(mel[None])[0].clamp(-1, 1)
        return Sound(samples.cpu().numpy(), vocoder.config.output_sampling_rate)
