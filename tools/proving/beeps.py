"""The sound of the small LTX-2's clips, which is a beep for as long as the flash, and an audio VAE that learns it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLLTX2Audio

from fastvideo_core.media.frames import Sound
from fastvideo_core.models.families.ltx2.audio_codec import log_mel_spectrogram
from tools.proving.discs import FLASH_FRAMES, FPS, FRAMES
from tools.tiny_wan.pretrain import optimise

RATE = 16_000
HOP = 160
_MEL_BINS = 8
_NOISE_LEVEL = 0.003  # of the room
_STEPS = 400


def beep_at(frame: int, rng: np.random.Generator) -> Sound:
    seconds = np.arange(FRAMES * RATE // FPS) / RATE
    is_on = (frame <= seconds * FPS) & (seconds * FPS < frame + FLASH_FRAMES)
    tone = 0.5 * is_on * np.sin(2 * np.pi * rng.uniform(600, 1500) * seconds)
    return Sound(np.asarray(tone + _NOISE_LEVEL * rng.standard_normal((2, len(seconds))), np.float32), RATE)


def trained_audio_vae(rng: np.random.Generator) -> Any:
    """Train for a few seconds. The vocoder beside this VAE stays random, so only its spectrograms mean anything."""
    beeps = (torch.from_numpy(beep_at(int(frame), rng).samples) for frame in rng.integers(FRAMES, size=128))
    mels = torch.stack([log_mel_spectrogram(beep, RATE, HOP, _MEL_BINS) for beep in beeps])
    vae: Any = AutoencoderKLLTX2Audio(
        base_channels=4, ch_mult=(2, 4, 4), num_res_blocks=1, latent_channels=2, mel_bins=_MEL_BINS
    )
    vae.decoder.conv_out.conv.bias.data.fill_(mels.mean())

    def loss() -> torch.Tensor:
        batch = mels[torch.randint(len(mels), [2])]
        latents = vae.encode(batch).latent_dist.mode()
        decoded = vae.decode(latents + 0.05 * latents.std() * torch.randn_like(latents)).sample
        return F.mse_loss(decoded, batch[:, :, : decoded.shape[2]])

    optimise("audio VAE", vae.parameters(), _STEPS, loss, 1e-2)
    with torch.no_grad():
        tokens = vae.encode(mels).latent_dist.mode().transpose(1, 2).flatten(2).flatten(0, 1)
        vae.latents_mean.copy_(tokens.mean(0))
        vae.latents_std.copy_(tokens.std(0))
    return vae
