"""Finds duplicates among up to a million clips without comparing all pairs.

Candidates come from locality-sensitive hashing: frame hashes that agree in a random choice of their bits are sorted
side by side, many times over. The fewer hashes there are, the fewer bits must agree, and the fewer copies are missed.

A fixed camera gives every recording of a scene nearly the same hashes. So each candidate is confirmed by comparing what
moves in the two clips' miniatures. A cropped copy has other hashes, so its candidates are the clips with the nearest
embeddings. An embedding alone never drops a clip: two takes of one subject are nearer than a clip and its crop.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.curation import crops
from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.folder import CurationFolder
from fastvideo_core.curation.miniatures import (
    ClipMiniatures,
    are_mirror_images,
    are_same_recording,
    probe_indexes,
    slide_along,
)
from fastvideo_core.curation.scan import MINIATURE_SIDE, SETTINGS
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.files.rejections import Reason
from fastvideo_core.keys import key_of

Hashes = NDArray[np.uint64]

_MAX_CODES = 8_000_000
_HASH_ROUNDS = 16
_SPARE_BITS = 5  # hashes must agree in this many more bits than their count has
_EMBEDDING_ROUNDS = 16
_NEAR_BITS = 12  # two frame hashes that differ in no more bits make their clips candidates
_HASHES_COMPARED = 16
# Mirroring a frame negates its odd horizontal frequencies, and so flips these bits of its hash. It also moves the
# median that each frequency is compared with, which flips a few more.
_MIRROR_BITS = np.uint64(0x5555555555555555)
_MIRROR_ERROR_BITS = 8
_NEAREST_EMBEDDINGS = 8  # how many clips are tried as a clip's crop, or as the whole of it
_MAX_RECORDINGS = 32  # the most look-alike clips whose miniatures are compared with those of one clip
_CLIPS_IN_MEMORY = 1024  # in the search for crops. Ten seconds of miniatures take 170 kB
_ALL_PAIRS_UP_TO = 20_000  # embeddings
_EMBEDDINGS_PER_BLOCK = 512


def is_compared(clip: CuratedClip) -> bool:
    """Say whether a clip enters the search. Clips that the user dropped do, or a copy would take their place."""
    return clip.hashes is not None and (clip.keep or _is_unwanted(clip))


def mark_duplicates(
    clips: Sequence[CuratedClip],
    embeddings: Mapping[str, Any],
    settings: CurationSettings,
    folder: CurationFolder,
) -> list[CuratedClip]:
    """Return the clips, with each copy marked as a duplicate of the best one. `embeddings` is keyed by clip id."""
    marked = _mark_copies_of_unwanted(clips)
    order = [index for index, clip in enumerate(marked) if is_compared(clip)]
    order.sort(key=lambda index: _rank(marked[index]))
    ranked = [marked[index] for index in order]
    originals = find_originals(
        hashes=[clip.hashes for clip in ranked],
        seconds=[clip.hashed_seconds for clip in ranked],
        distance=settings.duplicate_distance,
        may_be_copy=lambda copy, original: _may_drop_for(ranked[copy], ranked[original]),
        miniatures=lambda index: folder.read_miniatures(ranked[index]),
    )
    remaining = {index: clip for index, clip in enumerate(ranked) if index not in originals and clip.id in embeddings}
    originals |= _find_crops(remaining, embeddings, settings, folder)
    for copy, original in originals.items():
        while original in originals:  # a copy of a crop
            original = originals[original]
        marked[order[copy]] = _as_duplicate(ranked[copy], ranked[original])
    return marked


def _find_crops(
    clips: Mapping[int, CuratedClip],
    embeddings: Mapping[str, Any],
    settings: CurationSettings,
    folder: CurationFolder,
) -> dict[int, int]:
    """Map each cropped copy's rank to that of the clip that shows more. The cache keeps the answer for each pair."""
    if len(clips) < 2:
        return {}
    ranks = list(clips)
    pairs = {}  # the cache key of each (part, whole)
    vectors = np.stack([embeddings[clip.id] for clip in clips.values()])
    for better, worse in similar_pairs(vectors, settings.duplicate_cosine):
        # An enlarged crop may rank above its original. If neither shows more than the other, the worse is dropped.
        for part, whole in ((ranks[worse], ranks[better]), (ranks[better], ranks[worse])):
            if _may_drop_as_crop(clips[part], clips[whole]):
                content = key_of(crops.VERSION, SETTINGS, _frames(clips[part]), _frames(clips[whole]))
                pairs[part, whole] = f"crop:{content}"
    cached = settings.cache.recall(pairs.values())
    new = {}
    wholes = dict[int, int]()
    read_planes = lru_cache(_CLIPS_IN_MEMORY)(lambda rank: folder.read_planes(clips[rank]))
    for (part, whole), key in pairs.items():
        if part in wholes or _leads_to(wholes, whole, part):
            continue
        if key not in cached:
            part_planes = read_planes(part)
            whole_planes = read_planes(whole)
            if len(part_planes) == len(whole_planes) > 0:
                new[key] = all(map(crops.is_crop_of, part_planes, whole_planes))
        if cached.get(key) or new.get(key):
            wholes[part] = whole
    settings.cache.remember(new)
    return wholes


