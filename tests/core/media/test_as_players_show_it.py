"""Tests that HDR, interlaced, concatenated and other unusual media decode to what a video player would show."""

import av
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, PngImagePlugin

from fastvideo_core.files.listing import stat
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.media import video_reader as packets
from tests.support import odd_media
from tests.support.datasets import screened
from tests.support.media import RED, numbered, numbers_in, solid, textured, window_of, write_video
from tests.support.numbered_clips import frames_of, warnings_of


def colour_of(frames):
    """Return the RGB value of one pixel near the bottom left of the last frame."""
    return frames[-1, :, -4, 4].tolist()


def solid_planes(yuv, dtype=np.uint8, height=32, width=32):
    return np.broadcast_to(np.array(yuv, dtype)[:, None, None], (3, height, width))


def sdr_level(nits):
    """Return the expected 8-bit level below the highlight roll-off, where white is 203 nits and gamma is 2.4."""
    return 255 * (nits / 203) ** (1 / 2.4)


# BT.2408 gives the signals for an 18% grey card, at 26 nits, and for reference white, at 203.
@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["PQ", "HLG"])
def test_hdr_tone_mapping_preserves_greys_and_rolls_off_highlights(tmp_path, decoders, transfer, grey, white):
    def decoded_colour(signal):
        planes = solid_planes((round(64 + 876 * signal), 512, 512), np.uint16)
        tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9, "color_range": 1}
        return colour_of(
            window_of(decoders, odd_media.write_yuv(tmp_path / f"{signal}.mkv", planes, "yuv444p10le", **tags))
        )

    assert decoded_colour(0) == [0, 0, 0]
    assert decoded_colour(grey) == pytest.approx([sdr_level(26)] * 3, abs=3)
    assert 215 < decoded_colour(white)[0] < decoded_colour(white + 0.08)[0] < decoded_colour(1)[0] == 255


def pq(nits):
    """Return the PQ (SMPTE ST 2084) signal for a luminance."""
    power = (np.asarray(nits) / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


@pytest.mark.parametrize("suffix", ["png", "heic"])
def test_bt2020_hdr_image_is_converted_to_bt709(tmp_path, decoders, suffix):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
    nits = np.array([60, 20, 8])
    image = Image.fromarray(solid((255 * pq(to_bt2020 @ nits)).round(), 1, 64, 64)[0].copy())
    if suffix == "png":
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, 16, 0, 1]))
        image.save(tmp_path / "a.png", pnginfo=chunks)
    else:
        tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9, "full_range_flag": 1}
        pillow_heif.from_pillow(image).save(tmp_path / "a.heic", quality=-1, chroma=444, **tags)
    assert colour_of(window_of(decoders, tmp_path / f"a.{suffix}")) == pytest.approx(sdr_level(nits), abs=6)


@pytest.mark.parametrize("suffix", ["heic", "avif"])
def test_heic_and_avif_images_are_rotated_upright(tmp_path, decoders, suffix):
    pillow_heif.register_heif_opener()
    picture = textured(3, 1, 64, 96)[0]
    (exif := Image.Exif())[0x0112] = 6  # to be turned a quarter clockwise
    Image.fromarray(picture).save(
        tmp_path / f"a.{suffix}", quality=95, chroma=444, subsampling="4:4:4", exif=exif.tobytes()
    )
    shown = window_of(decoders, tmp_path / f"a.{suffix}")[0].permute(1, 2, 0).numpy().astype(float)
    assert np.abs(shown - np.rot90(picture, -1)).mean() < 4


@pytest.mark.parametrize("order", ["tff", "bff"])
def test_interlaced_video_is_deinterlaced_to_its_first_field_also_after_a_seek(tmp_path, decoders, order):
    fields = odd_media.sliding_bar(200)
    path = odd_media.write_interlaced(tmp_path / "a.ts", fields, order=order)
    frames = window_of(decoders, path, 100)
    combing_error = np.abs(fields[::2].astype(float) - fields[1::2]).mean() / 2
    assert np.abs(frames.permute(0, 2, 3, 1).numpy().astype(float) - fields[::2]).mean() < combing_error / 5
    assert torch.equal(window_of(decoders, path, 9, start=72), frames[72:81])


def test_clean_aperture_crops_the_margins(tmp_path, decoders):
    frames = window_of(decoders, odd_media.write_with_aperture(tmp_path / "a.mp4", solid(RED)), 9)
    assert frames.shape == (9, 3, 32, 32)
    assert frames[:, 1].float().mean() < 8


def test_apng_fallback_image_is_not_a_frame(tmp_path, decoders):
    path = odd_media.write_apng_with_fallback(tmp_path / "a.png")
    assert decoders.probe(stat(str(path))).duration == 0.75
    assert numbers_in(window_of(decoders, path, 12)) == [*range(12)]


