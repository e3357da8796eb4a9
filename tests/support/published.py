"""Tiny models in the layouts of Wan's published repositories, which diffusers 0.33 to 0.35 and transformers 4 wrote."""

import json
import shutil

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support import reference

UNUSED = ("README.md", "assets/logo.png", "examples/i2v_input.JPG", "examples/prompts.json")

_KEYS_OF_NEWER_VERSIONS = {
    "vae": "decoder_base_dim in_channels out_channels is_residual patch_size "
    "scale_factor_spatial scale_factor_temporal",
    "transformer": "pos_embed_seq_len",
    "scheduler": "shift_terminal sigma_max sigma_min time_shift_type use_dynamic_shifting",
    "text_encoder": "dtype is_decoder scale_decoder_outputs",
    "image_encoder": "dtype",
}
_WITH_CLIP = ("2.1-i2v", "2.1-flf2v")
_UMT5 = {"output_past": True, "scalable_attention": True, "tie_word_embeddings": False, "dropout_rate": 0.1}
_TI2V_VAE = {
    "in_channels": 12,
    "out_channels": 12,
    "z_dim": 48,
    "is_residual": True,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [0.1] * 48,
    "latents_std": [0.5] * 48,
}


def write_published(root, layout, dtype=torch.float32):
    """Write a tiny model in a published layout, such as "2.2-t2v".

    `dtype` is the dtype of the stored transformers. As on the Hub, Wan2.2's text encoder is stored in bfloat16.
    """
    is_wan_2_1 = layout.startswith("2.1")
    source = reference.I2V if layout in _WITH_CLIP else reference.T2V
    shutil.copytree(source, root)
    index = {
        "_class_name": "WanImageToVideoPipeline" if layout.endswith(("-i2v", "-flf2v")) else "WanPipeline",
        "_diffusers_version": "0.33.0.dev0" if is_wan_2_1 else "0.35.0.dev0",
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "T5TokenizerFast"],
        "transformer": ["diffusers", "WanTransformer3DModel"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    if layout in _WITH_CLIP:
        index["image_encoder"] = ["transformers", "CLIPVisionModelWithProjection"]
        index["image_processor"] = ["transformers", "CLIPImageProcessor"]
        _as_clip_with_projection(root / "image_encoder")
        edit_weights(root / "transformer", lambda weights: weights | _unused_norms(weights))
    elif layout == "2.2-ti2v":
        index |= {"boundary_ratio": None, "expand_timesteps": True, "transformer_2": [None, None]}
        _write_random_module(
            AutoencoderKLWan, root / "vae", base_dim=8, decoder_base_dim=8, num_res_blocks=1, **_TI2V_VAE
        )
        edit_json(root / "vae/config.json", clip_output=False)
        _write_random_module(WanTransformer3DModel, root / "transformer", in_channels=48, out_channels=48)
    elif not is_wan_2_1:
        index |= {"boundary_ratio": 0.875, "expand_timesteps": False, "transformer_2": index["transformer"]}
        if layout == "2.2-i2v":
            index |= {"boundary_ratio": 0.9, "image_encoder": [None, None], "image_processor": [None, None]}
            _write_random_module(WanTransformer3DModel, root / "transformer", in_channels=36)
        shutil.copytree(root / "transformer", root / "transformer_2")
        edit_weights(root / "transformer_2", lambda weights: {name: 1.05 * each for name, each in weights.items()})
    (root / "model_index.json").write_text(json.dumps(index))

    for component, keys in _KEYS_OF_NEWER_VERSIONS.items():
        if is_wan_2_1 or component.endswith("encoder"):
            for path in root.glob(f"{component}/*config.json"):
                edit_json(path, *keys.split())
    if layout == "2.1-flf2v":
        edit_json(root / "transformer/config.json", pos_embed_seq_len=34)
        places = {"condition_embedder.image_embedder.pos_embed": torch.linspace(-2, 2, 34 * 32).sin().view(1, 34, 32)}
        edit_weights(root / "transformer", lambda weights: weights | places)
    text_dtype = "float32" if is_wan_2_1 else "bfloat16"
    edit_json(root / "text_encoder/config.json", torch_dtype=text_dtype, transformers_version="4.48.0.dev0", **_UMT5)
    _shard(root / "text_encoder", getattr(torch, text_dtype))
    for folder in root.glob("transformer*"):
        _shard(folder, dtype)
    _as_umt5_tokenizer(root / "tokenizer")
    for name in UNUSED:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("{}")
    return root


def edit_json(path, *removed, **changed):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(kept | changed))


def edit_weights(folder, change):
    (path,) = folder.glob("*.safetensors")
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


def stored_weights(folder):
    return {name: weight for path in folder.glob("*.safetensors") for name, weight in load_file(path).items()}


def _write_random_module(kind, folder, **changed):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind.from_config(kind.load_config(folder) | changed).save_pretrained(folder)


def _unused_norms(weights):
    """The first Wan2.1 I2V conversion stored a norm that the model has since lost."""
    norms = [name for name in weights if "norm_added_k" in name]
    return {name.replace("added_k", "added_q"): torch.ones_like(weights[name]) for name in norms}


def _as_clip_with_projection(folder):
    def nested(weights):
        inner = {f"vision_model.{name.removeprefix('vision_model.')}": each for name, each in weights.items()}
        return inner | {"visual_projection.weight": torch.ones(8, 32)}

    edit_weights(folder, nested)
    edit_json(
        folder / "config.json", architectures=["CLIPVisionModelWithProjection"], projection_dim=8, torch_dtype="float32"
    )


def _shard(folder, dtype, count=3):
    (whole,) = folder.glob("*.safetensors")
    weights = {name: weight.to(dtype) for name, weight in load_file(whole).items()}
    files = [f"{whole.stem}-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
    where = {name: files[at % count] for at, name in enumerate(weights)}
    for file in files:
        save_file({name: weights[name] for name in where if where[name] == file}, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": sum(weight.nbytes for weight in weights.values())}, "weight_map": where}
    (folder / f"{whole.name}.index.json").write_text(json.dumps(index))
    whole.unlink()


def _as_umt5_tokenizer(folder):
    """Rewrite the tokenizer in UMT5's layout: unlike in T5's, piece 2 is <s> and the unknown piece is 3."""
    pieces = [tuple(each) for each in json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]]
    special = ["<pad>", "</s>", "<s>", "<unk>"]
    extra = ["<extra_id_0>", "<extra_id_1>"]
    pieces = [*((name, 0.0) for name in special), *pieces[3:-3], *((name, 0.0) for name in reversed(extra))]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(Regex(" {2,}"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.add_special_tokens(special + extra)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token"), special, strict=True))
    names["additional_special_tokens"] = extra
    (folder / "special_tokens_map.json").write_text(json.dumps(names))
    config = {"extra_ids": 2, "extra_special_tokens": {}, "sp_model_kwargs": {}, "tokenizer_class": "T5Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | config))
