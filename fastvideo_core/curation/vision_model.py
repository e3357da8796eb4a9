"""A captioner's or an embedder's files, pinned by their content."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_local, name_of
from fastvideo_core.keys import key_of
from fastvideo_core.models.hub import HubRepository
from fastvideo_core.models.repositories import Repository, open_repository
from fastvideo_core.process.cuda import has_cuda

_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja")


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
