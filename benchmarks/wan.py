"""Wan2.1's architectures at full width with seeded weights, saved as a diffusers folder."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

import fastvideo_core.models.tiny
from benchmarks.race import DEVICE, DTYPE

TINY = Path(fastvideo_core.models.tiny.__file__).parent / "weights"


@dataclass(frozen=True)
class Scale:
    height: int
    width: int
    text_layers: int
    clip_layers: int
    transformer_layers: int

    def __str__(self) -> str:
        return (
            f"frames of {self.width}x{self.height}; the whole VAE; {self.text_layers} of UMT5-XXL's 24 layers, "
            f"{self.clip_layers} of CLIP's 32, and {self.transformer_layers} of the 1.3B transformer's 30"
        )


SMALL = Scale(64, 112, text_layers=1, clip_layers=2, transformer_layers=1)
FULL = Scale(480, 832, text_layers=24, clip_layers=32, transformer_layers=30)


def save_model(folder: Path, scale: Scale) -> Path:
    """A T2V model that also has CLIP, so that it serves for i2v rows too. The tokenizer is the tiny model's."""
    torch.manual_seed(0)
    for name in ("tokenizer", "scheduler"):
        shutil.copytree(TINY / "i2v" / name, folder / name)
    index = json.loads((TINY / "i2v/model_index.json").read_text()) | {"_class_name": "WanPipeline"}
    (folder / "model_index.json").write_text(json.dumps(index))
    AutoencoderKLWan().save_pretrained(folder / "vae")
    text = UMT5Config(vocab_size=512, d_model=4096, d_kv=64, d_ff=10240, num_layers=scale.text_layers, num_heads=64)
    sizes = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16, "patch_size": 14}
    clip = CLIPVisionConfig(num_hidden_layers=scale.clip_layers, **sizes)
    with DEVICE:  # a CPU would take minutes to draw the full models' weights
        UMT5EncoderModel(text).to(DTYPE).save_pretrained(folder / "text_encoder")
        CLIPVisionModel(clip).save_pretrained(folder / "image_encoder")
        transformer = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=scale.transformer_layers)
        transformer.save_pretrained(folder / "transformer")
    CLIPImageProcessorPil().save_pretrained(folder / "image_processor")
    return folder
