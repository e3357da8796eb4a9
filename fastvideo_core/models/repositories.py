"""Where a model's files come from: the Hub, or a folder or archive on any filesystem."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from fastvideo_core.errors import RequestError
from fastvideo_core.files import archives
from fastvideo_core.files.backoff import describe, is_storage_error, with_backoff
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, content_digest
from fastvideo_core.files.file import File, stat
from fastvideo_core.files.folder import Folder
from fastvideo_core.files.locations import is_local, name_of
from fastvideo_core.files.streams import download
from fastvideo_core.keys import key_of
from fastvideo_core.models.settings import HUB_ID, TINY_MODELS

log = logging.getLogger(__name__)

_TINY_WEIGHTS = Path(__file__).parent / "tiny" / "weights"


class Repository(Protocol):
    @property
    def pinned(self) -> str:
        """A `--model-path` that gives these files again."""

    def names(self) -> list[str]: ...

    def fetch(self, names: Sequence[str]) -> Path:
        """A folder on this machine that has at least these files. Each machine downloads a file once."""

    def digests(self, names: Sequence[str]) -> list[str]:
        """The SHA-256 of each file."""


def open_repository(model_path: str, cache: Cache) -> Repository:
    if model_path not in TINY_MODELS and (match := HUB_ID.fullmatch(model_path)):
        return HubRepository.pin(f"{match['owner']}/{match['name']}", match["revision"] or "main", cache)
    if archives.is_archive(name_of(model_path)) and (archive := stat(model_path)):
        return FileRepository(model_path, cache, archive)
    if is_local(model_path) and model_path not in TINY_MODELS and not os.path.isdir(model_path):
        raise RequestError(f"The model {model_path} is not a folder. Give a folder, a Hub id (owner/name) or a URL.")
    return FileRepository(model_path, cache)


@dataclass(frozen=True)
class FileRepository:
    pinned: str
    cache: Cache
    archive: File | None = None

    def names(self) -> list[str]:
        return list(self._folder().files)

    def fetch(self, names: Sequence[str]) -> Path:
        folder = self._folder()
        if is_local(folder.location):
            return Path(folder.location)
        # A new version of any file gives a new folder, so old and new weights never mix.
        mirror = f"models/{key_of([file.fingerprint for file in folder.files.values()])}"
        concurrently(lambda name: self.cache.once(f"{mirror}/{name}", partial(download, folder.files[name])), names)
        return self.cache.root / mirror

    def digests(self, names: Sequence[str]) -> list[str]:
        files = self._folder().files
        keys = {name: f"digest:{files[name].fingerprint}" for name in names}
        known = self.cache.recall(keys.values())
        if unknown := [name for name in names if keys[name] not in known]:
            root = self.fetch(unknown)
            digests = concurrently(lambda name: content_digest(File(str(root / name), 0, ""), self.cache), unknown)
            learned = dict(zip((keys[name] for name in unknown), digests, strict=True))
            self.cache.remember(learned)
            known |= learned
        return [known[keys[name]] for name in names]

    def _folder(self) -> Folder:
        if self.archive:
            root = archives.unpacked_folder(self.archive, self.cache)
            return Folder(str(next((index.parent for index in root.glob("*/model_index.json")), root)))
        return Folder(str(_TINY_WEIGHTS / TINY_MODELS[self.pinned]) if self.pinned in TINY_MODELS else self.pinned)


@dataclass(frozen=True)
class HubRepository:
    repo_id: str
    commit: str
    cache: Cache
    sha256: dict[str, str | None]  # by file; the Hub knows it for large files only

    @classmethod
    def pin(cls, repo_id: str, revision: str, cache: Cache) -> "HubRepository":
        """Resolve the revision to a commit. When the Hub cannot be reached, use the commit that it last had."""
        key = f"hub:{repo_id}@{revision}"
        known = cache.recall([key]).get(key)
        if known is None or known["commit"] != revision:
            try:
                known = _ask_hub(repo_id, revision)
            except Exception as error:
                if not is_storage_error(error):
                    raise
                if known is None:
                    raise RequestError(
                        f"Cannot get the model {repo_id} from the Hugging Face Hub ({describe(error)}). Check the id "
                        "and the network, set HF_TOKEN if it is gated, or give a local folder."
                    ) from None
                log.warning("The Hub did not answer; using %s at commit %s.", repo_id, known["commit"])
            cache.remember({key: known, f"hub:{repo_id}@{known['commit']}": known})
        return cls(repo_id, known["commit"], cache, known["sha256"])

    @property
    def pinned(self) -> str:
        return f"{self.repo_id}@{self.commit}"

    def names(self) -> list[str]:
        return sorted(self.sha256)

    def fetch(self, names: Sequence[str]) -> Path:
        from huggingface_hub import hf_hub_download

        cache_dir = self.cache.chosen and os.path.join(self.cache.chosen, "hub")
        get = with_backoff(lambda name: hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=cache_dir))
        return Path(concurrently(get, names)[0]).parents[names[0].count("/")]

    def digests(self, names: Sequence[str]) -> list[str]:
        return [
            self.sha256[name] or content_digest(File(str(self.fetch([name]) / name), 0, ""), self.cache)
            for name in names
        ]


def _ask_hub(repo_id: str, revision: str) -> dict[str, Any]:
    from huggingface_hub import HfApi

    info = HfApi().model_info(repo_id, revision=revision, files_metadata=True, timeout=30)
    return {
        "commit": info.sha,
        "sha256": {each.rfilename: each.lfs and each.lfs.sha256 for each in info.siblings or []},
    }
