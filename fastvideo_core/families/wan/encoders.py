"""The text encoder and the image encoder. Each takes and returns CPU tensors."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastvideo_core.models.geometry import TEXT_LENGTH
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import load_image_processor, load_module, load_tokenizer
from fastvideo_core.models.settings import Precision
from fastvideo_core.models.tf32 import without_tf32

# Captions share a call only if that pads them by little: this share of its length, and this many tokens.
_MOST_PADDING, _FREE_PADDING = 0.04, 3


class TextEncoder:
    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self._tokenizer = load_tokenizer(model)
        self._module = load_module(model, "text_encoder", precision, device)

    @torch.inference_mode()
    def encode(self, captions: Sequence[str]) -> list[Tensor]:
        """One [L, D] for each caption, with its end token and without padding."""
        ids = self._tokenizer(list(captions), truncation=True, max_length=TEXT_LENGTH).input_ids
        waiting, encoded = sorted(range(len(ids)), key=lambda at: -len(ids[at])), dict[int, Tensor]()
        while waiting:
            shortest = (1 - _MOST_PADDING) * len(ids[waiting[0]]) - _FREE_PADDING
            batch = list(takewhile(lambda at: len(ids[at]) >= shortest, waiting))  # noqa: B023 - used at once
            waiting = waiting[len(batch) :]
            padded = pad_sequence([torch.tensor(ids[at]) for at in batch], batch_first=True, padding_value=-1)
            padded = padded.to(self._module.device)
            hidden = self._module(input_ids=padded.clamp(min=0), attention_mask=(padded >= 0).long()).last_hidden_state
            encoded |= {
                at: states[: len(ids[at])].clone() for at, states in zip(batch, hidden.float().cpu(), strict=True)
            }
        return [encoded[at] for at in range(len(ids))]


class ImageEncoder:
    def __init__(self, model: Model, precision: Precision, device: torch.device) -> None:
        self._processor = load_image_processor(model)
        self._module = load_module(model, "image_encoder", precision, device)

    @torch.inference_mode()
    @without_tf32()
    def encode(self, frames: Tensor) -> Tensor:
        """From uint8 [B, 3, H, W], CLIP's last but one hidden state, [B, tokens, D]."""
        inputs = self._processor(images=list(frames.numpy()), input_data_format="channels_first", return_tensors="pt")
        pixels = inputs.pixel_values.to(self._module.device, self._module.dtype)
        features: Tensor = self._module(pixel_values=pixels, output_hidden_states=True).hidden_states[-2]
        return features.float().cpu()
