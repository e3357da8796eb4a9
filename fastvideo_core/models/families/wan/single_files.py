"""Tells Wan's transformers, VAEs and encoders from the tensors of single files. It needs no torch."""

import json
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.models.families.wan import names, single_vae
from fastvideo_core.models.families.wan.configs import HEADS_OF_14B
from fastvideo_core.models.headers import read_header
from fastvideo_core.models.single_files.components import announce
from fastvideo_core.models.single_files.formats import Config, Format, SingleFileFormats, Tensors, renamer

_HEAD_WIDTH = 128  # in every published model. No tensor shows it, and ComfyUI assumes it too
_CLIP_HEAD_WIDTH = 80  # of ViT-H
_HEADS_OF_1_3B_AND_5B = (12, 24)
_TEXT_WIDTH = 4096
_TI2V_CHANNELS = 48
_ADVICE = "VACE, Animate, S2V and the Fun control models are not supported. Use a T2V, I2V, TI2V or FLF2V model."

_UMT5_NAMES = renamer(
    {
        # llama.cpp's names, in GGUF files
        r"^token_embd": "shared",
        r"^enc\.output_norm": "encoder.final_layer_norm",
        r"^enc\.blk": "encoder.block",
        r"\.attn_rel_b\.": ".layer.0.SelfAttention.relative_attention_bias.",
        r"\.(attn_norm|norm1)\.": ".layer.0.layer_norm.",
        r"\.(ffn_norm|norm2)\.": ".layer.1.layer_norm.",
        r"\.attn[_.]([qkvo])\.": r".layer.0.SelfAttention.\1.",
        r"\.(ffn_gate|ffn\.gate\.0)\.": ".layer.1.DenseReluDense.wi_0.",
        r"\.(ffn_up|ffn\.fc1)\.": ".layer.1.DenseReluDense.wi_1.",
        r"\.(ffn_down|ffn\.fc2)\.": ".layer.1.DenseReluDense.wo.",
        # Wan's own names, as far as the rules above do not cover them
        r"^token_embedding": "shared",
        r"^norm\.": "encoder.final_layer_norm.",
        r"^blocks": "encoder.block",
        r"\.pos_embedding\.embedding\.": ".layer.0.SelfAttention.relative_attention_bias.",
    }
)


def _transformer_tensors(stored: Tensors) -> Tensors | None:
    has_original_names = "head.modulation" in stored
    if not has_original_names and "condition_embedder.time_proj.weight" not in stored:
        return None
    # A checkpoint may hold the other components too.
    stored = stored.renamed(lambda name: None if re.match(r"vae\.|text_encoders\.|clip_vision\.", name) else name)
    stored = stored.renamed(lambda name: None if re.search(r"\.norm_(added_q|q_img)\.", name) else name)
    weights = _weight_names(
        layers=stored.count("blocks"),
        has_image_layers=any(part in name for name in stored for part in names.IMAGE_LAYERS),
        has_image_positions=any(name.endswith(("emb_pos", "pos_embed")) for name in stored),
    )
    by_stored_name = {names.original_name(name) if has_original_names else name: name for name in weights}
    stored.check_names(by_stored_name, _ADVICE)
    tensors = stored.renamed(by_stored_name.get)
    for name, tensor in tensors.items():
        if name.endswith(("scale_shift_table", "pos_embed")):  # GGUF's tools drop a first dimension of 1
            tensors[name] = tensor._replace(shape=(1, *tensor.shape[-2:]))
    return tensors


def _weight_names(layers: int, *, has_image_layers: bool, has_image_positions: bool) -> list[str]:
    """List a transformer's weights under diffusers' names."""
    embedder = "condition_embedder"
    in_block = [name for kind in names.LORA_LAYERS.values() for name in kind] + ["norm2"]
    in_block = [f"{layer}.{part}" for layer in in_block for part in ("weight", "bias")]
    in_block += [f"attn{number}.norm_{kind}.weight" for number in "12" for kind in "qk"]
    in_block += ["attn2.norm_added_k.weight", "scale_shift_table"]
    outside = ["patch_embedding", "proj_out", f"{embedder}.time_proj"]
    outside += [f"{embedder}.{kind}_embedder.linear_{number}" for kind in ("time", "text") for number in "12"]
    outside += [f"{embedder}.image_embedder.{layer}" for layer in ("norm1", "ff.net.0.proj", "ff.net.2", "norm2")]
    weights = [f"{layer}.{part}" for layer in outside for part in ("weight", "bias")] + ["scale_shift_table"]
    weights += [f"blocks.{number}.{name}" for number in range(layers) for name in in_block]
    if has_image_positions:
        weights.append(f"{embedder}.image_embedder.pos_embed")
    return [name for name in weights if has_image_layers or not any(part in name for part in names.IMAGE_LAYERS)]


