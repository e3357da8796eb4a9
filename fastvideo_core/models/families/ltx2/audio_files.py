"""Tells LTX-2's audio VAE and vocoder from the tensors of a checkpoint, or of ComfyUI's file of the two."""

from fastvideo_core.models.single_files.formats import Config, Format, Tensors, renamer

_USUAL_NAME = r"^ltx[\W_]?2.*audio[\W_]vae"
_MEL_FRAMES_PER_TOKEN = 4  # and as many mel bins make one latent bin
_VAE_NAMES = renamer({r"^audio_vae\.": "", r"^per_channel_statistics\.(mean|std)-of-means": r"latents_\1"})
_VOCODER_NAMES = renamer(
    {
        r"^vocoder\.": "",
        r"\bconv_pre\b": "conv_in",
        r"\bconv_post\b": "conv_out",
        r"\bact_post\b": "act_out",
        r"\bups\b": "upsamplers",
        r"\bresblocks\b": "resnets",
        r"downsample\.lowpass": "downsample",
    }
)
# diffusers' names for the fields of Lightricks' vocoder config.
_VOCODER_FIELDS = {
    "upsample_kernel_sizes": "upsample_kernel_sizes",
    "resblock_kernel_sizes": "resnet_kernel_sizes",
    "resblock_dilation_sizes": "resnet_dilations",
    "upsample_rates": "upsample_factors",
}
_EXTENSION_FIELDS = {
    "n_fft": ("filter_length", "window_length"),
    "hop_length": ("hop_length",),
    "num_mels": ("num_mel_channels",),
    "input_sampling_rate": ("input_sampling_rate",),
    "output_sampling_rate": ("output_sampling_rate",),
}


def _vae_tensors(stored: Tensors) -> Tensors | None:
    tensors = stored.renamed(lambda name: _VAE_NAMES(name) if name.startswith("audio_vae.") else None)
    if "encoder.conv_in.conv.weight" not in tensors:
        return None
    return tensors.renamed(lambda name: None if name.startswith("per_channel_statistics.") else name)


def _vae_config(tensors: Tensors) -> Config:
    def width(convolution: str) -> int:
        return tensors[f"{convolution}.conv.weight"].shape[0]

    base = width("encoder.conv_in")
    channels = width("encoder.conv_out") // 2  # the means, and then the variances
    levels = range(tensors.count("encoder.down"))
    return {
        "_class_name": "AutoencoderKLLTX2Audio",
        "base_channels": base,
        "ch_mult": [width(f"encoder.down.{level}.block.0.conv1") // base for level in levels],
        "num_res_blocks": tensors.count("encoder.down.0.block"),
        "latent_channels": channels,
        "mel_bins": tensors["latents_mean"].shape[0] // channels * _MEL_FRAMES_PER_TOKEN,
        "sample_rate": 16_000,
        "mel_hop_length": 160,
    }


def _vocoder_tensors(stored: Tensors) -> Tensors | None:
    return stored.renamed(lambda name: _VOCODER_NAMES(name) if name.startswith("vocoder.") else None) or None


def _vocoder_config(tensors: Tensors) -> Config:
    """What the file's metadata does not state is left to diffusers' defaults, which are the published values."""

    def generator(prefix: str, stated: Config) -> Config:
        hidden, inputs, _ = tensors[f"{prefix}conv_in.weight"].shape
        fields = {ours: stated[theirs] for theirs, ours in _VOCODER_FIELDS.items() if theirs in stated}
        return fields | {
            "in_channels": inputs,
            "hidden_channels": hidden,
            "final_bias": f"{prefix}conv_out.bias" in tensors,
        }

    stated = tensors.stated_config("vocoder")
    if "bwe_generator.conv_in.weight" not in tensors:
        rate = stated.get("output_sampling_rate", 24_000)
        return {"_class_name": "LTX2Vocoder", "output_sampling_rate": rate} | generator("", stated)

    # LTX-2.3 has a second generator, which extends the bandwidth.
    first = stated.get("vocoder", {})
    extension = stated.get("bwe", {})
    config = {"_class_name": "LTX2VocoderWithBWE"} | generator("vocoder.", first)
    config |= {f"bwe_{name}": value for name, value in generator("bwe_generator.", extension).items()}
    for theirs in _EXTENSION_FIELDS.keys() & extension.keys():
        config |= dict.fromkeys(_EXTENSION_FIELDS[theirs], extension[theirs])
    config["final_act_fn"] = "tanh" if first and first.get("use_tanh_at_final", True) else "clamp"
    return dict(sorted(config.items()))


FORMATS = {
    "audio_vae": Format(
        "LTX-2 audio VAE",
        ("diffusers", "AutoencoderKLLTX2Audio"),
        _vae_tensors,
        _vae_config,
        _USUAL_NAME,
        variant="2.5",
    ),
    "vocoder": Format(
        "LTX-2 vocoder", ("ltx2", "LTX2Vocoder"), _vocoder_tensors, _vocoder_config, _USUAL_NAME, variant="2.5"
    ),
}
