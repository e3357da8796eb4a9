"""Downloads models from the Hugging Face Hub, and falls back on this machine's caches when the Hub is unreachable."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # which imports each of its parts only when that is first used
import tenacity

from fastvideo_core.errors import FvflowError, RequestError, WorkError
from fastvideo_core.files.backoff import (
    DENIED_STATUSES,
    describe_error,
    http_status,
    is_storage_error,
    storage_errors,
    with_backoff,
)
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import cached_digest, concurrently
from fastvideo_core.files.file import local_file
from fastvideo_core.files.storage import Storage, copy_file

log = logging.getLogger(__name__)

_SHA256 = re.compile(r"[0-9a-f]{64}")
_RATE_LIMITED = 429
_RATE_LIMIT_SECONDS = 900  # the longest total wait: three of the Hub's rate-limit windows


class HubUnreachableError(RequestError):
    """The Hub cannot be reached, or must not be, and the cache lacks the model."""


@dataclass(frozen=True)
class HubRepository:
    """One commit of a model on the Hub."""

    repo_id: str
    commit: str
    cache: Cache
    sha256: dict[str, str | None]  # by file name. The Hub lists digests only for large files

    @classmethod
    def pin(cls, repo_id: str, revision: str, cache: Cache) -> "HubRepository":
        """Resolve the revision to a commit. If the Hub cannot be reached, use the last commit that was cached."""
        key = f"hub:{repo_id}@{revision}"
        listing = cache.get(key)
        if listing and listing["commit"] == revision:  # the revision is itself a commit, which cannot change
            return cls(repo_id, revision, cache, listing["sha256"])
        try:
            listing = _fetch_listing(repo_id, revision)
        except storage_errors() as error:
            listing = listing or _cached_listing(repo_id, revision, cache)
            if listing is None or _http_status(error) in DENIED_STATUSES:
                raise _error_for_user(error, repo_id, revision) from None
            if listing["commit"] != revision:
                cause = "HF_HUB_OFFLINE is set" if hf.is_offline_mode() else "The Hub did not answer"
                log.warning("%s; using %s at commit %s.", cause, repo_id, listing["commit"])
        else:
            cache.remember({key: listing, f"hub:{repo_id}@{listing['commit']}": listing})
            _cache_revision(repo_id, revision, _cache_dirs(cache)[0])
        return cls(repo_id, listing["commit"], cache, listing["sha256"])

    @property
    def pinned(self) -> str:
        return f"{self.repo_id}@{self.commit}"

    def stamp(self) -> str:
        return self.pinned  # a cache key for the whole model: no file can change within a commit

    def content_key(self, names: Sequence[str]) -> str:
        return self.pinned  # a cache key for these files, which the commit identifies without a download

    def names(self) -> list[str]:
        return sorted(self.sha256)

    def fetch(self, names: Sequence[str]) -> Path:
        snapshots = _snapshot_folders(self.repo_id, self.commit, self.cache)
        for snapshot in snapshots:
            if all((snapshot / name).exists() for name in names):
                return snapshot

        @with_backoff
        def download(name: str) -> None:
            target = snapshots[0] / name  # in the cache that downloads go to
            source = snapshots[-1] / name  # in Hugging Face's default cache, which may have the file already
            if source.exists() and not target.exists():
                with suppress(OSError), Storage(str(target.parent)).writing(target.name) as partial:
                    copy_file(source, partial)  # if this fails, the file is downloaded after all
            hf.hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=_cache_dirs(self.cache)[0])

        try:
            concurrently(download, names)
        except Exception as error:
            is_refused = _http_status(error) in (*DENIED_STATUSES, _RATE_LIMITED)
            if is_storage_error(error) and (hf.is_offline_mode() or is_refused):
                raise _error_for_user(error, self.repo_id, self.commit) from None
            raise
        return snapshots[0]

    def digests(self, names: Sequence[str]) -> list[str]:
        return [self.sha256[name] or local_digest(self.fetch([name]) / name, self.cache) for name in names]


def local_digest(path: Path, cache: Cache) -> str:
    return cached_digest(local_file(str(path), path.stat()), cache)


def _cache_dirs(cache: Cache) -> list[Path]:
    """List any cache folder that the user chose, and then Hugging Face's own. Downloads go to the first."""
    from huggingface_hub.constants import HF_HUB_CACHE

    default = Path(HF_HUB_CACHE).absolute()
    return [cache.root.absolute() / "hub", default] if cache.is_user_chosen else [default]


def _snapshot_folders(repo_id: str, commit: str, cache: Cache) -> list[Path]:
    """Build the path of the commit's folder in each cache. `hf.snapshot_download` gives none before it has files."""
    from huggingface_hub.file_download import repo_folder_name

    name = repo_folder_name(repo_id=repo_id, repo_type="model")
    return [cache_dir / name / "snapshots" / commit for cache_dir in _cache_dirs(cache)]


