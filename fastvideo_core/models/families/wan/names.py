"""Translates diffusers' names for Wan's layers to the authors' names, which ComfyUI and most trainers use."""

import re

_PROJECTIONS = {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o", "add_k_proj": "k_img", "add_v_proj": "v_img"}

LORA_LAYERS = {
    "self_attention": tuple(f"attn1.{name}" for name in list(_PROJECTIONS)[:4]),
    "cross_attention": tuple(f"attn2.{name}" for name in _PROJECTIONS),
    "feed_forward": ("ffn.net.0.proj", "ffn.net.2"),
}
# Parts of the names, diffusers' and Wan's own, of the layers that only a model with an image encoder has.
IMAGE_LAYERS = ("add_k_proj", "add_v_proj", "norm_added_k", "image_embedder", "k_img", "v_img", "img_emb")
_BLOCK_NAMES = _PROJECTIONS | {"attn1": "self_attn", "attn2": "cross_attn", "net.0.proj": "0", "net.2": "2"}
_BLOCK_NAMES |= {"norm2": "norm3", "norm_added_k": "norm_k_img", "scale_shift_table": "modulation"}
_OTHER_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
    "proj_out": "head.head",
    "scale_shift_table": "head.modulation",
}


def original_name(name: str) -> str:
    renamed = _BLOCK_NAMES if name.startswith("blocks.") else _OTHER_NAMES
    return re.sub(rf"\b({'|'.join(map(re.escape, renamed))})\b", lambda match: renamed[match[0]], name)
