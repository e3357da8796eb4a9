"""Tests probing and decoding videos: frame timing, orientation, colour conversion and cropping."""

from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
import torch

from fastvideo_core.files.listing import stat
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import crop_and_resize, read_window
from fastvideo_core.media.probe import Window, retimed_count
from tests.support.media import BLUE, GREEN, RED, numbered, numbers_in, solid, textured, window_of, write_video


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("a.mov", "libx265"), ("a.avi", "mpeg4"),
     ("h.avi", "libx264"), ("a.ts", "libx264"), ("a.flv", "libx264")],
)  # fmt: skip
def test_every_frame_is_read_exactly_once_in_any_container(tmp_path, decoders, name, codec):
    path = write_video(tmp_path / name, numbered(17, 64, 64), codec=codec)
    probe = decoders.probe(stat(str(path)))
    assert probe.frames == 17
    assert probe.fps == 16
    assert retimed_count(probe.duration, 16) == 17
    assert numbers_in(window_of(decoders, path, 17)) == list(range(17))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_rate_frames_are_selected_by_timestamp(tmp_path, decoders, suffix):
    times = [index / 30 for index in range(30)] + [1 + index / 5 for index in range(6)]
    path = write_video(tmp_path / f"a.{suffix}", numbered(35), 30, times=times, options={"bf": "0"})
    assert retimed_count(decoders.probe(stat(str(path))).duration, 16) == 32
    expected = [k * 30 // 16 for k in range(16)] + [30 + k * 5 // 16 for k in range(16)]
    assert numbers_in(window_of(decoders, path, 32)) == expected


@pytest.mark.parametrize("fps", [12, 16, 30, 60])
def test_playback_speed_is_preserved_at_any_source_frame_rate(tmp_path, decoders, fps):
    shown = numbers_in(window_of(decoders, write_video(tmp_path / "a.mkv", numbered(2 * fps), fps), 29))
    assert all(0 <= k / 16 - index / fps < 1 / fps for k, index in enumerate(shown))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_late_window_has_the_right_frames_after_a_seek(tmp_path, decoders, name):
    path = write_video(tmp_path / name, numbered(250), 25, options={"g": "30"})
    assert numbers_in(window_of(decoders, path, 17, start=130)) == [k * 25 // 16 for k in range(130, 147)]


@pytest.mark.parametrize(("muxer", "codec"), [("webm", "libvpx"), ("h264", "libx264")])
def test_duration_is_measured_when_the_header_has_none(tmp_path, decoders, muxer, codec):
    with (
        (tmp_path / "a.webm").open("wb") as file,
        av.open(SimpleNamespace(write=file.write), "w", format=muxer) as pipe,
    ):
        stream = pipe.add_stream(codec, rate=16)
        stream.height = stream.width = 32
        for pixels in textured(0, 17):
            pipe.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        pipe.mux(stream.encode())
    assert decoders.probe(stat(str(tmp_path / "a.webm"))).duration == 17 / 16


def test_frames_removed_by_an_edit_list_are_skipped(tmp_path, decoders):
    with (
        av.open(str(write_video(tmp_path / "whole.mp4", numbered(20)))) as whole,
        av.open(str(tmp_path / "a.mp4"), "w") as cut,
    ):
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in (packet for packet in whole.demux() if packet.size):
            packet.pts = packet.pts - 3 * packet.duration
            packet.dts = packet.dts - 3 * packet.duration
            packet.stream = stream
            cut.mux(packet)
    assert decoders.probe(stat(str(tmp_path / "a.mp4"))).frames == 17
    assert numbers_in(window_of(decoders, tmp_path / "a.mp4", 17)) == list(range(3, 20))


def test_duration_ignores_a_longer_audio_stream(tmp_path, decoders):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("libx264", rate=16)
        audio = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        video.height = video.width = 32
        for pixels in textured(0, 16):
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 40000), np.int16), format="s16", layout="mono")
        sound.sample_rate = 8000
        sound.pts = 0
        container.mux([*video.encode(), *audio.encode(sound), *audio.encode()])
    assert decoders.probe(stat(str(tmp_path / "a.mkv"))).duration == 1


