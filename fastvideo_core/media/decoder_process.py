"""The child process that decodes clips for `decoder.Decoders`, so that a crash or a hang costs only one clip.

It reads one JSON request per line. It answers with JSON lines, the last of which has `done`, `rejected` or `failed`;
a line with `shape` is followed by that many bytes of RGB, or of float32 sound.
"""

import json
import os
import queue
import signal
import sys
import threading
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from fastvideo_core.files.backoff import describe_error
from fastvideo_core.files.file import File, open_stream
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.frames import FrameReader, Pixels, TimedFrame, could_be_mask, is_picture
from fastvideo_core.media.probe import Correction, exact_rate, on_screen
from fastvideo_core.media.video_reader import VideoReader, open_video


@contextmanager
def _open_reader(request: dict[str, Any]) -> Iterator[FrameReader]:
    file = File(**request["file"])
    if request["pictures"]:  # a folder of frames
        from fastvideo_core.media.picture_reader import SequenceReader  # only on demand, to start quickly

        yield SequenceReader([File(**fields) for fields in request["pictures"]], exact_rate(request.get("fps") or 1))
        return
    with open_stream(file) as stream:
        if is_picture(stream, file.size):
            from fastvideo_core.media.picture_reader import open_picture

            with open_picture(stream) as picture:
                yield picture
        else:
            with open_video(stream, file, hd_is_bt709=Correction.BT709 in request.get("corrections", ())) as video:
                yield video


def _send(output: BinaryIO, message: dict[str, Any], payload: Any = b"") -> None:
    output.write(json.dumps(message).encode() + b"\n")
    output.write(payload)
    output.flush()


def _handle_request(request: dict[str, Any], output: BinaryIO) -> Any:
    with _open_reader(request) as reader:
        if request["ask"] == "probe":
            return reader.probe().as_metadata()
        if request["ask"] == "times":
            times = reader.frame_times()
            return [str(times[number]) if number < len(times) else None for number in request["numbers"]]
        if request["ask"] == "compare":
            assert isinstance(reader, VideoReader)
            return _find_correction(reader, request)
        if request["ask"] == "has_sound":
            return isinstance(reader, VideoReader) and reader.has_sound
        if request["ask"] == "could_be_mask":
            return all(map(could_be_mask, _some_frames(reader, request)))
        if request["ask"] == "sound":
            assert isinstance(reader, VideoReader)
            return _send_sound(reader, request, output)
        if request["ask"] == "scan":
            return _scan(reader, request, output)
        return _send_frames(reader, request, output)


