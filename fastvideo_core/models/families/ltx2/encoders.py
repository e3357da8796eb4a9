"""LTX-2's text encoder, which is Gemma followed by connector layers, and its VAE."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from diffusers.models.autoencoders.autoencoder_kl_ltx2 import PerChannelRMSNorm
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from fastvideo_core.media.pixels import to_bytes, to_signed
from fastvideo_core.models.channels_last import set_layout
from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.devices import without_tf32
from fastvideo_core.models.families.ltx2.configs import TEXT_LENGTH, is_2_5
from fastvideo_core.models.loading import load_module
from fastvideo_core.models.lora.weights import apply_loras, read_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.text_encoder import load_text_encoder


class GemmaEncoder:
    """An `AudioTextEncoder` that returns the connectors' output, in which learned registers pad the caption."""

    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self._model = model
        self._precision = precision
        self._device = device
        self._last: dict[str, tuple[Tensor, Tensor]] = {}  # of one caption, whose audio embedding may be asked for next

    @cached_property
    def _tokenizer(self) -> Any:
        folder = self._model.fetch(["tokenizer"]) / "tokenizer"
        return transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)

    @cached_property
    def _modules(self) -> list[Any]:
        loras = read_loras(self._model)["connectors"]
        gemma = load_text_encoder(self._model, self._precision, self._device)
        connectors = load_module(self._model, "connectors", self._precision, self._device)
        apply_loras(connectors, loras)
        return [gemma, connectors]

    def is_truncated(self, caption: str) -> bool:
        return len(self._tokens(caption)) > TEXT_LENGTH

    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        pairs = map(self._encode_caption, captions)
        return [torch.cat([video, audio], dim=1) if self._model.uses_audio else video for video, audio in pairs]

    def encode_for_audio(self, captions: Sequence[str]) -> list[Tensor]:
        return [audio for _, audio in map(self._encode_caption, captions)]

    def _tokens(self, caption: str) -> list[int]:
        """Tokenise without truncating, since threads share that setting. Gemma adds no end token, so callers slice."""
        tokens: list[int] = self._tokenizer(caption.strip(), verbose=False).input_ids
        start = [self._tokenizer.bos_token_id]
        lacks_start = is_2_5(self._model) and tokens[:1] != start  # Lightricks adds it for Gemma 4's tokenizer
        return start + tokens if lacks_start else tokens

    def _encode_caption(self, caption: str) -> tuple[Tensor, Tensor]:
        last = self._last
        if caption not in last:
            self._last = last = {caption: self._run_gemma(caption)}
        return last[caption]

    @torch.inference_mode()
    def _run_gemma(self, caption: str) -> tuple[Tensor, Tensor]:
        """Encode one caption. The pipeline pads on the left and masks that, but only the connectors need padding."""
        gemma, connectors = self._modules
        positions = torch.arange(TEXT_LENGTH, device=self._device)[None]
        tokens = positions.new_tensor([self._tokens(caption)[:TEXT_LENGTH]])
        padding = TEXT_LENGTH - tokens.shape[1]
        states = gemma.model(tokens, position_ids=positions[:, padding:], output_hidden_states=True, use_cache=False)
        hidden = F.pad(torch.stack(states.hidden_states, dim=-1).flatten(2), (0, 0, padding, 0))
        video, audio, _ = connectors(hidden, (positions >= padding).long())
        return video[0].float().cpu(), audio[0].float().cpu()


class Ltx2Vae:
    """A `CheckableVae` whose latents are always normalised, as in FastVideo's rows for this model."""

    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self.module = load_module(model, "vae", precision, device)
        self._precision = precision
        self._mean = self.module.latents_mean.float().view(-1, 1, 1, 1)
        self._deviation = self.module.latents_std.float().view(-1, 1, 1, 1) / self.module.config.scaling_factor
        if precision == "fp16":
            set_layout(self.module, channels_last=True)
            for layer in self.module.modules():
                if isinstance(layer, PerChannelRMSNorm):
                    layer.forward = partial(_fused_norm, eps=layer.eps)

    @torch.inference_mode()
    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        pixels = to_signed(frames.to(self.module.device)).to(self.module.dtype).transpose(1, 2)
        with without_tf32(except_convolutions=self._precision == "tf32"):
            moments = self.module.encode(pixels).latent_dist.parameters
        posterior = DiagonalGaussianDistribution(moments.float())  # a small std would underflow in fp16
        return ((posterior.mean - self._mean) / self._deviation).cpu(), (posterior.std / self._deviation).cpu()

    def encode_condition(self, first_frames: Tensor, length: int, last_frames: Tensor | None = None) -> Tensor:
        raise NotImplementedError  # LTX-2 has no condition with the role "channels"

    def decode(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        return to_bytes(self.decode_to_floats(latents, tiled=tiled)).cpu()

    @torch.inference_mode()
    def decode_to_floats(self, latents: Tensor, *, tiled: bool = False) -> Tensor:
        raw = (latents.to(self.module.device) * self._deviation + self._mean)[None].to(self.module.dtype)
        timestep = raw.new_zeros(1) if self.module.config.timestep_conditioning else None
        self.module.use_tiling = tiled  # only while decoding, since tiling would change the encoder's output too
        try:
            with without_tf32(except_convolutions=self._precision == "tf32"):
                video: Tensor = self.module.decode(raw, timestep).sample[0]
        finally:
            self.module.use_tiling = False
        return video.transpose(0, 1)


def _fused_norm(video: Tensor, eps: float) -> Tensor:
    """Normalise the channels, summing in float32. In fp16, diffusers' norm returns zeros once a value reaches 256."""
    return F.rms_norm(video.movedim(1, -1), video.shape[1:2], eps=eps).movedim(-1, 1)
