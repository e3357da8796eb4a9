"""Probes and decodes clips in child processes with a time limit, so that a crash or a hang costs only one clip.

This is the parent's side of the protocol. The children run `decoder_process`.
"""

import fcntl
import json
import math
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from functools import lru_cache
from typing import Any, NamedTuple

from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.media.probe import Probe, Window

FrameSink = Callable[[int, int, tuple[int, int, int], bytearray], None]
"""Takes a frame's position, how often it repeats, its shape, and its RGB bytes, which are valid only in the call."""

_Receiver = Callable[[dict[str, Any], bytearray], None]

DEFAULT_TIMEOUT = 600.0
THUMBNAIL_SIDE = 96
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class DecodeError(OSError):
    """Decoding failed, and the cause may be the machine (a timeout, too little memory) rather than the clip."""


class ScannedFrame(NamedTuple):
    """One frame of a scan. Its RGB bytes are valid only in the call that gets it."""

    number: int  # counts from 0, and from 0 again if a crash of the decoder makes the scan restart
    start: float  # in seconds
    end: float
    thumbnail: bytes  # squeezed into a square of `THUMBNAIL_SIDE`
    shape: tuple[int, int, int] | None  # `shape` and `pixels` are set only for a sampled frame
    pixels: bytearray | None


class _CrashError(Exception):
    """A decoder process died of a signal such as SIGSEGV."""


