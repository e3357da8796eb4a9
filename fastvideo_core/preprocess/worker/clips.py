"""Fetching, hashing and decoding a shard's clips ahead of the models."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.cache import Cache, in_batches
from fastvideo_core.files.fetch import content_digest, local_copy_of
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.rejections import Reason, RejectedError, Rejection
from fastvideo_core.inputs.samples.file_info import digest_metadata, paired_metadata, window_metadata
from fastvideo_core.inputs.samples.paired import PairedKind, with_one_picture_per_frame
from fastvideo_core.inputs.samples.sample import InputSample, PairedClip
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import measure, read_sound, read_window
from fastvideo_core.preprocess.parts.recipe import PAIRED_NEEDS, PIXEL_NEEDS, SOUND
from fastvideo_core.process.prefetch import prefetch_map

_WINDOWS_PER_READ = 8
_ALL_NEEDS = PIXEL_NEEDS | {SOUND, *PAIRED_NEEDS}
_BLACK = 16  # a mask with no 8-bit level above this is black. Compression noise stays below it


@dataclass
class _SharedCopy:
    """The local copy of one file, and the number of threads that use it."""

    users: int = 0
    fetched: tuple[File, str] | None = None  # the local file and its digest
    fetching: threading.Lock = field(default_factory=threading.Lock)
    removal: ExitStack = field(default_factory=ExitStack)


class LocalCopies:
    """Local copies of input files, shared by threads. A copy is removed when its last user is done with it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._copies: dict[File, _SharedCopy] = {}
        self._kept: File | None = None

    @contextmanager
    def open(self, file: File, *, keep: bool) -> Iterator[tuple[File, str]]:
        """Yield the local file and its digest. With `keep`, the copy stays until another file is opened."""
        with self._lock:
            copy = self._copies.setdefault(file, _SharedCopy())
            copy.users += 1
            self._kept = file if keep else None
            self._remove_idle()
        try:
            with copy.fetching:
                if copy.fetched is None:
                    local = copy.removal.enter_context(local_copy_of(file, self._cache))
                    copy.fetched = local, content_digest(local, self._cache)
            yield copy.fetched
        finally:
            with self._lock:
                copy.users -= 1
                self._remove_idle()

    def close(self) -> None:
        with self._lock:
            self._kept = None
            self._remove_idle()

    def _remove_idle(self) -> None:
        for file in [file for file, copy in self._copies.items() if not copy.users and file != self._kept]:
            self._copies.pop(file).removal.close()


@dataclass(frozen=True)
class DecodedSample:
    """A sample after its clip was read. It holds the tensors that were needed, a `rejection` or an `error`."""

    sample: InputSample  # with its digest and measures
    frames: Tensor | None = None  # uint8 [T, 3, H, W]
    rejection: Rejection | None = None
    error: str | None = None
    sound: Tensor | None = field(default=None, kw_only=True)  # float32 [2, N]
    input_metadata: dict[str, Any] = field(default_factory=dict)
    paired: dict[PairedKind, Tensor] = field(default_factory=dict)  # each uint8 [T or 1, 3, H, W]


