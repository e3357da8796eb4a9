"""A transformer's safetensors files, read a tensor or a few rows at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.models.model import Model

STEM = "diffusion_pytorch_model"
WHOLE = f"{STEM}.safetensors"
SHARD_INDEX = f"{WHOLE}.index.json"


class WeightFiles:
    """The stored weights of one transformer, by their names."""

    def __init__(self, model: Model, component: str) -> None:
        self._folder = model.fetch([component]) / component
        self._paths: dict[str, str] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for path in _files_in(self._folder):
            try:
                with safe_open(path, "pt") as file:
                    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            except (FileNotFoundError, SafetensorError) as error:
                raise RequestError(f"Cannot load {path} ({error}). Download the model again.") from None
            self._shapes |= shapes
            self._paths |= dict.fromkeys(shapes, str(path))

    def check(self, wanted: Mapping[str, Tensor]) -> None:
        """Refuse the files unless they hold each of these weights, in its shape."""
        if wrong := [name for name, tensor in wanted.items() if self._shapes.get(name) != tuple(tensor.shape)]:
            raise RequestError(
                f"{self._folder} lacks {len(wrong)} weights of the shapes that its config gives, such as {wrong[0]}. "
                "Download the model again."
            )

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_slice(name)[rows]
        return tensor


def _files_in(folder: Path) -> list[Path]:
    """List the files that diffusers would load, whatever lies beside them."""
    if not (index := folder / SHARD_INDEX).exists():
        return [folder / WHOLE]
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, RecursionError) as error:
        raise RequestError(f"Cannot load {index} ({error!r}). Download the model again.") from None
