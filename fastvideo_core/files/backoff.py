"""Which errors come from storage, and retrying those that may pass."""

import errno

import tenacity

from fastvideo_core.files.locations import redact

# Matched by name, since importing these clients would slow every command.
_CLIENT_PACKAGES = frozenset({"aiohttp", "botocore", "aiobotocore", "httpx", "httpx2", "http"})
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_LASTING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG)
_LASTING_STATUSES = (401, 403)  # of HTTP


def is_storage_error(error: BaseException) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    return isinstance(error, OSError) or bool(packages & _CLIENT_PACKAGES)


def _may_pass(error: BaseException) -> bool:
    lasting = isinstance(error, _LASTING) or getattr(error, "errno", None) in _LASTING_ERRNOS
    lasting |= getattr(error, "status", None) in _LASTING_STATUSES
    return is_storage_error(error) and not lasting and "Credentials" not in type(error).__name__


def describe(error: BaseException) -> str:
    """An error in one line that is safe to store."""
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))[:1000]


with_backoff = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=tenacity.wait_exponential(multiplier=0.25, max=8) + tenacity.wait_random(0, 0.25),
    stop=tenacity.stop_after_attempt(7) | tenacity.stop_after_delay(60),
    reraise=True,
)
