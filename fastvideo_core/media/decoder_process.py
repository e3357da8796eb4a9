"""The child process in which decoders run, so that one that crashes or hangs costs only its clip.

It reads one JSON request to a line. It answers with JSON lines, the last of which has `done`, `rejected` or `failed`;
a line with `shape` is followed by that many bytes of RGB.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, BinaryIO

import numpy as np

from fastvideo_core.files.backoff import describe
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Reason, RejectedError
from fastvideo_core.files.streams import open_stream
from fastvideo_core.media.frames import FrameReader
from fastvideo_core.media.sniff import is_picture
from fastvideo_core.media.timing import exact, on_screen
from fastvideo_core.media.video_reader import open_video


@contextmanager
def _open(file: File) -> Iterator[FrameReader]:
    with open_stream(file) as stream:
        if is_picture(stream, file.size):
            from fastvideo_core.media.picture_reader import open_picture  # only on demand, to start quickly

            with open_picture(stream) as picture:
                yield picture
        else:
            with open_video(stream) as video:
                yield video


def _send(output: BinaryIO, message: dict[str, Any], payload: Any = b"") -> None:
    output.write(json.dumps(message).encode() + b"\n")
    output.write(payload)
    output.flush()


def _answer(request: dict[str, Any], output: BinaryIO) -> Any:
    with _open(File(**request["file"])) as reader:
        if "fps" not in request:
            return asdict(reader.probe())
        fps, start, count = exact(request["fps"] or 1), request["start"], request["frames"]
        frames = reader.frames(start / fps)
        chosen = on_screen(frames, fps, start, count) if request["fps"] else ((frame, 1) for _, _, frame in frames)
        sent = 0
        for frame, repeats in chosen:
            pixels = np.ascontiguousarray(reader.rgb(frame))
            _send(output, {"shape": pixels.shape, "repeats": repeats}, pixels.data)
            sent += repeats
        if sent < count:
            detail = f"Its header promises more, but only {sent} of {count} frames can be decoded. Replace the file."
            raise RejectedError(Reason.TRUNCATED, detail)
        return sent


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
            _send(output, {"done": _answer(request, output)})
        except RejectedError as error:
            _send(output, {"rejected": asdict(error.rejection)})
        except Exception as error:  # noqa: BLE001 - anything else may be the machine's fault
            _send(output, {"failed": describe(error)})


if __name__ == "__main__":
    main()
