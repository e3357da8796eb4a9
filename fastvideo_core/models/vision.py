"""Pretrained models that look at pictures: their files, and encoders that turn pictures and texts into unit vectors.

Importing this file does not import torch, so a flow's driver can pin a model and compute with its vectors.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.cache import Cache, in_batches
from fastvideo_core.files.locations import is_local, name_of
from fastvideo_core.keys import key_of
from fastvideo_core.models.hub import HubRepository
from fastvideo_core.models.repositories import Repository, open_repository
from fastvideo_core.process.hardware import has_cuda

Vectors = NDArray[np.floating[Any]]  # [N, D], or [D] for a single one

_MODEL_FILE_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja")
_CPU_BATCH_SIZE = 8  # a larger batch no longer fits in a core's cache
_GPU_BATCH_SIZE = 64
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|(?<=[。！？；])")


@dataclass(frozen=True)
class VisionModel:
    """The files of a model in transformers' format. `key` is a hash of their content, for use in cache keys."""

    name: str  # as tables show it
    key: str
    repository: Repository
    files: tuple[str, ...]

    @classmethod
    def pinned(cls, path: str, cache: Cache) -> Self:
        """Find the model at a Hub id or folder, and pin its current version. This may raise `HubUnreachableError`."""
        repository = open_repository(path, cache)
        files = tuple(name for name in repository.names() if "/" not in name and name.endswith(_MODEL_FILE_SUFFIXES))
        if "config.json" not in files or not any(name.endswith(".safetensors") for name in files):
            raise RequestError(f"{path} has no config.json with safetensors weights. Give a transformers model.")
        name = name_of(path) if is_local(path) else path
        if isinstance(repository, HubRepository):
            name = repository.repo_id
        return cls(name, key_of(files, repository.digests(files)), repository, files)

    def load(self, processor: Callable[[str], Any], network: Any) -> tuple[Any, Any]:
        """Return (processor, network), loaded by the given function and the given transformers class."""
        import torch

        folder = str(self.repository.fetch(self.files))
        on_cuda = has_cuda()
        precision = torch.float32
        if on_cuda:
            precision = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
        try:
            return processor(folder), network.from_pretrained(folder, dtype=precision).to("cuda" if on_cuda else "cpu")
        except (ImportError, ValueError, KeyError, TypeError, OSError) as error:
            raise RequestError(
                f"transformers cannot load {self.name} for this ({describe_error(error)}). Install what it names, "
                "or choose another model."
            ) from None


def unit_length(vectors: Vectors) -> Vectors:
    """Scale each vector to length 1, in float32."""
    values = vectors.astype(np.float32)
    scaled: Vectors = values / np.linalg.norm(values, axis=-1, keepdims=True).clip(min=1e-12)
    return scaled


def mean_direction(vectors: Vectors) -> Vectors:
    """Average unit vectors [N, D] to one unit vector [D]."""
    return unit_length(vectors.mean(axis=0, dtype=np.float32))


class PictureEncoder:
    """An image model with a pooled output, such as DINOv2, or the image half of CLIP or SigLIP."""

    def __init__(self, model: VisionModel) -> None:
        import torch
        from transformers import AutoImageProcessor, AutoModel

        self._processor, self._network = model.load(AutoImageProcessor.from_pretrained, AutoModel)
        if self._network.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
            self._network.to(torch.bfloat16)

    def embed(self, pictures: Sequence[Image], *, whole: bool = False) -> Vectors:
        """Return a unit vector for each picture. The model's own processor resizes and crops them.

        With `whole`, a picture is squeezed to the model's size instead. A crop would lose half of a wide frame.
        """
        options = {}
        if whole and getattr(self._processor, "do_center_crop", False):
            options = {"do_center_crop": False, "size": dict(self._processor.crop_size)}

        def forward(batch: list[Image]) -> Any:
            pixels = self._processor(images=batch, return_tensors="pt", **options)["pixel_values"]
            return self._encode_pixels(pixels.to(self._network.device, self._network.dtype))

        return self._in_batches(forward, pictures)

    def _encode_pixels(self, pixels: Any) -> Any:
        return getattr(self._network, "vision_model", self._network)(pixel_values=pixels)

    def _in_batches(self, forward: Callable[[list[Any]], Any], items: Sequence[Any]) -> Vectors:
        import torch

        size = _CPU_BATCH_SIZE if self._network.device.type == "cpu" else _GPU_BATCH_SIZE
        with torch.inference_mode():
            pooled = [forward(batch).pooler_output.flatten(1) for batch in in_batches(items, size)]
        return unit_length(torch.cat(pooled).float().cpu().numpy())


class PictureTextEncoder(PictureEncoder):
    """A model such as SigLIP or CLIP, whose vector of a picture is near the vectors of texts that describe it."""

    def __init__(self, model: VisionModel) -> None:
        from transformers import AutoTokenizer

        super().__init__(model)
        if not hasattr(self._network, "get_text_features"):
            raise RequestError(f"{model.name} does not read text. Give a model such as SigLIP or CLIP as --text-model.")
        self._tokenizer = AutoTokenizer.from_pretrained(model.repository.fetch(model.files))
        self._max_tokens: int = self._network.config.text_config.max_position_embeddings

    def embed_texts(self, texts: Sequence[str]) -> Vectors:
        """Return a unit vector for each text. A text too long for the model is read in pieces, which are averaged."""

        def forward(batch: list[str]) -> Any:
            # SigLIP was trained on padded text without an attention mask. CLIP never sees the padding.
            tokens = self._tokenizer(
                batch, padding="max_length", truncation=True, max_length=self._max_tokens, return_tensors="pt"
            )
            return self._network.get_text_features(input_ids=tokens["input_ids"].to(self._network.device))

        pieces = [self._pieces_that_fit(text.lower()) for text in texts]  # these models learned from lower case
        vectors = self._in_batches(forward, [piece for of_text in pieces for piece in of_text])
        ends = np.cumsum([len(of_text) for of_text in pieces])
        return np.stack([mean_direction(of_text) for of_text in np.split(vectors, ends[:-1])])

    def _encode_pixels(self, pixels: Any) -> Any:
        return self._network.get_image_features(pixel_values=pixels)

    def _pieces_that_fit(self, text: str) -> list[str]:
        """Halve a text until each piece fits the model: between sentences if possible, or else between words."""
        text = text.strip()
        if len(self._tokenizer(text, verbose=False)["input_ids"]) <= self._max_tokens or len(text) < 2:
            return [text]
        middle = len(text) // 2
        breaks = [match.end() for match in _SENTENCE_END.finditer(text) if match.end() < len(text)]
        breaks = breaks or [match.end() for match in re.finditer(r"\s+", text)] or [middle]
        split_at = min(breaks, key=lambda position: abs(position - middle))
        return self._pieces_that_fit(text[:split_at]) + self._pieces_that_fit(text[split_at:])
