"""Reads the sound of a video's window with FFmpeg, on the clock of its picture.

Samples are placed by their timestamps, as a player places them. So a track that starts late, has gaps or ends early
stays in step with the picture, and is silent wherever it has no samples.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, groupby
from typing import Any, NamedTuple

import av
import numpy as np

from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.frames import Samples

_MARGIN_SECONDS = Fraction(1, 2)  # read on both sides of a window, so that the decoder and the resampler have settled
_SEEK_BACK_SECONDS = (2, 16)  # a seek goes by the picture, and the sound may be stored well before it
_MAX_JITTER_SECONDS = Fraction(1, 50)  # a smaller gap or overlap comes from rounded timestamps
_CLOCK_JUMP_SECONDS = (Fraction(-1, 10), 10)  # a gap outside these bounds is where two recordings were joined
_REMEDY = "Re-encode it, or give --with-audio false."


class _TimedPacket(NamedTuple):
    start: Fraction  # in seconds from the first picture
    packet: Any


@dataclass(frozen=True)
class SoundReader:
    """The main sound track of an open container."""

    video: Any  # the container's video stream
    origin: Fraction  # the timestamp of the first picture, in seconds
    clock_shifts: Sequence[Fraction]  # the seconds added to the picture's timestamps after each jump of its clock
    rewind: Callable[[], object]  # seeks to the start of the file

    def read(self, start: Fraction, seconds: Fraction, rate: int) -> Samples:
        """Return the window's sound in stereo, at `rate` samples a second."""
        window = np.zeros((2, round(seconds * rate)), np.float32)
        packets = self._packets_from(start - _MARGIN_SECONDS)
        frames = _decode(packets, start, start + seconds)
        for run_start, run in groupby(_with_run_starts(frames), key=lambda pair: pair[0]):
            samples = _to_stereo((frame for _, frame in run), rate)
            offset = round((run_start - start) * rate)
            inside = samples[:, max(0, -offset) : max(0, window.shape[1] - offset)]
            window[:, max(0, offset) : max(0, offset) + inside.shape[1]] = inside
        return window

    def _packets_from(self, start: Fraction) -> Iterator[_TimedPacket]:
        """Read from a packet that begins by `start`, or else from the track's first."""
        container = self.video.container
        for margin in () if self.clock_shifts else _SEEK_BACK_SECONDS:
            if start > margin:
                container.seek(int((self.origin + start - margin) / self.video.time_base), stream=self.video)
                packets = self._timed_packets()
                first = next(packets, None)
                if first and first.start <= start:
                    return chain([first], packets)
        self.rewind()
        return self._timed_packets()

    def _timed_packets(self) -> Iterator[_TimedPacket]:
        track = main_track(self.video.container)
        shifts = iter(self.clock_shifts)
        shift = Fraction(0)
        expected = None
        earliest, latest = _CLOCK_JUMP_SECONDS
        for packet in self.video.container.demux(track):
            if not packet.size:
                continue
            stamp = packet.pts * track.time_base if packet.pts is not None else expected or self.origin
            if expected is not None and not earliest <= stamp - expected <= latest:
                shift = next(shifts, shift)
            expected = stamp + (packet.duration or 0) * track.time_base
            yield _TimedPacket(stamp + shift - self.origin, packet)


def main_track(container: Any) -> Any:
    """Return the sound track that a player would choose, or None. A phone's spatial track has no decoder."""

    def preference(track: Any) -> tuple[bool, bool]:
        return track.codec_context is not None, bool(track.disposition & av.stream.Disposition.default)

    return max(container.streams.audio, key=preference, default=None)


def _decode(packets: Iterable[_TimedPacket], start: Fraction, end: Fraction) -> Iterator[tuple[Fraction, Any]]:
    """Yield the frames around a window, each with its start. Damage outside the window does not matter."""
    for packet_start, packet in packets:
        track = packet.stream
        packet_end = packet_start + (packet.duration or 0) * track.time_base
        if packet_start > end + _MARGIN_SECONDS:
            return
        if packet_end < start - _MARGIN_SECONDS:
            continue
        if track.codec_context is None:
            raise RejectedError(Reason.BAD_SOUND, f"FFmpeg has no decoder for its sound. {_REMEDY}")
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            if start < packet_start < end:
                raise RejectedError(Reason.BAD_SOUND, f"Its sound is damaged ({error.strerror}). {_REMEDY}") from None
            continue
        time = packet_start
        for frame in frames:
            if frame.pts is not None and packet.pts is not None:  # a decoder drops the encoder's priming samples
                time = max(time, packet_start + (frame.pts - packet.pts) * track.time_base)
            yield time, frame
            time += Fraction(frame.samples, frame.sample_rate)


def _with_run_starts(frames: Iterable[tuple[Fraction, Any]]) -> Iterator[tuple[Fraction, Any]]:
    """Give each frame the start of its run: the frames of one format that follow each other without a gap."""
    run_start = expected = Fraction(0)
    run_format = None
    for time, frame in frames:
        frame_format = frame.format.name, frame.layout.name, frame.sample_rate
        if frame_format != run_format or abs(time - expected) > _MAX_JITTER_SECONDS:
            run_start = expected = time
            run_format = frame_format
        expected += Fraction(frame.samples, frame.sample_rate)
        yield run_start, frame


def _to_stereo(frames: Iterable[Any], rate: int) -> Samples:
    """Resample a run. Mono keeps its level in both channels. Mixing into integers keeps surround from clipping."""
    run = list(frames)
    is_mono = run[0].layout.nb_channels == 1
    resampler = av.AudioResampler("s32p", "mono" if is_mono else "stereo", rate)
    pieces: list[Any] = [np.zeros((1 if is_mono else 2, 0), np.int32)]
    for frame in run:
        frame.pts = None  # the run is continuous, whatever its rounded timestamps say
        pieces += [piece.to_ndarray() for piece in resampler.resample(frame)]
    pieces += [piece.to_ndarray() for piece in resampler.resample(None)]
    samples = (np.concatenate(pieces, axis=1) / 2**31).astype(np.float32)
    return np.broadcast_to(samples, (2, samples.shape[1]))
