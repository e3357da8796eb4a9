"""Guidance as in Lightricks' pipelines: away from the negative prompt and from a perturbed pass, and then rescaled."""

from collections.abc import Callable, Sequence

from torch import Tensor

from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.models.families.ltx2.configs import is_2_3
from fastvideo_core.models.families.ltx2.denoiser import PerturbedInput
from fastvideo_core.models.model import Model

_RESCALED_SHARE = 0.7


def guided_velocity(
    model: Model,
    predict: Callable[[Sequence[DenoiserInput]], list[Tensor]],
    videos: Sequence[DenoiserInput],
    scale: float,
) -> Tensor:
    """Without a negative prompt's branch there is no guidance of any kind, as distilled models need it."""
    if len(videos) == 1:
        return predict(videos)[0]
    video = videos[0]
    perturbed_video = PerturbedInput(**vars(video), perturbed_block=28 if is_2_3(model) else 29)
    prompted, negative, perturbed = predict([*videos, perturbed_video])
    guided = prompted + (scale - 1) * (prompted - negative) + (prompted - perturbed)

    # Guidance raises the contrast of the predicted clean video, most of which is taken back.
    sigma = video.timesteps / 1000
    prompted_clean = video.latents - sigma * prompted
    guided_clean = video.latents - sigma * guided
    factor = 1 + _RESCALED_SHARE * (prompted_clean.std() / guided_clean.std() - 1)
    velocity: Tensor = (video.latents - factor * guided_clean) / sigma
    return velocity
