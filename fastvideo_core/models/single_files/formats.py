"""`SingleFileFormats` is what a family knows of its single files, and `Tensors` is what it reads them from."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fastvideo_core.errors import RequestError
from fastvideo_core.models.headers import NUMBER_FORMATS, Header, StoredTensor, read_header

Config = dict[str, Any]

# The GGUF types that diffusers can dequantise.
_GGUF_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS")
_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")
_WEIGHT_SCALE = re.compile(r"(.+)\.(scale_weight|weight_scale)")  # ComfyUI's older name, and its newer one
# Tensors that are no weights: ComfyUI's notes on quantisation and on attention's kernel, the scales of activations,
# which fvflow does not quantise, and the model's name, which Kijai's files hold as model_type.NAME.
_NOTES = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|comfy_attention\.config|scale_input|input_scale)$|^model_type\.")


class NumberFormatError(RequestError):
    """A file is whole, but stores its numbers in a way that fvflow cannot read."""


class Tensors(dict[str, StoredTensor]):
    """Tensors of single files, by name. Asking for one that is absent refuses the files."""

    def __init__(self, headers: Sequence[Header], tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__(tensors)
        self.headers = headers

    @classmethod
    def of(cls, *paths: Path) -> "Tensors":
        """List the files' tensors without ComfyUI's prefix, each weight with its scale. The first file counts most."""
        headers = list(map(read_header, paths))
        tensors = dict[str, StoredTensor]()
        for header in reversed(headers):
            stored = {_PREFIX.sub("", name): tensor for name, tensor in header.tensors.items()}
            for name in list(stored):
                scaled = _WEIGHT_SCALE.fullmatch(name)
                weight = f"{scaled[1]}.weight" if scaled else ""
                if weight in stored:
                    stored[weight] = stored[weight]._replace(scale=stored.pop(name))
                elif _NOTES.search(name):
                    del stored[name]
            tensors |= stored
        return cls(headers, tensors)

    def __missing__(self, name: str) -> StoredTensor:
        raise self.refusal(f"it lacks the tensor {name}", "Download it again.")

    def refusal(self, reason: str, remedy: str) -> RequestError:
        return RequestError(f"Cannot use {self.headers[0].path}: {reason}. {remedy}")

    def renamed(self, rename: Callable[[str], str | None]) -> "Tensors":
        """Rename each tensor. Those for which `rename` returns None are left out."""
        return Tensors(self.headers, {new: tensor for name, tensor in self.items() if (new := rename(name))})

    def count(self, prefix: str) -> int:
        """Count the numbered modules under a prefix, such as "blocks"."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
        return len({match[1] for match in map(pattern.match, self) if match})

    def stated_config(self, section: str) -> Config:
        """Return a section of the config that a file's metadata may hold."""
        for header in self.headers:
            with suppress(KeyError, TypeError, ValueError):
                return dict(json.loads(header.metadata["config"])[section])
        return {}

    def check_names(self, expected: Iterable[str], remedy: str) -> None:
        """Refuse the files unless they hold exactly these tensors."""
        expected = set(expected)
        if unknown := self.keys() - expected:
            raise self.refusal(f"{len(unknown)} of its tensors are of another model, such as {min(unknown)}", remedy)
        if missing := expected - self.keys():
            raise self.refusal(f"it lacks {len(missing)} tensors, such as {min(missing)}", "Download it again.")

    def check_readable(self) -> None:
        """Refuse files that are cut short, or whose numbers are stored in a way that fvflow cannot read."""
        remedy = "Use a file in 16 bits or fp8."
        for header in self.headers:
            header.check_whole()
        for name, tensor in self.items():
            if tensor.dtype not in (*NUMBER_FORMATS, *_GGUF_TYPES):
                raise NumberFormatError(f"Cannot use {tensor.path}: its {name} is stored as {tensor.dtype}. {remedy}")
            scale = tensor.scale
            if scale and not (scale.dtype in NUMBER_FORMATS and _scales_rows(scale.shape, tensor.shape)):
                raise NumberFormatError(f"Cannot use {tensor.path}: its {name} has scales for blocks. {remedy}")


def _scales_rows(scale: tuple[int, ...], weight: tuple[int, ...]) -> bool:
    return math.prod(scale) == 1 or (len(weight) == 2 and scale in ((weight[0],), (weight[0], 1)))


def renamer(rules: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that applies each regex and its replacement to a name, in order."""

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return rename


class Format(NamedTuple):
    """How one component is stored in single files."""

    description: str  # for users, such as "Wan VAE"
    entry: tuple[str, str]  # its library and class, as in model_index.json
    select: Callable[[Tensors], Tensors | None]  # its tensors under its library's names. None if the file has none
    config: Callable[[Tensors], Config]  # its config.json, from the selected tensors
    usual_name: str = ""  # a regex for the names under which it is published
    lookalike: str = ""  # a regex for the names of other models' files that have the same shapes
    variant: str = ""  # a word that its name should have if the transformer's name has it, and only then
    is_split: bool = False  # whether the transformer's file may hold a part of it, and another file the rest


class SingleFileFormats(ABC):
    """A family's single files. Nothing here may import torch."""

    formats: Mapping[str, Format]  # by component. That of "transformer" serves the second expert too
    tokenizer_class: str  # in transformers

    def format_of(self, component: str) -> Format:
        return self.formats[component.removesuffix("_2")]

    def tensors(self, component: str, paths: Sequence[Path]) -> Tensors | None:
        """List a component's tensors under its library's names. None if the files do not hold that component."""
        return self.format_of(component).select(Tensors.of(*paths))

    def has_experts(self, transformer: Config) -> bool | None:
        """Tell whether a transformer is one of two experts. None if its tensors cannot tell."""
        return False

    def says_expert(self, file_name: str, transformer: Config) -> bool:
        """Tell whether a file's name, which says neither high nor low, is that of a model with two experts."""
        return False

    @abstractmethod
    def companions(self, transformer: Config) -> Sequence[str]:
        """Name the other components with weights that a transformer needs."""

    @abstractmethod
    def needs(self, component: str, configs: Mapping[str, Config]) -> Mapping[str, tuple[Any, Any]]:
        """Describe what a component must share with the transformer: by name, its own value and the needed one."""

    @abstractmethod
    def published(self, transformer: Config) -> str | None:
        """Return the Hub id of a model that has this transformer's companions. None if it has unpublished sizes."""

    @abstractmethod
    def index_fields(self, configs: Mapping[str, Config]) -> Config:
        """Return the fields of model_index.json besides the components."""

    @abstractmethod
    def small_components(self, configs: Mapping[str, Config], file_name: str) -> dict[str, tuple[str, Config]]:
        """Return the class and the config of the scheduler, and of any image processor."""

    @abstractmethod
    def tokenizer_files(self, text_encoder: Path) -> dict[str, Callable[[], bytes]]:
        """Return picklable functions that make the tokenizer's files, by name. Empty if the file has no vocabulary."""
