"""A vision model's files, pinned by their content, and the embeddings by which reframed copies are found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from PIL.Image import Image

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local, name_of
from fastvideo_core.keys import key_of
from fastvideo_core.models.hub import HubRepository
from fastvideo_core.models.repositories import Repository, open_repository
from fastvideo_core.process.hardware import has_cuda

_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja")

FRAMES = 3


@dataclass(frozen=True)
class VisionModel:
    """One version of a model in transformers' format."""

    name: str  # as the table shows it
    key: str
    repository: Repository
    files: tuple[str, ...]

    @classmethod
    def pinned(cls, path: str, cache: Cache) -> Self:
        repository = open_repository(path, cache)
        files = tuple(name for name in repository.names() if "/" not in name and name.endswith(_SUFFIXES))
        if "config.json" not in files or not any(name.endswith(".safetensors") for name in files):
            raise RequestError(f"{path} has no config.json with safetensors weights. Give a model of transformers'.")
        name = (
            repository.repo_id if isinstance(repository, HubRepository) else name_of(path) if is_local(path) else path
        )
        return cls(name, key_of(files, repository.digests(files)), repository, files)

    def load(self, processor: Callable[[str], Any], network: Any) -> tuple[Any, Any]:
        import torch

        folder, on_cuda = str(self.repository.fetch(self.files)), has_cuda()
        precision = (
            torch.float32 if not on_cuda else torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
        )
        try:
            return processor(folder), network.from_pretrained(folder, dtype=precision).to("cuda" if on_cuda else "cpu")
        except (ImportError, ValueError, KeyError, TypeError, OSError) as error:
            raise RequestError(
                f"transformers cannot load {self.name} for this ({describe(error)}). Install what it names, or choose "
                "another model."
            ) from None


class Embedder:
    """An image model with a pooled output, such as DINOv2, or the image half of CLIP or SigLIP."""

    def __init__(self, model: VisionModel) -> None:
        self._model = model

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        from transformers import AutoImageProcessor, AutoModel

        processor, network = self._model.load(AutoImageProcessor.from_pretrained, AutoModel)
        return processor, getattr(network, "vision_model", network)

    def embed(self, frames: Sequence[Image]) -> Any:
        """Return the mean direction of the frames', as float16 of length 1."""
        import torch
        import torch.nn.functional as F

        processor, network = self._loaded
        pixels = processor(images=list(frames), return_tensors="pt")["pixel_values"].to(network.device, network.dtype)
        with torch.inference_mode():
            pooled = network(pixel_values=pixels).pooler_output.flatten(1).float()
        return F.normalize(F.normalize(pooled).mean(dim=0), dim=0).half().cpu().numpy()
