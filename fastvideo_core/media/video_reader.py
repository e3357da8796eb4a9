"""Reads videos with FFmpeg, through PyAV, behind the `FrameReader` interface.

Most of the code makes seeking and frame times exact where timestamps are missing, rounded or discontinuous.
"""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import chain, dropwhile, islice, pairwise
from typing import Any, BinaryIO

import av
from cachetools import LRUCache

from fastvideo_core.files.file import File, read_in_bulk
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.display import DecodedFrame, Display
from fastvideo_core.media.frames import Pixels, TimedFrame, check_frame_size
from fastvideo_core.media.probe import Clock, Correction, Probe
from fastvideo_core.media.sound_reader import SoundReader, main_track

# Only containers that hold their own data, so that a file can never make FFmpeg open another.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,mxf,yuv4mpegpipe,ivf,h264,hevc,m4v,obu,dv,rm,nut,wtv,"
    "mp3,wav,aac,flac"
)
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop webm's alpha plane
_SEEK_BEYOND_SECONDS = 4  # seek to a later start; reach an earlier one by decoding from the first frame
_CLOCK_JUMPS = LRUCache[File, bool](64)  # whether a file's timestamps jump; cached, as it may take a full read

_JOINABLE = ("mpegts", "mpeg")  # recordings in these can be joined end to end, each with its own clock
_MAX_GAP_SECONDS = 10  # FFmpeg's own threshold for a discontinuity
_CLOCK_SAMPLES = 16  # the number of byte offsets at which a large file's timestamps are sampled
_SMALL_BYTES = 4 << 20  # a smaller file is read whole to find clock jumps


@contextmanager
def open_video(stream: BinaryIO, file: File, *, hd_is_bt709: bool = False) -> Iterator["VideoReader"]:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    # Stop FFmpeg from decoding a frame as it opens an mp4. The header suffices, and decoding doubles a probe's time.
    while_opening = {"skip_frame": "all"} if stream.read(8)[4:] == b"ftyp" else {}
    stream.seek(0)
    try:
        container = av.open(stream, "r", options=while_opening, container_options=options, metadata_errors="ignore")
    except av.FFmpegError as error:
        raise _as_rejection(error, Reason.NOT_MEDIA, "It is not a video or image in a known format") from None
    with container:
        try:
            yield VideoReader(container, stream, file, hd_is_bt709=hd_is_bt709)
        except av.FFmpegError as error:
            raise _as_rejection(error, Reason.CORRUPT, "Its video data is damaged") from None


def _as_rejection(error: av.FFmpegError, reason: Reason, problem: str) -> Exception:
    if isinstance(error, MemoryError):
        return error
    return RejectedError(reason, f"{problem} ({error.strerror}). Replace the file, or re-encode it if it plays.")


