"""Loads the components of a model, and checks that their files describe the networks that are built for them.

diffusers and transformers only log a missing or left-over tensor, and then compute something else than was intended.
"""

import importlib
import inspect
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import RequestError
from fastvideo_core.models.defaults import Precision
from fastvideo_core.models.headers import StoredTensor
from fastvideo_core.models.model import Model
from fastvideo_core.models.stored_files import is_switched_on
from fastvideo_core.models.stored_weights import MappedFiles, StoredWeight, read_weight
from fastvideo_core.models.vsa import GATE
from fastvideo_core.models.vsa.sparsity import check_can_be_sparse, with_stored_gates

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# By component, a regex for tensors that published checkpoints hold and that we never use, so they may be left over.
_UNUSED_TENSORS = {
    # A whole language model's decoder and head, copies of the tied embedding, and ComfyUI's tokenizer.
    "text_encoder": r"^decoder\.|(^|\.)(lm_head|embed_tokens)\.weight$|^spiece_model$|(^|\.)vision_tower\.",
    # CLIP's text model and projections. Only its vision model is used.
    "image_encoder": r"^(visual_projection|text_projection|text_model)\.|^logit_scale$",
}
# In any component: tables that are computed from the config, and a norm that early conversions stored by mistake.
_ALWAYS_UNUSED = r"\.(position_ids|inv_freq)$|\.norm_added_q\."
# Gemma's layers for images, which single files may lack.
_NEVER_RUN = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")

# Fields that other programs write into a config.json, and that do not change the network.
_IGNORED_FIELDS = {
    *("dtype", "torch_dtype", "model_type", "architectures"),
    *("clip_output", "exclude_lora_layers", "gradient_checkpointing"),
    # These two describe a causal model's sampler, and its family reads them.
    *("num_frames_per_block", "sliding_window_num_frames"),
    # These have an effect only if the config also sets the field sink_size or r_embedder. diffusers implements
    # neither of those fields, so `_check_fields` refuses such a config anyway.
    *("rope_cache_policy", "r_embedder_fusion", "r_embedder_gate_value", "r_embedder_deltatime_type"),
}

for _library in (diffusers, transformers):
    _library.utils.logging.disable_progress_bar()
# diffusers warns that it leaves VSA's gates unused, but `load_module` loads them itself.
logging.getLogger("diffusers.models.modeling_utils").addFilter(lambda record: GATE not in record.getMessage())


def empty_transformer(model: Model, component: str, device: torch.device | str = "meta") -> Any:
    """Build diffusers' transformer from its config, without loading its weights."""
    with torch.device(device):
        network = getattr(diffusers, model.index[component][-1]).from_config(model.configs[component])
    if component in model.transformers and model.sparsity is not None:
        add_gates(network, model, model.sparsity)
    network.uses_audio = model.uses_audio  # for `Family.denoiser`, as in `load_module`
    return network


def add_gates(transformer: Any, model: Model, sparsity: float) -> dict[str, Tensor]:
    """Give each block a VSA gate of zeros, and return their weights by name. Only a `Denoiser` computes with them."""
    transformer.sparsity = sparsity
    width = model.family.transformer_size(model).width
    for block in getattr(transformer, model.family.blocks_name):
        gate = nn.Linear(width, width, device="meta", dtype=transformer.proj_out.weight.dtype)
        block.add_module(GATE, gate.to_empty(device=transformer.device))
    return {name: nn.init.zeros_(weight) for name, weight in transformer.named_parameters() if GATE in name}


def load_module(model: Model, component: str, precision: Precision, device: torch.device, name: str = "") -> Any:
    """Load a component, frozen and in evaluation mode. `name` overrides the class that model_index.json gives."""
    module_class = _class_of(model, component, name)
    if component in model.single_files:
        with explain_out_of_memory(component, precision):
            module = _load_single_files(model, component, module_class, DTYPES[precision], device)
    else:
        module = _load_folder(model, component, module_class, precision, device)
    module.uses_audio = model.uses_audio  # tells `Family.denoiser` whether to keep a transformer's audio layers
    return module


def stays_float32(module_class: Any, weight: str) -> bool:
    """Tell whether a class of diffusers keeps the weight of this name in float32 when it is loaded in 16 bits."""
    return not set(module_class._keep_in_fp32_modules or ()).isdisjoint(weight.split("."))


