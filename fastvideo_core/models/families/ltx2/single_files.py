"""Tells LTX-2's transformer, VAE, connectors and text encoder from the tensors of single files. It needs no torch.

Lightricks' checkpoints hold all but the text encoder. Repackaged files have one component each, or a part of one.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from fastvideo_core.models.families.ltx2 import audio_files
from fastvideo_core.models.families.ltx2.configs import ADVICE, CONNECTOR_NAMES, GEMMA_3, GEMMA_4, TRANSFORMER_NAMES
from fastvideo_core.models.headers import read_header
from fastvideo_core.models.single_files.formats import Config, Format, SingleFileFormats, Tensors, renamer

# No tensor of LTX-2 shows these two, so they hold unless the file's metadata gives others.
_HEADS = 32
_CONNECTOR_HEAD_WIDTH = 128
_WIDTH = 4096

_FIRST_FRAME_MARK = "keyframes_abs_pos_embedding"
_OTHER_COMPONENT = re.compile(r"(audio_vae|vae|vocoder|text_embedding_projection|\w*embeddings_connector)\.")
_OUTSIDE_BLOCKS = re.compile(
    r"(audio_)?(proj_in|proj_out|time_embed|prompt_adaln|caption_projection|scale_shift_table)\b|av_cross_attn_"
    rf"|{_FIRST_FRAME_MARK}"
)
_CONNECTOR = re.compile(r"(text_embedding_projection|(video|audio)_embeddings_connector)\.")
# The longest names come first, since several end in "adaln_single".
_TRANSFORMER_NAMES = renamer(
    {rf"{theirs}\b": ours for ours, theirs in sorted(TRANSFORMER_NAMES.items(), key=lambda pair: -len(pair[1]))}
)
_CONNECTOR_NAMES = renamer({theirs: ours.removeprefix("connectors.") for ours, theirs in CONNECTOR_NAMES.items()})
_VAE_NAMES = renamer({r"res_blocks": "resnets", r"^per_channel_statistics\.(mean|std)-of-means": r"latents_\1"})
_GEMMA_LAYERS = re.compile(r"(?:model\.language_model|language_model\.model|model)\.((?:layers|embed_tokens|norm)\..*)")
_GEMMA = "language_model.model"  # the prefix in Google's own files
_GEMMA_4_PREFIX = "model.language_model"
_TOKENIZER_TENSORS = {"tokenizer.json": "tokenizer_json", "tokenizer_config.json": "hf_asset__tokenizer_config.json"}
_DOWN_BLOCKS = 4


def _transformer_tensors(stored: Tensors) -> Tensors | None:
    if "audio_patchify_proj.weight" not in stored and "audio_proj_in.weight" not in stored:  # LTX-Video has neither
        return None
    tensors = stored.renamed(lambda name: None if _OTHER_COMPONENT.match(name) else _TRANSFORMER_NAMES(name))
    # Loading checks every name and shape. This finds, without torch, the files whose blocks or modules are amiss.
    in_block = {name.split(".", 2)[-1] for name in tensors if name.startswith("transformer_blocks.")}
    blocks = range(tensors.count("transformer_blocks"))
    expected = [f"transformer_blocks.{number}.{name}" for number in blocks for name in in_block]
    tensors.check_names([*expected, *filter(_OUTSIDE_BLOCKS.match, tensors)], ADVICE)
    if mark := tensors.get(_FIRST_FRAME_MARK):  # GGUF's tools drop a first dimension of 1
        tensors[_FIRST_FRAME_MARK] = mark._replace(shape=(1, mark.shape[-1]))
    return tensors


def _transformer_config(tensors: Tensors) -> Config:
    stated = tensors.stated_config("transformer")
    projection = tensors.get("caption_projection.linear_1.weight")
    config = {
        "_class_name": "LTX2VideoTransformer3DModel",
        "num_layers": tensors.count("transformer_blocks"),
        "patch_size": 1,
        "patch_size_t": 1,
        "vae_scale_factors": [8, 32, 32],
        "rope_type": stated.get("rope_type", "split"),
        "use_prompt_embeddings": projection is not None,
        "perturbed_attn": projection is None,
    }
    if projection:
        config["caption_channels"] = projection.shape[1]
    for branch in ("", "audio_"):
        width, in_channels = tensors[f"{branch}proj_in.weight"].shape
        gates = tensors.get(f"transformer_blocks.0.{branch}attn1.to_gate_logits.weight")
        heads = gates.shape[0] if gates else stated.get(f"{branch}num_attention_heads", _HEADS)
        sizes = {
            "in_channels": in_channels,
            "out_channels": tensors[f"{branch}proj_out.weight"].shape[0],
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "cross_attention_dim": tensors[f"transformer_blocks.0.{branch}attn2.to_k.weight"].shape[1],
            "gated_attn": gates is not None,
            "cross_attn_mod": f"transformer_blocks.0.{branch}prompt_scale_shift_table" in tensors,
        }
        config |= {branch + name: size for name, size in sizes.items()}
        if f"transformer_blocks.0.{branch}ff.net.2.bias" not in tensors:
            config[f"{branch}ff_bias"] = False
    if config["cross_attn_mod"] and "prompt_adaln.linear.weight" not in tensors:
        config["use_prompt_adaln_single"] = False
    if _FIRST_FRAME_MARK in tensors:
        config["use_keyframes_abs_pos_embedding"] = True
    return config


def _is_2_5(transformer: Config) -> bool:
    return not transformer.get("ff_bias", True)


def _connector_tensors(stored: Tensors) -> Tensors | None:
    tensors = stored.renamed(lambda name: _CONNECTOR_NAMES(name) if _CONNECTOR.match(name) else None)
    has_projection = "text_proj_in.weight" in tensors or "video_text_proj_in.weight" in tensors
    if not has_projection or "video_connector.learnable_registers" not in tensors:
        return None
    # LTX-2.5's projection has the shape of 2.3's. It is published within its text encoder.
    is_split = len({tensor.path for tensor in tensors.values()}) > 1
    is_2_5 = "transformer_blocks.0.ff.net.2.weight" in stored and "transformer_blocks.0.ff.net.2.bias" not in stored
    return None if is_split and is_2_5 != _is_gemma_4(stored) else tensors


def _connector_config(tensors: Tensors) -> Config:
    stated = tensors.stated_config("transformer")
    is_per_branch = "video_text_proj_in.weight" in tensors
    outputs, inputs = tensors["video_text_proj_in.weight" if is_per_branch else "text_proj_in.weight"].shape
    gemma_width = stated.get("caption_channels", 3840) if is_per_branch else outputs
    config = {
        "_class_name": "LTX2TextConnectors",
        "caption_channels": gemma_width,
        "text_proj_in_factor": inputs // gemma_width,
        "rope_type": stated.get("rope_type", "split"),
        "per_modality_projections": is_per_branch,
        "proj_bias": any(name.endswith("text_proj_in.bias") for name in tensors),
    }
    for branch in ("video", "audio"):
        registers, width = tensors[f"{branch}_connector.learnable_registers"].shape
        gates = tensors.get(f"{branch}_connector.transformer_blocks.0.attn1.to_gate_logits.weight")
        heads = gates.shape[0] if gates else width // stated.get("connector_attention_head_dim", _CONNECTOR_HEAD_WIDTH)
        config |= {
            f"{branch}_connector_num_attention_heads": heads,
            f"{branch}_connector_attention_head_dim": width // heads,
            f"{branch}_connector_num_layers": tensors.count(f"{branch}_connector.transformer_blocks"),
            f"{branch}_connector_num_learnable_registers": registers,
            f"{branch}_gated_attn": gates is not None,
        }
        if is_per_branch:
            config[f"{branch}_hidden_dim"] = width
    return config


def _vae_block(match: re.Match[str]) -> str:
    """Lightricks numbers the blocks and the layers between them in one row, and diffusers nests them."""
    number = int(match[2])
    if match[1] == "down":
        block, is_sampler = divmod(number, 2)
        return (
            "mid_block" if block == _DOWN_BLOCKS else f"down_blocks.{block}" + (".downsamplers.0" if is_sampler else "")
        )
    block, is_residual = divmod(number - 1, 2)
    return "mid_block" if not number else f"up_blocks.{block}" + ("" if is_residual else ".upsamplers.0")


def _vae_tensors(stored: Tensors) -> Tensors | None:
    prefix = "vae." if any(name.startswith("vae.") for name in stored) else ""
    if f"{prefix}encoder.down_blocks.8.res_blocks.0.conv1.conv.weight" not in stored:
        return None

    def rename(name: str) -> str | None:
        renamed = _VAE_NAMES(re.sub(r"(down|up)_blocks\.(\d+)", _vae_block, name.removeprefix(prefix)))
        return renamed if name.startswith(prefix) and not renamed.startswith("per_channel_statistics.") else None

    return stored.renamed(rename)


def _vae_config(tensors: Tensors) -> Config:
    if "decoder.timestep_scale_multiplier" in tensors:
        raise tensors.refusal("it is the VAE of LTX-Video", "Use that of LTX-2.")
    if not tensors.count("decoder.up_blocks"):
        raise tensors.refusal("its decoder is not convolutional", "For LTX-2.5, use ltx-2.5-video-vae-conv.")

    def width(block: str) -> int:
        return tensors[f"{block}.resnets.0.conv1.conv.bias"].shape[0]

    encoder = [*(f"encoder.down_blocks.{number}" for number in range(_DOWN_BLOCKS)), "encoder.mid_block"]
    up_blocks = [f"decoder.up_blocks.{number}" for number in range(tensors.count("decoder.up_blocks"))]
    decoder = [*reversed(up_blocks), "decoder.mid_block"]  # diffusers lists them from the pixels to the latents
    is_2_3 = len(up_blocks) == 4
    stated = tensors.stated_config("vae")
    return {
        "_class_name": "AutoencoderKLLTX2Video",
        "latent_channels": tensors["latents_mean"].shape[0],
        "block_out_channels": [width(block) for block in encoder[1:]],
        "layers_per_block": [tensors.count(f"{block}.resnets") for block in encoder],
        "decoder_block_out_channels": [width(block) for block in decoder[1:]],
        "decoder_layers_per_block": [tensors.count(f"{block}.resnets") for block in decoder],
        "decoder_spatio_temporal_scaling": True,
        "decoder_inject_noise": False,
        "upsample_type": ["spatiotemporal"] * 2 + (["temporal", "spatial"] if is_2_3 else ["spatiotemporal"]),
        "upsample_residual": not is_2_3,
        "upsample_factor": [width(wider) // width(block) for block, wider in pairwise(decoder)],
        "decoder_causal": stated.get("causal_decoder", False),
        "decoder_spatial_padding_mode": stated.get("spatial_padding_mode", "zeros" if is_2_3 else "reflect"),
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    }


def _is_gemma_4(stored: Tensors) -> bool:
    return any(name.endswith(".layers.0.layer_scalar") for name in stored)


def _gemma_tensors(stored: Tensors) -> Tensors | None:
    """Select Gemma's language model. Its layers for pictures and sound are never used."""
    prefix = _GEMMA_4_PREFIX if _is_gemma_4(stored) else _GEMMA
    tensors = stored.renamed(lambda name: f"{prefix}.{match[1]}" if (match := _GEMMA_LAYERS.fullmatch(name)) else None)
    marks = ("pre_feedforward_layernorm", "self_attn.q_norm")  # Gemma 2 and Qwen 3 each have only one of them
    return tensors if all(f"{prefix}.layers.0.{mark}.weight" in tensors for mark in marks) else None


