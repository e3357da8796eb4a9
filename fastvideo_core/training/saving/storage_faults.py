"""Storage that fails while work is only in memory: an outage is waited out, and a full disk ends the run."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import tenacity

from fastvideo_core.errors import WorkError
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.locations import is_local

Result = TypeVar("Result")

_OUTAGE_SECONDS = 600


def patiently(write: Callable[[], Result]) -> Result:
    """Retry as `with_backoff` does, but for longer: to give up is to lose the steps since the last checkpoint."""

    def has_lasted(state: tenacity.RetryCallState) -> bool:
        now = state.seconds_since_start or 0
        return bool(now - vars(state).setdefault("first_failure", now) > _OUTAGE_SECONDS)

    retried: Any = with_backoff(write)
    result: Result = retried.retry_with(stop=has_lasted)()
    return result


@contextmanager
def full_disk_errors(location: str) -> Iterator[None]:
    """Turn a full disk or quota into a `WorkError`, since a retry would only fill it again."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = "" if is_local(location) else f" in {tempfile.gettempdir()} ($TMPDIR)"
        raise WorkError(
            f"Cannot write to {location}: {error.strerror}. Earlier checkpoints and exports are kept. Free some "
            f"space{where}, and run the same command again."
        ) from None