def _leads_to(wholes: Mapping[int, int], clip: int, other: int) -> bool:
    """Say whether `clip` is dropped in favour of `other`, directly or through further clips."""
    return clip == other or (clip in wholes and _leads_to(wholes, wholes[clip], other))


def _frames(clip: CuratedClip) -> tuple[str, int, int]:
    return clip.digest, clip.first_frame, len(clip.hashes)


def _may_drop_as_crop(part: CuratedClip, whole: CuratedClip) -> bool:
    """A clip that the user has edited stays. So does a closer shot in the same video, which was meant to be one."""
    return not _is_edited_in_use(part) and part.digest != whole.digest and _may_drop_for(part, whole)


def _is_unwanted(clip: CuratedClip) -> bool:
    """Say whether the user has dropped the footage itself. To delete a duplicate's row drops only that copy."""
    return clip.is_dropped_by_user and not clip.duplicate_of


def _is_edited_in_use(clip: CuratedClip) -> bool:
    return bool(clip.edits) and clip.was_kept and "keep" not in clip.edits


def _rank(clip: CuratedClip) -> tuple[bool, bool, float, int]:
    """Sort key: footage that the user dropped, then kept clips that the user edited, then the highest quality."""
    return not _is_unwanted(clip), not _is_edited_in_use(clip), -clip.quality, len(clip.file_name)


def _may_drop_for(copy: CuratedClip, original: CuratedClip) -> bool:
    """Say whether `copy` may be dropped in favour of `original`. Setting `keep` never drops another kept clip."""
    if "keep" in copy.edits or ("keep" in original.edits and copy.was_kept):
        return False
    is_same_shot = (copy.file_name, copy.shot) == (original.file_name, original.shot)
    return not is_same_shot or copy.range == original.range


