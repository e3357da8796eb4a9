import signal
import struct
import threading
import zlib

import av
import numpy as np
import psutil
import pytest

from fastvideo_core.files.listing import stat
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.media.decoder import DecodeError, Decoders
from tests.support.datasets import verdicts_of
from tests.support.media import sidecar_folder, textured, write_video
from tests.support.web import serve


def cut(path, **options):
    data = write_video(path, textured(0, 60, 64, 64), **options).read_bytes()
    path.write_bytes(data[: len(data) * 6 // 10])


def without_index(path):
    data = write_video(path, textured(0)).read_bytes()
    path.write_bytes(data[: data.index(b"moov") - 4])


def audio_only(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
        sound.sample_rate = 8000
        container.mux([*stream.encode(sound), *stream.encode()])


def huge_png(path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(999))) + chunk(b"IEND", b"")
    )


def holding(data):
    return lambda path: path.write_bytes(data)


BAD_FILES = {
    "cut.mp4": (cut, "truncated"),
    "cut-faststart.mp4": (lambda path: cut(path, muxer={"movflags": "faststart"}), "truncated"),
    "cut-matroska.mkv": (cut, "truncated"),
    "no-index.mp4": (without_index, "no_index"),
    "empty.mp4": (holding(b""), "empty"),
    "audio.mp4": (audio_only, "no_video"),
    "pointer.mp4": (holding(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"), "lfs_pointer"),
    "page.mp4": (holding(b"<html><body>Not found</body></html>"), "not_media"),
    "concat.mp4": (holding(b"ffconcat version 1.0\nfile 0.mp4\n"), "playlist"),
    "huge.png": (huge_png, "frame_too_large"),
    "broken.png": (holding(b"\x89PNG\r\n\x1a\n" + bytes(40)), "corrupt"),
    "phone.heic": (holding(b"\x00\x00\x00\x18ftypheic" + bytes(40)), "corrupt"),
    "new.jxl": (holding(b"\xff\x0a" + bytes(40)), "unsupported"),
}


def test_each_bad_file_is_rejected_for_its_own_reason(tmp_path):
    folder = sidecar_folder(tmp_path / "in", 1)
    for name, (make, _) in BAD_FILES.items():
        make(folder / name)
        (folder / name).with_suffix(".txt").write_text("a caption")
    verdicts = verdicts_of(folder, tmp_path / "out")
    expected = {name: reason for name, (_, reason) in BAD_FILES.items()}
    assert {name: line["reason"] for name, line in verdicts.items()} == expected | {"0.mp4": "ok"}


@pytest.mark.parametrize(
    "script", ["#EXTM3U\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n", "# made by hand\nffconcat version 1.0\nfile {}\n"]
)
def test_nothing_that_a_playlist_refers_to_is_opened(tmp_path, decoders, script):
    with serve(sidecar_folder(tmp_path / "web", 1)) as server:
        (tmp_path / "a.mp4").write_text(script.format(f"{server.url}/0.mp4"))
        with pytest.raises(RejectedError):
            decoders.probe(stat(str(tmp_path / "a.mp4")))
    assert server.served == []


@pytest.fixture
def troubled(tmp_path):
    """Probes a clip whose server, while the decoder waits for it, does something to the decoder process."""
    others = set(psutil.Process().children())

    def probe(troubles, timeout=60):
        def before(_request, path):
            if path.name == "0.mp4" and pending:
                (decoder,) = set(psutil.Process().children()) - others
                pending.pop()(decoder)

        pending = []
        with serve(sidecar_folder(tmp_path, 2), before=before) as server, Decoders(timeout) as decoders:
            file = stat(f"{server.url}/0.mp4")
            pending += troubles
            try:
                return decoders.probe(file)
            finally:
                assert decoders.probe(stat(str(tmp_path / "1.mp4"))).frames == 9

    return probe


def crash(process):
    process.send_signal(signal.SIGSEGV)


def test_a_crash_that_does_not_repeat_costs_nothing(troubled):
    assert troubled([crash]).frames == 9


def test_a_crash_that_repeats_in_isolation_rejects_that_clip_alone(troubled):
    with pytest.raises(RejectedError, match=r"decoder_crash.*SIGSEGV"):
        troubled([crash, crash])


def test_a_decoder_that_is_killed_is_a_failure_and_no_verdict(troubled):
    with pytest.raises(DecodeError, match="out of memory"):
        troubled([psutil.Process.kill])


@pytest.mark.slow
def test_a_hang_fails_that_clip_alone(troubled):
    with pytest.raises(DecodeError, match="--decode-timeout"):
        troubled([lambda _: threading.Event().wait(60)], timeout=5)
