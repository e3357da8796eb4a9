"""The form in which Wan's transformer takes text and given frames."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.models.denoiser import Conditions, DenoiserInput
from fastvideo_core.models.latents import pad_text
from fastvideo_core.models.model import Model


def condition(model: Model, noisy: Tensor, timesteps: Tensor, conditions: Conditions, first: int) -> DenoiserInput:
    """Follow the state's channels by a mask of the given frames, and by their latents. TI2V keeps one in place."""
    geometry = model.geometry
    if conditions.first_frame is not None and not geometry.takes_first_frame:
        noisy = torch.cat([conditions.first_frame, noisy[:, 1:]], dim=1)
        timesteps = F.pad(timesteps.expand(noisy.shape[1] - 1), (1, 0))
    elif conditions.first_frame is not None:
        given = conditions.first_frame[:, first : first + noisy.shape[1]].float()
        mask = torch.zeros_like(given[: geometry.temporal])
        mask[:, 0] = float(first == 0)
        if geometry.takes_last_frame:  # each channel stands for one of a latent frame's frames
            mask[-1, -1] = 1
        noisy = torch.cat([noisy, mask, given])
    text = pad_text(conditions.text.float(), geometry.text_length)  # Wan attends to the zeros, so their number matters
    image = conditions.image_features if model.configs["transformer"].get("image_dim") else None
    return DenoiserInput(noisy, timesteps, text, None if image is None else image.float())