def _mark_copies_of_unwanted(clips: Sequence[CuratedClip]) -> list[CuratedClip]:
    """Drop unwanted footage from every byte-identical file too, even when the duplicates stage is off."""
    unwanted = defaultdict[str, dict[str, list[CuratedClip]]](dict)  # by digest, and then by file
    for clip in clips:
        if clip.digest and _is_unwanted(clip):
            unwanted[clip.digest].setdefault(clip.file_name, []).append(clip)
    marked = []
    for clip in clips:
        others = (other for name, rows in unwanted[clip.digest].items() if name != clip.file_name for other in rows)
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
    may_be_copy: Callable[[int, int], bool] = lambda copy, original: True,
    miniatures: Callable[[int], NDArray[Any] | None] | None = None,
) -> dict[int, int]:
    """Map each copy's index to that of the clip kept in its place. Clips come best first, with a hash for each frame.

    A clip is compared only with kept clips, so a chain of similar clips does not collapse into one. `miniatures` reads
    a clip's miniatures, which tell a copy from another recording of the same scene.
    """
    candidates = defaultdict[int, set[int]](set)
    for better, worse in _hash_pairs(hashes):
        candidates[worse].add(better)

    comparer = _ClipComparer(hashes, seconds, distance, miniatures)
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
    _miniatures: Callable[[int], NDArray[Any] | None] | None

    def __post_init__(self) -> None:
        if self._miniatures:
            self._miniatures = lru_cache(2 * _MAX_RECORDINGS)(self._miniatures)
        self._mean_picture = cache(self._read_mean_picture)
        self._hashes_match = lru_cache(4 * _MAX_RECORDINGS)(self._compare_hashes)

    def look_alike(self, a: int, b: int) -> bool:
        return self._hashes_match(a, b) or self._hashes_match(a, b, mirrored=True)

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
            return self._hashes_match(a, b)
        first = self._read_miniatures(a)
        second = self._read_miniatures(b)
        if not first or not second:
            return False
        if self._hashes_match(a, b) and are_same_recording(first, second):
            return True
        return self._hashes_match(a, b, mirrored=True) and are_mirror_images(first, second)

    def _read_miniatures(self, clip: int) -> ClipMiniatures | None:
        miniatures = self._miniatures(clip) if self._miniatures else None
        return None if miniatures is None else ClipMiniatures(miniatures, self._seconds[clip])

    def _read_mean_picture(self, clip: int) -> NDArray[Any]:
        miniatures = self._read_miniatures(clip)
        return miniatures.mean_picture() if miniatures else np.zeros(MINIATURE_SIDE**2, np.float32)

    def _compare_hashes(self, a: int, b: int, *, mirrored: bool = False) -> bool:
        """Slide the shorter clip along the longer, and say whether at some place most of it has the same frames."""
        a, b = sorted((a, b), key=lambda clip: (self._seconds[clip], len(self._hashes[clip])))
        short = self._hashes[a] ^ _MIRROR_BITS if mirrored else self._hashes[a]
        distance = self._distance + _MIRROR_ERROR_BITS if mirrored else self._distance
        long = self._hashes[b]
        if (len(short) == 1) != (len(long) == 1):
            return False
        probes = probe_indexes(len(short), _HASHES_COMPARED)
        bits = np.bitwise_count(short[probes, None] ^ long)
        # The longer clip's frame rate, divided by the shorter clip's.
        rate = len(long) / self._seconds[b] * self._seconds[a] / len(short) if self._seconds[a] else 1
        if abs(rate - 1) > 0.01:  # another frame rate moves each frame a little in time
            padded = np.pad(bits, ((0, 0), (1, 1)), mode="edge")
            bits = np.minimum(bits, np.minimum(padded[:, :-2], padded[:, 2:]))
        alignments = slide_along((probes * rate).round().astype(int), len(long))
        is_inside = (alignments >= 0) & (alignments < len(long))
        matched = bits[np.arange(len(probes)), alignments.clip(0, len(long) - 1)] * is_inside
        return bool((matched.sum(axis=1) / is_inside.sum(axis=1)).min() <= distance)


