"""Finds duplicates among up to a million clips without comparing all pairs.

Candidates come from locality-sensitive hashing: codes (frame hashes, or bits of embeddings) that agree in a random
choice of their bits are sorted side by side, many times over. The fewer codes there are, the fewer bits must agree, and
so the fewer copies are missed.

A fixed camera gives every recording of a scene nearly the same hashes. So each candidate is confirmed by comparing what
moves in the two clips' miniatures (tiny grey frames), at the alignment where they fit best.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.scan import MINIATURE_SIDE
from fastvideo_core.curation.settings import ClipFilterSettings
from fastvideo_core.files.rejections import Reason

Hashes = NDArray[np.uint64]

_MAX_CODES = 8_000_000
_HASH_ROUNDS = 16
_EMBEDDING_ROUNDS = 160
_NEAR_BITS = 12  # two frame hashes that differ in no more bits make their clips candidates
_HASHES_COMPARED = 16
_MAX_RECORDINGS = 32  # the most look-alike clips whose miniatures are compared with those of one clip
_ALL_PAIRS_UP_TO = 20_000  # embeddings; beyond that, they are hashed too
_EMBEDDINGS_PER_BLOCK = 1 << 16

# For comparing miniatures, whose pixels are called cells.
_MOTION_PROBES = 32  # how many evenly spaced frames (probes) of a clip are compared
_CELLS_FOR_ALIGNING = 64
_CONTRAST = 40  # every miniature is scaled to this contrast, which the grey levels below refer to
_MIN_CONTRAST = 8
_MIN_NOISE = 0.6
_MAX_NOISE = 4
_MAX_UNSHARED_MOTION = 0.06
_MAX_UNSHARED_CAMERA_MOTION = 0.12
_MAX_STILL_DIFFERENCE = 6
_MAX_BACKGROUND_DIFFERENCE = 3


def is_compared(clip: CuratedClip) -> bool:
    """Say whether a clip enters the search. Clips that the user dropped do, or a copy would take their place."""
    return clip.hashes is not None and (clip.keep or _is_unwanted(clip))


def mark_duplicates(
    clips: Sequence[CuratedClip],
    embeddings: Mapping[str, Any],
    settings: ClipFilterSettings,
    miniatures_of: Callable[[CuratedClip], Any],
) -> list[CuratedClip]:
    """Return the clips, with each copy marked as a duplicate of the best one. `embeddings` is keyed by clip id."""
    marked = _mark_copies_of_unwanted(clips)
    order = [index for index, clip in enumerate(marked) if is_compared(clip)]
    order.sort(key=lambda index: _rank(marked[index]))
    ranked = [marked[index] for index in order]
    vectors = None
    if embeddings:
        zeros = np.zeros_like(next(iter(embeddings.values())))
        vectors = np.stack([embeddings.get(clip.id, zeros) for clip in ranked])
    originals = find_originals(
        hashes=[clip.hashes for clip in ranked],
        seconds=[clip.hashed_seconds for clip in ranked],
        distance=settings.duplicate_distance,
        embeddings=vectors,
        cosine=settings.duplicate_cosine,
        may_be_copy=lambda copy, original: _may_drop_for(ranked[copy], ranked[original]),
        miniatures=lambda index: miniatures_of(ranked[index]),
    )
    for copy, original in originals.items():
        marked[order[copy]] = _as_duplicate(ranked[copy], ranked[original])
    return marked


def _is_unwanted(clip: CuratedClip) -> bool:
    """Say whether the user has dropped the footage itself. To delete a duplicate's row drops only that copy."""
    return clip.is_dropped_by_user and not clip.duplicate_of


def _rank(clip: CuratedClip) -> tuple[bool, bool, float, int]:
    """Sort key: footage that the user dropped, then kept clips that the user edited, then the highest quality."""
    is_edited_in_use = bool(clip.edits) and clip.was_kept and "keep" not in clip.edits
    return not _is_unwanted(clip), not is_edited_in_use, -clip.quality, len(clip.file_name)


def _may_drop_for(copy: CuratedClip, original: CuratedClip) -> bool:
    """Say whether `copy` may be dropped in favour of `original`. Setting `keep` never drops another kept clip."""
    if "keep" in copy.edits or ("keep" in original.edits and copy.was_kept):
        return False
    is_same_shot = (copy.file_name, copy.shot) == (original.file_name, original.shot)
    return not is_same_shot or copy.range == original.range


