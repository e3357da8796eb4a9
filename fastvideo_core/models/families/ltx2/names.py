"""Lightricks' own names for the layers that diffusers has renamed. ComfyUI and most trainers use them."""

import re

_IN_THE_TRANSFORMER = {
    "proj_in": "patchify_proj",
    "time_embed": "adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_IN_THE_CONNECTORS = {
    "connectors.text_proj_in": "text_embedding_projection.aggregate_embed",
    "connectors.video_text_proj_in": "text_embedding_projection.video_aggregate_embed",
    "connectors.audio_text_proj_in": "text_embedding_projection.audio_aggregate_embed",
    "connectors.video_connector": "video_embeddings_connector",
    "connectors.audio_connector": "audio_embeddings_connector",
    "transformer_blocks": "transformer_1d_blocks",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}


def original_name(name: str) -> str:
    """Translate a name in the transformer, or one in the connectors that begins with `connectors.`."""
    renamed = _IN_THE_CONNECTORS if name.startswith("connectors.") else _IN_THE_TRANSFORMER
    return re.sub(rf"({'|'.join(map(re.escape, renamed))})\b", lambda match: renamed[match[0]], name)
