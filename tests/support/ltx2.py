"""A small LTX-2 with seeded weights, made of diffusers' own classes in the layout of the published repository."""

import json

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2Vocoder
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import Gemma3Config, Gemma3ForConditionalGeneration, PreTrainedTokenizerFast

from fastvideo_core.models.tiny.demo import COLOURS, DIRECTIONS, TEXTURES

_TRANSFORMER = {"in_channels": 8, "out_channels": 8, "num_attention_heads": 2, "attention_head_dim": 12}
_TRANSFORMER |= {"cross_attention_dim": 24, "caption_channels": 16, "rope_type": "split"}
_AUDIO = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 4}
_CONNECTOR = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": 4}
_ONLY_2_3 = {
    "transformer": dict.fromkeys(["gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"], True)
    | {"perturbed_attn": True, "use_prompt_embeddings": False},
    "connectors": {"per_modality_projections": True, "video_hidden_dim": 24, "audio_hidden_dim": 8, "proj_bias": True}
    | {"video_connector_attention_head_dim": 12, "audio_connector_attention_head_dim": 4, "video_gated_attn": True},
    "vae": {
        "block_out_channels": (16, 32, 64, 64),
        "decoder_block_out_channels": (16, 32, 32, 64),
        "decoder_layers_per_block": (1,) * 5,
        "decoder_spatio_temporal_scaling": True,
        "decoder_inject_noise": False,
        "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
        "upsample_residual": False,
        "upsample_factor": (2, 2, 1, 2),
        "decoder_causal": False,
        "decoder_spatial_padding_mode": "zeros",
    },
}
_ONLY_2_5 = {"ff_bias": False, "use_prompt_adaln_single": False, "use_keyframes_abs_pos_embedding": True}


def write_ltx2(folder, version="2", layers=2):
    overrides = {"transformer": {}, "connectors": {}, "vae": {}} if version == "2" else _ONLY_2_3
    if version == "2.5":
        overrides = overrides | {"transformer": overrides["transformer"] | _ONLY_2_5}
    audio = {f"audio_{name}": value for name, value in _AUDIO.items()} | {"audio_cross_attention_dim": 8}
    connectors = {
        f"{kind}_connector_{name}": value for kind in ("video", "audio") for name, value in _CONNECTOR.items()
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tokenizer = _tokenizer()
        diffusers.LTX2Pipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
                use_dynamic_shifting=True, base_image_seq_len=1024, base_shift=0.95, max_shift=2.05, shift_terminal=0.1
            ),
            vae=_vae(overrides["vae"]),
            audio_vae=diffusers.AutoencoderKLLTX2Audio(
                base_channels=4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8
            ),
            text_encoder=(_gemma_4 if version == "2.5" else _gemma)(len(tokenizer)),
            tokenizer=tokenizer,
            connectors=diffusers.LTX2TextConnectors(
                caption_channels=16, text_proj_in_factor=3, rope_type="split", **connectors | overrides["connectors"]
            ),
            transformer=diffusers.LTX2VideoTransformer3DModel(
                num_layers=layers, **_TRANSFORMER, **audio, **overrides["transformer"]
            ),
            vocoder=LTX2Vocoder(in_channels=16, hidden_channels=32),
        ).save_pretrained(folder)
        audio_vae().save_pretrained(folder / "audio_vae")  # last, so that the released fixtures keep their encoders
    index = json.loads((folder / "model_index.json").read_text())
    published = {"connectors": ["ltx2", "LTX2TextConnectors"], "vocoder": ["ltx2", "LTX2Vocoder"]}
    (folder / "model_index.json").write_text(json.dumps(index | published))
    return folder


def audio_vae(mel_bins=8):
    """Like the published one, it has a token for 4 frames, and as many base channels as a token has channels."""
    vae = diffusers.AutoencoderKLLTX2Audio(
        base_channels=mel_bins // 2, ch_mult=(1, 2, 2), num_res_blocks=1, latent_channels=2, mel_bins=mel_bins
    )
    vae.latents_mean.normal_(0, 0.2)
    vae.latents_std.uniform_(0.2, 0.5)
    return vae


def _vae(changes):
    config = {
        "latent_channels": 8,
        "block_out_channels": (16, 32, 64, 128),
        "decoder_block_out_channels": (16, 32, 64),
        "layers_per_block": (1,) * 5,
        "decoder_layers_per_block": (1,) * 4,
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    }
    vae = diffusers.AutoencoderKLLTX2Video(**config | changes)
    vae.latents_mean.normal_(0, 0.2)
    vae.latents_std.uniform_(0.2, 0.5)
    return vae


def _tokenizer():
    words = ["<pad>", "<bos>", "<unk>", "a", "and", "disc", "moves", "over", *COLOURS, *DIRECTIONS, *TEXTURES]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<bos>", unk_token="<unk>")


def _gemma(words):
    text = {"vocab_size": words, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3, "sliding_window": 1024}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    return Gemma3ForConditionalGeneration(config)


def scale_for_audio_by_token(time_embedder, scale_embedder):
    """Give the embedder of the video's scales and shifts for the audio the timesteps that the main embedder gets.

    So do ltx-core 1.2.0 and ComfyUI. ltx-core 1.0.0 and diffusers give it sigma, also for clean tokens.
    """
    timesteps = []
    time_embedder.register_forward_pre_hook(lambda _, given: timesteps.append(given))
    scale_embedder.register_forward_pre_hook(lambda *_: timesteps[-1])


def _gemma_4(words):
    text = {"vocab_size": words, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3, "global_head_dim": 16}
    text |= {"attention_k_eq_v": True, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"use_bidirectional_attention": "vision", "num_global_key_value_heads": 1}  # as published
    return transformers.Gemma4UnifiedForConditionalGeneration(transformers.Gemma4UnifiedConfig(text_config=text))