class ClipReader:
    """Fetches, hashes and decodes clips in threads, up to `ahead` of them beyond the one in use."""

    def __init__(self, cache: Cache, decode_timeout: float, ahead: int) -> None:
        self._copies = LocalCopies(cache)
        self._paired_copies = {kind: LocalCopies(cache) for kind in PairedKind}
        self._ahead = ahead
        self._decoders = Decoders(decode_timeout)

    def close(self) -> None:
        self._decoders.close()
        for copies in (self._copies, *self._paired_copies.values()):
            copies.close()

    def read(
        self, samples: Sequence[InputSample], needs: Mapping[str, Set[str]] | None = None
    ) -> Iterator[DecodedSample]:
        """Yield the decoded samples in order. Consecutive windows of one file share one download, even across calls.

        `needs` says by a sample's id what to decode of it, in the words of `Part.needs`. By default, that is all.
        """
        read_file = partial(self._read_file, needs or {})
        reads: list[list[InputSample]] = []
        for _, same_file in groupby(samples, key=lambda sample: sample.clip and sample.clip.file):
            reads += in_batches(same_file, _WINDOWS_PER_READ)
        with (
            _reader_thread_initializer() as setup,
            closing(prefetch_map(read_file, reads, self._ahead, initializer=setup)) as results,
        ):
            for decoded in results:
                yield from decoded

    def _read_file(self, needs: Mapping[str, Set[str]], samples: list[InputSample]) -> list[DecodedSample]:
        clip = samples[0].clip
        assert clip is not None
        has_more_windows = clip.is_excerpt or clip.window.start > 0 or len(samples) > 1
        try:
            with self._copies.open(clip.file, keep=has_more_windows) as (local, digest):
                decoded = [self._decode(sample, local, digest, needs.get(sample.id, _ALL_NEEDS)) for sample in samples]
            if clip.digest not in (None, digest) or _has_changed(clip.file):
                raise OSError("the file changed after it was listed; run again")
        except storage_errors() as error:
            return [DecodedSample(sample, error=describe_error(error)) for sample in samples]
        return decoded

    def _decode(self, sample: InputSample, local: File, digest: str, needs: Set[str]) -> DecodedSample:
        assert sample.clip is not None
        clip = replace(sample.clip, digest=digest)
        input_metadata = digest_metadata(clip.file, digest)
        frames = None
        if not PIXEL_NEEDS.isdisjoint(needs):
            try:
                frames = read_window(self._decoders, local, clip.window, is_image=clip.probe.is_image)
            except RejectedError as error:
                input_metadata |= window_metadata(clip, error.rejection)
                return DecodedSample(sample, rejection=error.rejection, input_metadata=input_metadata)
            measures = measure(frames)
            clip = replace(clip, measures=measures)
            input_metadata |= window_metadata(clip, measures)
        decoded = DecodedSample(replace(sample, clip=clip), input_metadata=input_metadata)
        needed_kinds = [kind for need, kind in PAIRED_NEEDS.items() if need in needs]
        paired_frames = {}
        for paired in (paired for paired in sample.paired if paired.kind in needed_kinds):
            outcome = self._read_paired(paired)
            if isinstance(outcome, Rejection):
                input_metadata = input_metadata | paired_metadata(paired, outcome)
                return replace(decoded, rejection=outcome, input_metadata=input_metadata)
            paired_frames[paired.kind] = outcome
        sound = None
        if SOUND in needs and clip.sample_rate:
            try:
                sound = read_sound(self._decoders, local, clip.window, clip.sample_rate)
            except RejectedError as error:  # not cached, since the picture alone stays usable
                return replace(decoded, rejection=error.rejection)
        return replace(decoded, frames=frames, paired=paired_frames, sound=sound)

    def _read_paired(self, paired: PairedClip) -> Tensor | Rejection:
        clip = paired.clip
        with self._paired_copies[paired.kind].open(clip.file, keep=True) as (local, digest):
            if digest != clip.digest or _has_changed(clip.file):
                raise OSError(f"its {paired.kind} changed after it was listed; run again")
            local, window = with_one_picture_per_frame(local, clip.window)
            try:
                frames = read_window(self._decoders, local, window, is_image=paired.from_top)
            except RejectedError as error:
                return paired.kind.unreadable(error.rejection)
        if paired.kind != PairedKind.MASK or frames.max() > _BLACK:
            return frames
        detail = "Its mask is black in all of the frames and the crop that are used. Paint what is to be learned white."
        return Rejection(Reason.BAD_MASK, detail)


@contextmanager
def _reader_thread_initializer() -> Iterator[Callable[[], None] | None]:
    """Yield an initializer that limits a reader thread to one OpenMP thread, if the models run on the CPU.

    Once a process has more OpenMP threads than cores, they sleep between operations rather than spin, and the VAE takes
    half as long again. Each thread keeps its own count, and a new thread takes the count that was set last.
    """
    if torch.cuda.is_available():
        yield None
        return
    threads = torch.get_num_threads()
    try:
        yield partial(torch.set_num_threads, 1)
    finally:
        torch.set_num_threads(threads)


def _has_changed(file: File) -> bool:
    if file.pictures:
        return any(map(_has_changed, file.pictures))
    if file.archive or not is_local(file.url):
        return False
    current = stat(file.url)
    return current is None or current.stamp != file.stamp
