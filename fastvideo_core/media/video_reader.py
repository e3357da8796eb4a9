"""Videos, through FFmpeg."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.frames import Pixels, check_frame_size, over_black
from fastvideo_core.media.probe import Probe
from fastvideo_core.media.timing import Clock

# Only containers that hold their own data, so that a file can never make FFmpeg open another.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,mxf,yuv4mpegpipe,ivf,h264,hevc,m4v,mp3,wav,aac,flac"
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop webm's alpha plane
_SEEK_BEYOND_SECONDS = 4


@contextmanager
def open_video(stream: BinaryIO) -> Iterator["VideoReader"]:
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
            yield VideoReader(container)
        except av.FFmpegError as error:
            raise _blame(error, Reason.CORRUPT, "Its video data is damaged") from None


def _blame(error: av.FFmpegError, reason: Reason, what: str) -> Exception:
    if isinstance(error, MemoryError):
        return error
    return RejectedError(reason, f"{what} ({error.strerror}). Replace the file, or re-encode it if it plays.")


class VideoReader:
    """The frames of a container's main video stream."""

    def __init__(self, container: Any) -> None:
        self._container = container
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
        self._reformatter = VideoReformatter()
        self._packets_read = 0

    def probe(self) -> Probe:
        self._codec.thread_count = 1  # probes run side by side
        stream, rate = self._stream, self._clock.rate
        duration = stream.frames / rate
        constant = stream.duration and abs(stream.duration * stream.time_base - duration) < 1 / (4 * rate)
        stated = constant and self._container.format.name.startswith(("mov", "avi"))
        first = self._first(self._decode_any() if stated else self._decode())
        height, width = _as_displayed(np.empty((self._height, self._width, 0), np.uint8), first).shape[:2]
        if stated:
            return Probe(width, height, stream.frames, float(duration), float(rate))
        # Other headers state no length, or the audio's, so read where the last packet ends.
        duration = self._end(first)
        frames = max(1, round(duration * rate))
        frames = min(stream.frames or frames, frames)
        return Probe(width, height, frames, float(duration), float(frames / duration))

    def frames(self, start: Fraction) -> Iterator[tuple[Fraction, Fraction, Any]]:
        self._codec.thread_type = "AUTO"
        decoded = self._decode()
        frame = self._first(decoded)
        origin = self._stamp(frame)
        if start > _SEEK_BEYOND_SECONDS and origin is not None:
            # Some containers land after the time asked for; the start of the file is always early enough.
            for target in (start, start / 2, Fraction(-1)):
                self._seek(origin + int(target / self._clock.tick))
                decoded = self._decode()
                frame = next(decoded, None)
                stamp = frame and self._stamp(frame)
                if stamp is not None and (stamp - origin) * self._clock.tick <= start:
                    break
        time = -1 / self._clock.rate
        while frame is not None:
            stamp = self._stamp(frame)
            stamped = time + 1 / self._clock.rate if None in (stamp, origin) else (stamp - origin) * self._clock.tick
            time = self._clock.true_time(stamped)
            yield time, self._clock.true_time(stamped + self._length(frame.duration)) - time, frame
            frame = next(decoded, None)

    def rgb(self, frame: Any) -> Pixels:
        if frame.is_corrupt:
            raise RejectedError(Reason.CORRUPT, f"Its frame at {frame.time or 0:.2f} s is damaged. Replace the file.")
        alpha = any(component.is_alpha for component in frame.format.components)
        converted = self._reformatter.reformat(frame, self._width, self._height, "rgba" if alpha else "rgb24")
        pixels: Any = converted.to_ndarray()
        return _as_displayed(over_black(pixels) if alpha else pixels, self._oriented)

    def _decode(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            self._packets_read += packet.size > 0
            yield from self._codec.decode(packet)

    def _decode_any(self) -> Iterator[Any]:
        """A frame as soon as possible: left alone, a decoder holds the first back until it has decoded a few more."""
        packet = next(self._container.demux(self._stream))
        if packet.is_keyframe and not packet.is_discard:
            yield from self._codec.decode(packet) or self._codec.decode(None)
            self._codec.flush_buffers()
        yield from self._codec.decode(packet)
        yield from self._decode()

    def _first(self, decoded: Iterator[Any]) -> Any:
        """The first frame, which fixes the size and orientation of all."""
        if (frame := next(decoded, None)) is None:
            raise RejectedError(Reason.CORRUPT, "None of its frames can be decoded. Replace the file.")
        if transfer := _HDR_TRANSFERS.get(int(frame.color_trc)):
            raise RejectedError(Reason.HDR, f"It is HDR ({transfer}) and would look washed out. Tone-map it to SDR.")
        stretch = self._stream.sample_aspect_ratio or self._codec.sample_aspect_ratio or 1
        self._width, self._height = round(frame.width * stretch), frame.height
        check_frame_size(self._width, self._height)
        self._oriented = frame
        return frame

    def _stamp(self, frame: Any) -> Any:
        """Return a frame's timestamp.

        AVI stores only decoding times, and FFmpeg's guesses at the others go wrong around B-frames.
        """
        return frame.dts if self._container.format.name == "avi" else frame.best_effort_timestamp

    def _seek(self, stamp: int) -> None:
        self._container.seek(stamp, stream=self._stream)
        self._codec.flush_buffers()

    def _length(self, ticks: int | None) -> Fraction:
        return max((ticks or 0) * self._clock.tick, 1 / self._clock.rate)

    def _end(self, first: Any) -> Fraction:
        origin = self._stamp(first)
        if origin is None:  # a raw stream has no timestamps, so count its frames
            rest = sum(packet.size > 0 for packet in self._container.demux(self._stream))
            return (self._packets_read + rest) / self._clock.rate
        declared = int(Fraction(self._container.duration or 0, av.time_base) / self._clock.tick)
        for target in (origin + declared - int(1 / self._clock.tick), origin + declared // 2, origin):
            self._seek(max(target, origin))
            packets = (each for each in self._container.demux(self._stream) if each.size and not each.is_discard)
            stamps = ((each.dts if each.pts is None else each.pts, each.duration) for each in packets)
            if last := max((pair for pair in stamps if pair[0] is not None), key=lambda pair: pair[0], default=None):
                return self._clock.true_time(max(last[0] - origin, 0) * self._clock.tick + self._length(last[1]))
        return self._length(first.duration)


def _as_displayed(pixels: Pixels, frame: Any) -> Pixels:
    """Apply the quarter turns and mirroring of the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):  # x' = c y, y' = b x
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