def _gemma_4_config(tensors: Tensors) -> Config:
    """Read the config from the file's metadata, since the shapes do not tell the kinds of its layers."""
    try:
        text = json.loads(tensors.headers[0].metadata["gemma_config"])["text_config"]
    except (KeyError, TypeError, ValueError):
        raise tensors.refusal("its metadata has no gemma_config", "Use Lightricks' file of Gemma 4.") from None
    return {"architectures": [GEMMA_4], "model_type": "gemma4_unified", "text_config": text}


def _gemma_config(tensors: Tensors) -> Config:
    if _is_gemma_4(tensors):
        return _gemma_4_config(tensors)

    def rows(layer: str) -> int:
        return tensors[f"{_GEMMA}.layers.0.{layer}.weight"].shape[0]

    vocabulary, width = tensors[f"{_GEMMA}.embed_tokens.weight"].shape
    head_width = rows("self_attn.q_norm")
    text = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": rows("mlp.up_proj"),
        "num_hidden_layers": tensors.count(f"{_GEMMA}.layers"),
        "num_attention_heads": rows("self_attn.q_proj") // head_width,
        "num_key_value_heads": rows("self_attn.k_proj") // head_width,
        "head_dim": head_width,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    unused_vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"architectures": [GEMMA_3], "model_type": "gemma3"}
    return config | {"text_config": text, "vision_config": unused_vision}


