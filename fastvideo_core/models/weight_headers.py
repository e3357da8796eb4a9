"""What the headers of a component's safetensors files say. No weights are read, and nothing here needs torch."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from fastvideo_core.errors import RequestError

if TYPE_CHECKING:
    from fastvideo_core.models.model import Model

DIFFUSERS_STEM = "diffusion_pytorch_model"
_TRANSFORMERS_STEM = "model"

# fp8 without scales is an ordinary number format, which any loader converts correctly.
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
# What ComfyUI, compressed-tensors, torchao, quanto, bitsandbytes, GPTQ and AWQ store beside a quantised weight.
_QUANTISATION_KEY = re.compile(
    r"(^|\.)(scale_(weight|input)|(weight|input)[._]+scale\w*|weight_zero_point|scaled_fp8|comfy_quant"
    r"|absmax|quant_map|SCB|qweight|qzeros|w?scales)$"
)


class StoredTensor(NamedTuple):
    """One entry of a header."""

    path: Path
    dtype: str  # as safetensors names it, such as BF16
    shape: tuple[int, ...]


def stored_tensors(model: Model, component: str, folder: Path) -> dict[str, StoredTensor]:
    """List the tensors that the component's library would load from its folder. Refuse quantised weights."""
    tensors = _read_headers(_weight_files(model, component, folder))
    _refuse_quantised(model, component, tensors)
    return tensors


def check_local_weights(model: Model, components: Iterable[str]) -> None:
    """Refuse quantised components, going by the files that are already on this machine. Nothing is downloaded.

    This comes before any stored result is reused, because the result may have been computed without the scales.
    """
    root = model.fetch([])
    for component in components:
        if component in model.configs:
            paths = _weight_files(model, component, root / component)
            _refuse_quantised(model, component, _read_headers(path for path in paths if path.exists()))


def first_weight_file(library: str, exists: Callable[[str], bool]) -> str:
    """Name the file that a library opens in a component's folder: all of the weights, or the index of their shards."""
    is_transformers = library == "transformers"
    whole = f"{_TRANSFORMERS_STEM if is_transformers else DIFFUSERS_STEM}.safetensors"
    index = f"{whole}.index.json"
    # Where there are both, transformers prefers the whole file and diffusers the shards.
    if not exists(index) or (is_transformers and exists(whole)):
        return whole
    return index


def shards_named_by(index: Path) -> list[Path]:
    try:
        return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(f"Cannot load {index} ({error!r}). Download the model again.") from None


def _weight_files(model: Model, component: str, folder: Path) -> list[Path]:
    """List the files that the library loads, whatever lies beside them."""
    first = folder / first_weight_file(model.index[component][0], lambda name: (folder / name).exists())
    return shards_named_by(first) if first.suffix == ".json" else [first]


def _read_headers(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    entry = file.get_slice(name)
                    tensors[name] = StoredTensor(path, entry.get_dtype(), tuple(entry.get_shape()))
        except (OSError, SafetensorError) as error:
            raise RequestError(f"Cannot load {path} ({error}). Download the model again.") from None
    return tensors


def _refuse_quantised(model: Model, component: str, tensors: Mapping[str, StoredTensor]) -> None:
    signs = [f"{tensor.path.name} has {name}" for name, tensor in tensors.items() if _QUANTISATION_KEY.search(name)]
    signs += [
        f"{name} is stored as {tensor.dtype}"
        for name, tensor in tensors.items()
        if name.endswith("weight") and tensor.dtype not in _FLOAT_DTYPES
    ]
    if model.configs.get(component, {}).get("quantization_config"):
        signs.append("its config.json has a quantization_config")
    if signs:
        raise RequestError(
            f"The {component} of {model.name} is quantised ({signs[0]}), and fvflow cannot compute with such "
            f"weights. Replace its {component} folder by the published one, in bf16, fp16 or fp32."
        )