def _class_of(model: Model, component: str, name: str = "") -> Any:
    library, indexed_class = model.index[component]
    name = name or indexed_class
    if library == "transformers":
        return getattr(transformers, name)
    # For a class that diffusers does not export, model_index.json names the folder of its pipeline.
    return getattr(diffusers, name, None) or getattr(importlib.import_module(f"diffusers.pipelines.{library}"), name)


def _load_folder(model: Model, component: str, module_class: Any, precision: Precision, device: torch.device) -> Any:
    library = model.index[component][0]
    options: dict[str, Any] = {"torch_dtype": DTYPES[precision]}
    folder = model.fetch([component]) / component
    if library == "transformers":
        # transformers renames keys on loading, so only its report tells which are missing, misshapen or left over.
        model.stored_tensors(component)  # called only as a check: it raises if the weights are quantised
        # On a GPU, transformers would swap layers for kernels that it fetches from the Hub.
        options = {"dtype": DTYPES[precision], "use_kernels": False, "ignore_mismatched_sizes": True}
    else:
        _checked_tensors(model, component, folder)  # called only as a check
    if component != "vae" and device.type == "cuda":  # load straight onto the GPU, to spare each worker's host memory
        options["device_map"] = device
    with explain_out_of_memory(component, precision):
        try:
            module, report = module_class.from_pretrained(
                folder, use_safetensors=True, local_files_only=True, output_loading_info=True, **options
            )
        except (OSError, SafetensorError, ValueError) as error:
            raise RequestError(f"Cannot load {folder} ({error}). Download the model again.") from None
        _check_report(component, folder, report if library == "transformers" else report | {"unexpected_keys": ()})
        module.to(device)
        if component in model.transformers:
            _load_gates(module, with_stored_gates(model), component)
    return module.eval().requires_grad_(False)


