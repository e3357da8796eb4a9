"""Brings the rows that FastVideo's various versions wrote into the form that ours have."""

import pyarrow as pa
import torch
from torch import Tensor

from fastvideo_core.dataset.codec import tensor_at
from fastvideo_core.dataset.schemas import Row

_MASK_CHANNELS = 4


def modernised(row: Row, table: pa.Table, index: int) -> Row:
    if (text := row.get("text_embedding")) is not None and "text_token_tags" not in row:
        row["text_embedding"] = _unpadded(text, tensor_at(table, index, "text_attention_mask"))
    latent = row.get("vae_latent")
    for name in ("first_frame_latent", "image_condition_latents"):
        condition = row.get(name)
        if condition is not None and latent is not None and len(condition) == len(latent) + _MASK_CHANNELS:
            row[name] = condition[_MASK_CHANNELS:]
    if (image := row.get("pil_image")) is not None:
        row["pil_image"] = _signed_image(image)
    if latent is not None and (row["width"] - row["height"]) * (latent.shape[-1] - latent.shape[-2]) < 0:
        row["width"], row["height"] = row["height"], row["width"]
    if (timesteps := row.get("trajectory_timesteps")) is not None and timesteps[-1] != 0:
        # Each state was taken after its step, and labelled with the timestep from before it.
        row["trajectory_timesteps"] = torch.cat([timesteps[1:].float(), torch.zeros(1)])
    return row


def _unpadded(text: Tensor, mask: Tensor | None) -> Tensor:
    text = text.flatten(0, -2)
    used = (text if mask is None else mask.reshape(-1, 1)).any(dim=1).nonzero()
    return text[: int(used[-1]) + 1] if len(used) else text


def _signed_image(image: Tensor) -> Tensor:
    """[1, 3, H, W] in [-1, 1], from levels of 0 to 255 in either channel order."""
    image = image.reshape(-1, *image.shape[-3:])
    if image.shape[1] != 3:
        image = image.permute(0, 3, 1, 2)
    return image / 127.5 - 1 if image.dtype == torch.uint8 or image.max() > 1.5 else image