class Decoders(AbstractContextManager["Decoders"]):
    """A pool of decoder processes. Threads may share it: each call has a process to itself, which later calls reuse."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._timeout = timeout
        self._idle: list[subprocess.Popen[bytes]] = []
        self._started: set[subprocess.Popen[bytes]] = set()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for process in list(self._started):
            self._stop(process)

    def probe(self, file: File) -> Probe:
        return Probe.of(self._request(file, {"ask": "probe"}))

    def frame_times(self, file: File, numbers: Sequence[int]) -> list[str | None]:
        """Return each numbered frame's start in seconds, as in "1001/30000".

        The number after the last frame gives the clip's end, and any higher number gives None.
        """
        times: list[str | None] = self._request(file, {"ask": "times", "numbers": numbers})
        return times

    def decode(self, file: File, window: Window | None, sink: FrameSink) -> None:
        """Pass the window's frames to `sink` at their displayed size; without a window, every frame once."""

        def receive(reply: dict[str, Any], data: bytearray) -> None:
            sink(reply["position"], reply["repeats"], tuple(reply["shape"]), data)

        self._request(file, {"ask": "frames"} | (_window_fields(window) if window else {}), receive)

    def has_sound(self, file: File) -> bool:
        return bool(self._request(file, {"ask": "has_sound"}))

    def could_be_mask(self, file: File) -> bool:
        return bool(self._request(file, {"ask": "could_be_mask"}))

    def decode_sound(self, file: File, window: Window, rate: int) -> bytearray:
        """Return the window's sound as float32 [2, N], at `rate` samples a second. The file must have a sound track."""
        received: list[bytearray] = []
        self._request(
            file, {"ask": "sound", "rate": rate} | _window_fields(window), lambda _, data: received.append(data)
        )
        return received[-1]

    def scan(self, file: File, samples_per_second: int, sink: Callable[[ScannedFrame], None], seconds: float) -> None:
        """Pass `sink` a thumbnail of every frame, and sampled frames at full size. `seconds` extends the timeout."""
        last_sample: list[Any] = [None, None]  # the shape and pixels, which arrive just before the frame's thumbnail

        def receive(reply: dict[str, Any], data: bytearray) -> None:
            if "number" in reply:  # a thumbnail
                shape, pixels = last_sample if reply["is_sampled"] else (None, None)
                sink(ScannedFrame(reply["number"], reply["start"], reply["end"], bytes(data), shape, pixels))
            else:
                last_sample[:] = tuple(reply["shape"]), data

        self._request(file, {"ask": "scan", "samples": samples_per_second, "side": THUMBNAIL_SIDE}, receive, seconds)

    def correction_of(self, file: File, window: Window) -> str | None:
        """Name the `Correction` that makes a video's window differ from what release 0.1.0 read, or return None."""
        correction: str | None = self._request(file, {"ask": "compare"} | _window_fields(window))
        return correction

    def _request(self, file: File, request: dict[str, Any], sink: _Receiver | None = None, seconds: float = 0) -> Any:
        """Send a request to a decoder process, and retry once after a crash. `seconds` extends the timeout."""
        request = request | {"file": _file_fields(file), "pictures": list(map(_file_fields, file.pictures))}
        try:
            process = self._idle.pop()
        except IndexError:
            process = self._start()
        try:
            reply = self._exchange(process, request, sink, seconds)
        except _CrashError:  # retry in a new process, since an earlier clip may have corrupted this one
            try:
                reply = self._exchange(self._start(), request, sink, seconds)
            except _CrashError as crash:
                detail = f"It crashed the decoder twice ({crash}). Re-encode or remove it."
                raise RejectedError(Reason.DECODER_CRASH, detail) from None
        if "rejected" in reply:
            raise RejectedError(Reason(reply["rejected"]["reason"]), reply["rejected"]["detail"])
        if "failed" in reply:
            raise DecodeError(reply["failed"])
        return reply["done"]

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", "fastvideo_core.media.decoder_process"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        with suppress(OSError, AttributeError):  # enlarge the pipe (Linux only): at 64 KiB, a frame takes twenty reads
            fcntl.fcntl(process.stdout or 0, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._started.add(process)
        return process

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                pipe.close()
        self._started.discard(process)

    def _exchange(
        self, process: subprocess.Popen[bytes], request: dict[str, Any], sink: _Receiver | None, seconds: float
    ) -> Any:
        """Run one request under the time limit. The process is reused if it answered in time, and stopped otherwise."""
        timed_out = threading.Event()

        def time_out() -> None:
            timed_out.set()
            process.kill()

        timer = threading.Timer(self._timeout + seconds, time_out)
        timer.daemon = True
        timer.start()
        reply = None
        try:
            with suppress(BrokenPipeError):
                reply = _send_and_receive(process, request, sink)
        finally:
            timer.cancel()
            if reply is None or timed_out.is_set():
                self._stop(process)
            else:
                self._idle.append(process)
        if reply is not None:
            return reply
        if timed_out.is_set():
            raise DecodeError(
                f"decoding took more than {self._timeout + seconds:g} s; raise --decode-timeout or remove the clip"
            )
        status = process.returncode
        if -status in _CRASH_SIGNALS:
            raise _CrashError(signal.Signals(-status).name)
        raise DecodeError(f"the decoder process ended with status {status}; the machine may be out of memory")


def _file_fields(file: File) -> dict[str, Any]:
    return {"url": file.url, "size": file.size, "stamp": file.stamp, "offset": file.offset}


def _window_fields(window: Window) -> dict[str, Any]:
    return asdict(window) | {"origin": str(window.origin)}


def _send_and_receive(process: Any, request: dict[str, Any], sink: _Receiver | None) -> Any:
    """Send a request and return the final reply, or None if the process ends first."""
    process.stdin.write(json.dumps(request).encode() + b"\n")
    process.stdin.flush()
    # Reuse buffers. `is_thumbnail` is only a cache key, so that a thumbnail never overwrites a frame of equal size.
    buffer = lru_cache(2)(lambda size, is_thumbnail: bytearray(size))
    while (line := process.stdout.readline()).endswith(b"\n"):
        reply = json.loads(line)
        if "shape" not in reply:
            return reply
        data = buffer(math.prod(reply["shape"]), "number" in reply)
        if process.stdout.readinto(data) < len(data):
            break
        assert sink is not None
        sink(reply, data)
    return None