def _load_single_files(
    model: Model, component: str, module_class: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """Dequantise one weight at a time onto the device.

    diffusers' `from_single_file` does not serve: it drops fp8 scales, and takes its config from the Hub.
    """
    folder = model.fetch([component]) / component
    config = read_config(folder / "config.json")
    is_transformers = model.index[component][0] == "transformers"
    stored = model.stored_tensors(component) if is_transformers else _checked_tensors(model, component, folder)
    weights = {}
    for name, tensor in stored.items():
        is_float32 = not is_transformers and stays_float32(module_class, name)
        weights[name] = read_weight(tensor, dtype=torch.float32 if is_float32 else dtype, device=device)
    if is_transformers:  # which renames and ties the weights itself
        options = {"dtype": dtype, "use_kernels": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
        options["device_map"] = device
        config = module_class.config_class.from_dict(config)
        module, report = module_class.from_pretrained(None, config=config, state_dict=weights, **options)
        _check_report(component, _place_of(model, component), report)
    else:
        with init_empty_weights():
            module = module_class.from_config(config)
        module.load_state_dict(weights, assign=True)
    module.to(device)
    if component in model.transformers:
        _load_gates(module, model, component)
    return module.eval().requires_grad_(False)


def _place_of(model: Model, component: str) -> Path:
    """Return the file or the folder that an error about a component's weights should name."""
    if component in model.single_files:
        return model.single_files[component][0]
    folder = model.fetch([component]) / component
    return folder.readlink() if folder.is_symlink() else folder


def _check_report(component: str, place: Path, report: Mapping[str, Any]) -> None:
    missing = [name for name in report["missing_keys"] if not _NEVER_RUN.search(name)]
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    _check_keys(component, place, missing=missing, misshapen=misshapen, unexpected=report["unexpected_keys"])


@torch.no_grad()
def _load_gates(transformer: Any, model: Model, component: str) -> None:
    if model.sparsity is not None:
        files = WeightFiles(model, component)
        for name, weight in add_gates(transformer, model, model.sparsity).items():
            weight.copy_(files.read(name))


@contextmanager
def explain_out_of_memory(component: str, precision: Precision) -> Iterator[None]:
    """Raise a `RequestError` if the GPU runs out of memory while a component is moved to it."""
    try:
        yield
    except torch.OutOfMemoryError:  # a smaller batch would not help
        raise RequestError(
            f"The {component} does not fit the GPU in {precision}. Use a lower precision, a larger "
            "--gpus-per-worker, or a GPU with more free memory."
        ) from None


class WeightFiles:
    """Reads a transformer's weights from its files, by name. Files that do not match their config are refused."""

    def __init__(self, model: Model, component: str) -> None:
        self._component = component
        self._place = _place_of(model, component)
        self._stored = _checked_tensors(model, component, model.fetch([component]) / component)
        self._width = model.family.transformer_size(model, component).width
        self._mapped = MappedFiles()

    def check(self, expected: Mapping[str, Tensor]) -> None:
        """Refuse the files unless they hold each of these weights, in its shape."""
        present = expected.keys() & self._stored.keys()
        missing = [name for name in expected.keys() - present if GATE not in name]
        misshapen = [name for name in present if self._stored[name].shape != tuple(expected[name].shape)]
        _check_keys(self._component, self._place, missing=missing, misshapen=misshapen, unexpected=())

    def names_for_fastvideo(self) -> list[str]:
        """List the stored weights that an export must copy: diffusers ignores them, but FastVideo's I2V needs them."""
        return [name for name in self._stored if ".norm_added_q." in name]

    def stored(self, name: str) -> StoredWeight:
        """Return a weight as it lies in its file: mapped and unread, with its scale or GGUF type."""
        if GATE in name and name not in self._stored:  # the VSA gates of a dense model are zeros, as in FastVideo
            shape = (self._width,) if name.endswith(".bias") else (self._width, self._width)
            return StoredWeight(torch.zeros(shape), shape)
        return self._mapped.weight(self._stored[name])

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Read some rows of a weight, dequantised. The result is a copy, and keeps no file mapped."""
        if name not in self._stored:
            return self.stored(name).data[rows]
        return read_weight(self._stored[name], rows)


def _checked_tensors(model: Model, component: str, folder: Path) -> dict[str, StoredTensor]:
    """List the stored tensors of a diffusers component, after checking them against its config.json."""
    stored = model.stored_tensors(component)
    module_class = _class_of(model, component)
    # Not `model.configs`: after `Model.with_one_block`, that describes one block, while the files hold all blocks.
    config = read_config(folder / "config.json")
    _check_fields(folder, config, module_class, model.geometry.text_length)
    with torch.device("meta"):
        module = module_class.from_config(config)
    # Neither field tells alone: a dense base model may carry its LoRA's metadata, or be about to get its gates.
    records_gates = model.metadata.vsa_sparsity is not None and model.base_sparsity is not None
    has_gates = records_gates or any(GATE in name for name in stored)
    if component in model.transformers and has_gates:
        check_can_be_sparse(model, f"Use a model that has no {GATE} weights.")
        add_gates(module, model, sparsity=0)
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    buffers = {name for name, _ in module.named_buffers()}
    misshapen = [name for name, shape in shapes.items() if name in stored and stored[name].shape != shape]
    unexpected = stored.keys() - shapes.keys() - buffers
    missing = shapes.keys() - stored.keys()
    _check_keys(component, _place_of(model, component), missing=missing, misshapen=misshapen, unexpected=unexpected)
    return stored


def _check_keys(
    component: str, folder: Path, *, missing: Collection[str], misshapen: Collection[str], unexpected: Iterable[str]
) -> None:
    """Refuse a component that has missing or misshapen tensors, or unexpected ones not known to be harmless."""
    if missing:
        raise RequestError(f"{folder} lacks {len(missing)} weights, such as {min(missing)}. Download the model again.")
    if misshapen:
        raise RequestError(
            f"{folder} lacks {len(misshapen)} weights of the shapes that its config gives, such as {min(misshapen)}. "
            "Download the model again."
        )
    unused = re.compile("|".join(filter(None, [_ALWAYS_UNUSED, _UNUSED_TENSORS.get(component)])))
    unknown = [name for name in unexpected if not unused.search(name)]
    if unknown:
        raise RequestError(
            f"{folder} holds {len(unknown)} tensors that its architecture has no place for, such as {min(unknown)}. "
            "Without them it would compute something else than it was trained to. Use a model without such "
            "additions, or the config.json that belongs to these weights."
        )


def _check_fields(folder: Path, config: dict[str, Any], module_class: type, text_length: int) -> None:
    """Refuse a config that switches on a field which the module's class would silently ignore."""
    supported = {*inspect.signature(module_class).parameters, *_IGNORED_FIELDS}
    for name, value in config.items():
        is_metadata = name.startswith("_") or name.endswith("_version")
        is_supported = name in supported or is_metadata or (name, value) == ("text_len", text_length)
        if not is_supported and is_switched_on(value):
            raise RequestError(
                f"{folder / 'config.json'} sets {name} to {value}, which {module_class.__name__} does not implement. "
                "Use another model, or delete that field if it does not change what the model computes."
            )
