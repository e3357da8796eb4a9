"""Tiny random models of the real architectures that measure videos: DINOv2 and SigLIP."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SIDE = 32
MAX_TOKENS = 64
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def picture_model(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(image_size=SIDE, patch_size=8, initializer_range=0.2, **_LAYERS)
    transformers.Dinov2Model(config).save_pretrained(folder)
    crop = {"height": SIDE, "width": SIDE}
    transformers.BitImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=crop).save_pretrained(folder)
    return str(folder)


def text_model(folder, seed=0):
    """Its tokenizer has one token for each character."""
    torch.manual_seed(seed)
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<unk>", *string.printable])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    layers = _LAYERS | {"intermediate_size": 64}
    text = {"vocab_size": len(vocabulary), "max_position_embeddings": MAX_TOKENS, "bos_token_id": 0, "eos_token_id": 0}
    vision = {"image_size": SIDE, "patch_size": 8}
    config = transformers.SiglipConfig(text_config=layers | text, vision_config=layers | vision)
    transformers.SiglipModel(config).save_pretrained(folder)
    transformers.SiglipImageProcessorPil(size={"height": SIDE, "width": SIDE}).save_pretrained(folder)
    return str(folder)
