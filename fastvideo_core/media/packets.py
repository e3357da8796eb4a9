"""A video stream's packets on one steady clock, from its start or from shortly before any time."""

import statistics
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, pairwise
from typing import Any

import av

_JOINABLE = ("mpegts", "mpeg")  # recordings in these can be joined end to end, each with its own clock
_LONGEST_GAP = 10  # seconds. FFmpeg's own threshold for a discontinuity
_PLACES = 16
_SMALL_BYTES = 4 << 20


class Packets:
    """Demuxes one stream. Where its clock jumps, the stamps go on as if it had not."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._container = stream, stream.container
        self.is_joinable = self._container.format.name in _JOINABLE
        self.is_program_stream = self._container.format.name == "mpeg"
        self.has_jumped = False

    def onward(self) -> Iterator[Any]:
        stream, shift, due = self._stream, 0, None
        usual = round(1 / ((stream.guessed_rate or 25) * stream.time_base))
        longest = _LONGEST_GAP / stream.time_base
        for packet in self._container.demux(stream):
            if self.is_joinable and packet.dts is not None:
                late = 0 if due is None else packet.dts + shift - due
                if not -2 * usual <= late <= longest:
                    shift, self.has_jumped = shift - late, True
                # Just before a jump, FFmpeg may have guessed the time of showing from the other side of it.
                is_sound = packet.pts is not None and 0 <= packet.pts - packet.dts <= longest
                packet.dts, packet.pts = packet.dts + shift, packet.pts + shift if is_sound else None
                due = packet.dts + (packet.duration or usual)
            yield packet

    def from_the_start(self, origin: int) -> Iterator[Any]:
        if self.is_joinable:
            self._seek_byte(0)
        else:
            try:
                self._container.seek(origin - int(1 / self._stream.time_base), stream=self._stream)
            except av.FFmpegError:  # FLV refuses a time before its first keyframe
                self._container.seek(origin, stream=self._stream)
        return self.onward()

    def near(self, stamp: int) -> Iterator[Any]:
        """Go on from a keyframe near the stamp. Some containers land after it."""
        self._container.seek(stamp, stream=self._stream)
        packets = self._after_a_seek()
        return dropwhile(lambda packet: packet.size and not packet.is_keyframe, packets)

    def skipped_to(self, stamp: int) -> Iterator[Any]:
        """Go on from the last keyframe but one before the stamp. It reads all the way there, and decodes nothing."""
        packets, earlier, latest = self.from_the_start(0), list[Any](), list[Any]()
        for packet in packets:
            if packet.is_keyframe:
                earlier, latest = latest, []
            latest.append(packet)
            if (packet.dts or 0) >= stamp:
                break
        return chain(earlier, latest, packets)

    def may_jump(self) -> bool:
        """Tell from the clock at a few places whether it may jump. A small file is not worth the guess."""
        size, stream = self._container.size, self._stream
        if not self.is_joinable or size <= _SMALL_BYTES:
            return self.is_joinable
        stamps = list[int]()
        for place in range(_PLACES):
            self._seek_byte(size * place // _PLACES)
            stamps += islice((packet.dts for packet in self._after_a_seek() if packet.dts is not None), 1)
        end = (stream.start_time or 0) + (stream.duration or 0)
        gaps = [after - before for before, after in pairwise([*stamps, end])] or [-1]
        return bool(min(gaps) < 0 or max(gaps) > 2 * statistics.median(gaps) + _LONGEST_GAP / stream.time_base)

    def _after_a_seek(self) -> Iterator[Any]:
        """A program stream stamps only some frames, and the first stamp after a seek may go to the wrong one."""
        placed = 0
        for packet in self._container.demux(self._stream):
            placed += packet.pos is not None
            if placed > 2 or not self.is_program_stream or not packet.size:
                yield packet

    def _seek_byte(self, position: int) -> None:
        self._container.seek(position, unsupported_byte_offset=True)
