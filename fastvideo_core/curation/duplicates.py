"""Finding copies among a million clips without comparing all pairs.

Codes that agree in a random choice of their bits are sorted side by side, many times over. Only such neighbours are
compared in full. The fewer codes there are, the fewer bits must agree, and so the fewer copies are missed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_MOST_CODES = 8_000_000
_HASH_ROUNDS, _EMBEDDING_ROUNDS = 16, 160
_NEAR_BITS = 12
_PROBES = 16
_ALL_PAIRS_UP_TO = 20_000
_BLOCK = 1 << 16


def originals(
    hashes: Sequence[Hashes],
    seconds: Sequence[float],
    distance: float,
    embeddings: NDArray[Any] | None = None,
    cosine: float = 1,
    may_be_copy: Callable[[int, int], bool] = lambda copy, original: True,
) -> dict[int, int]:
    """Map each copy to the clip that is kept for it. Clips come best first, each with the hashes of all its frames.

    A clip is compared only with kept ones, so a chain of similar clips does not collapse into one.
    """
    candidates, found = defaultdict[int, set[int]](set), dict[int, int]()
    for pairs in (*_hash_pairs(hashes), *(() if embeddings is None else _embedding_pairs(embeddings, cosine))):
        for better, worse in pairs.tolist():
            candidates[worse].add(better)

    def are_copies(a: int, b: int) -> bool:
        if embeddings is not None and embeddings[a].astype(np.float32) @ embeddings[b] >= cosine:
            return True
        return _match(hashes[a], seconds[a], hashes[b], seconds[b], distance)

    for clip in sorted(candidates):
        kept = sorted({found.get(each, each) for each in candidates[clip]})
        if (
            original := next((each for each in kept if may_be_copy(clip, each) and are_copies(clip, each)), None)
        ) is not None:
            found[clip] = original
    return found


def _match(short: Hashes, short_seconds: float, long: Hashes, long_seconds: float, distance: float) -> bool:
    """Slide the shorter clip along the longer, and say whether at some place most of it has the same frames.

    Two takes of one still scene are alike at every place. So the best must also stand out, or be nearly exact.
    """
    if (short_seconds, len(short)) > (long_seconds, len(long)):
        short, short_seconds, long, long_seconds = long, long_seconds, short, short_seconds
    if (len(short) == 1) != (len(long) == 1):
        return False
    probes = np.linspace(0, len(short) - 1, min(_PROBES, len(short))).round().astype(int)
    bits = np.bitwise_count(short[probes, None] ^ long)
    rates = len(long) / long_seconds * short_seconds / len(short) if short_seconds else 1
    steps = (probes * rates).round().astype(int)
    places = np.arange(-(steps[-1] // 3), max(1, len(long) - 2 * steps[-1] // 3))[:, None] + steps
    inside = (places >= 0) & (places < len(long))
    matched = bits[np.arange(len(probes)), places.clip(0, len(long) - 1)] * inside
    best = (matched.sum(axis=1) / inside.sum(axis=1)).min()
    return bool(best <= (distance if len(short) == 1 else min(distance, (distance + bits.mean()) / 4)))


def _hash_pairs(hashes: Sequence[Hashes]) -> Iterator[NDArray[Any]]:
    if len(hashes) < 2:
        return
    step = math.ceil(sum(map(len, hashes)) / _MOST_CODES)
    codes = np.concatenate([each[min(step, len(each)) // 2 :: step] for each in hashes])
    counts = [len(range(min(step, len(each)) // 2, len(each), step)) for each in hashes]
    owners, random, pairs = np.repeat(np.arange(len(hashes), dtype=np.int32), counts), np.random.default_rng(0), []
    for _ in range(_HASH_ROUNDS):
        for first, second in _neighbours(codes, owners, random):
            near = np.bitwise_count(codes[first] ^ codes[second]) <= _NEAR_BITS
            pairs.append(np.unique(owners[first[near]].astype(np.int64) << 32 | owners[second[near]]))
    yield _unpacked(np.unique(np.concatenate(pairs)))


def _embedding_pairs(embeddings: NDArray[Any], cosine: float) -> Iterator[NDArray[Any]]:
    """`embeddings` is [N, D], with rows of length 1."""
    count, random = len(embeddings), np.random.default_rng(0)
    if count <= _ALL_PAIRS_UP_TO:
        exact = embeddings.astype(np.float32)
        for at in range(0, count, 1024):
            pairs = np.argwhere(exact @ exact[at : at + 1024].T >= cosine) + np.array([0, at])
            yield pairs[pairs[:, 0] < pairs[:, 1]]
        return
    owners, centre, found = np.arange(count, dtype=np.int32), embeddings[:_BLOCK].mean(axis=0, dtype=np.float32), []
    planes = random.standard_normal((embeddings.shape[1], 8 * 64), np.float32)
    blocks = (embeddings[at : at + _BLOCK] - centre for at in range(0, count, _BLOCK))
    codes = np.concatenate([np.packbits(block @ planes > 0, axis=1) for block in blocks]).view(np.uint64)
    for round in range(_EMBEDDING_ROUNDS):
        for first, second in _neighbours(codes[:, round % 8], owners, random, spare_bits=1):
            near = np.bitwise_count(codes[first] ^ codes[second]).sum(axis=1) <= 512 * 1.5 * math.acos(cosine) / math.pi
            found.append(first[near].astype(np.int64) << 32 | second[near])
    yield _unpacked(np.unique(np.concatenate(found)))


def _neighbours(codes: Hashes, owners: NDArray[Any], random: Any, spare_bits: int = 5) -> Iterator[tuple[Any, Any]]:
    """Pair each code with the first, and with the one before, of those that agree with it in some random bits."""
    width = len(codes).bit_length()
    mask = np.uint64(sum(1 << int(bit) for bit in random.choice(64, width + spare_bits, replace=False)))
    keys = codes & mask
    keys ^= keys >> np.uint64(31)
    keys *= np.uint64(0x9E3779B97F4A7C15)  # spreads those bits over the top ones, below which the position fits
    keys &= np.uint64(2**64 - 2**width)
    keys |= np.arange(len(codes), dtype=np.uint64)
    keys.sort()
    order = (keys & np.uint64(2**width - 1)).astype(np.int32)
    keys >>= np.uint64(width)
    later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    starts = np.maximum.accumulate(np.where(np.diff(later, prepend=-1) > 1, later - 1, 0))
    for earlier in (starts, later - 1):
        first, second = order[earlier], order[later]
        differ = owners[first] != owners[second]
        yield first[differ], second[differ]


def _unpacked(pairs: NDArray[Any]) -> NDArray[Any]:
    return np.stack([pairs >> 32, pairs & 0xFFFFFFFF], axis=1)
