"""Videos, through FFmpeg."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, dropwhile, islice, pairwise
from typing import Any, BinaryIO

import av
from cachetools import LRUCache

from fastvideo_core.files.file import File, read_in_bulk
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.display import DecodedFrame, Display
from fastvideo_core.media.frames import Pixels, check_frame_size
from fastvideo_core.media.probe import Clock, Correction, Probe

# Only containers that hold their own data, so that a file can never make FFmpeg open another.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,mxf,yuv4mpegpipe,ivf,h264,hevc,m4v,obu,dv,rm,nut,wtv,"
    "mp3,wav,aac,flac"
)
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop webm's alpha plane
_SEEK_BEYOND_SECONDS = 4
_CLOCK_JUMPS = LRUCache[File, bool](64)  # finding out may take reading the whole file

_JOINABLE = ("mpegts", "mpeg")  # recordings in these can be joined end to end, each with its own clock
_LONGEST_GAP = 10  # seconds. FFmpeg's own threshold for a discontinuity
_PLACES = 16
_SMALL_BYTES = 4 << 20


@contextmanager
def open_video(stream: BinaryIO, file: File, *, hd_is_bt709: bool = False) -> Iterator["VideoReader"]:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    # While it opens a file FFmpeg decodes a frame. An mp4's header makes that needless, and it doubles a probe's time.
    while_opening = {"skip_frame": "all"} if stream.read(8)[4:] == b"ftyp" else {}
    stream.seek(0)
    try:
        container = av.open(stream, "r", options=while_opening, container_options=options, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise _blame(error, Reason.NOT_MEDIA, "It is not a video or image in a known format") from None
    with container:
        try:
            yield VideoReader(container, stream, file, hd_is_bt709=hd_is_bt709)
        except av.FFmpegError as error:
            raise _blame(error, Reason.CORRUPT, "Its video data is damaged") from None


def _blame(error: av.FFmpegError, reason: Reason, what: str) -> Exception:
    if isinstance(error, MemoryError):
        return error
    return RejectedError(reason, f"{what} ({error.strerror}). Replace the file, or re-encode it if it plays.")


class VideoReader:
    """The frames of a container's main video stream."""

    def __init__(self, container: Any, source: BinaryIO, file: File, *, hd_is_bt709: bool) -> None:
        self._container = container
        self._source = source
        self._file = file
        self._hd_is_bt709 = hd_is_bt709
        videos = [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]
        if not videos:
            raise RejectedError(Reason.NO_VIDEO, "It has no video stream, only audio or data. Remove it.")
        best = container.streams.best("video")
        self._stream = stream = best if best in videos else videos[0]
        if stream.codec_context is None:
            raise RejectedError(Reason.UNSUPPORTED, "FFmpeg has no decoder for its codec. Re-encode it as H.264.")
        self._codec: Any = stream.codec_context
        check_frame_size(self._codec.width, self._codec.height)
        tags = {key.lower(): value for key, value in stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and self._codec.name in _ALPHA_DECODERS:
            self._codec = av.CodecContext.create(_ALPHA_DECODERS[self._codec.name], "r")
        self._clock = Clock(stream.time_base, stream.guessed_rate or stream.average_rate or Fraction(25))
        # AVI stores only decoding times, and FFmpeg's guesses at the others go wrong around B-frames.
        self._is_avi = container.format.name == "avi"
        self._packets = Packets(stream)
        self._packets_read = 0

    def probe(self) -> Probe:
        self._codec.thread_count = 1  # probes run side by side
        stream = self._stream
        rate = self._clock.rate
        is_mp4 = self._container.format.name.startswith("mov")
        frames = stream.frames
        duration = stream.frames / rate
        constant = stream.duration and abs(stream.duration * stream.time_base - duration) < 1 / (4 * rate)
        stated = constant and (is_mp4 or self._is_avi)
        first = self._first(self._decode_any() if stated else self._decode(self._packets.onward()))
        jumps = False
        if not stated:  # other headers state no length, or the audio's, so read where the last packet ends
            duration = self._end(first)
            jumps = self._has_clock_jumps()
            frames = max(1, round(duration * rate))
            frames = min(stream.frames or frames, frames)
        is_steady = True if stated else stream.average_rate == rate if is_mp4 else None
        (width, height) = self._display.size
        fps = float(frames / duration)
        about = self._display.corrections, self._display.is_untagged_hd
        return Probe(width, height, frames, float(duration), fps, is_steady, *about, jumps)

    def frame_times(self) -> list[Fraction]:
        """List when each frame begins, and then when the last ends. It reads the whole file, and decodes one frame."""
        origin = self._origin(first := self._first(self._decode(self._packets.onward())))
        read_in_bulk(self._source)
        if origin is None or self._packets.is_program_stream:  # which stamps only some frames
            return [number / self._clock.rate for number in range(round(self._end(first) * self._clock.rate) + 1)]
        stamps = sorted(pair for pair in self._stamps(self._restarted(origin)) if pair[0] >= origin)
        times = [(stamp - origin) * self._clock.tick for stamp, _ in stamps]
        return list(map(self._clock.true_time, [*times, times[-1] + self._length(stamps[-1][1])]))

    def frames(self, start: Fraction) -> Iterator[tuple[Fraction, Fraction, DecodedFrame]]:
        self._codec.thread_type = "AUTO"
        decoded = self._decode(self._packets.onward())
        first = self._first(decoded)
        decoded = chain([first], decoded)
        origin = self._stamp(first)
        if start > _SEEK_BEYOND_SECONDS and origin is not None:
            decoded = self._sought(origin, start)
        return self._timed(_with_neighbours(decoded), origin)

    def rgb(self, frame: DecodedFrame) -> Pixels:
        return self._display.rgb(frame)

    def thumbnail(self, frame: DecodedFrame, side: int) -> Pixels:
        return self._display.thumbnail(frame, side)

    def timing_correction(self, start: Fraction) -> Correction | None:
        """Name what may have set the frames that were read from `start` apart from `legacy_frames`."""
        if self._packets.has_jumped or (start > _SEEK_BEYOND_SECONDS and self._has_clock_jumps()):
            return Correction.CLOCK
        return Correction.SEEK if start > _SEEK_BEYOND_SECONDS and self._packets.is_joinable else None

    def legacy_frames(self, start: Fraction) -> Iterator[tuple[Fraction, Fraction, DecodedFrame]]:
        """Read as release 0.1.0 did, which believed every stamp, to tell which of its rows are right."""
        decoded = self._decode(self._container.demux(self._stream))
        first: DecodedFrame | None = self._first(decoded)
        origin: Any = first and self._stamp(first)
        for target in (start, start / 2, Fraction(-1)) if start > _SEEK_BEYOND_SECONDS and origin is not None else ():
            self._container.seek(origin + int(target / self._clock.tick), stream=self._stream)
            self._codec.flush_buffers()
            first = next(decoded := self._decode(self._container.demux(self._stream)), None)
            if first and self._is_by(first, origin, start):
                break
        return self._timed(chain([first] if first else [], decoded), origin)

    def _timed(self, decoded: Iterable[DecodedFrame], origin: Any) -> Iterator[tuple[Fraction, Fraction, DecodedFrame]]:
        time = -1 / self._clock.rate
        for each in decoded:
            stamp = self._stamp(each)
            stamped = time + 1 / self._clock.rate if None in (stamp, origin) else (stamp - origin) * self._clock.tick
            time = self._clock.true_time(stamped)
            yield time, self._clock.true_time(stamped + self._length(each.frame.duration)) - time, each

    def _sought(self, origin: int, start: Fraction) -> Iterator[DecodedFrame]:
        """Decode from a keyframe before `start`, which leaves the frame on screen then a frame before it."""
        by = start - 2 / self._clock.rate
        lead = 0
        if self._has_clock_jumps():
            self._codec.flush_buffers()
            return self._decode(self._packets.skipped_to(origin + int(by / self._clock.tick)))
        while lead < by:
            self._codec.flush_buffers()
            decoded = self._decode(self._packets.near(origin + int((by - lead) / self._clock.tick)))
            first = next(dropwhile(lambda each: not each.frame.key_frame, decoded), None)
            if first and self._is_by(first, origin, by):
                return chain([first], decoded)
            lead = 2 * lead or 1
        return self._decode(self._restarted(origin))

    def _is_by(self, decoded: DecodedFrame, origin: Any, time: Fraction) -> bool:
        return (stamp := self._stamp(decoded)) is not None and (stamp - origin) * self._clock.tick <= time

    def _restarted(self, origin: int) -> Iterator[Any]:
        self._codec.flush_buffers()
        return self._packets.from_the_start(origin)

    def _has_clock_jumps(self) -> bool:
        if self._file not in _CLOCK_JUMPS:
            if self._packets.may_jump():
                read_in_bulk(self._source)
                any(self._packets.has_jumped for _ in self._packets.from_the_start(0))
            _CLOCK_JUMPS[self._file] = self._packets.has_jumped
        return _CLOCK_JUMPS[self._file]

    def _decode(self, packets: Iterable[Any]) -> Iterator[DecodedFrame]:
        for packet in packets:
            self._packets_read += packet.size > 0
            yield from self._decoded(packet)

    def _decoded(self, packet: Any) -> list[DecodedFrame]:
        return [DecodedFrame(frame, self._codec.sample_aspect_ratio) for frame in self._codec.decode(packet)]

    def _decode_any(self) -> Iterator[DecodedFrame]:
        """Yield a frame as soon as possible: left alone, a decoder holds the first back until it has a few more."""
        packet = next(packets := self._packets.onward())
        if packet.is_keyframe and not packet.is_discard:
            yield from self._decoded(packet) or self._decoded(None)
            self._codec.flush_buffers()
        yield from self._decode(chain([packet], packets))

    def _first(self, decoded: Iterator[DecodedFrame]) -> DecodedFrame:
        if (first := next(decoded, None)) is None:
            raise RejectedError(Reason.CORRUPT, "None of its frames can be decoded. Replace the file.")
        self._display = Display(self._stream, first, hd_is_bt709=self._hd_is_bt709)
        return first

    def _stamp(self, decoded: DecodedFrame) -> Any:
        return decoded.frame.dts if self._is_avi else decoded.frame.best_effort_timestamp

    def _stamps(self, packets: Iterable[Any]) -> Iterator[tuple[int, int]]:
        """Yield the stamp and duration of each packet that is shown."""
        for packet in packets:
            stamp = packet.dts if self._is_avi or packet.pts is None else packet.pts
            if stamp is not None and packet.size and not packet.is_discard:
                yield stamp, packet.duration or 0

    def _origin(self, first: DecodedFrame) -> Any:
        """Return the stamp of the first frame's packet. In AVI, a frame that is held back gets a later one's."""
        return self._stream.start_time or 0 if self._is_avi else self._stamp(first)

    def _length(self, ticks: int | None) -> Fraction:
        return max((ticks or 0) * self._clock.tick, 1 / self._clock.rate)

    def _end(self, first: DecodedFrame) -> Fraction:
        if (origin := self._origin(first)) is None:  # a raw stream has no stamps, so count its frames
            return (self._packets_read + sum(packet.size > 0 for packet in self._packets.onward())) / self._clock.rate
        declared = int(Fraction(self._container.duration or 0, av.time_base) / self._clock.tick)
        for target in (origin + declared - int(1 / self._clock.tick), origin + declared // 2, origin):
            if self._has_clock_jumps():
                packets = self._restarted(origin)
            else:
                self._container.seek(max(target, origin), stream=self._stream)
                packets = self._packets.onward()
            if last := max(self._stamps(packets), default=None):
                return self._clock.true_time(max(last[0] - origin, 0) * self._clock.tick + self._length(last[1]))
        return self._length(first.frame.duration)


def _with_neighbours(decoded: Iterator[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Give each interlaced frame those before and after it. No other frame waits for the next."""
    previous = None
    current = next(decoded, None)
    while current is not None:
        if current.frame.interlaced_frame:
            following = next(decoded, None)
            yield current._replace(previous=previous, following=following and following.frame)
        else:
            yield current
            following = next(decoded, None)
        previous = current.frame
        current = following


class Packets:
    """Demuxes one stream. Where its clock jumps, the stamps go on as if it had not."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._container = stream.container
        self.is_joinable = self._container.format.name in _JOINABLE
        self.is_program_stream = self._container.format.name == "mpeg"
        self.has_jumped = False

    def onward(self) -> Iterator[Any]:
        stream = self._stream
        shift = 0
        due = None
        usual = round(1 / ((stream.guessed_rate or 25) * stream.time_base))
        longest = _LONGEST_GAP / stream.time_base
        for packet in self._container.demux(stream):
            if self.is_joinable and packet.dts is not None:
                late = 0 if due is None else packet.dts + shift - due
                if not -2 * usual <= late <= longest:
                    shift = shift - late
                    self.has_jumped = True
                # Just before a jump, FFmpeg may have guessed the time of showing from the other side of it.
                is_sound = packet.pts is not None and 0 <= packet.pts - packet.dts <= longest
                packet.dts = packet.dts + shift
                packet.pts = packet.pts + shift if is_sound else None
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
        packets = self.from_the_start(0)
        earlier = list[Any]()
        latest = list[Any]()
        for packet in packets:
            if packet.is_keyframe:
                earlier = latest
                latest = []
            latest.append(packet)
            if (packet.dts or 0) >= stamp:
                break
        return chain(earlier, latest, packets)

    def may_jump(self) -> bool:
        """Tell from the clock at a few places whether it may jump. A small file is not worth the guess."""
        size = self._container.size
        stream = self._stream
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