def _cached_commit(repo_id: str, revision: str, cache_dir: Path) -> str | None:
    from huggingface_hub.errors import RevisionResolutionError

    resolve = hf.HfApi().resolve_revision
    with suppress(RevisionResolutionError):
        return resolve(repo_id, revision=revision, cache_dir=cache_dir, local_files_only=True).resolved
    return None


def _cached_listing(repo_id: str, revision: str, cache: Cache) -> dict[str, Any] | None:
    """List the files that `hf download` or any library has cached. They may be only a part of the repository."""
    commits = (_cached_commit(repo_id, revision, cache_dir) for cache_dir in _cache_dirs(cache))
    for commit in filter(None, commits):
        sha256: dict[str, str | None] = {}
        for snapshot in _snapshot_folders(repo_id, commit, cache):
            for path in filter(Path.is_file, snapshot.rglob("*")):
                blob = path.readlink().name if path.is_symlink() else ""  # a large file's blob is named by its digest
                sha256[path.relative_to(snapshot).as_posix()] = blob if _SHA256.fullmatch(blob) else None
        if sha256:
            return {"commit": commit, "sha256": sha256}
    return None


def _cache_revision(repo_id: str, revision: str, cache_dir: Path) -> None:
    """Store the revision's commit in Hugging Face's cache, for offline machines.

    A commit that is already stored there is left alone, since other programs may rely on it.
    """
    from huggingface_hub.errors import RevisionResolutionError

    if not _cached_commit(repo_id, revision, cache_dir):
        with suppress(OSError, RevisionResolutionError):
            hf.HfApi().resolve_revision(repo_id, revision=revision, cache_dir=cache_dir)


def _http_status(error: BaseException | None) -> int | None:
    """Find an error's HTTP status. The client may give it only as the cause of a "not in the cache" error."""
    if error is None:
        return None
    return http_status(error) or _http_status(error.__cause__)


def _error_for_user(error: BaseException, repo_id: str, revision: str) -> FvflowError:
    failure = f"Cannot get the model {repo_id} from the Hugging Face Hub"
    if hf.is_offline_mode():
        return HubUnreachableError(
            f"{failure}: HF_HUB_OFFLINE is set, and the cache lacks files of it. Where there is a network, and with "
            f"the same HF_HOME, run `hf download {repo_id} --revision {revision}`."
        )
    status = _http_status(error)
    if status in DENIED_STATUSES:
        return RequestError(
            f"{failure}, which answered {status}. Check the id and the revision. If the model is gated or private, "
            "accept its licence on its page, and set HF_TOKEN on every node to a token that may read it."
        )
    if status == _RATE_LIMITED:
        return WorkError(f"{failure}, which limits this address's requests. Set HF_TOKEN, or run again later.")
    cause = describe_error(error)
    return HubUnreachableError(f"{failure} ({cause}). Check the network and run again, or give a local folder.")


def _rate_limit_wait_seconds(attempt: tenacity.RetryCallState) -> float:
    """Read the wait from the Hub's RateLimit header, or from a mirror's Retry-After."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    error: Any = attempt.outcome and attempt.outcome.exception()
    limit = parse_ratelimit_headers(error.response.headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1
    retry_after = error.response.headers.get("Retry-After", "")
    return int(retry_after) + 1 if retry_after.isdecimal() else min(60, 2.0**attempt.attempt_number)


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: _http_status(error) == _RATE_LIMITED),
    wait=_rate_limit_wait_seconds,
    stop=tenacity.stop_before_delay(_RATE_LIMIT_SECONDS) | tenacity.stop_after_attempt(10),
    before_sleep=lambda attempt: log.warning("The Hub limits requests; waiting %.0f s.", attempt.upcoming_sleep),
    reraise=True,
)
@tenacity.retry(  # server errors are retried only briefly, since a cached model can stand in
    retry=tenacity.retry_if_exception(lambda error: (_http_status(error) or 0) >= 500),
    wait=tenacity.wait_exponential(multiplier=0.5),
    stop=tenacity.stop_after_attempt(4),
    reraise=True,
)
def _fetch_listing(repo_id: str, revision: str) -> dict[str, Any]:
    """Ask the Hub for a revision's commit, and for the digests of its files."""
    from huggingface_hub.errors import HFValidationError

    try:
        info = hf.HfApi().model_info(repo_id, revision=revision, files_metadata=True, timeout=30)
    except HFValidationError as error:
        raise RequestError(f"The model is neither a folder nor a Hub id. {error}") from None
    sha256 = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or []}
    return {"commit": info.sha, "sha256": sha256}