def _hash_pairs(hashes: Sequence[Hashes]) -> list[list[int]]:
    """List the pairs of clips that have a frame with nearly the same hash, or with that of its mirror image."""
    if len(hashes) < 2:
        return []
    step = math.ceil(sum(map(len, hashes)) / _MAX_CODES)
    subsampled = [frames[min(step, len(frames)) // 2 :: step] for frames in hashes]
    codes = np.concatenate(subsampled)
    owners = np.repeat(np.arange(len(hashes), dtype=np.int32), list(map(len, subsampled)))
    del subsampled  # a million views take more memory than the codes
    random = np.random.default_rng(0)
    pairs = []
    for _ in range(_HASH_ROUNDS):
        for first, second in _neighbours(codes, owners, random):
            difference = codes[first] ^ codes[second]
            near = np.minimum(np.bitwise_count(difference), np.bitwise_count(difference ^ _MIRROR_BITS)) <= _NEAR_BITS
            pairs.append(np.unique(owners[first[near]].astype(np.int64) << 32 | owners[second[near]]))
    return _split_pairs(np.unique(np.concatenate(pairs)))


def similar_pairs(embeddings: NDArray[Any], cosine: float) -> list[list[int]]:
    """Pair each unit vector with its nearest others that are within `cosine`. The lower index of a pair comes first."""
    count = len(embeddings)
    nearest = np.zeros((count, _NEAREST_EMBEDDINGS), np.int64)
    cosines = np.full(nearest.shape, -1, np.float32)
    for group in _groups(embeddings):
        vectors = embeddings[group].astype(np.float32)
        for start in range(0, len(group), _EMBEDDINGS_PER_BLOCK):
            rows = group[start : start + _EMBEDDINGS_PER_BLOCK]
            new_cosines = vectors[start : start + _EMBEDDINGS_PER_BLOCK] @ vectors.T
            new_cosines[rows[:, None] == group] = -1
            is_known = np.isin(nearest[rows], group)  # these would be listed twice
            all_cosines = np.hstack([np.where(is_known, -1, cosines[rows]), new_cosines])
            all_indexes = np.hstack([nearest[rows], np.broadcast_to(group, new_cosines.shape)])
            best = np.argpartition(all_cosines, -_NEAREST_EMBEDDINGS, axis=1)[:, -_NEAREST_EMBEDDINGS:]
            cosines[rows] = np.take_along_axis(all_cosines, best, axis=1)
            nearest[rows] = np.take_along_axis(all_indexes, best, axis=1)
    first, columns = np.nonzero(cosines >= cosine)
    second = nearest[first, columns]
    return _split_pairs(np.unique(np.minimum(first, second) << 32 | np.maximum(first, second)))


def _groups(embeddings: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield groups of indexes whose vectors are all compared. A large collection is divided several times over."""
    everything = np.arange(len(embeddings))
    if len(embeddings) <= _ALL_PAIRS_UP_TO:
        yield everything
        return
    random = np.random.default_rng(0)
    undivided = [everything] * _EMBEDDING_ROUNDS
    while undivided:
        group = undivided.pop()
        if len(group) <= _EMBEDDINGS_PER_BLOCK:
            yield group
            continue
        # Halve the group along the line between two of its vectors. Near vectors mostly stay together.
        first, second = embeddings[random.choice(group, 2, replace=False)].astype(np.float32)
        blocks = np.array_split(group, len(group) // _EMBEDDINGS_PER_BLOCK)
        positions = np.concatenate([embeddings[block] @ (first - second) for block in blocks])
        undivided += np.array_split(group[np.argsort(positions)], 2)


def _neighbours(codes: Hashes, owners: NDArray[Any], random: Any) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of indexes into `codes` that agree in a random choice of bits, and belong to different clips.

    Within each group that agrees, a code is paired with the group's first code and with its predecessor.
    """
    width = len(codes).bit_length()
    mask = np.uint64(sum(1 << int(bit) for bit in random.choice(64, width + _SPARE_BITS, replace=False)))
    keys = codes & mask
    np.minimum(keys, keys ^ (mask & _MIRROR_BITS), out=keys)  # a frame and its mirror image get the same key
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
    third_on = later[later - 1 != starts]  # the predecessor of a group's second code is its first
    for earlier, current in ((starts, later), (third_on - 1, third_on)):
        first = order[earlier]
        second = order[current]
        differ = owners[first] != owners[second]
        yield first[differ], second[differ]


def _split_pairs(pairs: NDArray[Any]) -> list[list[int]]:
    """Turn integers that each hold two 32-bit indexes into pairs."""
    return list(np.stack([pairs >> 32, pairs & 0xFFFFFFFF], axis=1).tolist())