def _tokenizer_config() -> bytes:
    return json.dumps({"tokenizer_class": Ltx2Files.tokenizer_class, "add_bos_token": True}).encode()


class Ltx2Files(SingleFileFormats):
    """The files of LTX-2, 2.3 and 2.5, as Lightricks, Comfy-Org, Kijai and the GGUF converters publish them."""

    tokenizer_class = "GemmaTokenizer"
    formats = {
        "transformer": Format(
            "LTX-2 transformer", ("diffusers", "LTX2VideoTransformer3DModel"), _transformer_tensors, _transformer_config
        ),
        "vae": Format(
            "LTX-2 VAE",
            ("diffusers", "AutoencoderKLLTX2Video"),
            _vae_tensors,
            _vae_config,
            r"^ltx[\W_]?2.*video[\W_]vae",
            variant="2.5",
        ),
        "connectors": Format(
            "LTX-2 connector",
            ("ltx2", "LTX2TextConnectors"),
            _connector_tensors,
            _connector_config,
            usual_name=r"^ltx.*(connector|text_projection)|^gemma.*with-proj",
            variant="distill",
            is_split=True,
        ),
        "text_encoder": Format(
            "Gemma text encoder",
            ("transformers", GEMMA_3),
            _gemma_tensors,
            _gemma_config,
            usual_name=r"^gemma[-_]3[-_]12b[-_]it([-_](qat|[bf]\w+))?\.|^gemma[-_]?4.*ltx",
        ),
        **audio_files.FORMATS,
    }

    def companions(self, transformer: Config) -> Sequence[str]:
        return ("vae", "connectors", "text_encoder")

    def needs(self, component: str, configs: Mapping[str, Config]) -> Mapping[str, tuple[Any, Any]]:
        own = configs[component]
        transformer = configs["transformer"]
        is_2_3 = not transformer.get("use_prompt_embeddings", True)
        version = "LTX-2.3" if is_2_3 else "LTX-2"
        if component == "vae":
            return {
                "number of latent channels": (own["latent_channels"], transformer["in_channels"]),
                "version": ("LTX-2.3" if len(own["decoder_block_out_channels"]) == 4 else "LTX-2", version),
            }
        if component == "connectors":
            return {"version": ("LTX-2.3" if own.get("per_modality_projections") else "LTX-2", version)}
        if component == "audio_vae":
            return {"number of latent channels": (own["base_channels"], transformer["audio_in_channels"])}
        if component == "vocoder":
            return {"version": ("LTX-2.3" if "bwe_in_channels" in own else "LTX-2", version)}
        own_kind = "Gemma 4" if GEMMA_4 in own.get("architectures", ()) else "Gemma 3"
        needs = {"architecture": (own_kind, "Gemma 4" if _is_2_5(transformer) else "Gemma 3")}
        if "connectors" in configs:
            needs["width"] = own["text_config"]["hidden_size"], configs["connectors"]["caption_channels"]
        return needs

    def published(self, transformer: Config) -> str | None:
        if transformer["cross_attention_dim"] != _WIDTH:
            return None
        if _is_2_5(transformer):
            return "Lightricks/LTX-2.5-Diffusers"
        return "diffusers/LTX-2.3-Diffusers" if transformer["cross_attn_mod"] else "Lightricks/LTX-2"

    def index_fields(self, configs: Mapping[str, Config]) -> Config:
        return {"_class_name": "LTX2Pipeline"}

    def small_components(self, configs: Mapping[str, Config], file_name: str) -> dict[str, tuple[str, Config]]:
        name = "FlowMatchEulerDiscreteScheduler"
        scheduler = {"_class_name": name, "use_dynamic_shifting": True, "base_shift": 0.95, "max_shift": 2.05}
        scheduler |= {"base_image_seq_len": 1024, "max_image_seq_len": 4096, "shift_terminal": 0.1}
        return {"scheduler": (name, scheduler)}

    def tokenizer_files(self, text_encoder: Path) -> dict[str, Callable[[], bytes]]:
        stored = read_header(text_encoder).tensors
        if stored.keys() >= set(_TOKENIZER_TENSORS.values()):
            return {file: stored[tensor].read_bytes for file, tensor in _TOKENIZER_TENSORS.items()}
        vocabulary = stored.get("spiece_model")
        if not vocabulary:
            return {}
        return {"tokenizer.model": vocabulary.read_bytes, "tokenizer_config.json": _tokenizer_config}
