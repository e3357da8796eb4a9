"""Generates clips in which a beep falls on a flash, and finds the beep again."""

from fractions import Fraction

import av
import numpy as np

from tests.support.media import textured

BEEP_SECONDS = 0.1
LEVEL = 0.5


def write_clip(
    path,
    seconds=1,
    flash=0.5,
    *,
    fps=16,
    rate=48_000,
    layout="stereo",
    codec="aac",
    picture_start=0,
    sound=None,
    level=LEVEL,
    side=64,
    caption=None,
):
    """Write a clip that turns white, and beeps, at the timestamp `flash`.

    The picture's timestamps begin at `picture_start`. `sound` lists the (start, end) of each stretch of the track.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=Fraction(fps), options={"preset": "veryfast", "g": "16"})
        video.height = video.width = side
        track = container.add_stream(codec, rate=rate, layout=layout)
        packets = []
        first = round(picture_start * fps)
        for number, pixels in enumerate(textured(list(path.name.encode()), round(seconds * fps), side, side), first):
            is_white = round(flash * fps) <= number < round(flash * fps) + max(1, round(fps / 8))
            frame = av.VideoFrame.from_ndarray(np.full_like(pixels, 255) if is_white else pixels.copy(), format="rgb24")
            frame.pts = number
            packets += video.encode(frame)
        for start, end in sound or [(picture_start, picture_start + seconds)]:
            times = np.arange(round(start * rate), round(end * rate)) / rate
            wave = level * np.sin(2 * np.pi * 1000 * times) * ((flash <= times) & (times < flash + BEEP_SECONDS))
            samples = np.tile(wave.astype(np.float32), (track.layout.nb_channels, 1))
            for offset in range(0, len(wave), 1000):
                frame = av.AudioFrame.from_ndarray(samples[:, offset : offset + 1000].copy(), "fltp", layout)
                frame.sample_rate = rate
                frame.pts = round(start * rate) + offset
                packets += track.encode(frame)
        packets += video.encode() + track.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    if caption:
        path.with_suffix(".txt").write_text(caption)
    return path


def beep_start(samples, rate):
    """Return the second at which sound [2, N] first reaches half of its peak."""
    loudness = np.abs(np.asarray(samples)).max(axis=0)
    assert loudness.max() > 0.1
    return np.argmax(loudness > loudness.max() / 2) / rate


def sound_of(path):
    """Decode a file's sound with PyAV alone, to [channels, N] and its rate. Return None if it has no track."""
    with av.open(path) as container:
        if not container.streams.audio:
            return None
        frames = list(container.decode(audio=0))
        return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate
