"""A transformer's safetensors files, read a tensor or a few rows at a time."""

from collections.abc import Mapping

from safetensors import safe_open
from torch import Tensor

from fastvideo_core.models.architecture import check_keys, checked_tensors
from fastvideo_core.models.model import Model
from fastvideo_core.models.weight_headers import DIFFUSERS_STEM

STEM = DIFFUSERS_STEM
WHOLE = f"{STEM}.safetensors"
SHARD_INDEX = f"{WHOLE}.index.json"


class WeightFiles:
    """The stored weights of one transformer, by their names. Files that do not match their config are refused."""

    def __init__(self, model: Model, component: str) -> None:
        self._component = component
        self._folder = model.fetch([component]) / component
        self._stored = checked_tensors(model, component, self._folder)

    def check(self, wanted: Mapping[str, Tensor]) -> None:
        """Refuse the files unless they hold each of these weights, in its shape."""
        present = wanted.keys() & self._stored.keys()
        misshapen = [name for name in present if self._stored[name].shape != tuple(wanted[name].shape)]
        check_keys(self._component, self._folder, missing=wanted.keys() - present, misshapen=misshapen, unexpected=())

    def unused(self) -> list[str]:
        """Name the stored weights that diffusers ignores, and without which FastVideo does not load an I2V model."""
        return [name for name in self._stored if ".norm_added_q." in name]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        with safe_open(self._stored[name].path, "pt") as file:
            tensor: Tensor = file.get_slice(name)[rows]
        is_fp8 = tensor.element_size() == 1  # which torch can hardly compute with, and bfloat16 holds exactly
        return tensor.bfloat16() if is_fp8 else tensor
