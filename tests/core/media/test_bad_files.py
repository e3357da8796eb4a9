"""Tests that broken media files are rejected with the right reason, and that decoder crashes are isolated."""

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


def write_truncated(path, **options):
    data = write_video(path, textured(0, 60, 64, 64), **options).read_bytes()
    path.write_bytes(data[: len(data) * 6 // 10])


def write_without_index(path):
    data = write_video(path, textured(0)).read_bytes()
    path.write_bytes(data[: data.index(b"moov") - 4])


def write_audio_only(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
        sound.sample_rate = 8000
        container.mux([*stream.encode(sound), *stream.encode()])


def write_huge_png(path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(999))) + chunk(b"IEND", b"")
    )


def writer_of(data):
    return lambda path: path.write_bytes(data)


# For each file name: the function that writes the file, and the expected reason for its rejection.
BAD_FILES = {
    "cut.mp4": (write_truncated, "truncated"),
    "cut-faststart.mp4": (lambda path: write_truncated(path, muxer={"movflags": "faststart"}), "truncated"),
    "cut-matroska.mkv": (write_truncated, "truncated"),
    "no-index.mp4": (write_without_index, "no_index"),
    "empty.mp4": (writer_of(b""), "empty"),
    "audio.mp4": (write_audio_only, "no_video"),
    "pointer.mp4": (writer_of(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"), "lfs_pointer"),
    "page.mp4": (writer_of(b"<html><body>Not found</body></html>"), "not_media"),
    "concat.mp4": (writer_of(b"ffconcat version 1.0\nfile 0.mp4\n"), "playlist"),
    "huge.png": (write_huge_png, "frame_too_large"),
    "broken.png": (writer_of(b"\x89PNG\r\n\x1a\n" + bytes(40)), "corrupt"),
    "phone.heic": (writer_of(b"\x00\x00\x00\x18ftypheic" + bytes(40)), "corrupt"),
    "new.jxl": (writer_of(b"\xff\x0a" + bytes(40)), "unsupported"),
}


def test_each_bad_file_is_rejected_with_the_matching_reason(tmp_path):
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
def test_urls_in_a_disguised_playlist_are_never_fetched(tmp_path, decoders, script):
    with serve(sidecar_folder(tmp_path / "web", 1)) as server:
        (tmp_path / "a.mp4").write_text(script.format(f"{server.url}/0.mp4"))
        with pytest.raises(RejectedError):
            decoders.probe(stat(str(tmp_path / "a.mp4")))
    assert server.served == []


@pytest.fixture
def probe_with_faults(tmp_path):
    """Return a function that probes a clip over HTTP, and applies each fault to the decoder during a request."""
    others = set(psutil.Process().children())

    def probe(faults, timeout=60):
        def before(_request, path):
            if path.name == "0.mp4" and pending:
                (decoder,) = set(psutil.Process().children()) - others
                pending.pop()(decoder)

        pending = []
        with serve(sidecar_folder(tmp_path, 2), before=before) as server, Decoders(timeout) as decoders:
            file = stat(f"{server.url}/0.mp4")
            pending += faults
            try:
                return decoders.probe(file)
            finally:
                assert decoders.probe(stat(str(tmp_path / "1.mp4"))).frames == 9  # other clips still decode

    return probe


def crash(process):
    process.send_signal(signal.SIGSEGV)


def test_single_decoder_crash_is_retried(probe_with_faults):
    assert probe_with_faults([crash]).frames == 9


def test_repeated_decoder_crash_rejects_only_that_clip(probe_with_faults):
    with pytest.raises(RejectedError, match=r"decoder_crash.*SIGSEGV"):
        probe_with_faults([crash, crash])


def test_killed_decoder_is_a_failure_and_not_a_rejection(probe_with_faults):
    with pytest.raises(DecodeError, match="out of memory"):
        probe_with_faults([psutil.Process.kill])


@pytest.mark.slow
def test_decoder_hang_times_out_for_only_that_clip(probe_with_faults):
    with pytest.raises(DecodeError, match="--decode-timeout"):
        probe_with_faults([lambda _: threading.Event().wait(60)], timeout=5)
