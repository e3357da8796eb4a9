"""Finding copies among a million clips without comparing all pairs.

Codes that agree in a random choice of their bits are sorted side by side, many times over. Only such neighbours are
compared in full. The fewer codes there are, the fewer bits must agree, and so the fewer copies are missed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.scan import MINIATURE_SIDE
from fastvideo_core.curation.settings import ClipFilterSettings
from fastvideo_core.files.rejections import Reason

Hashes = NDArray[np.uint64]

_MOST_CODES = 8_000_000
_HASH_ROUNDS, _EMBEDDING_ROUNDS = 16, 160
_NEAR_BITS = 12
_PROBES = 16
_MOST_TAKES = 32  # of one scene, with which a clip is compared in full
_ALL_PAIRS_UP_TO = 20_000
_BLOCK = 1 << 16
_MOTION_PROBES = 32
_CELLS_FOR_ALIGNING = 64
_CONTRAST = 40  # every miniature is given this one, which the levels below refer to
_LEAST_CONTRAST = 8
_LEAST_NOISE = 0.6
_MOST_NOISE = 4
_MOST_UNSHARED_MOTION = 0.06
_MOST_UNSHARED_CAMERA_MOTION = 0.12
_MOST_STILL_DIFFERENCE = 6
_MOST_BACKGROUND_DIFFERENCE = 3


def is_compared(clip: CuratedClip) -> bool:
    """Footage that the user has dropped is compared too, or a copy of it would take its place."""
    return clip.hashes is not None and (clip.keep or _is_unwanted(clip))


def without_copies(
    clips: Sequence[CuratedClip],
    embeddings: Mapping[str, Any],
    settings: ClipFilterSettings,
    miniatures_of: Callable[[CuratedClip], Any],
) -> list[CuratedClip]:
    """Mark each copy as a duplicate of the clip that stands for it. `embeddings` are by the clips' ids."""
    chosen = _without_identical_to_unwanted(clips)
    order = sorted((at for at, clip in enumerate(chosen) if is_compared(clip)), key=lambda at: _rank(chosen[at]))
    ranked = [chosen[at] for at in order]
    vectors = None
    if embeddings:
        unknown = np.zeros_like(next(iter(embeddings.values())))
        vectors = np.stack([embeddings.get(each.id, unknown) for each in ranked])

    def may_be_copy(copy: int, original: int) -> bool:
        return _may_give_way(ranked[copy], ranked[original])

    seconds = [each.hashed_seconds for each in ranked]
    limits = settings.duplicate_distance, vectors, settings.duplicate_cosine
    hashes = [each.hashes for each in ranked]
    copies = find_originals(hashes, seconds, *limits, may_be_copy, lambda at: miniatures_of(ranked[at]))
    for copy, original in copies.items():
        chosen[order[copy]] = _as_copy(ranked[copy], ranked[original])
    return chosen


def _is_unwanted(clip: CuratedClip) -> bool:
    """Say whether the user has dropped the footage itself. To delete a duplicate's row drops only that copy."""
    return clip.is_dropped_by_user and not clip.duplicate_of


def _rank(clip: CuratedClip) -> tuple[bool, bool, float, int]:
    """Unwanted footage comes first, then a clip that was in use when the user edited it, and then the best."""
    is_edited_in_use = bool(clip.edits) and clip.was_kept and "keep" not in clip.edits
    return not _is_unwanted(clip), not is_edited_in_use, -clip.quality, len(clip.file_name)


def _may_give_way(copy: CuratedClip, original: CuratedClip) -> bool:
    """To set `keep` on one clip never drops another that the table kept."""
    if "keep" in copy.edits or ("keep" in original.edits and copy.was_kept):
        return False
    are_pieces_of_one_shot = (copy.file_name, copy.shot) == (original.file_name, original.shot)
    return not are_pieces_of_one_shot or copy.range == original.range


