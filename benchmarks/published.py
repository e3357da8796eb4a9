"""The configs of published models, without weights. The sizes are those of diffusers' conversion scripts."""

import inspect
import json
import shutil
from pathlib import Path
from typing import Any

import fastvideo_core.models.tiny

TINY = Path(fastvideo_core.models.tiny.__file__).parent / "weights"

_SMALL = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
_LARGE = {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40}
_TRANSFORMERS: dict[str, dict[str, Any]] = {
    "Wan2.1-T2V-1.3B": _SMALL,
    "Wan2.1-T2V-14B": _LARGE,
    "Wan2.1-I2V-14B-480P": _LARGE | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
    "Wan2.1-I2V-14B-720P": _LARGE | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
    "Wan2.1-FLF2V-14B-720P": _LARGE
    | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120, "pos_embed_seq_len": 514},
    "Wan2.2-T2V-A14B": _LARGE,
    "Wan2.2-I2V-A14B": _LARGE | {"in_channels": 36},
    "Wan2.2-TI2V-5B": {
        "num_attention_heads": 24,
        "ffn_dim": 14336,
        "num_layers": 30,
        "in_channels": 48,
        "out_channels": 48,
    },
}
NAMES = tuple(_TRANSFORMERS)
VAE_2_1 = {"base_dim": 96, "decoder_base_dim": None, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
VAE_2_2 = VAE_2_1 | {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "in_channels": 12,
    "out_channels": 12,
    "z_dim": 48,
    "is_residual": True,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
}
_TEXT = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_CLIP = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16, "num_hidden_layers": 32}
_LTX_2_3_TRANSFORMER = {
    "gated_attn": True,
    "cross_attn_mod": True,
    "audio_gated_attn": True,
    "audio_cross_attn_mod": True,
    "perturbed_attn": True,
    "use_prompt_embeddings": False,
}
_LTX_2_3_CONNECTORS = {
    "per_modality_projections": True,
    "proj_bias": True,
    "video_connector_num_attention_heads": 32,
    "video_connector_num_layers": 8,
    "video_gated_attn": True,
    "audio_connector_num_attention_heads": 32,
    "audio_connector_attention_head_dim": 64,
    "audio_connector_num_layers": 8,
    "audio_gated_attn": True,
}


def write_configs(name: str, folder: Path, **transformer: Any) -> Path:
    """`name` may be a Hub id. `transformer` changes that component's config."""
    if "LTX-2" in name:
        return _write_ltx2(folder, transformer, is_2_3="LTX-2.3" in name)
    name = name.removeprefix("Wan-AI/").removesuffix("-Diffusers").removesuffix("-diffusers")
    sizes = _TRANSFORMERS[name] | {"attention_head_dim": 128, "text_dim": 4096, "freq_dim": 256} | transformer
    has_clip = "image_dim" in sizes
    is_ti2v = "TI2V" in name
    shutil.copytree(TINY / ("i2v" if has_clip else "t2v"), folder, ignore=shutil.ignore_patterns("*.safetensors"))

    def change(file: str, values: dict[str, Any]) -> None:
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | values))

    change("transformer/config.json", sizes | {"rope_max_seq_len": 1024})
    change("vae/config.json", VAE_2_2 if is_ti2v else VAE_2_1)
    change("text_encoder/config.json", _TEXT)
    change("scheduler/scheduler_config.json", {"flow_shift": 5.0 if is_ti2v or "720P" in name else 3.0})
    if has_clip:
        change("image_encoder/config.json", _CLIP | {"image_size": 224, "patch_size": 14})
    if is_ti2v:
        change("model_index.json", {"expand_timesteps": True})
    if "A14B" in name:
        shutil.copytree(folder / "transformer", folder / "transformer_2")
        second = {"transformer_2": ["diffusers", "WanTransformer3DModel"]}
        change("model_index.json", second | {"boundary_ratio": 0.9 if "I2V" in name else 0.875})
    return folder


def _write_ltx2(folder: Path, transformer: dict[str, Any], *, is_2_3: bool) -> Path:
    """diffusers' defaults are LTX-2's."""
    import diffusers

    gemma = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "vocab_size": 262208}
    gemma |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    index = {"text_encoder": ["transformers", "Gemma3ForConditionalGeneration"]}
    index["vocoder"] = ["ltx2", "LTX2Vocoder"]
    configs = {"text_encoder": {"text_config": gemma}, "vocoder": {}}
    kinds = {
        "transformer": "LTX2VideoTransformer3DModel",
        "vae": "AutoencoderKLLTX2Video",
        "connectors": "LTX2TextConnectors",
        "audio_vae": "AutoencoderKLLTX2Audio",
    }
    for component, kind in kinds.items():
        defaults = {
            name: each.default for name, each in inspect.signature(getattr(diffusers, kind).__init__).parameters.items()
        }
        del defaults["self"]
        index[component] = ["diffusers", kind]
        configs[component] = defaults
    if is_2_3:
        configs["transformer"] |= _LTX_2_3_TRANSFORMER
        configs["connectors"] |= _LTX_2_3_CONNECTORS
    configs["transformer"] |= {"rope_type": "split"} | transformer
    for component, config in configs.items():
        (folder / component).mkdir(parents=True)
        (folder / component / "config.json").write_text(json.dumps(config))
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
