"""Encodes frames as an mp4 file, or as data URIs that are small enough to embed in a report page."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from fastvideo_core.media.frames import Pixels, Sound
from fastvideo_core.media.probe import exact_rate

_SMPTE170M = 6  # BT.601's colour matrix, as H.273 numbers it

# x264's AVX-512 code reads uninitialised memory, so the same frames could give different files. Its AVX2 code does not.
_CPU_FEATURES = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
REPEATABLE_X264 = {"x264-params": "asm=avx2"} if {"X86_V4", "AVX512_SKX"}.intersection(_CPU_FEATURES) else {}
_X264_SIDES = range(16, 16385)  # from one block to the most that it encodes

# For previews in pages. Each width applies to the longer side, in pixels.
_VIDEO_WIDTH = 768
_ANIMATION_WIDTH = 512
_ANIMATION_FRAMES = 33
_STILL_WIDTH = 256


def encode_mp4(frames: Pixels, fps: float, crf: int = 12, sound: Sound | None = None, preset: str = "medium") -> bytes:
    """Encode RGB [T, H, W, 3], with even H and W, and any sound, as H.264 and AAC that browsers play."""
    output = io.BytesIO()
    with av.open(output, "w", format="mp4") as container:
        options = {"crf": str(crf), "preset": preset, **REPEATABLE_X264}
        stream = container.add_stream("libx264", rate=exact_rate(fps), options=options)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _SMPTE170M  # untagged, players would guess the matrix from the size
        if sound:
            _add_sound(container, sound, len(frames) / fps)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            yuv = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG)
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())
    return output.getvalue()


def as_video_frame(picture: Pixels, crf: int) -> Pixels:
    """Give RGB [H, W, 3] the artefacts of H.264, as LTX-2's authors do. An odd side loses its last pixel."""
    height, width = (side - side % 2 for side in picture.shape[:2])
    if height not in _X264_SIDES or width not in _X264_SIDES:
        return picture
    output = io.BytesIO()
    with av.open(output, "w", format="mp4") as container:
        stream = container.add_stream(
            "libx264", rate=1, options={"crf": str(crf), "preset": "veryfast", **REPEATABLE_X264}
        )
        stream.height = height
        stream.width = width
        frame = av.VideoFrame.from_ndarray(picture[:height, :width], format="rgb24")
        container.mux([*stream.encode(frame.reformat(format="yuv420p")), *stream.encode()])
    with av.open(io.BytesIO(output.getvalue()), "r", format="mp4") as written:
        return np.asarray(next(written.decode(video=0)).to_ndarray(format="rgb24"), np.uint8)


def _add_sound(container: Any, sound: Sound, seconds: float) -> None:
    """Add a track that lasts as long as the picture: the sound is cut, or followed by silence."""
    samples = np.zeros((2, round(seconds * sound.rate)), np.float32)
    heard = sound.samples[:, : samples.shape[1]]
    samples[:, : heard.shape[1]] = heard
    track = container.add_stream("aac", rate=sound.rate, layout="stereo")
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
    frame.sample_rate = sound.rate
    frame.pts = 0
    container.mux([*track.encode(frame), *track.encode()])


def _sound_of(mp4: bytes) -> Sound | None:
    with av.open(io.BytesIO(mp4), "r", format="mp4") as container:
        if not container.streams.audio:
            return None
        track = container.streams.audio[0]
        samples = np.concatenate([frame.to_ndarray() for frame in container.decode(track)], axis=1, dtype=np.float32)
        return Sound(samples, track.rate)


def decode_mp4(data: bytes) -> tuple[Pixels, float]:
    """Return the frames and the rate of a video that fvflow wrote. Unlike a user's, it needs no decoder process."""
    with av.open(io.BytesIO(data), "r", format="mp4") as container:
        stream = container.streams.video[0]
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)], np.uint8)
        return frames, float(stream.average_rate or 16)


@dataclass(frozen=True)
class PreviewVideo:
    """A short video in memory, to be shown in a page."""

    frames: Pixels  # RGB [T, H, W, 3]
    fps: float
    sound: Sound | None = None

    @classmethod
    def from_frames(cls, frames: Iterable[Any], fps: float, sound: Sound | None = None) -> "PreviewVideo":
        return cls(np.stack([_shrink_to_fit(frame, _VIDEO_WIDTH) for frame in frames]), fps, sound)

    @classmethod
    def from_mp4(cls, data: bytes) -> "PreviewVideo":
        return cls.from_frames(*decode_mp4(data), _sound_of(data))

    def video(self) -> str:
        """Encode the video as an mp4 data URI. Its media type tells a page whether there is sound to offer."""
        is_enlarged = self.frames.shape[2] < _VIDEO_WIDTH / 2  # the page enlarges it, which shows every artefact
        mp4 = encode_mp4(self.frames, self.fps, 14 if is_enlarged else 26, self.sound)
        return data_uri("video/mp4;sound=yes" if self.sound else "video/mp4", mp4)

    def animation(self) -> str:
        """Encode the video as an animated WebP data URI, for Markdown, which cannot show videos."""
        images = [Image.fromarray(frame) for frame in self.frames[:_ANIMATION_FRAMES]]
        first, *rest = (_scale(image, _ANIMATION_WIDTH / max(image.size)) for image in images)
        return image_uri(first, "WEBP", save_all=True, append_images=rest, duration=round(1000 / self.fps), quality=60)


def still_data_uri(frame: Pixels) -> str:
    """Encode one frame as a small image."""
    return image_uri(Image.fromarray(_shrink_to_fit(frame, _STILL_WIDTH)), "WEBP", quality=85)


def image_uri(image: Image.Image, format: str, **options: Any) -> str:
    output = io.BytesIO()
    image.save(output, format, **options)
    return data_uri(f"image/{format.lower()}", output.getvalue())


def data_uri(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _shrink_to_fit(frame: Any, max_side: int) -> Pixels:
    image = Image.fromarray(frame)
    return np.asarray(_scale(image, min(1, max_side / max(image.size))))


def _scale(image: Image.Image, factor: float) -> Image.Image:
    """Resize to even sides, which H.264 needs."""
    width, height = (max(2, 2 * round(side * factor / 2)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)