def _transformer_config(tensors: Tensors) -> Config:
    width, in_channels, patch_frames, patch_height, patch_width = tensors["patch_embedding.weight"].shape
    patch = [patch_frames, patch_height, patch_width]
    out_channels = tensors["proj_out.bias"].shape[0] // math.prod(patch)
    if width % _HEAD_WIDTH:
        raise tensors.refusal(f"its width of {width} is no multiple of {_HEAD_WIDTH}", "Give its diffusers folder.")
    if in_channels not in (out_channels, 2 * out_channels + 4):  # I2V adds a mask of 4 channels, and the first frame
        raise tensors.refusal(f"it takes {in_channels} channels, which is neither T2V nor I2V", _ADVICE)
    image_norm = tensors.get("condition_embedder.image_embedder.norm1.weight")
    image_positions = tensors.get("condition_embedder.image_embedder.pos_embed")
    return {
        "_class_name": "WanTransformer3DModel",
        "patch_size": patch,
        "num_attention_heads": width // _HEAD_WIDTH,
        "attention_head_dim": _HEAD_WIDTH,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "text_dim": tensors["condition_embedder.text_embedder.linear_1.weight"].shape[1],
        "freq_dim": tensors["condition_embedder.time_embedder.linear_1.weight"].shape[1],
        "ffn_dim": tensors["blocks.0.ffn.net.0.proj.bias"].shape[0],
        "num_layers": tensors.count("blocks"),
        "image_dim": image_norm.shape[0] if image_norm else None,
        "added_kv_proj_dim": width if image_norm else None,
        "pos_embed_seq_len": image_positions.shape[1] if image_positions else None,
    }


def _umt5_tensors(stored: Tensors) -> Tensors | None:
    tensors = stored.renamed(lambda name: None if name == "spiece_model" else _UMT5_NAMES(name))
    if "encoder.embed_tokens.weight" in tensors:  # the same weight under a second name
        tensors["shared.weight"] = tensors.pop("encoder.embed_tokens.weight")
    # T5 has the same names, but position biases only in its first block.
    return tensors if "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight" in tensors else None


