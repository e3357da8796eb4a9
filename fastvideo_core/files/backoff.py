"""Recognises errors of disks, object stores and web servers, and retries the temporary ones with backoff."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import tenacity

from fastvideo_core.errors import FvflowError
from fastvideo_core.files.locations import redact

# The packages whose exceptions count as storage errors. They are matched by name, since importing them is slow.
_CLIENT_PACKAGES = frozenset({"aiohttp", "botocore", "aiobotocore", "httpx", "httpx2", "http"})
_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG, errno.ENOSYS)
DENIED_STATUSES = (401, 403, 404)  # of HTTP

_MAX_ATTEMPTS = 7
_MAX_RETRY_SECONDS = 60
_MAX_WAIT_SECONDS = 300  # the length of the Hub's rate-limit window
_exponential_wait = tenacity.wait_exponential(multiplier=0.25, max=8) + tenacity.wait_random(0, 0.25)


def storage_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the exception classes of storage failures, plus `others`, for use in `except storage_errors():`.

    Only client libraries that are already imported are covered. That suffices, because Python evaluates an `except`
    clause after the failure.
    """
    roots = (*Exception.__subclasses__(), *RuntimeError.__subclasses__())
    return OSError, *others, *(kind for kind in roots if kind.__module__.partition(".")[0] in _CLIENT_PACKAGES)


def is_storage_error(error: BaseException) -> bool:
    return isinstance(error, storage_errors())


def http_status(error: BaseException) -> int | None:
    """Return an error's HTTP status. aiohttp puts it on the error, while httpx and the Hub put it on a response."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _is_temporary(error: BaseException) -> bool:
    is_permanent = isinstance(error, _PERMANENT) or getattr(error, "errno", None) in _PERMANENT_ERRNOS
    is_permanent |= http_status(error) in DENIED_STATUSES
    return is_storage_error(error) and not is_permanent and "Credentials" not in type(error).__name__


def describe_error(error: BaseException) -> str:
    """Describe an error in one line, with the secrets of any URL removed."""
    return redact(" ".join(f"{type(error).__name__}: {error}".split()))[:1000]


def message_of(error: BaseException) -> str:
    """Return the message of one of our own errors, which is written for the user. Describe any other error."""
    return str(error) if isinstance(error, FvflowError) else describe_error(error)


@contextmanager
def errors_redacted() -> Iterator[None]:
    """Remove the secrets of signed URLs from any error raised in the block, since its traceback may reach a log."""
    try:
        yield
    except Exception as error:
        is_hub_error = type(error).__module__.startswith("huggingface_hub")  # callers need its original type
        redacted = redact(str(error))
        if is_hub_error or redacted == str(error):
            raise
        # The copy keeps what decides a retry, so it is retried exactly as the original would be.
        kind = next((kind for kind in _PERMANENT if isinstance(error, kind)), None)
        copy: Any = kind(redacted) if kind else OSError(describe_error(error))
        copy.errno = getattr(error, "errno", None)
        copy.status = http_status(error)
        copy.headers = {"Retry-After": str(round(max(0, _retry_after(error))))}
        raise copy from None


def _retry_after(error: BaseException | None) -> float:
    """Return the seconds to wait according to the Retry-After header, which holds a number or a date."""
    headers = getattr(getattr(error, "response", error), "headers", None)
    value = str(headers.get("Retry-After", "")).strip() if headers else ""
    with suppress(ValueError):
        return float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0


def _wait_seconds(state: tenacity.RetryCallState) -> float:
    requested = _retry_after(state.outcome.exception() if state.outcome else None)
    return max(_exponential_wait(state), min(requested, _MAX_WAIT_SECONDS))


def _should_give_up(state: tenacity.RetryCallState) -> bool:
    """Say whether to stop retrying. Time counts from the first failure, since a healthy transfer may be long."""
    first_failure: float = vars(state).setdefault("first_failure", time.monotonic())
    return state.attempt_number >= _MAX_ATTEMPTS or time.monotonic() - first_failure >= _MAX_RETRY_SECONDS


with_backoff = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_temporary), wait=_wait_seconds, stop=_should_give_up, reraise=True
)
