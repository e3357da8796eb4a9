"""Small Wan models, each as a folder for us and as DiffSynth-Studio's pipeline with the same weights.

DiffSynth has Wan's modules under their original names. Its converter renames the transformer's weights, and diffusers'
renames the VAE's. Neither has one for the text encoder or for CLIP.
"""

import importlib
import json
import re
import shutil
import string
import sys
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import load_file

from tests.support import reference
from tests.support.manual import PROJECT

WIDTH = 32  # of the text encoder and of CLIP
TEXT_TOKENS = 512
IMAGE_TOKENS = 257  # of one picture, which DiffSynth's attention takes for granted
CLIP_SIDE = 16


@dataclass(frozen=True)
class Architecture:
    """The properties in which Wan's published models differ."""

    heads: int = 4
    channels: int = 16
    takes_first_frame: bool = False
    clip_pictures: int = 0
    boundary: float | None = None  # between two experts

    @property
    def is_ti2v(self):
        return self.channels == 48

    @property
    def in_channels(self):
        return 36 if self.takes_first_frame else self.channels

    @property
    def transformers(self):
        return ("transformer", "transformer_2") if self.boundary else ("transformer",)


class _Normalize:
    def __init__(self, mean, std):
        self.mean = torch.tensor(mean).view(3, 1, 1)
        self.std = torch.tensor(std).view(3, 1, 1)

    def __call__(self, pixels):
        return (pixels - self.mean) / self.std


@cache
def diffsynth():
    """Import DiffSynth, with stand-ins for the packages that only its downloads and data loading use."""
    for name in ("transformers.models.wav2vec2.processing_wav2vec2", "accelerate", "peft"):
        importlib.import_module(name)  # before they could see the stand-ins
    torchvision = mock.MagicMock()
    torchvision.transforms.Normalize = _Normalize
    torchvision.transforms.Compose = lambda steps: SimpleNamespace(transforms=steps)
    stand_ins = {"torchvision": torchvision, "torchvision.transforms": torchvision.transforms}
    stand_ins |= {name: mock.MagicMock() for name in ("pandas", "modelscope")}
    modules = {
        "pipeline": "pipelines.wan_video",
        "dit": "models.wan_video_dit",
        "vae": "models.wan_video_vae",
        "text": "models.wan_video_text_encoder",
        "clip": "models.wan_video_image_encoder",
        "converter": "utils.state_dict_converters.wan_video_dit",
        "training": "diffusion",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PROJECT / ".venv/peer-packages")
        for name, stand_in in stand_ins.items():
            patch.setitem(sys.modules, name, stand_in)
        return SimpleNamespace(**{key: importlib.import_module(f"diffsynth.{name}") for key, name in modules.items()})


def write_model(folder, architecture, characters):
    """Write our model, whose tokenizer knows the `characters`, and return their pipeline."""
    pipeline = diffsynth().pipeline.WanVideoPipeline(device="cpu", torch_dtype=torch.float32)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline.tokenizer = _write_tokenizer(folder / "tokenizer", characters)
        pipeline.text_encoder = _write_text_encoder(folder / "text_encoder", len(pipeline.tokenizer.tokenizer))
        pipeline.vae = _write_vae(folder / "vae", architecture)
        if architecture.clip_pictures:
            pipeline.image_encoder = _write_clip(folder)
        for component in architecture.transformers:
            _write_transformer(folder / component, architecture)
    load_transformers(pipeline, folder, architecture)
    shutil.copytree(reference.T2V / "scheduler", folder / "scheduler")
    _write_index(folder, architecture)
    return pipeline.eval()


def load_transformers(pipeline, folder, architecture):
    """Give the pipeline fresh transformers, without any LoRA."""
    pipeline.dit = _their_transformer(folder / "transformer", architecture)
    pipeline.dit2 = _their_transformer(folder / "transformer_2", architecture) if architecture.boundary else None


def _perturb_weights(module):
    """Add noise to every weight. Norms start as ones and some layers as zeros, which would hide a mix-up."""
    for weight in module.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    return module


def _renamed(weights, renames):
    renamed = {}
    for name, weight in weights.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = weight
    return renamed


