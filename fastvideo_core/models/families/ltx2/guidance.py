"""The guidance of Lightricks' pipelines, for a video and for its audio."""

from collections.abc import Sequence

from torch import Tensor

from fastvideo_core.models.audio import join_audio, split_audio
from fastvideo_core.models.denoiser import DenoiserInput, Predict
from fastvideo_core.models.families.ltx2.denoiser import IsolatedInput, PerturbedInput
from fastvideo_core.models.families.ltx2.tokens import clean_prediction

_AUDIO_SCALE = 7.0  # against the negative prompt. The video's is --guidance-scale
_MODALITY_SCALE = 3.0  # against the pass in which the video and the audio do not attend to each other
_RESCALE_STRENGTH = 0.7  # how much of the contrast that guidance adds is taken back


def guided_velocity(predict: Predict, videos: Sequence[DenoiserInput], scale: float, perturbed_block: int) -> Tensor:
    """Steer away from the negative prompt, from a perturbed pass and, with audio, from an isolated pass."""
    video = videos[0]
    inputs = [*videos, PerturbedInput(**vars(video), perturbed_block=perturbed_block)]
    if video.audio is not None:
        inputs.append(IsolatedInput(**vars(video)))
    passes = [split_audio(velocity, video.latents.shape) for velocity in predict(inputs)]
    sigma = video.timesteps[-1] / 1000

    velocities = [velocity for velocity, _ in passes]
    guided = _steered(velocities, scale)
    contrast = clean_prediction(video, velocities[0]).std() / clean_prediction(video, guided).std()
    video_velocity = _rescaled(video.latents, guided, sigma, contrast)
    if video.audio is None:
        return video_velocity

    audio = video.audio.flatten()
    velocities = [velocity for _, velocity in passes if velocity is not None]
    guided = _steered(velocities, _AUDIO_SCALE)
    contrast = (audio - sigma * velocities[0]).std() / (audio - sigma * guided).std()
    return join_audio(video_velocity, _rescaled(audio, guided, sigma, contrast))


def _steered(velocities: Sequence[Tensor], scale: float) -> Tensor:
    prompted, negative, perturbed, *isolated = velocities
    guided = prompted + (scale - 1) * (prompted - negative) + (prompted - perturbed)
    return guided + (_MODALITY_SCALE - 1) * (prompted - isolated[0]) if isolated else guided


def _rescaled(noisy: Tensor, guided: Tensor, sigma: Tensor, contrast: Tensor) -> Tensor:
    """Undo most of the contrast that guidance adds to the clean prediction. `contrast` would undo all of it."""
    factor = 1 + _RESCALE_STRENGTH * (contrast - 1)
    velocity: Tensor = (noisy - factor * (noisy - sigma * guided)) / sigma
    return velocity
