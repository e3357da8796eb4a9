"""Whether a worker has the disk space for a shard, asked before it encodes any of it."""

import errno
import shutil
import socket
import tempfile
from collections.abc import Callable

from rich.filesize import decimal

from fastvideo_core.errors import RequestError
from fastvideo_core.preprocess.guards import free_bytes, scratch_needed
from fastvideo_core.preprocess.jobs import ShardJob


def check_room(job: ShardJob, output: str, clips_ahead: int, finish_uploads: Callable[[], None]) -> None:
    """The output's disk was checked for the whole run, but something else may have filled it since."""
    if (free := free_bytes(output)) is not None and job.file_bytes > free:
        raise OSError(errno.ENOSPC, f"No space left on the disk of {output}: a shard needs {decimal(job.file_bytes)}")
    scratch, needed = tempfile.gettempdir(), scratch_needed(job, output, clips_ahead)
    if needed > shutil.disk_usage(scratch).free:
        finish_uploads()
        if needed > (free := shutil.disk_usage(scratch).free):
            raise RequestError(
                f"A worker on {socket.gethostname()} needs {decimal(needed)} in {scratch} for {job.name}, and "
                f"{decimal(free)} is free there. Set TMPDIR to a larger disk, on a cluster before Ray starts; or "
                "lower --max-shard-mb."
            )
