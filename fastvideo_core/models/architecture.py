"""Checks that a component's files describe the network that is built for it, with nothing missing or left over.

diffusers and transformers only log such a difference, and then compute something else than the files' makers did.
"""

import inspect
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import diffusers
import torch

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from fastvideo_core.models.model import Model
from fastvideo_core.models.pipelines import is_switched_on
from fastvideo_core.models.weight_headers import StoredTensor, stored_tensors

# Tensors that published checkpoints hold, and that play no part in what we compute. By component:
_UNUSED_TENSORS = {
    # A whole language model's decoder and head, copies of the tied embedding, and ComfyUI's tokenizer.
    "text_encoder": r"^decoder\.|(^|\.)(lm_head|embed_tokens)\.weight$|^spiece_model$|(^|\.)vision_tower\.",
    # The rest of a whole CLIP.
    "image_encoder": r"^(visual_projection|text_projection|text_model)\.|^logit_scale$",
}
# In any component: tables that are computed from the config, and a norm that early conversions stored by mistake.
_ALWAYS_UNUSED = r"\.(position_ids|inv_freq)$|\.norm_added_q\."

# Fields that other programs write into a config.json, and that do not change the network.
_INERT_FIELDS = {
    "clip_output",
    "dtype",
    "torch_dtype",
    "model_type",
    "architectures",
    "exclude_lora_layers",
    "gradient_checkpointing",
    # These two describe a causal model's sampler, and its family reads them.
    "num_frames_per_block",
    "sliding_window_num_frames",
    # These matter only beside sink_size or r_embedder, which are refused.
    "rope_cache_policy",
    "r_embedder_fusion",
    "r_embedder_gate_value",
    "r_embedder_deltatime_type",
}


def checked_tensors(model: Model, component: str, folder: Path) -> dict[str, StoredTensor]:
    """List the stored tensors of one of diffusers' components, after holding them to its config.json."""
    stored = stored_tensors(model, component, folder)
    module_class = getattr(diffusers, model.index[component][-1])
    config = read_config(folder / "config.json")  # the model's own may be cut to one block
    _check_fields(folder, config, module_class, model.geometry.text_length)
    with torch.device("meta"):
        module = module_class.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    buffers = {name for name, _ in module.named_buffers()}
    check_keys(
        component,
        folder,
        missing=shapes.keys() - stored.keys(),
        misshapen=[name for name, shape in shapes.items() if name in stored and stored[name].shape != shape],
        unexpected=stored.keys() - shapes.keys() - buffers,
    )
    return stored


def check_keys(
    component: str, folder: Path, *, missing: Collection[str], misshapen: Collection[str], unexpected: Iterable[str]
) -> None:
    """Refuse a component whose files differ from its config in any of these ways."""
    if missing:
        raise RequestError(f"{folder} lacks {len(missing)} weights, such as {min(missing)}. Download the model again.")
    if misshapen:
        raise RequestError(
            f"{folder} lacks {len(misshapen)} weights of the shapes that its config gives, such as {min(misshapen)}. "
            "Download the model again."
        )
    unused = re.compile("|".join(filter(None, [_ALWAYS_UNUSED, _UNUSED_TENSORS.get(component)])))
    if unknown := [name for name in unexpected if not unused.search(name)]:
        raise RequestError(
            f"{folder} holds {len(unknown)} tensors that its architecture has no place for, such as {min(unknown)}. "
            "Without them it would compute something else than it was trained to. Use a model without such "
            "additions, or the config.json that belongs to these weights."
        )


def _check_fields(folder: Path, config: dict[str, Any], module_class: type, text_length: int) -> None:
    known = {*inspect.signature(module_class).parameters, *_INERT_FIELDS}
    for name, value in config.items():
        is_about_the_file = name.startswith("_") or name.endswith("_version")
        if name in known or is_about_the_file or (name, value) == ("text_len", text_length):
            continue
        if is_switched_on(value):
            raise RequestError(
                f"{folder / 'config.json'} sets {name} to {value}, which {module_class.__name__} does not implement. "
                "Use another model, or delete that field if it does not change what the model computes."
            )
