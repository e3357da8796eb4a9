"""Reads, hashes or downloads whole input files, local or remote, and runs storage requests in parallel threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TypeVar

from fastvideo_core.files.archives import make_readable
from fastvideo_core.files.backoff import errors_redacted, with_backoff
from fastvideo_core.files.cache import Cache, in_batches
from fastvideo_core.files.file import BULK_BLOCK, File, download, open_stream
from fastvideo_core.files.locations import REQUESTS_IN_FLIGHT, is_local
from fastvideo_core.keys import key_of, sha256_of
from fastvideo_core.process.scratch import ScratchFolder

Item = TypeVar("Item")
Result = TypeVar("Result")

BULK_TRANSFERS = 16
_HASH_BLOCK = 1 << 22  # small, because many files are hashed at once


def concurrently(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int = BULK_TRANSFERS
) -> list[Result]:
    """Call an I/O-bound function on each item in a thread pool, and return the results in order."""
    if len(items) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return [result for batch in in_batches(items, 4096) for result in pool.map(function, batch)]
    finally:
        pool.shutdown(cancel_futures=True)


def filter_concurrently(test: Callable[[Item], object], items: Sequence[Item]) -> list[Item]:
    return list(compress(items, concurrently(test, items)))


def map_small_requests(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `concurrently`, but with more threads, for small requests whose time is nearly all latency."""
    return concurrently(function, items, REQUESTS_IN_FLIGHT)


@with_backoff
def read_bytes(file: File, cache: Cache) -> bytes:
    with errors_redacted(), open_stream(make_readable(file, cache), BULK_BLOCK) as stream:
        return stream.read()


@with_backoff
def content_digest(file: File, cache: Cache) -> str:
    if file.pictures:
        return key_of(concurrently(partial(content_digest, cache=cache), file.pictures))
    with errors_redacted(), open_stream(make_readable(file, cache), _HASH_BLOCK) as stream:
        return sha256_of(stream)


def cached_digest(file: File, cache: Cache) -> str:
    """Return the file's SHA-256, which is computed once for each version of it."""
    return cache.get_or_compute(f"digest:{file.fingerprint}", partial(content_digest, file, cache))


@contextmanager
def local_copy_of(file: File, cache: Cache) -> Iterator[File]:
    """Yield a local file as it is, or a temporary download of a remote file, which is deleted after the block."""
    file = make_readable(file, cache)
    sources = [source for source in file.pictures or [file] if not is_local(source.url)]
    if not sources:
        yield file
        return
    with ScratchFolder() as folder:
        copies = {
            source: File(f"{folder}/{number}", source.size, source.stamp) for number, source in enumerate(sources)
        }
        concurrently(lambda source: download(source, Path(copies[source].url)), sources)
        yield replace(file, pictures=tuple(copies[source] for source in sources)) if file.pictures else copies[file]
