"""Content keys and seeds. Both are pure functions of their arguments, on every machine and Python version."""

import hashlib
import json
from typing import Any, BinaryIO

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def key_of(*values: Any) -> str:
    """Return a 96-bit key, in hex, of values that JSON can hold."""
    return hashlib.blake2b(_encode(values).encode(), digest_size=12).hexdigest()


def seed_of(seed: int, subject: str, purpose: str) -> int:
    """Derive the seed for one purpose and subject. It has 63 bits, so that it fits an int64 column."""
    return int(key_of(seed, subject, purpose)[:16], 16) >> 1


def uniform(seed: int, subject: str, purpose: str) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the arguments."""
    return (seed_of(seed, subject, purpose) >> 10) / 2**53  # 53 of the 63 bits, which a float holds exactly


def sha256_of(stream: BinaryIO) -> str:
    """Hash a stream in 4 MiB blocks. `hashlib.file_digest` reads 256 KiB, and on S3 each read can be a request."""
    digest = hashlib.sha256()
    while block := stream.read(1 << 22):
        digest.update(block)
    return digest.hexdigest()