def quadrants(height=32, width=64):
    frame = np.zeros((height, width, 3), np.uint8)
    frame[: height // 2, : width // 2] = RED
    frame[: height // 2, width // 2 :] = GREEN
    frame[height // 2 :, : width // 2] = BLUE
    return frame


def assert_looks_like(frames, expected, levels=6):
    """Assert that the first frame differs from `expected` by less than `levels` on average."""
    actual = frames[0].permute(1, 2, 0).numpy().astype(float)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() < levels


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_display_rotation_is_applied(tmp_path, decoders, degrees):
    path = write_video(
        tmp_path / "a.mp4", [quadrants()] * 3, prepare=lambda stream: stream.set_display_rotation(degrees)
    )
    # FFmpeg's angles, like numpy's, are counter-clockwise.
    assert_looks_like(window_of(decoders, path), np.rot90(quadrants(), degrees // 90))


def test_display_mirroring_is_applied_without_rotation(tmp_path, decoders):
    path = write_video(
        tmp_path / "a.mp4", [quadrants()] * 3, prepare=lambda stream: stream.set_display_rotation(0, hflip=True)
    )
    assert_looks_like(window_of(decoders, path), quadrants()[:, ::-1])


def test_non_square_pixels_are_stretched(tmp_path, decoders):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert_looks_like(
        window_of(decoders, write_video(tmp_path / "a.mp4", [quadrants(32, 32)], prepare=anamorphic)), quadrants(), 9
    )


def test_ten_bit_video_matches_its_eight_bit_equivalent(tmp_path, decoders):
    eight = window_of(decoders, write_video(tmp_path / "8.mp4", textured(1), pix_fmt="yuv444p"), 9)
    ten = window_of(decoders, write_video(tmp_path / "10.mp4", textured(1), pix_fmt="yuv444p10le"), 9)
    assert (eight.float() - ten.float()).abs().mean() < 2


@pytest.mark.parametrize(
    ("colorspace", "color_range", "yuv"),
    [(1, 1, (91, 110, 191)), (6, 1, (101, 103, 191)), (1, 2, (88, 107, 199))],
    ids=["bt709", "bt601", "bt709 full range"],
)
def test_tagged_colour_matrix_and_range_are_used(tmp_path, decoders, colorspace, color_range, yuv):
    """Each triple is RGB (200, 58, 49), by the standard's own formula."""
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=16)
        stream.height = 32
        stream.width = 32
        stream.pix_fmt = "yuv444p"
        stream.codec_context.colorspace = colorspace
        stream.codec_context.color_range = color_range
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(solid(yuv, 1)[0].transpose(2, 0, 1)), format="yuv444p")
        frame.colorspace = colorspace
        frame.color_range = color_range
        container.mux([*stream.encode(frame), *stream.encode()])
    assert_looks_like(window_of(decoders, tmp_path / "a.mkv"), solid((200, 58, 49), 1)[0], 2.5)


def test_transparent_webm_pixels_become_black(tmp_path, decoders):
    rgba = np.concatenate([solid((*RED, 255), 3, 16), solid((*GREEN, 0), 3, 16)], axis=1)
    path = write_video(tmp_path / "a.webm", rgba, codec="libvpx-vp9", pix_fmt="yuva420p")
    assert_looks_like(window_of(decoders, path, 3), np.concatenate([solid(RED, 1, 16)[0], solid((0, 0, 0), 1, 16)[0]]))


def test_greyscale_video_with_odd_dimensions_is_preserved(tmp_path, decoders):
    path = write_video(tmp_path / "a.mkv", solid((90, 90, 90), 3, 33, 65), codec="ffv1", pix_fmt="gray")
    assert_looks_like(window_of(decoders, path, 3), solid((90, 90, 90), 1, 33, 65)[0], 2)


def test_1080p_is_centre_cropped_to_1872_columns_before_resizing_to_480p():
    frame = torch.randint(0, 256, (3, 1080, 1920), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(
        frame[None, :, :, 24:1896], (480, 832), mode="bilinear", antialias=True, align_corners=True
    )
    assert torch.equal(crop_and_resize(frame, 480, 832, from_top=False), expected[0])


@pytest.mark.slow
def test_reading_a_window_of_a_4k_clip_stops_decoding_after_the_window(tmp_path):
    """The stream is damaged after the window, so a reader that went on would reject it."""
    path = write_video(
        tmp_path / "a.mp4",
        solid(RED, 24, 2160, 3840),
        1,
        options={"preset": "ultrafast", "g": "1"},
        muxer={"movflags": "faststart"},
    )
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 3 // 4].ljust(len(data), b"\xff"))
    before = set(psutil.Process().children())
    with Decoders() as decoders:
        frames = read_window(decoders, stat(str(path)), Window(0, 17, 32, 64, 16), is_image=False)
        assert len(set(psutil.Process().children()) - before) == 1
    assert set(psutil.Process().children()) == before
    assert_looks_like(frames[-1:], solid(RED, 1, 32, 64)[0])