def _mark_copies_of_unwanted(clips: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Drop unwanted footage from every byte-identical file too, even when the duplicates stage is off."""
    unwanted = defaultdict[str, list[CuratedClip]](list)
    for clip in clips:
        if clip.digest and _is_unwanted(clip):
            unwanted[clip.digest].append(clip)
    marked = []
    for clip in clips:
        others = (other for other in unwanted.get(clip.digest, ()) if other.file_name != clip.file_name)
        original = next((other for other in others if other.overlaps(clip.range)), None) if clip.keep else None
        marked.append(_as_duplicate(clip, original) if original and _may_drop_for(clip, original) else clip)
    return marked


def _as_duplicate(clip: CuratedClip, original: CuratedClip) -> CuratedClip:
    detail = f"It is a copy of {original}{', which you dropped' if original.is_dropped_by_user else ''}."
    return replace(clip, reason=Reason.DUPLICATE.value, detail=detail, duplicate_of=original.id)


def find_originals(
    hashes: Sequence[Hashes],
    seconds: Sequence[float],
    distance: float,
    embeddings: NDArray[Any] | None = None,
    cosine: float = 1,
    may_be_copy: Callable[[int, int], bool] = lambda copy, original: True,
    miniatures: Callable[[int], NDArray[Any] | None] | None = None,
) -> dict[int, int]:
    """Map each copy's index to that of the clip kept in its place. Clips come best first, with a hash for each frame.

    A clip is compared only with kept clips, so a chain of similar clips does not collapse into one. `miniatures` reads
    a clip's miniatures, which tell a copy from another recording of the same scene.
    """
    candidates = defaultdict[int, set[int]](set)
    pair_blocks = list(_hash_pairs(hashes))
    if embeddings is not None:
        pair_blocks += _embedding_pairs(embeddings, cosine)
    for pairs in pair_blocks:
        for better, worse in pairs.tolist():
            candidates[worse].add(better)

    comparer = _ClipComparer(hashes, seconds, distance, embeddings, cosine, miniatures)
    originals: dict[int, int] = {}
    # For each kept clip, the kept clips that look like it. They share one list, since the search finds only a few.
    scenes: dict[int, list[int]] = {}
    for clip in sorted(candidates):
        kept = sorted({originals.get(other, other) for other in candidates[clip]})
        alike = [other for other in kept if comparer.look_alike(clip, other)]
        recordings = {recording for other in alike for recording in scenes.get(other, [other])}
        for recording in comparer.nearest(clip, recordings):
            if may_be_copy(clip, recording) and comparer.are_copies(clip, recording):
                originals[clip] = recording
                break
        if alike and clip not in originals:
            scenes[clip] = scenes.setdefault(alike[0], [alike[0]])
            scenes[clip].append(clip)
    return originals


@dataclass(eq=False)
class _ClipComparer:
    """Compares two clips, which are given by their indexes."""

    _hashes: Sequence[Hashes]
    _seconds: Sequence[float]
    _distance: float
    _embeddings: NDArray[Any] | None
    _cosine: float
    _miniatures: Callable[[int], NDArray[Any] | None] | None

    def __post_init__(self) -> None:
        if self._miniatures:
            self._miniatures = lru_cache(2 * _MAX_RECORDINGS)(self._miniatures)
        self._mean_picture = cache(self._read_mean_picture)

    def look_alike(self, a: int, b: int) -> bool:
        return self._embeddings_match(a, b) or self._hashes_match(a, b)

    def nearest(self, clip: int, others: set[int]) -> list[int]:
        """Order `others` best first. If there are too many, keep those whose mean picture is nearest the clip's."""
        ranked = sorted(others)
        if len(ranked) <= _MAX_RECORDINGS:
            return ranked
        pictures = np.stack([self._mean_picture(other) for other in ranked])
        distances = np.linalg.norm(pictures - self._mean_picture(clip), axis=1)
        return sorted(ranked[index] for index in np.argsort(distances, kind="stable")[:_MAX_RECORDINGS])

    def are_copies(self, a: int, b: int) -> bool:
        if not self._miniatures:
            return self.look_alike(a, b)
        first = self._read_miniatures(a)
        second = self._read_miniatures(b)
        if not first or not second:
            return False
        if self._hashes_match(a, b) and _are_same_recording(first, second):
            return True
        if not self._embeddings_match(a, b):
            return False
        # Miniatures cannot be compared with those of a reframed copy, so the embeddings decide.
        mirrored = ClipMiniatures(second.miniatures[:, :, ::-1], second.seconds)
        same_framings = [view for view in (second, mirrored) if _have_same_background(first, view)]
        return not same_framings or any(_are_same_recording(first, view) for view in same_framings)

    def _read_miniatures(self, clip: int) -> "ClipMiniatures | None":
        miniatures = self._miniatures(clip) if self._miniatures else None
        return None if miniatures is None else ClipMiniatures(miniatures, self._seconds[clip])

    def _read_mean_picture(self, clip: int) -> NDArray[Any]:
        miniatures = self._read_miniatures(clip)
        return miniatures.mean_picture() if miniatures else np.zeros(MINIATURE_SIDE**2, np.float32)

    def _embeddings_match(self, a: int, b: int) -> bool:
        embeddings = self._embeddings
        return embeddings is not None and bool(embeddings[a].astype(np.float32) @ embeddings[b] >= self._cosine)

    def _hashes_match(self, a: int, b: int) -> bool:
        """Slide the shorter clip along the longer, and say whether at some place most of it has the same frames."""
        a, b = sorted((a, b), key=lambda clip: (self._seconds[clip], len(self._hashes[clip])))
        short = self._hashes[a]
        long = self._hashes[b]
        if (len(short) == 1) != (len(long) == 1):
            return False
        probes = _probes(len(short), _HASHES_COMPARED)
        bits = np.bitwise_count(short[probes, None] ^ long)
        # The longer clip's frame rate, divided by the shorter clip's.
        rate = len(long) / self._seconds[b] * self._seconds[a] / len(short) if self._seconds[a] else 1
        if abs(rate - 1) > 0.01:  # another frame rate moves each frame a little in time
            padded = np.pad(bits, ((0, 0), (1, 1)), mode="edge")
            bits = np.minimum(bits, np.minimum(padded[:, :-2], padded[:, 2:]))
        alignments = _alignments((probes * rate).round().astype(int), len(long))
        is_inside = (alignments >= 0) & (alignments < len(long))
        matched = bits[np.arange(len(probes)), alignments.clip(0, len(long) - 1)] * is_inside
        return bool((matched.sum(axis=1) / is_inside.sum(axis=1)).min() <= self._distance)


def _hash_pairs(hashes: Sequence[Hashes]) -> Iterator[NDArray[Any]]:
    """Yield [N, 2] indexes of clips that have a frame with nearly the same hash."""
    if len(hashes) < 2:
        return
    step = math.ceil(sum(map(len, hashes)) / _MAX_CODES)
    subsampled = [frames[min(step, len(frames)) // 2 :: step] for frames in hashes]
    codes = np.concatenate(subsampled)
    owners = np.repeat(np.arange(len(hashes), dtype=np.int32), list(map(len, subsampled)))
    del subsampled  # a million views take more memory than the codes
    random = np.random.default_rng(0)
    pairs = []
    for _ in range(_HASH_ROUNDS):
        for first, second in _neighbours(codes, owners, random):
            near = np.bitwise_count(codes[first] ^ codes[second]) <= _NEAR_BITS
            pairs.append(np.unique(owners[first[near]].astype(np.int64) << 32 | owners[second[near]]))
    yield _split_pairs(np.unique(np.concatenate(pairs)))


def _embedding_pairs(embeddings: NDArray[Any], cosine: float) -> Iterator[NDArray[Any]]:
    """Yield [N, 2] indexes of clips whose embeddings may be within `cosine`. The embeddings are unit vectors."""
    count = len(embeddings)
    random = np.random.default_rng(0)
    if count <= _ALL_PAIRS_UP_TO:
        exact = embeddings.astype(np.float32)
        for start in range(0, count, 1024):
            pairs = np.argwhere(exact @ exact[start : start + 1024].T >= cosine) + np.array([0, start])
            yield pairs[pairs[:, 0] < pairs[:, 1]]
        return
    owners = np.arange(count, dtype=np.int32)
    centre = embeddings[:_EMBEDDINGS_PER_BLOCK].mean(axis=0, dtype=np.float32)
    packed_pairs = []
    # Each embedding's code says on which side of 512 random planes it lies. Differing bits estimate an angle.
    planes = random.standard_normal((embeddings.shape[1], 8 * 64), np.float32)
    starts = range(0, count, _EMBEDDINGS_PER_BLOCK)
    blocks = (embeddings[start : start + _EMBEDDINGS_PER_BLOCK] - centre for start in starts)
    codes = np.concatenate([np.packbits(block @ planes > 0, axis=1) for block in blocks]).view(np.uint64)
    for round in range(_EMBEDDING_ROUNDS):
        for first, second in _neighbours(codes[:, round % 8], owners, random, spare_bits=1):
            near = np.bitwise_count(codes[first] ^ codes[second]).sum(axis=1) <= 512 * 1.5 * math.acos(cosine) / math.pi
            packed_pairs.append(first[near].astype(np.int64) << 32 | second[near])
    yield _split_pairs(np.unique(np.concatenate(packed_pairs)))


def _neighbours(codes: Hashes, owners: NDArray[Any], random: Any, spare_bits: int = 5) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of indexes into `codes` that agree in a random choice of bits, and belong to different clips.

    Within each group that agrees, a code is paired with the group's first code and with its predecessor.
    """
    width = len(codes).bit_length()
    mask = np.uint64(sum(1 << int(bit) for bit in random.choice(64, width + spare_bits, replace=False)))
    keys = codes & mask
    keys ^= keys >> np.uint64(31)
    keys *= np.uint64(0x9E3779B97F4A7C15)  # hashes the chosen bits into the high bits
    # Put each code's index into the low `width` bits, so that one sort groups the codes and gives their order.
    keys &= np.uint64(2**64 - 2**width)
    keys |= np.arange(len(codes), dtype=np.uint64)
    keys.sort()
    order = (keys & np.uint64(2**width - 1)).astype(np.int32)
    keys >>= np.uint64(width)
    # `later` has the positions whose key equals the previous one, and `starts` the first position of each one's group.
    later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    starts = np.maximum.accumulate(np.where(np.diff(later, prepend=-1) > 1, later - 1, 0))
    for earlier in (starts, later - 1):
        first = order[earlier]
        second = order[later]
        differ = owners[first] != owners[second]
        yield first[differ], second[differ]


def _split_pairs(pairs: NDArray[Any]) -> NDArray[Any]:
    """Turn integers that each hold two 32-bit indexes into an [N, 2] array."""
    return np.stack([pairs >> 32, pairs & 0xFFFFFFFF], axis=1)


class ClipMiniatures(NamedTuple):
    """A clip's miniatures, as [frames, side, side], and its duration."""

    miniatures: NDArray[Any]
    seconds: float

    def mean_picture(self) -> NDArray[Any]:
        """Return the mean of the probed frames, as [side * side] grey levels."""
        mean: NDArray[Any] = _normalize(self.miniatures[_probes(len(self.miniatures))]).mean(axis=0)
        return mean


def _have_same_background(first: ClipMiniatures, second: ClipMiniatures) -> bool:
    difference = first.mean_picture() - second.mean_picture()
    return bool(np.median(np.abs(difference - np.median(difference))) <= _MAX_BACKGROUND_DIFFERENCE)


def _are_same_recording(first: ClipMiniatures, second: ClipMiniatures) -> bool:
    """Say whether, at some place of the longer clip, the same things move in the same way as in the shorter."""
    short, long = sorted((first, second), key=lambda clip: (clip.seconds, len(clip.miniatures)))
    pixels_a, pixels_b = _align(short, long)
    difference = (pixels_a - pixels_b).std(axis=0)
    noise = np.clip(2 * np.median(difference), _MIN_NOISE, _MAX_NOISE)
    motion = np.hypot(pixels_a.std(axis=0), pixels_b.std(axis=0))
    is_moving = motion > 2 * noise
    if not is_moving.any():
        return _are_same_picture(pixels_a.mean(axis=0), pixels_b.mean(axis=0))
    # The fraction of the motion that the two clips do not have in common.
    unshared = np.sum((difference[is_moving] - noise).clip(0) ** 2) / np.sum(motion[is_moving] ** 2)
    camera_moves = is_moving.mean() > 0.5
    return bool(unshared <= (_MAX_UNSHARED_CAMERA_MOTION if camera_moves else _MAX_UNSHARED_MOTION))


def _probes(frames: int, count: int = _MOTION_PROBES) -> NDArray[Any]:
    """Return the indexes of at most `count` evenly spaced frames."""
    return np.linspace(0, frames - 1, min(count, frames)).round().astype(int)


def _alignments(steps: NDArray[Any], frames: int) -> Any:
    """Slide a clip's probed frames along a longer clip, two thirds or more inside. Return [alignments, probes]."""
    return np.arange(-(steps[-1] // 3), max(1, frames - 2 * steps[-1] // 3))[:, None] + steps


def _align(short: ClipMiniatures, long: ClipMiniatures) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return some frames of the shorter clip and those of the longer that fit them best, each as [frames, cells]."""
    probes = _probes(len(short.miniatures))
    pixels_a = _normalize(short.miniatures[probes])
    pixels_b = _normalize(long.miniatures)
    rate = len(pixels_b) / long.seconds * short.seconds / len(short.miniatures) if short.seconds else 1
    alignments = _alignments((probes * rate).round().astype(int), len(pixels_b))
    best = alignments[np.argmin(_alignment_errors(pixels_a, pixels_b, alignments))]
    is_inside = (best >= 0) & (best < len(pixels_b))
    pixels_a = pixels_a[is_inside]
    best = best[is_inside]

    # A change of the frame rate moves each frame a little in time.
    reach = math.ceil(rate - 0.01)
    nearby = pixels_b[(best[:, None] + np.arange(-reach, reach + 1)).clip(0, len(pixels_b) - 1)]
    background_difference = (pixels_a - pixels_b[best]).mean(axis=0)
    errors = ((nearby - (pixels_a - background_difference)[:, None]) ** 2).sum(axis=2)
    return pixels_a, nearby[np.arange(len(pixels_a)), errors.argmin(axis=1)]


def _alignment_errors(pixels_a: NDArray[Any], pixels_b: NDArray[Any], alignments: NDArray[Any]) -> Any:
    """For each alignment, return how much the difference of the clips varies over time, in the cells that move most."""
    cells = np.argsort(pixels_a.var(axis=0) + pixels_b.var(axis=0))[-_CELLS_FOR_ALIGNING:]
    pixels_b = pixels_b[:, cells]
    is_inside = (alignments >= 0) & (alignments < len(pixels_b))
    sums = np.zeros((len(alignments), len(cells)), np.float32)
    squares = np.zeros_like(sums)
    for probe, frame in enumerate(pixels_a[:, cells]):
        difference = (pixels_b[alignments[:, probe].clip(0, len(pixels_b) - 1)] - frame) * is_inside[:, probe, None]
        sums += difference
        squares += difference**2
    counts = is_inside.sum(axis=1, keepdims=True)
    return (squares / counts - (sums / counts) ** 2).sum(axis=1)


def _are_same_picture(pixels_a: NDArray[Any], pixels_b: NDArray[Any]) -> bool:
    """Compare two still pictures. At an edge they may differ more, since resizing and cropping shift it a little."""
    side = math.isqrt(len(pixels_a))
    slope = np.hypot(*np.gradient(((pixels_a + pixels_b) / 2).reshape(side, side))).ravel()
    tone_curve = np.polynomial.Polynomial.fit(pixels_a, pixels_b, 2) if len(np.unique(pixels_a)) > 2 else None
    difference = pixels_b - (tone_curve(pixels_a) if tone_curve else pixels_a)
    allowed = _MAX_STILL_DIFFERENCE + 4 * np.median(np.abs(difference)) + slope / 4
    return bool(np.all(np.abs(difference) <= allowed))


def _normalize(miniatures: NDArray[Any]) -> NDArray[Any]:
    """Return [frames, cells] at a standard brightness and contrast, since a copy may have changed both."""
    levels = miniatures.reshape(len(miniatures), -1).astype(np.float32)
    levels -= levels.mean(axis=1, keepdims=True)
    levels *= _CONTRAST / levels.std(axis=1, keepdims=True).clip(_MIN_CONTRAST)
    return levels