@pytest.mark.parametrize("offsets", [(0, 3600, 7200), (500, 0, 0), (0, 30, 1)])
@pytest.mark.parametrize(("name", "codec", "fps"), [("a.ts", "libx264", 16), ("a.mpg", "mpeg2video", 25)])
def test_concatenated_recordings_are_read_across_timestamp_jumps(tmp_path, decoders, name, codec, fps, offsets):
    path = odd_media.write_joined(tmp_path / name, np.split(numbered(200), [40, 130]), offsets, fps, codec)
    assert decoders.probe(stat(str(path))).duration == 200 / fps
    assert numbers_in(window_of(decoders, path, 200, fps)) == [*range(200)]
    assert numbers_in(window_of(decoders, path, 50, fps, start=125)) == [*range(125, 175)]


@pytest.mark.parametrize(("offset", "jumps"), [(50, False), (3600, True), (0, True)])
def test_timestamp_jump_is_suspected_in_a_large_recording_only_for_implausible_offsets(
    tmp_path, monkeypatch, offset, jumps
):
    monkeypatch.setattr(packets, "_SMALL_BYTES", 0)
    path = odd_media.write_joined(tmp_path / "a.ts", [textured(0, 100)] * 2, (0, offset), fps=2)
    with av.open(str(path)) as container:
        assert packets.Packets(container.streams.video[0]).may_jump() == jumps


@pytest.mark.parametrize("count", [9, 40])
def test_avi_with_b_frames_yields_every_frame(tmp_path, decoders, count):
    with (
        av.open(str(write_video(tmp_path / "a.mp4", numbered(count)))) as source,
        av.open(str(tmp_path / "a.avi"), "w") as avi,
    ):
        stream = avi.add_stream_from_template(source.streams.video[0])
        stream.time_base = source.streams.video[0].time_base * 512  # two ticks to a frame, as FFmpeg remuxes it
        annex_b = av.BitStreamFilterContext("h264_mp4toannexb", source.streams.video[0], stream)
        for packet in (each for read in source.demux() if read.size for each in annex_b.filter(read)):
            packet.stream = stream
            avi.mux(packet)
    assert decoders.probe(stat(str(tmp_path / "a.avi"))).duration == count / 16
    assert numbers_in(window_of(decoders, tmp_path / "a.avi", count)) == [*range(count)]


def test_midstream_aspect_ratio_change_is_rejected(tmp_path, decoders):
    turned = odd_media.write_joined(tmp_path / "a.ts", [numbered(4, 32, 64), numbered(8, 64, 32)], (0, 0))
    with pytest.raises(RejectedError, match=r"shape_changes.*64x32 to 32x64"):
        window_of(decoders, turned, 9)


def test_midstream_resolution_change_is_rescaled(tmp_path, decoders):
    larger = odd_media.write_joined(tmp_path / "b.ts", [numbered(4, 32, 64), numbered(12, 64, 128)[4:]], (0, 0))
    assert numbers_in(window_of(decoders, larger, 12)) == [*range(12)]


@pytest.mark.parametrize(
    ("colorspace", "color_range", "yuv"),
    [(8, 2, (90, 98, 208)), (8, 1, (93, 102, 197)), (9, 1, (98, 102, 190)), (3, 1, (101, 99, 191))],
    ids=["YCgCo full range", "YCgCo", "BT.2020", "reserved"],
)
def test_uncommon_colour_matrices_are_converted_to_rgb(tmp_path, decoders, colorspace, color_range, yuv):
    """Each triple is RGB (200, 60, 40), by H.273's formula."""
    path = odd_media.write_yuv(
        tmp_path / "a.mkv", solid_planes(yuv, width=33), colorspace=colorspace, color_range=color_range
    )
    assert colour_of(window_of(decoders, path)) == pytest.approx([200, 60, 40], abs=3)


def test_unsupported_colour_matrix_is_rejected_when_probing(tmp_path, decoders):
    with pytest.raises(RejectedError, match=r"unsupported.*ICtCp"):
        decoders.probe(stat(str(odd_media.write_yuv(tmp_path / "a.mkv", solid_planes((90, 98, 208)), colorspace=14))))


def test_untagged_hd_defaults_to_bt601_with_a_warning_and_the_flag_affects_only_hd(tmp_path, decoders):
    for name, size in {"hd": (720, 1280), "sd": (480, 854)}.items():
        odd_media.write_yuv(tmp_path / f"{name}.mkv", solid_planes((173, 42, 26), np.uint8, *size))  # BT.709's green
        (tmp_path / f"{name}.txt").write_text(name)

    def colours(**options):
        samples = screened(tmp_path, "/nowhere", num_frames=1, max_width=64, **options).screened.samples
        return [colour_of(frames_of(decoders, each)) for each in samples]

    assert colours() == [pytest.approx([20, 255, 9], abs=3)] * 2
    assert colours(untagged_hd="bt709") == [pytest.approx([0, 255, 0], abs=3), colours()[1]]
    assert "(1: hd.mkv)" in warnings_of(tmp_path, num_frames=1, max_width=64)
    assert warnings_of(tmp_path, num_frames=1, max_width=64, untagged_hd="bt601") == ""
