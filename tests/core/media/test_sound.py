"""Tests that a window's sound is read in step with its picture, and that written files keep theirs in step."""

import base64
import io
from fractions import Fraction

import numpy as np
import pytest

from fastvideo_core.files.listing import stat
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.encoding import PreviewVideo, encode_mp4
from fastvideo_core.media.frames import Sound
from fastvideo_core.media.pixels import read_sound, read_window
from fastvideo_core.media.probe import Window
from tests.support.media import textured, write_video
from tests.support.sound import LEVEL, beep_start, sound_of, write_clip

RATE = 16_000
FPS = 16


@pytest.fixture(scope="module")
def decoders():
    with Decoders() as decoders:
        yield decoders


def window_at(start=0, origin=0, frames=17):
    return Window(start, frames, 64, 64, FPS, Fraction(origin))


def heard(decoders, path, window=None):
    return read_sound(decoders, stat(str(path)), window or window_at(), RATE)


def assert_in_step(decoders, path, window, tolerance=0.002):
    frames = read_window(decoders, stat(str(path)), window, is_image=False)
    flash = int((frames.flatten(1).amin(1) > 200).nonzero()[0]) / FPS
    assert flash > 0
    assert beep_start(heard(decoders, path, window), RATE) == pytest.approx(flash, abs=tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("retimed.mp4", {"fps": 50}),
        ("late sound.mp4", {"sound": [(0.3, 2)]}),
        ("late picture.mp4", {"picture_start": 0.25, "sound": [(0, 2)]}),
        ("edit list.mp4", {"picture_start": -0.25, "sound": [(-0.4, 2)]}),
        ("short sound.mp4", {"sound": [(0, 0.7)]}),
        ("mono.mov", {"rate": 11_025, "layout": "mono", "codec": "pcm_s16le"}),
        ("surround.mp4", {"rate": 44_100, "layout": "5.1"}),
        ("opus.mkv", {"codec": "libopus", "picture_start": 0.125, "sound": [(0.2, 2)]}),
        ("gap.mkv", {"codec": "pcm_s16le", "sound": [(0, 0.1), (0.4, 2)]}),
        ("mp3.mkv", {"codec": "libmp3lame", "rate": 22_050}),
        ("pcm.avi", {"codec": "pcm_u8", "rate": 8000}),
        ("broadcast.ts", {"codec": "ac3", "picture_start": 100, "flash": 100.5, "sound": [(99.8, 102)]}),
    ],
)
def test_the_beep_falls_on_the_flash(decoders, tmp_path, name, options):
    assert_in_step(decoders, write_clip(tmp_path / name, 2, **options), window_at())


@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.ts"])
def test_a_window_far_into_a_range_is_in_step(decoders, tmp_path, name):
    path = write_clip(tmp_path / name, 9, flash=7.5, rate=22_050)
    assert_in_step(decoders, path, window_at(start=16, origin=6))


def test_joined_recordings_stay_in_step_although_the_first_has_less_sound_than_picture(decoders, tmp_path):
    first = write_clip(tmp_path / "first.ts", 2, flash=9, sound=[(0, 1.5)])
    second = write_clip(tmp_path / "second.ts", 2)
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert_in_step(decoders, tmp_path / "joined.ts", window_at(start=32))


def test_sound_that_ends_early_is_followed_by_silence_to_the_end_of_the_window(decoders, tmp_path):
    samples = heard(decoders, write_clip(tmp_path / "clip.mp4", 2, sound=[(0, 0.7)]))
    assert samples.shape == (2, 17_000)
    assert not samples[:, 12_000:].any()


@pytest.mark.parametrize("layout", ["mono", "stereo"])
def test_both_channels_keep_the_level(decoders, tmp_path, layout):
    samples = heard(decoders, write_clip(tmp_path / "clip.mov", 2, layout=layout, codec="pcm_s16le"))
    assert samples[:, 8200:9400].amax(1).tolist() == pytest.approx([LEVEL, LEVEL], abs=0.01)


def test_a_file_without_a_track_has_no_sound(decoders, tmp_path):
    assert decoders.has_sound(stat(str(write_clip(tmp_path / "loud.mp4"))))
    assert not decoders.has_sound(stat(str(write_video(tmp_path / "silent.mp4", textured(0)))))


def test_a_track_without_a_decoder_is_rejected_with_a_remedy(decoders, tmp_path):
    path = write_clip(tmp_path / "clip.mkv", 2, codec="ac3")
    path.write_bytes(path.read_bytes().replace(b"A_AC3", b"A_XYZ"))
    with pytest.raises(RejectedError, match=r"no decoder for its sound.*--with-audio false"):
        heard(decoders, path)


@pytest.fixture(scope="module")
def mp4():
    """A second of video, with 0.8 s of sound that beeps from 0.5 s."""
    times = np.arange(19_200) / 24_000
    wave = np.float32(LEVEL * np.sin(2 * np.pi * 1000 * times) * (times >= 0.5))
    return encode_mp4(textured(0, FPS), FPS, sound=Sound(np.stack([wave, wave]), 24_000))


def test_a_written_track_is_in_step_and_as_long_as_the_picture(mp4):
    samples, rate = sound_of(io.BytesIO(mp4))
    assert beep_start(samples, rate) == pytest.approx(0.5, abs=0.002)
    assert 0 <= samples.shape[1] - rate < 1024  # AAC fills up its last frame


def test_a_preview_keeps_the_sound(mp4):
    preview = base64.b64decode(PreviewVideo.from_mp4(mp4).video().partition(",")[2])
    assert beep_start(*sound_of(io.BytesIO(preview))) == pytest.approx(0.5, abs=0.002)
