"""Pushes shared files to the Hugging Face Hub. Its client finds the token, in HF_TOKEN or from `hf auth login`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hf

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.backoff import DENIED_STATUSES, describe_error, http_status, storage_errors
from fastvideo_core.files.file import download
from fastvideo_core.files.listing import existing_file
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.process.scratch import ScratchFolder

_COMMIT_MARK = " with fvflow"  # ends the title of each of our commits


class Upload(NamedTuple):
    url: str
    is_private: bool
    kept: list[str]  # the files that someone else has committed there, and that were therefore left alone


def check_can_push(repository: str, *, may_be_public: bool) -> None:
    """Refuse an upload that cannot work or that would publish without leave, before any file is written."""
    if hf.is_offline_mode():
        raise RequestError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it, or leave out --push-to.")
    if not hf.get_token():
        raise RequestError("Pushing needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    with _hub_errors(repository):
        if hf.HfApi().repo_exists(repository):
            _check_visibility(repository, may_be_public=may_be_public)


def push(repository: str, folder: Storage, names: list[str], title: str, *, may_be_public: bool) -> Upload:
    """Upload the files in one commit. Nothing there is deleted, and an existing repository keeps its visibility."""
    api = hf.HfApi()
    with _hub_errors(repository), ScratchFolder() as scratch:
        url = api.create_repo(repository, private=not may_be_public, exist_ok=True)
        info = _check_visibility(repository, may_be_public=may_be_public)
        kept = []
        for file in api.get_paths_info(repository, names, expand=True):
            if not (file.last_commit and file.last_commit.title.endswith(_COMMIT_MARK)):
                kept.append(file.path)
        operations = [
            hf.CommitOperationAdd(name, _local_path(folder, name, scratch)) for name in names if name not in kept
        ]
        if operations:
            api.create_commit(repository, operations, commit_message=title + _COMMIT_MARK, parent_commit=info.sha)
    return Upload(str(url), bool(info.private), kept)


def _local_path(folder: Storage, name: str, scratch: Path) -> Path:
    """Return the file on this machine. One in an object store is downloaded into `scratch`."""
    if folder.local:
        return Path(folder.root, name)
    copy = scratch / name_of(name)
    download(existing_file(join(folder.root, name)), copy)
    return copy


def _check_visibility(repository: str, *, may_be_public: bool) -> "hf.ModelInfo":
    info = hf.HfApi().model_info(repository, timeout=30)
    if not (info.private or may_be_public):
        raise RequestError(f"{repository} is public. To publish the files there, add --public.")
    return info


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except storage_errors(ValueError) as error:  # the client raises a ValueError for a card that the Hub rejects
        status = http_status(error)
        if status in DENIED_STATUSES:
            raise RequestError(
                f"The Hub refuses to write to {repository}, and answered {status}. Check the owner's name, and that "
                "the token may write there: `hf auth whoami`."
            ) from None
        raise WorkError(
            f"Cannot push to {repository} ({describe_error(error)}). Repeat the command: what is written or uploaded "
            "already is reused."
        ) from None
