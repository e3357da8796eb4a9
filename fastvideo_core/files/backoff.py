"""Which errors come from storage, and retrying those that may pass."""

import errno
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, cast

import tenacity

from fastvideo_core.files.locations import redact

# Matched by name, since importing these clients would slow every command.
_CLIENT_PACKAGES = frozenset({"aiohttp", "botocore", "aiobotocore", "httpx", "httpx2", "http"})
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG, errno.ENOSYS)
_PERMANENT_STATUSES = (401, 403, 404)  # of HTTP

_ATTEMPTS = 7
_SECONDS_AFTER_FIRST_FAILURE = 60
_LONGEST_WAIT = 300  # the length of the Hub's rate-limit window
_growing_wait = tenacity.wait_exponential(multiplier=0.25, max=8) + tenacity.wait_random(0, 0.25)


def storage_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the errors of disks, object stores and web servers, and any `others`, for `except storage_errors():`.

    Only the clients that are imported by now are covered. An `except` clause makes this call after the failure.
    """
    roots = (*Exception.__subclasses__(), *RuntimeError.__subclasses__())
    return OSError, *others, *(kind for kind in roots if kind.__module__.partition(".")[0] in _CLIENT_PACKAGES)


def is_storage_error(error: BaseException) -> bool:
    return isinstance(error, storage_errors())


def http_status(error: BaseException) -> int | None:
    """Return the HTTP status of an error. aiohttp's hold it themselves; those of httpx and the Hub, in a response."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _is_temporary(error: BaseException) -> bool:
    is_permanent = isinstance(error, _PERMANENT) or getattr(error, "errno", None) in _PERMANENT_ERRNOS
    is_permanent |= http_status(error) in _PERMANENT_STATUSES
    return is_storage_error(error) and not is_permanent and "Credentials" not in type(error).__name__


def describe_error(error: BaseException) -> str:
    """Put an error in one line that is safe to store."""
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))[:1000]


def redacted_copy(error: BaseException) -> OSError:
    """Return an error without any URL's secrets, which is retried as the original would be."""
    copy: Any = OSError(describe_error(error))
    if isinstance(error, FileNotFoundError):
        copy = FileNotFoundError(redact(str(error)))
    copy.status = http_status(error)
    copy.headers = {"Retry-After": str(round(max(0, _retry_after(error))))}
    return cast(OSError, copy)


def _retry_after(error: BaseException | None) -> float:
    """The seconds that the server asked for, as a number or as a date."""
    headers = getattr(getattr(error, "response", error), "headers", None)
    value = str(headers.get("Retry-After", "")).strip() if headers else ""
    with suppress(ValueError):
        return float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0


def _wait(state: tenacity.RetryCallState) -> float:
    asked = _retry_after(state.outcome.exception() if state.outcome else None)
    return max(_growing_wait(state), min(asked, _LONGEST_WAIT))


def _should_give_up(state: tenacity.RetryCallState) -> bool:
    """Say whether to give up. Time counts from the first failure, since a sound transfer may itself be long."""
    first_failure: float = vars(state).setdefault("first_failure", time.monotonic())
    return state.attempt_number >= _ATTEMPTS or time.monotonic() - first_failure >= _SECONDS_AFTER_FIRST_FAILURE


with_backoff = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_temporary), wait=_wait, stop=_should_give_up, reraise=True
)