def _without_identical_to_unwanted(clips: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Unwanted seconds stay out of every file with the same bytes, even when no duplicates are looked for."""
    unwanted = defaultdict[str, list[CuratedClip]](list)
    for clip in clips:
        if clip.digest and _is_unwanted(clip):
            unwanted[clip.digest].append(clip)
    chosen = []
    for clip in clips:
        others = (each for each in unwanted.get(clip.digest, ()) if each.file_name != clip.file_name)
        original = next((each for each in others if each.shares_seconds(clip.range)), None) if clip.keep else None
        chosen.append(_as_copy(clip, original) if original and _may_give_way(clip, original) else clip)
    return chosen


def _as_copy(clip: CuratedClip, original: CuratedClip) -> CuratedClip:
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
    """Map each copy to the clip that is kept for it. Clips come best first, each with the hashes of all its frames.

    A clip is compared only with kept ones, so a chain of similar clips does not collapse into one. `miniatures` reads
    those of a clip, by which other takes of its scene are told from copies.
    """
    candidates = defaultdict[int, set[int]](set)
    for pairs in (*_hash_pairs(hashes), *(() if embeddings is None else _embedding_pairs(embeddings, cosine))):
        for better, worse in pairs.tolist():
            candidates[worse].add(better)

    clips = _Clips(hashes, seconds, distance, embeddings, cosine, miniatures)
    found: dict[int, int] = {}
    # The search pairs a clip with only a few of those that look like it. So the takes of a scene share one list.
    takes_of_scene: dict[int, list[int]] = {}
    for clip in sorted(candidates):
        kept = sorted({found.get(each, each) for each in candidates[clip]})
        alike = [each for each in kept if clips.look_alike(clip, each)]
        takes = {take for each in alike for take in takes_of_scene.get(each, [each])}
        for take in clips.nearest(clip, takes):
            if may_be_copy(clip, take) and clips.are_copies(clip, take):
                found[clip] = take
                break
        if alike and clip not in found:
            takes_of_scene[clip] = takes_of_scene.setdefault(alike[0], [alike[0]])
            takes_of_scene[clip].append(clip)
    return found


class _Clips:
    """Compares two clips, which are given by their numbers."""

    def __init__(
        self,
        hashes: Sequence[Hashes],
        seconds: Sequence[float],
        distance: float,
        embeddings: NDArray[Any] | None,
        cosine: float,
        miniatures: Callable[[int], NDArray[Any] | None] | None,
    ) -> None:
        self._hashes = hashes
        self._seconds = seconds
        self._distance = distance
        self._embeddings = embeddings
        self._cosine = cosine
        self._miniatures = miniatures and lru_cache(2 * _MOST_TAKES)(miniatures)
        self._mean_picture = cache(self._read_mean_picture)

    def look_alike(self, a: int, b: int) -> bool:
        return self._embeddings_match(a, b) or self._hashes_match(a, b)

    def nearest(self, clip: int, others: set[int]) -> list[int]:
        """Of very many takes, choose those whose mean picture is most like the clip's. The best clips come first."""
        ranked = sorted(others)
        if len(ranked) <= _MOST_TAKES:
            return ranked
        pictures = np.stack([self._mean_picture(each) for each in ranked])
        distances = np.linalg.norm(pictures - self._mean_picture(clip), axis=1)
        return sorted(ranked[at] for at in np.argsort(distances, kind="stable")[:_MOST_TAKES])

    def are_copies(self, a: int, b: int) -> bool:
        if not self._miniatures:
            return self.look_alike(a, b)
        first = self._take(a)
        second = self._take(b)
        if not first or not second:
            return False
        if self._hashes_match(a, b) and are_same_take(first, second):
            return True
        if not self._embeddings_match(a, b):
            return False
        # Miniatures cannot be compared with those of a reframed copy, for which the embedding's word is taken.
        same_framings = [each for each in (second, second.mirrored()) if have_same_background(first, each)]
        return not same_framings or any(are_same_take(first, each) for each in same_framings)

    def _take(self, clip: int) -> "Take | None":
        miniatures = self._miniatures(clip) if self._miniatures else None
        return None if miniatures is None else Take(miniatures, self._seconds[clip])

    def _read_mean_picture(self, clip: int) -> NDArray[Any]:
        take = self._take(clip)
        return take.mean_picture() if take else np.zeros(MINIATURE_SIDE**2, np.float32)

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
        probes = np.linspace(0, len(short) - 1, min(_PROBES, len(short))).round().astype(int)
        bits = np.bitwise_count(short[probes, None] ^ long)
        rate = len(long) / self._seconds[b] * self._seconds[a] / len(short) if self._seconds[a] else 1
        if abs(rate - 1) > 0.01:  # another frame rate moves each frame a little in time
            padded = np.pad(bits, ((0, 0), (1, 1)), mode="edge")
            bits = np.minimum(bits, np.minimum(padded[:, :-2], padded[:, 2:]))
        places = places_along((probes * rate).round().astype(int), len(long))
        is_inside = (places >= 0) & (places < len(long))
        matched = bits[np.arange(len(probes)), places.clip(0, len(long) - 1)] * is_inside
        return bool((matched.sum(axis=1) / is_inside.sum(axis=1)).min() <= self._distance)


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


class Take(NamedTuple):
    """A clip's miniatures, as [frames, side, side], and its length."""

    miniatures: NDArray[Any]
    seconds: float

    def mirrored(self) -> "Take":
        return Take(self.miniatures[:, :, ::-1], self.seconds)

    def probes(self) -> NDArray[Any]:
        """Choose the numbers of some frames, evenly spaced."""
        count = len(self.miniatures)
        return np.linspace(0, count - 1, min(_MOTION_PROBES, count)).round().astype(int)

    def mean_picture(self) -> NDArray[Any]:
        """Return it as [side * side] levels."""
        mean: NDArray[Any] = _normalized(self.miniatures[self.probes()]).mean(axis=0)
        return mean


def have_same_background(first: Take, second: Take) -> bool:
    difference = first.mean_picture() - second.mean_picture()
    return bool(np.median(np.abs(difference - np.median(difference))) <= _MOST_BACKGROUND_DIFFERENCE)


def are_same_take(first: Take, second: Take) -> bool:
    """Say whether, at some place of the longer clip, the same things move in the same way as in the shorter."""
    short, long = sorted((first, second), key=lambda take: (take.seconds, len(take.miniatures)))
    ours, theirs = _aligned(short, long)
    difference = (ours - theirs).std(axis=0)
    noise = np.clip(2 * np.median(difference), _LEAST_NOISE, _MOST_NOISE)
    motion = np.hypot(ours.std(axis=0), theirs.std(axis=0))
    is_moving = motion > 2 * noise
    if not is_moving.any():
        return _are_same_picture(ours.mean(axis=0), theirs.mean(axis=0))
    unshared = np.sum((difference[is_moving] - noise).clip(0) ** 2) / np.sum(motion[is_moving] ** 2)
    camera_moves = is_moving.mean() > 0.5
    return bool(unshared <= (_MOST_UNSHARED_CAMERA_MOTION if camera_moves else _MOST_UNSHARED_MOTION))


def places_along(steps: NDArray[Any], frames: int) -> NDArray[Any]:
    """Slide a clip's probes along a longer clip, with at least two thirds of them inside. Returns [places, probes]."""
    places: NDArray[Any] = np.arange(-(steps[-1] // 3), max(1, frames - 2 * steps[-1] // 3))[:, None] + steps
    return places


def _aligned(short: Take, long: Take) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return some frames of the shorter clip and those of the longer that fit them best, each as [frames, cells]."""
    probes = short.probes()
    ours = _normalized(short.miniatures[probes])
    theirs = _normalized(long.miniatures)
    rate = len(theirs) / long.seconds * short.seconds / len(short.miniatures) if short.seconds else 1
    places = places_along((probes * rate).round().astype(int), len(theirs))
    best = places[np.argmin(_misfits(ours, theirs, places))]
    is_inside = (best >= 0) & (best < len(theirs))
    ours = ours[is_inside]
    best = best[is_inside]

    # A change of the frame rate moves each frame a little in time.
    reach = math.ceil(rate - 0.01)
    nearby = theirs[(best[:, None] + np.arange(-reach, reach + 1)).clip(0, len(theirs) - 1)]
    background_difference = (ours - theirs[best]).mean(axis=0)
    errors = ((nearby - (ours - background_difference)[:, None]) ** 2).sum(axis=2)
    return ours, nearby[np.arange(len(ours)), errors.argmin(axis=1)]


def _misfits(ours: NDArray[Any], theirs: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
    """For each place, return how much the difference of the clips varies over time, in the cells that move most."""
    cells = np.argsort(ours.var(axis=0) + theirs.var(axis=0))[-_CELLS_FOR_ALIGNING:]
    theirs = theirs[:, cells]
    is_inside = (places >= 0) & (places < len(theirs))
    sums = np.zeros((len(places), len(cells)), np.float32)
    squares = np.zeros_like(sums)
    for probe, frame in enumerate(ours[:, cells]):
        difference = (theirs[places[:, probe].clip(0, len(theirs) - 1)] - frame) * is_inside[:, probe, None]
        sums += difference
        squares += difference**2
    counts = is_inside.sum(axis=1, keepdims=True)
    variances: NDArray[Any] = (squares / counts - (sums / counts) ** 2).sum(axis=1)
    return variances


def _are_same_picture(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    """Compare two still pictures. At an edge they may differ more, since resizing and cropping shift it a little."""
    side = math.isqrt(len(ours))
    slope = np.hypot(*np.gradient(((ours + theirs) / 2).reshape(side, side))).ravel()
    tone_curve = np.polynomial.Polynomial.fit(ours, theirs, 2) if len(np.unique(ours)) > 2 else None
    difference = theirs - (tone_curve(ours) if tone_curve else ours)
    allowed = _MOST_STILL_DIFFERENCE + 4 * np.median(np.abs(difference)) + slope / 4
    return bool(np.all(np.abs(difference) <= allowed))


def _normalized(miniatures: NDArray[Any]) -> NDArray[Any]:
    """Return [frames, cells] of one brightness and contrast, which a copy may have changed."""
    levels = miniatures.reshape(len(miniatures), -1).astype(np.float32)
    levels -= levels.mean(axis=1, keepdims=True)
    levels *= _CONTRAST / levels.std(axis=1, keepdims=True).clip(_LEAST_CONTRAST)
    return levels