def _umt5_config(tensors: Tensors) -> Config:
    vocabulary, width = tensors["shared.weight"].shape
    buckets, heads = tensors["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"].shape
    return {
        "architectures": ["UMT5EncoderModel"],
        "model_type": "umt5",
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": tensors["encoder.block.0.layer.0.SelfAttention.q.weight"].shape[0] // heads,
        "d_ff": tensors["encoder.block.0.layer.1.DenseReluDense.wi_0.weight"].shape[0],
        "num_layers": tensors.count("encoder.block"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def _clip_tensors(stored: Tensors) -> Tensors | None:
    if "vision_model.embeddings.class_embedding" not in stored:
        return None
    return stored.renamed(lambda name: name if re.fullmatch(r"vision_model\..*(?<!position_ids)", name) else None)


def _clip_config(tensors: Tensors) -> Config:
    width, _, patch, _ = tensors["vision_model.embeddings.patch_embedding.weight"].shape
    positions, _ = tensors["vision_model.embeddings.position_embedding.weight"].shape
    return {
        "architectures": ["CLIPVisionModel"],
        "model_type": "clip_vision_model",
        "hidden_size": width,
        "intermediate_size": tensors["vision_model.encoder.layers.0.mlp.fc1.bias"].shape[0],
        "num_hidden_layers": tensors.count("vision_model.encoder.layers"),
        "num_attention_heads": width // _CLIP_HEAD_WIDTH,
        "patch_size": patch,
        "image_size": patch * math.isqrt(positions - 1),
        "hidden_act": "gelu",
    }


def _sentence_pieces(stored: bytes) -> list[tuple[str, float]]:
    """List the pieces of a sentencepiece model with their scores. The list is empty if the model is damaged."""
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_proto=stored)
    except RuntimeError:
        return []
    numbers = list(range(len(model)))
    return list(zip(model.id_to_piece(numbers), model.get_score(numbers), strict=True))


def _tokenizer_json(path: Path) -> bytes:
    """Write the vocabulary in a text encoder's file as the `tokenizers` library stores it."""
    header = read_header(path)
    if header.is_gguf:
        texts = header.metadata.get("tokenizer.ggml.tokens", ())
        pieces = list(zip(texts, header.metadata["tokenizer.ggml.scores"], strict=False))
    else:
        pieces = _sentence_pieces(header.tensors["spiece_model"].read_bytes())
    unknown = next((number for number, (text, _) in enumerate(pieces) if text == "<unk>"), None)
    if unknown is None:
        raise RequestError(f"Cannot use {path}: its vocabulary is damaged. Download it again.")
    model = {"type": "Unigram", "unk_id": unknown, "vocab": pieces, "byte_fallback": False}
    return json.dumps({"version": "1.0", "added_tokens": [], "model": model}).encode()


def _tokenizer_config() -> bytes:
    return json.dumps({"tokenizer_class": WanFiles.tokenizer_class, "extra_ids": 0}).encode()


def _is_i2v(transformer: Config) -> bool:
    return bool(transformer["in_channels"] > transformer["out_channels"])


class WanFiles(SingleFileFormats):
    """Wan's files, as its authors, Comfy-Org, Kijai and the GGUF converters publish them."""

    tokenizer_class = "T5Tokenizer"
    formats = {
        "transformer": Format(
            "Wan transformer", ("diffusers", "WanTransformer3DModel"), _transformer_tensors, _transformer_config
        ),
        "vae": single_vae.FORMAT,
        "text_encoder": Format(
            "UMT5 text encoder", ("transformers", "UMT5EncoderModel"), _umt5_tensors, _umt5_config, r"^umt5[-_]xxl"
        ),
        "image_encoder": Format(
            "CLIP image encoder",
            ("transformers", "CLIPVisionModel"),
            _clip_tensors,
            _clip_config,
            usual_name=r"^clip[-_](vision|vit)[-_]h",
        ),
    }

    def has_experts(self, transformer: Config) -> bool | None:
        """Of the I2V models, only Wan2.2's lack an image encoder. Its T2V experts have the shapes of Wan2.1 14B."""
        is_small = transformer["num_attention_heads"] in _HEADS_OF_1_3B_AND_5B
        if is_small or transformer["image_dim"] or transformer["out_channels"] == _TI2V_CHANNELS:
            return False
        return True if _is_i2v(transformer) else None

    def says_expert(self, file_name: str, transformer: Config) -> bool:
        if re.search(r"wan[\W_]?2[\W_]?2|a14b", file_name, re.IGNORECASE):
            return True
        if transformer["num_attention_heads"] == HEADS_OF_14B and not re.search(r"2[\W_]?1", file_name):
            announce(
                f"{file_name} is taken for Wan2.1. If it is an expert of Wan2.2, whose tensors look the same, give the "
                "high-noise expert as --model-path, and the low-noise one as --transformer-2-path.",
                logging.WARNING,
            )
        return False

    def companions(self, transformer: Config) -> Sequence[str]:
        return ("vae", "text_encoder", "image_encoder") if transformer.get("image_dim") else ("vae", "text_encoder")

    def needs(self, component: str, configs: Mapping[str, Config]) -> Mapping[str, tuple[Any, Any]]:
        own = configs[component]
        transformer = configs["transformer"]
        if component == "vae":
            return {"number of latent channels": (len(own["latents_mean"]), transformer["out_channels"])}
        if component == "text_encoder":
            return {"width": (own["d_model"], transformer["text_dim"])}
        if component == "image_encoder":
            return {"width": (own["hidden_size"], transformer["image_dim"])}
        shared = ("in_channels", "out_channels", "text_dim", "image_dim", "num_attention_heads", "num_layers")
        return {name: (own.get(name), transformer.get(name)) for name in shared}

    def published(self, transformer: Config) -> str | None:
        if transformer["text_dim"] != _TEXT_WIDTH:
            return None
        if transformer["out_channels"] == _TI2V_CHANNELS:
            return "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
        if transformer["image_dim"]:
            return "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
        return "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"

    def index_fields(self, configs: Mapping[str, Config]) -> Config:
        is_i2v = _is_i2v(configs["transformer"])
        fields: Config = {"_class_name": "WanImageToVideoPipeline" if is_i2v else "WanPipeline"}
        if "transformer_2" in configs:
            fields["boundary_ratio"] = 0.9 if is_i2v else 0.875
        if configs["transformer"]["out_channels"] == _TI2V_CHANNELS:
            fields["expand_timesteps"] = True
        return fields

    def small_components(self, configs: Mapping[str, Config], file_name: str) -> dict[str, tuple[str, Config]]:
        is_larger = "720" in file_name or configs["transformer"]["out_channels"] == _TI2V_CHANNELS
        scheduler: Config = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction"}
        scheduler |= {"use_flow_sigmas": True, "flow_shift": 5.0 if is_larger else 3.0}
        components = {"scheduler": ("UniPCMultistepScheduler", scheduler)}
        if "image_encoder" in configs:
            square = dict.fromkeys(("height", "width"), configs["image_encoder"]["image_size"])
            processor = {"image_processor_type": "CLIPImageProcessor", "size": square, "do_center_crop": False}
            components["image_processor"] = ("CLIPImageProcessor", processor)
        return components

    def tokenizer_files(self, text_encoder: Path) -> dict[str, Callable[[], bytes]]:
        header = read_header(text_encoder)
        if "spiece_model" not in header.tensors and "tokenizer.ggml.scores" not in header.metadata:
            return {}
        return {"tokenizer.json": partial(_tokenizer_json, text_encoder), "tokenizer_config.json": _tokenizer_config}