def _some_frames(reader: FrameReader, request: dict[str, Any]) -> Iterator[Pixels]:
    """Yield a picture, or three frames from within a video, since footage may begin or end in black."""
    probe = reader.probe()
    if probe.is_image:
        yield from (reader.rgb(frame) for frame, _ in _select_frames(reader.frames, request))
        return
    for quarter in (1, 2, 3):
        window = {"fps": probe.fps, "origin": 0, "start": probe.frames * quarter // 4, "frames": 1, "source_times": ()}
        with _open_reader(request) as unread:  # a reader gives its frames only once
            yield from (unread.rgb(frame) for frame, _ in _select_frames(unread.frames, window))


def _send_frames(reader: FrameReader, request: dict[str, Any], output: BinaryIO) -> None:
    sent = 0  # the output frames filled so far
    for frame, repeats in _select_frames(reader.frames, request):
        pixels = reader.rgb(frame)
        if crop := request.get("crop"):
            x, y, width, height = crop
            pixels = pixels[y : y + height, x : x + width]
        pixels = np.ascontiguousarray(pixels)
        _send(output, {"shape": pixels.shape, "position": sent, "repeats": repeats}, pixels.data)
        sent += repeats
    count = request.get("frames", 1)
    if sent < count:
        detail = f"Its header promises more, but only {sent} of {count} frames can be decoded. Replace the file."
        raise RejectedError(Reason.TRUNCATED, detail)


def _send_sound(reader: VideoReader, request: dict[str, Any], output: BinaryIO) -> None:
    """Send the sound from the start of the window's first frame to the end of its last. Retiming keeps the speed."""
    fps = exact_rate(request["fps"])
    start = Fraction(request["origin"]) + request["start"] / fps
    samples = reader.sound_reader().read(start, request["frames"] / fps, request["rate"])
    _send(output, {"shape": [samples.nbytes]}, samples.tobytes())


def _scan(reader: FrameReader, request: dict[str, Any], output: BinaryIO) -> None:
    """Send a thumbnail of every frame. Before it, send the full frame if that is the first of a sampling interval."""
    samples_per_second = request["samples"]
    next_sample = 0  # the index of the next interval; each lasts 1 / samples_per_second seconds
    for number, (time, length, frame) in enumerate(reader.frames(Fraction(0))):
        thumbnail = np.ascontiguousarray(reader.thumbnail(frame, request["side"]))
        is_sampled = samples_per_second > 0 and time * samples_per_second >= next_sample
        if is_sampled:
            pixels = np.ascontiguousarray(reader.rgb(frame))
            next_sample = int(time * samples_per_second) + 1
            _send(output, {"shape": pixels.shape}, pixels.data)
        header = {"number": number, "start": float(time), "end": float(time + length), "is_sampled": is_sampled}
        _send(output, header | {"shape": thumbnail.shape}, thumbnail.data)


def _select_frames(
    frames: Callable[[Fraction], Iterator[TimedFrame]], request: dict[str, Any]
) -> Iterator[tuple[Any, int]]:
    """Yield each frame of the window, and how often it is shown; without a window, every frame once."""
    if "fps" not in request:
        return ((frame, 1) for _, _, frame in frames(Fraction(0)))
    if times := request["source_times"]:
        return on_screen(_on_output_clock(frames(Fraction(times[0])), times), Fraction(1), 0, len(times))
    fps = exact_rate(request["fps"])
    origin = Fraction(request["origin"])
    start = request["start"]
    shifted = ((time - origin, length, frame) for time, length, frame in frames(origin + start / fps))
    return on_screen(shifted, fps, start, request["frames"])


def _on_output_clock(frames: Iterator[TimedFrame], times: list[float]) -> Iterator[TimedFrame]:
    """Count each frame's start and duration in output frames. `times` has the second that each output frame shows."""
    for time, length, frame in frames:
        first = bisect_left(times, time)
        yield Fraction(first), Fraction(bisect_left(times, time + length) - first), frame


def _find_correction(reader: VideoReader, request: dict[str, Any]) -> str | None:
    """Name the `Correction` that makes the window differ from what release 0.1.0 read, or return None."""
    checksums = []
    interlaced = False
    for frame, repeats in _select_frames(reader.frames, request):
        checksums += [zlib.crc32(reader.rgb(frame).tobytes())] * repeats
        interlaced |= frame.frame.interlaced_frame
    if interlaced:
        return Correction.DEINTERLACED
    suspected = reader.timing_correction(Fraction(request["origin"]) + request["start"] / exact_rate(request["fps"]))
    if not suspected:
        return None
    legacy_checksums = []
    with _open_reader(request) as legacy_reader:
        assert isinstance(legacy_reader, VideoReader)
        legacy_frames = _select_frames(legacy_reader.legacy_frames, request)
        try:
            for frame, repeats in legacy_frames:
                legacy_checksums += [zlib.crc32(legacy_reader.rgb(frame).tobytes())] * repeats
        except RejectedError:
            return suspected
    return None if checksums == legacy_checksums else suspected


def _listen(requests: "queue.Queue[bytes]") -> None:
    """Queue requests until the parent ends, and then end this process too, even in a decoder that hangs."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not reach the pipe
    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        request = json.loads(requests.get())
        try:
            _send(output, {"done": _handle_request(request, output)})
        except RejectedError as error:
            _send(output, {"rejected": asdict(error.rejection)})
        except Exception as error:  # noqa: BLE001 - anything else may be the machine's fault
            _send(output, {"failed": describe_error(error)})


if __name__ == "__main__":
    main()
