"""Make a small LTX-2 that generates moving discs: `python -m tools.proving.ltx2 OUTPUT_DIR`.

It takes about three minutes on one core. The model learns from text alone, so whatever it later knows about first
frames, keyframes, references or sound, it has learned from fvflow's training.
"""

import logging
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import LTX2Pipeline, LTX2VideoTransformer3DModel
from torch import Tensor

from tests.support.ltx2 import write_ltx2
from tools.proving.beeps import trained_audio_vae
from tools.proving.discs import CAPTION, FPS, Disc
from tools.proving.linear_vae import CHANNELS, linear_vae
from tools.tiny_wan.pretrain import optimise, to_pixels

log = logging.getLogger(__name__)

_CLIPS = 512
_VAE_CLIPS = 64
_FLASHING_SHARE = 0.25
_BATCH = 8
_TEXT_TOKENS = 8  # drawn from the caption's 1,024 at each step, which would otherwise take most of the time
_TRANSFORMER = {
    "in_channels": CHANNELS,
    "out_channels": CHANNELS,
    "num_layers": 4,
    "num_attention_heads": 4,
    "attention_head_dim": 24,
    "cross_attention_dim": 96,
    "audio_num_attention_heads": 4,
    "audio_attention_head_dim": 8,
    "audio_cross_attention_dim": 32,
    # The rotary frequencies suit clips of 128 pixels and 2 seconds.
    "rope_theta": 30.0,
    "base_height": 256,
    "base_width": 256,
    "pos_embed_max_pos": 4,
    "audio_pos_embed_max_pos": 4,
}


def pretrain(output_dir: Path, *, steps: int = 1500, seed: int = 0) -> None:
    """Write the model to OUTPUT_DIR, as a diffusers folder."""
    pipeline: Any = LTX2Pipeline.from_pretrained(write_ltx2(output_dir))
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    with torch.no_grad():
        vae = linear_vae(torch.cat([_random_clip(rng) for _ in range(_VAE_CLIPS)]))
        unseen = _random_clip(rng)
        error = F.mse_loss(vae.decode(vae.encode(unseen).latent_dist.mean).sample, unseen)
        log.info("The VAE reconstructs an unseen clip at %.1f dB.", 10 * (4 / error).log10())
        latents = torch.cat([vae.encode(_random_clip(rng)).latent_dist.mean for _ in range(_CLIPS)])
        latents = pipeline._normalize_latents(latents, vae.latents_mean, vae.latents_std)
        text = pipeline.connectors(*pipeline.encode_prompt(CAPTION, do_classifier_free_guidance=False)[:2])[0]

    config = {name: value for name, value in pipeline.transformer.config.items() if not name.startswith("_")}
    transformer: Any = LTX2VideoTransformer3DModel(**config | _TRANSFORMER)
    for block in transformer.transformer_blocks:  # untrained audio must not disturb the video
        for parameter in block.audio_to_video_attn.to_out.parameters():
            parameter.detach().zero_()
    optimise("transformer", transformer.parameters(), steps, lambda: _loss(transformer, latents, text), 3e-3)
    vae.save_pretrained(output_dir / "vae")
    transformer.save_pretrained(output_dir / "transformer")
    trained_audio_vae(rng).save_pretrained(output_dir / "audio_vae")


def _random_clip(rng: np.random.Generator) -> Tensor:
    return to_pixels(Disc.random(rng, flashes=rng.random() < _FLASHING_SHARE).render()[None])


def _loss(transformer: Any, latents: Tensor, text: Tensor) -> Tensor:
    """Return the flow-matching loss of a random batch of the latents [N, C, t, h, w]."""
    clean = latents[torch.randint(len(latents), [_BATCH])].flatten(2).transpose(1, 2)
    noise = torch.randn_like(clean)
    level = torch.rand(_BATCH)
    sigma = 3 * level / (1 + 2 * level)
    some_text = text[0, torch.randint(text.shape[1], [_BATCH, _TEXT_TOKENS])]
    velocity = transformer(
        torch.lerp(clean, noise, sigma.view(-1, 1, 1)),
        clean.new_zeros(_BATCH, 1, transformer.config.audio_in_channels),
        some_text,
        some_text,
        1000 * sigma,
        **dict(zip(("num_frames", "height", "width"), latents.shape[2:], strict=True)),
        fps=FPS,
        audio_num_frames=1,
        isolate_modalities=True,
    ).sample
    return F.mse_loss(velocity, noise - clean)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    cyclopts.run(pretrain)