def _write_index(folder, architecture):
    index = json.loads(
        ((reference.I2V if architecture.clip_pictures else reference.T2V) / "model_index.json").read_text()
    )
    index["_class_name"] = "WanImageToVideoPipeline" if architecture.takes_first_frame else "WanPipeline"
    index |= {"boundary_ratio": architecture.boundary, "expand_timesteps": architecture.is_ti2v}
    index |= dict.fromkeys(architecture.transformers, index["transformer"])
    (folder / "model_index.json").write_text(json.dumps(index))


def _write_tokenizer(folder, characters):
    known = sorted(set(characters + string.printable) - set(string.whitespace))
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>")] + [(piece, -1.0) for piece in ("▁", *known)]
    transformers.T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder)
    return diffsynth().text.HuggingfaceTokenizer(str(folder), TEXT_TOKENS, clean="whitespace")


def _write_text_encoder(folder, vocabulary):
    config = transformers.UMT5Config(vocab_size=vocabulary, d_model=WIDTH, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    ours = _perturb_weights(transformers.UMT5EncoderModel(config))
    ours.save_pretrained(folder)
    renames = {
        r"^shared|^encoder.embed_tokens": "token_embedding",
        r"^encoder.final_layer_norm": "norm",
        r"^encoder.block": "blocks",
        r"layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        r"layer.0.SelfAttention": "attn",
        r"layer.0.layer_norm": "norm1",
        r"layer.1.layer_norm": "norm2",
        r"layer.1.DenseReluDense.wi_0": "ffn.gate.0",
        r"layer.1.DenseReluDense.wi_1": "ffn.fc1",
        r"layer.1.DenseReluDense.wo": "ffn.fc2",
    }
    theirs = diffsynth().text.WanTextEncoder(vocabulary, WIDTH, WIDTH, 64, num_heads=4, num_layers=2)
    theirs.load_state_dict(_renamed(ours.state_dict(), renames))
    return theirs


def _write_vae(folder, architecture):
    module = diffsynth().vae
    if not architecture.is_ti2v:
        with mock.patch.object(module, "VideoVAE_", partial(module.VideoVAE_, dim=4)):
            theirs = _perturb_weights(module.WanVideoVAE())
        ours = AutoencoderKLWan(base_dim=4)  # with the latents' statistics of the published model
        ours.load_state_dict(convert_wan_vae_to_diffusers(theirs.model.state_dict()))
        ours.save_pretrained(folder)
        return theirs

    with mock.patch.object(module, "VideoVAE38_", partial(module.VideoVAE38_, dec_dim=8)):
        theirs = _perturb_weights(module.WanVideoVAE38(dim=8))
    statistics = {"latents_mean": theirs.mean.tolist(), "latents_std": theirs.std.tolist()}
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    ours = AutoencoderKLWan(base_dim=8, decoder_base_dim=8, z_dim=48, is_residual=True, **patches, **statistics)

    # diffusers' converter does not know the blocks of Wan2.2's VAE. Both have their weights in the same order.
    weights = theirs.model.state_dict()
    blocks = [weights.pop(name) for name in list(weights) if re.search("(down|up)samples", name)]
    names = [name for name in ours.state_dict() if re.search("(down|up)_blocks", name)]
    ours.load_state_dict(convert_wan_vae_to_diffusers(weights) | dict(zip(names, blocks, strict=True)))
    ours.save_pretrained(folder)
    return theirs


def _write_clip(folder):
    module = diffsynth().clip
    sizes = {"image_size": CLIP_SIDE, "patch_size": 1}
    vision = {"vision_dim": WIDTH, "vision_heads": 4, "vision_layers": 3}
    text = {"vocab_size": 8, "text_dim": 16, "text_layers": 1}
    small = partial(module.clip_xlm_roberta_vit_h_14, **sizes, **vision, **text)
    with mock.patch.object(module, "clip_xlm_roberta_vit_h_14", small):
        theirs = _perturb_weights(module.WanImageEncoder())

    renames = {
        r"^cls_embedding": "embeddings.class_embedding",
        r"^pos_embedding": "embeddings.position_embedding.weight",
        r"^patch_embedding": "embeddings.patch_embedding",
        r"^pre_norm": "pre_layrnorm",
        r"^post_norm": "post_layernorm",
        r"^transformer": "encoder.layers",
        r"\.norm(\d)": r".layer_norm\1",
        r"attn.proj": "self_attn.out_proj",
        r"mlp.0": "mlp.fc1",
        r"mlp.2": "mlp.fc2",
    }
    weights = _renamed(theirs.model.visual.state_dict(), renames)
    for name in [name for name in weights if "to_qkv" in name]:
        for letter, third in zip("qkv", weights.pop(name).chunk(3), strict=True):
            weights[name.replace("attn.to_qkv", f"self_attn.{letter}_proj")] = third
    layers = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4, "num_hidden_layers": 3}
    ours = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(hidden_act="gelu", **sizes, **layers))
    ours.load_state_dict({name: weights[name].view_as(each) for name, each in ours.state_dict().items()})
    ours.save_pretrained(folder / "image_encoder")
    square = {"height": CLIP_SIDE, "width": CLIP_SIDE}
    transformers.CLIPImageProcessorPil(size=square, do_center_crop=False).save_pretrained(folder / "image_processor")
    return theirs


