"""The text encoder, the VAE and the image encoder. Each takes and returns CPU tensors."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.media.pixels import to_bytes, to_signed
from fastvideo_core.models.geometry import TEXT_LENGTH
from fastvideo_core.models.latents import denormalize, normalize
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import load_image_processor, load_module, load_tokenizer
from fastvideo_core.models.settings import Precision


class TextEncoder:
    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self._tokenizer = load_tokenizer(model)
        self._module = load_module(model, "text_encoder", precision, device)

    @torch.inference_mode()
    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        """One [L, D] for each caption, with its end token and without padding."""
        tokens = self._tokenizer(
            list(captions), padding=True, truncation=True, max_length=TEXT_LENGTH, return_tensors="pt"
        )
        inputs = {name: tokens[name].to(self._module.device) for name in ("input_ids", "attention_mask")}
        hidden = self._module(**inputs).last_hidden_state.float().cpu()
        return [states[mask.bool()] for states, mask in zip(hidden, tokens.attention_mask, strict=True)]


class Vae:
    def __init__(self, model: Model, precision: Precision, device: torch.device, *, tiled: bool = False) -> None:
        self._geometry, self._tiled = model.geometry, tiled
        self.module = load_module(model, "vae", precision, device)

    @torch.inference_mode()
    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [B, T, 3, H, W], the posterior's raw mean and deviation, each [B, C, t, h, w]."""
        posterior = self.module.encode(self._input(frames)).latent_dist
        return posterior.mean.float().cpu(), posterior.std.float().cpu()

    @torch.inference_mode()
    def encode_condition(self, first_frames: Tensor, length: int) -> Tensor:
        """From uint8 [B, 3, H, W], the normalised latents of each frame followed by zeros up to `length` frames."""
        video = F.pad(self._input(first_frames[:, None]), (0, 0, 0, 0, 0, length - 1))
        return normalize(self.module.encode(video).latent_dist.mean.float().cpu(), self._geometry)

    @torch.inference_mode()
    def decode(self, latents: Tensor) -> Tensor:
        """From normalised [C, t, h, w], uint8 [T, 3, H, W]."""
        raw = denormalize(latents.float(), self._geometry)[None].to(self.module.device, self.module.dtype)
        self.module.use_tiling = self._tiled  # only here: it would change what encoding gives too
        try:
            return to_bytes(self.module.decode(raw).sample[0].transpose(0, 1)).cpu()
        finally:
            self.module.use_tiling = False

    def _input(self, frames: Tensor) -> Tensor:
        return to_signed(frames.to(self.module.device)).transpose(1, 2).to(self.module.dtype)


class ImageEncoder:
    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self._processor = load_image_processor(model)
        self._module = load_module(model, "image_encoder", precision, device)

    @torch.inference_mode()
    def encode(self, frames: Tensor) -> Tensor:
        """From uint8 [B, 3, H, W], CLIP's last but one hidden state, [B, tokens, D]."""
        inputs = self._processor(images=list(frames.numpy()), input_data_format="channels_first", return_tensors="pt")
        pixels = inputs.pixel_values.to(self._module.device, self._module.dtype)
        features: Tensor = self._module(pixel_values=pixels, output_hidden_states=True).hidden_states[-2]
        return features.float().cpu()