class VideoReader:
    """The frames of a container's main video stream.

    In the methods, `origin` is the first frame's timestamp in ticks, or None if the stream has no timestamps.
    """

    def __init__(self, container: Any, source: BinaryIO, file: File, *, hd_is_bt709: bool) -> None:
        self._container = container
        self._source = source
        self._file = file
        self._hd_is_bt709 = hd_is_bt709
        cover_art = av.stream.Disposition.attached_pic
        videos = [video for video in container.streams.video if not video.disposition & cover_art]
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
        # AVI is timed by decoding times: it stores no presentation times, and FFmpeg misguesses them around B-frames.
        self._is_avi = container.format.name == "avi"
        self._packets = Packets(stream)
        self._packets_read = 0

    def probe(self) -> Probe:
        self._codec.thread_count = 1  # many files are probed in parallel already
        stream = self._stream
        rate = self._clock.rate
        is_mp4 = self._container.format.name.startswith("mov")
        frames = stream.frames
        duration = frames / rate
        # The rate is constant if the stated duration matches the frame count, to within a quarter of a frame.
        is_constant = stream.duration and abs(stream.duration * stream.time_base - duration) < 1 / (4 * rate)
        is_steady: bool | None = True
        has_jumps = False
        if is_constant and (is_mp4 or self._is_avi):
            self._read_first_frame(self._decode_eagerly())  # sets `self._display`
        else:  # other headers state no length, or the audio's, so read where the last packet ends
            duration = self._measure_duration(self._read_first_frame(self._decode(self._packets.read())))
            has_jumps = self._has_clock_jumps()
            frames = max(1, round(duration * rate))
            frames = min(stream.frames or frames, frames)
            is_steady = stream.average_rate == rate if is_mp4 else None
        return Probe(
            *self._display.size,
            frames=frames,
            duration=float(duration),
            fps=float(frames / duration),
            is_steady=is_steady,
            corrections=self._display.corrections,
            is_untagged_hd=self._display.is_untagged_hd,
            has_clock_jumps=has_jumps,
        )

    def frame_times(self) -> list[Fraction]:
        """List when each frame begins, and then when the last ends. It reads the whole file, and decodes one frame."""
        first = self._read_first_frame(self._decode(self._packets.read()))
        origin = self._first_timestamp(first)
        read_in_bulk(self._source)
        if origin is None or self._packets.is_program_stream:  # an MPEG program stream lacks most timestamps
            count = round(self._measure_duration(first) * self._clock.rate)
            return [number / self._clock.rate for number in range(count + 1)]
        stamps = sorted(pair for pair in self._packet_timestamps(self._rewind(origin)) if pair[0] >= origin)
        times = [(stamp - origin) * self._clock.tick for stamp, _ in stamps]
        _, last_duration = stamps[-1]
        return list(map(self._clock.true_time, [*times, times[-1] + self._frame_duration(last_duration)]))

    def frames(self, start: Fraction) -> Iterator[TimedFrame]:
        self._codec.thread_type = "AUTO"
        decoded = self._decode(self._packets.read())
        first = self._read_first_frame(decoded)
        decoded = chain([first], decoded)
        origin = self._timestamp(first)
        if start > _SEEK_BEYOND_SECONDS and origin is not None:
            decoded = self._seek(origin, start)
        return self._with_times(_with_neighbours(decoded), origin)

    @property
    def has_sound(self) -> bool:
        return main_track(self._container) is not None

    def sound_reader(self) -> SoundReader:
        origin = self._first_timestamp(self._read_first_frame(self._decode(self._packets.read()))) or 0
        shifts = []
        if self._has_clock_jumps():
            read_in_bulk(self._source)
            for _ in self._packets.read_from_start(0):
                pass
            shifts = [shift * self._clock.tick for shift in self._packets.shifts]
        rewind = partial(self._packets.read_from_start, origin)
        return SoundReader(self._stream, origin * self._clock.tick, shifts, rewind)

    def rgb(self, frame: DecodedFrame) -> Pixels:
        return self._display.rgb(frame)

    def thumbnail(self, frame: DecodedFrame, side: int) -> Pixels:
        return self._display.thumbnail(frame, side)

    def timing_correction(self, start: Fraction) -> Correction | None:
        """Name the fix that may make the frames just read from `start` differ from those of `legacy_frames`."""
        if self._packets.has_jumped or (start > _SEEK_BEYOND_SECONDS and self._has_clock_jumps()):
            return Correction.CLOCK
        return Correction.SEEK if start > _SEEK_BEYOND_SECONDS and self._packets.is_joinable else None

    def legacy_frames(self, start: Fraction) -> Iterator[TimedFrame]:
        """Read frames as release 0.1.0 did, trusting every timestamp, to tell which of its stored rows are right."""
        decoded = self._decode(self._container.demux(self._stream))
        first: DecodedFrame | None = self._read_first_frame(decoded)
        origin: Any = first and self._timestamp(first)
        if start > _SEEK_BEYOND_SECONDS and origin is not None:
            for target in (start, start / 2, Fraction(-1)):
                self._container.seek(origin + int(target / self._clock.tick), stream=self._stream)
                self._codec.flush_buffers()
                decoded = self._decode(self._container.demux(self._stream))
                first = next(decoded, None)
                if first and self._starts_by(first, origin, start):
                    break
        return self._with_times(chain([first] if first else [], decoded), origin)

    def _with_times(self, decoded: Iterable[DecodedFrame], origin: Any) -> Iterator[TimedFrame]:
        """Give each frame its start and duration. One without a timestamp starts a nominal frame after the previous."""
        time = -1 / self._clock.rate
        for frame in decoded:
            stamp = self._timestamp(frame)
            rounded = time + 1 / self._clock.rate if None in (stamp, origin) else (stamp - origin) * self._clock.tick
            time = self._clock.true_time(rounded)
            yield time, self._clock.true_time(rounded + self._frame_duration(frame.frame.duration)) - time, frame

    def _seek(self, origin: int, start: Fraction) -> Iterator[DecodedFrame]:
        """Decode from a keyframe at least two frames before `start`, since deinterlacing needs the previous frame."""
        latest_start = start - 2 / self._clock.rate
        margin = 0  # extra seconds to seek back; it grows while the seek lands too late
        if self._has_clock_jumps():
            self._codec.flush_buffers()
            return self._decode(self._packets.skip_to(origin + int(latest_start / self._clock.tick)))
        while margin < latest_start:
            self._codec.flush_buffers()
            decoded = self._decode(self._packets.seek_near(origin + int((latest_start - margin) / self._clock.tick)))
            first = next(dropwhile(lambda frame: not frame.frame.key_frame, decoded), None)
            if first and self._starts_by(first, origin, latest_start):
                return chain([first], decoded)
            margin = 2 * margin or 1
        return self._decode(self._rewind(origin))

    def _starts_by(self, decoded: DecodedFrame, origin: Any, time: Fraction) -> bool:
        """Tell whether the frame starts no later than `time`, in seconds from the first frame."""
        stamp = self._timestamp(decoded)
        return stamp is not None and (stamp - origin) * self._clock.tick <= time

    def _rewind(self, origin: int) -> Iterator[Any]:
        self._codec.flush_buffers()
        return self._packets.read_from_start(origin)

    def _has_clock_jumps(self) -> bool:
        if self._file not in _CLOCK_JUMPS:
            if self._packets.may_jump():
                read_in_bulk(self._source)
                for _ in self._packets.read_from_start(0):
                    if self._packets.has_jumped:
                        break
            _CLOCK_JUMPS[self._file] = self._packets.has_jumped
        return _CLOCK_JUMPS[self._file]

    def _decode(self, packets: Iterable[Any]) -> Iterator[DecodedFrame]:
        for packet in packets:
            self._packets_read += packet.size > 0
            yield from self._decode_packet(packet)

    def _decode_packet(self, packet: Any) -> list[DecodedFrame]:
        return [DecodedFrame(frame, self._codec.sample_aspect_ratio) for frame in self._codec.decode(packet)]

    def _decode_eagerly(self) -> Iterator[DecodedFrame]:
        """Decode, but drain the decoder after the first packet. It would otherwise hold the first frame back."""
        packets = self._packets.read()
        packet = next(packets)
        if packet.is_keyframe and not packet.is_discard:
            yield from self._decode_packet(packet) or self._decode_packet(None)  # None drains the decoder
            self._codec.flush_buffers()
        yield from self._decode(chain([packet], packets))

    def _read_first_frame(self, decoded: Iterator[DecodedFrame]) -> DecodedFrame:
        """Take the first frame, and set up the conversion to RGB from its properties."""
        if (first := next(decoded, None)) is None:
            raise RejectedError(Reason.CORRUPT, "None of its frames can be decoded. Replace the file.")
        self._display = Display(self._stream, first, hd_is_bt709=self._hd_is_bt709)
        return first

    def _timestamp(self, decoded: DecodedFrame) -> Any:
        return decoded.frame.dts if self._is_avi else decoded.frame.best_effort_timestamp

    def _packet_timestamps(self, packets: Iterable[Any]) -> Iterator[tuple[int, int]]:
        """Yield the timestamp and duration of each packet that is shown."""
        for packet in packets:
            stamp = packet.dts if self._is_avi or packet.pts is None else packet.pts
            if stamp is not None and packet.size and not packet.is_discard:
                yield stamp, packet.duration or 0

    def _first_timestamp(self, first: DecodedFrame) -> Any:
        """Return the timestamp of the first frame's packet. In AVI, a delayed frame carries a later packet's."""
        return (self._stream.start_time or 0) if self._is_avi else self._timestamp(first)

    def _frame_duration(self, ticks: int | None) -> Fraction:
        return max((ticks or 0) * self._clock.tick, 1 / self._clock.rate)

    def _measure_duration(self, first: DecodedFrame) -> Fraction:
        """Find the video's duration from its last packet, seeking ever further back until a packet is found."""
        if (origin := self._first_timestamp(first)) is None:  # a raw stream has no timestamps, so count its frames
            return (self._packets_read + sum(packet.size > 0 for packet in self._packets.read())) / self._clock.rate
        declared = int(Fraction(self._container.duration or 0, av.time_base) / self._clock.tick)
        for target in (origin + declared - int(1 / self._clock.tick), origin + declared // 2, origin):
            if self._has_clock_jumps():
                packets = self._rewind(origin)
            else:
                self._container.seek(max(target, origin), stream=self._stream)
                packets = self._packets.read()
            if last := max(self._packet_timestamps(packets), default=None):
                stamp, ticks = last
                return self._clock.true_time(max(stamp - origin, 0) * self._clock.tick + self._frame_duration(ticks))
        return self._frame_duration(first.frame.duration)


def _with_neighbours(decoded: Iterator[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Attach the previous and next frames to each interlaced frame. Other frames are yielded without delay."""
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
    """Demuxes one stream. Where joined recordings make its clock jump, timestamps are shifted to stay continuous."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._container = stream.container
        self.is_joinable = self._container.format.name in _JOINABLE
        self.is_program_stream = self._container.format.name == "mpeg"
        self.has_jumped = False
        self.shifts: list[int] = []  # the ticks that the latest read added to timestamps, after each jump

    def read(self) -> Iterator[Any]:
        """Yield packets from the current position. `shift` is the sum of the clock jumps undone so far."""
        stream = self._stream
        shift = 0
        self.shifts = []
        expected_dts = None
        frame_ticks = round(1 / ((stream.guessed_rate or 25) * stream.time_base))
        max_gap = _MAX_GAP_SECONDS / stream.time_base
        for packet in self._container.demux(stream):
            if self.is_joinable and packet.dts is not None:
                gap = 0 if expected_dts is None else packet.dts + shift - expected_dts
                if not -2 * frame_ticks <= gap <= max_gap:
                    shift = shift - gap
                    self.has_jumped = True
                    self.shifts.append(shift)
                # Just before a jump, FFmpeg may have guessed the presentation time from the other side of the jump.
                has_valid_pts = packet.pts is not None and 0 <= packet.pts - packet.dts <= max_gap
                packet.dts = packet.dts + shift
                packet.pts = packet.pts + shift if has_valid_pts else None
                expected_dts = packet.dts + (packet.duration or frame_ticks)
            yield packet

    def read_from_start(self, origin: int) -> Iterator[Any]:
        if self.is_joinable:
            self._container.seek(0, unsupported_byte_offset=True)  # by bytes, since timestamps may jump
        else:
            try:
                self._container.seek(origin - int(1 / self._stream.time_base), stream=self._stream)
            except av.FFmpegError:  # FLV refuses a time before its first keyframe
                self._container.seek(origin, stream=self._stream)
        return self.read()

    def seek_near(self, stamp: int) -> Iterator[Any]:
        """Seek to a keyframe near the timestamp, and read on from there. Some containers land after the timestamp."""
        self._container.seek(stamp, stream=self._stream)
        return dropwhile(lambda packet: packet.size and not packet.is_keyframe, self._read_after_seek())

    def skip_to(self, stamp: int) -> Iterator[Any]:
        """Read on from the second-last keyframe before the timestamp. Earlier packets are read but not decoded."""
        packets = self.read_from_start(0)
        previous_group = list[Any]()
        current_group = list[Any]()
        for packet in packets:
            if packet.is_keyframe:
                previous_group = current_group
                current_group = []
            current_group.append(packet)
            if (packet.dts or 0) >= stamp:
                break
        return chain(previous_group, current_group, packets)

    def may_jump(self) -> bool:
        """Guess from timestamps at a few byte offsets whether the clock jumps. Say yes for any small joinable file."""
        size = self._container.size
        stream = self._stream
        if not self.is_joinable or size <= _SMALL_BYTES:
            return self.is_joinable
        stamps = list[int]()
        for sample in range(_CLOCK_SAMPLES):
            self._container.seek(size * sample // _CLOCK_SAMPLES, unsupported_byte_offset=True)
            stamps += islice((packet.dts for packet in self._read_after_seek() if packet.dts is not None), 1)
        end = (stream.start_time or 0) + (stream.duration or 0)
        gaps = [after - before for before, after in pairwise([*stamps, end])] or [-1]
        return bool(min(gaps) < 0 or max(gaps) > 2 * statistics.median(gaps) + _MAX_GAP_SECONDS / stream.time_base)

    def _read_after_seek(self) -> Iterator[Any]:
        """Yield packets after a seek, skipping an MPEG program stream's first few, whose timestamps may be wrong."""
        packets_with_position = 0
        for packet in self._container.demux(self._stream):
            packets_with_position += packet.pos is not None
            if packets_with_position > 2 or not self.is_program_stream or not packet.size:
                yield packet