def _write_transformer(folder, architecture):
    pictures = architecture.clip_pictures
    ours = WanTransformer3DModel(
        num_attention_heads=architecture.heads,
        attention_head_dim=8,  # like 128, it does not divide evenly between time, height and width
        in_channels=architecture.in_channels,
        out_channels=architecture.channels,
        text_dim=WIDTH,
        freq_dim=32,
        ffn_dim=64,
        num_layers=2,
        image_dim=WIDTH if pictures else None,
        added_kv_proj_dim=8 * architecture.heads if pictures else None,
        pos_embed_seq_len=2 * IMAGE_TOKENS if pictures == 2 else None,
    )
    _perturb_weights(ours).save_pretrained(folder)


def _their_transformer(folder, architecture):
    module = diffsynth().dit
    pictures = architecture.clip_pictures
    theirs = module.WanModel(
        dim=8 * architecture.heads,
        in_dim=architecture.in_channels,
        ffn_dim=64,
        out_dim=architecture.channels,
        text_dim=WIDTH,
        freq_dim=32,
        eps=1e-6,
        patch_size=(1, 2, 2),
        num_heads=architecture.heads,
        num_layers=2,
        has_image_input=pictures > 0,
        has_image_pos_emb=pictures == 2,
        seperated_timestep=architecture.is_ti2v,
        fuse_vae_embedding_in_latents=architecture.is_ti2v,
        require_vae_embedding=architecture.takes_first_frame,
        require_clip_embedding=pictures > 0,
    )
    ours = load_file(folder / "diffusion_pytorch_model.safetensors")
    weights = diffsynth().converter.WanVideoDiTFromDiffusers(ours)
    if pictures:
        theirs.img_emb = module.MLP(WIDTH, theirs.dim, has_pos_emb=pictures == 2)  # theirs has CLIP's full width
    if pictures == 2:
        weights["img_emb.emb_pos"] = ours["condition_embedder.image_embedder.pos_embed"]
        theirs.img_emb.emb_pos = torch.nn.Parameter(torch.zeros(1, 2 * IMAGE_TOKENS, WIDTH))
        for block in theirs.blocks:
            _attend_to_both_pictures(block.cross_attn)
    theirs.load_state_dict(weights)
    return theirs.eval()


def _attend_to_both_pictures(attention):
    """Patch DiffSynth's cross-attention to treat both pictures' tokens as image tokens.

    DiffSynth treats the last frame's tokens as text. In Wan's own code, all but the last 512 tokens belong to the
    pictures.
    """
    seen = SimpleNamespace(pictures=None)

    def without_last_picture(_, arguments):
        tokens, context = arguments
        seen.pictures = context[:, :-TEXT_TOKENS]
        return tokens, torch.cat([context[:, :IMAGE_TOKENS], context[:, -TEXT_TOKENS:]], dim=1)

    attention.register_forward_pre_hook(without_last_picture)
    for layer in (attention.k_img, attention.v_img):
        layer.register_forward_pre_hook(lambda *_: (seen.pictures,))
