"""Lightricks' own code for sound, beside `tests.support.lightricks`. Importing this needs the peers."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from ltx_core.components.diffusion_steps import EulerDiffusionStep
from ltx_core.components.guiders import MultiModalGuider
from ltx_core.conditioning import VideoConditionByLatentIndex
from ltx_core.model import audio_vae
from ltx_core.model.audio_vae import ops
from ltx_core.model.transformer import X0Model
from ltx_core.types import Audio, VideoPixelShape
from ltx_pipelines.utils import denoise_audio_video, euler_denoising_loop, multi_modal_guider_denoising_func
from ltx_pipelines.utils.types import PipelineComponents
from torch import nn
from transformers.audio_utils import mel_filter_bank, spectrogram

from tests.support.ltx2 import scale_for_audio_by_token

CPU = torch.device("cpu")

_MEL_BINS = 8
_VAE = {"ch": 4, "ch_mult": [1, 2, 2], "num_res_blocks": 1, "z_channels": 2, "mel_bins": _MEL_BINS}
_VAE |= {"attn_resolutions": [], "mid_block_add_attention": False}
_GENERATOR = {"upsample_initial_channel": 32, "stereo": True, "resblock_kernel_sizes": [3, 5]}
_GENERATOR |= {"resblock_dilation_sizes": [[1, 3, 5], [1, 2, 3]]}
_SNAKES = _GENERATOR | {"resblock": "AMP1", "activation": "snakebeta", "use_bias_at_final": False}
_VOCODERS = {
    "2": _GENERATOR | {"resblock": "1"},
    "2.3": {
        "vocoder": _SNAKES
        | {"upsample_rates": [5, 4, 8], "upsample_kernel_sizes": [11, 8, 16], "use_tanh_at_final": False},
        "bwe": _SNAKES
        | {"upsample_rates": [6, 5, 8], "upsample_kernel_sizes": [12, 11, 16], "n_fft": 512, "hop_length": 80}
        | {"num_mels": _MEL_BINS, "input_sampling_rate": 16_000, "output_sampling_rate": 48_000},
    },
}


class SoundNetworks:
    """Their audio VAE and vocoder, small and with seeded weights."""

    def __init__(self, version):
        self.config = {"audio_vae": {"model": {"params": {"ddconfig": _VAE}}}, "vocoder": _VOCODERS[version]}
        torch.manual_seed(0)
        self._encoder = audio_vae.AudioEncoderConfigurator.from_config(self.config).eval()
        self._decoder = audio_vae.AudioDecoderConfigurator.from_config(self.config).eval()
        self._decoder.per_channel_statistics = self._encoder.per_channel_statistics
        self._vocoder = audio_vae.VocoderConfigurator.from_config(self.config).eval()
        for generator in self._vocoder.modules():
            if isinstance(generator, audio_vae.Vocoder):  # it is always built for 64 mel bins
                generator.conv_pre = nn.Conv1d(2 * _MEL_BINS, generator.conv_pre.out_channels, 7, padding=3)
        for name, buffer in (*self._encoder.named_buffers(), *self._vocoder.named_buffers()):
            if name.endswith(("of-means", "basis")):
                buffer.uniform_(0.2, 0.5)

    def tensors(self):
        """Return the weights under the names of their checkpoints."""
        tensors = {f"vocoder.{name}": weight for name, weight in self._vocoder.state_dict().items()}
        for half, module in (("encoder.", self._encoder), ("decoder.", self._decoder)):
            for name, weight in module.state_dict().items():
                tensors[f"audio_vae.{'' if name.startswith('per_channel') else half}{name}"] = weight
        return tensors

    @torch.no_grad()
    def latents(self, samples):
        """Encode sound [2, N] at 16 kHz to [tokens, C]."""
        stand_in = SimpleNamespace(transforms=SimpleNamespace(MelSpectrogram=_mel_spectrogram))
        with mock.patch.object(ops, "torchaudio", stand_in):
            latents = audio_vae.encode_audio(Audio(samples[None], 16_000), self._encoder)
        return self._encoder.patchifier.patchify(latents)[0]

    @torch.no_grad()
    def sound(self, latents):
        by_bins = latents.unflatten(1, (_VAE["z_channels"], -1)).transpose(0, 1)[None]
        return audio_vae.decode_audio(by_bins, self._decoder, self._vocoder)


def _mel_spectrogram(sample_rate, n_fft, win_length, hop_length, f_min, f_max, n_mels, window_fn, **options):
    """Stand in for torchaudio's class, whose wheel needs CUDA, with transformers' function and their arguments."""
    filters = mel_filter_bank(
        n_fft // 2 + 1, n_mels, f_min, f_max, sample_rate, options.pop("norm"), options.pop("mel_scale")
    )
    window = window_fn(win_length).numpy()

    def transform(waveform):
        channels = [
            spectrogram(each, window, n_fft, hop_length, mel_filters=filters, **options) for each in waveform[0].numpy()
        ]
        return torch.from_numpy(np.stack(channels))[None]

    return transform


@torch.no_grad()
def sampled(theirs, texts, noise, audio_noise, steps, fps, *, lora=None, first_frame=None):
    """Run their one-stage pipeline at its defaults. Return the video's latents, and the audio's [tokens, C].

    `texts` has the video's and the audio's embedding of the prompt, and then those of the negative prompt.
    """
    (text, audio_text), (negative, audio_negative) = ([half[None] for half in pair] for pair in texts)
    video_guider = MultiModalGuider(theirs.defaults.video_guider_params, negative)
    audio_guider = MultiModalGuider(theirs.defaults.audio_guider_params, audio_negative)
    network = theirs.transformer(lora)
    scale_for_audio_by_token(network.adaln_single, network.av_ca_video_scale_shift_adaln_single)
    transformer = X0Model(network)
    denoise = multi_modal_guider_denoising_func(video_guider, audio_guider, text, audio_text, transformer)
    components = PipelineComponents(torch.float32, CPU)
    components.video_latent_channels = len(noise)
    noises = iter([components.video_patchifier.patchify(noise[None]), audio_noise[None]])

    def noiser(state, noise_scale):
        tokens = next(noises)
        assert tokens.shape[1] == state.latent.shape[1]
        clean = state.clean_latent[..., : tokens.shape[2]]  # their audio state always has 128 channels
        return replace(state, latent=torch.lerp(clean, tokens, state.denoise_mask), clean_latent=clean)

    results = []

    def loop(*given):
        video, audio = euler_denoising_loop(*given, denoise)
        results.append(audio.latent[0])
        wide = audio.latent.new_zeros(*audio.latent.shape[:2], 128)
        return video, replace(audio, latent=wide, clean_latent=wide)

    _, frames, height, width = noise.shape
    video, _ = denoise_audio_video(
        output_shape=VideoPixelShape(1, 8 * frames - 7, 32 * height, 32 * width, fps),
        conditionings=[] if first_frame is None else [VideoConditionByLatentIndex(first_frame[None], 1.0, 0)],
        noiser=noiser,
        sigmas=theirs.levels(steps),
        stepper=EulerDiffusionStep(),
        denoising_loop_fn=loop,
        components=components,
        dtype=torch.float32,
        device=CPU,
    )
    return video.latent[0], results[0]
