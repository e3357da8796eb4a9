"""Wan's modules at toy width, with fresh weights."""

import string
from typing import Any

from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from transformers import CLIPVisionConfig, CLIPVisionModel, T5Tokenizer, UMT5Config, UMT5EncoderModel

from fastvideo_core.models.tiny.demo import COLOURS, DIRECTIONS, PRETRAINING_TEXTURES

TEXT_DIM = 32
IMAGE_DIM = 32
IMAGE_SIZE = 56


def tokenizer() -> T5Tokenizer:
    """Make a tokenizer with a token for each word of the pretraining captions, which spells out other Latin text."""
    words = ["a", "and", "disc", "moves", "over", *COLOURS, *DIRECTIONS, *PRETRAINING_TEXTURES]
    letters = string.ascii_letters + string.digits + string.punctuation + "".join(map(chr, range(0xC0, 0x100)))
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -4.0)]
    vocabulary += [(f"▁{word}", -2.0) for word in words] + [(letter, -5.0) for letter in letters]
    return T5Tokenizer(vocab=vocabulary, extra_ids=0)


def text_encoder(vocabulary_size: int) -> UMT5EncoderModel:
    sizes: dict[str, Any] = {"d_model": TEXT_DIM, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return UMT5EncoderModel(UMT5Config(vocab_size=vocabulary_size, dropout_rate=0.0, **sizes))


def image_encoder() -> CLIPVisionModel:
    sizes: dict[str, Any] = {"hidden_size": IMAGE_DIM, "intermediate_size": 64, "num_attention_heads": 4}
    return CLIPVisionModel(CLIPVisionConfig(image_size=IMAGE_SIZE, patch_size=14, num_hidden_layers=3, **sizes))


def vae() -> AutoencoderKLWan:
    return AutoencoderKLWan(base_dim=24, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=0)


def transformer(*, image_conditioned: bool) -> WanTransformer3DModel:
    return WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=24,
        in_channels=36 if image_conditioned else 16,
        text_dim=TEXT_DIM,
        freq_dim=64,
        ffn_dim=256,
        num_layers=3,
        image_dim=IMAGE_DIM if image_conditioned else None,
        added_kv_proj_dim=96 if image_conditioned else None,
    )


def scheduler() -> UniPCMultistepScheduler:
    return UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
