"""Writing mp4."""

import io

import av
from av.video.reformatter import ColorRange, Colorspace

from fastvideo_core.media.frames import Pixels
from fastvideo_core.media.timing import exact

_SMPTE170M = 6


def encode_mp4(frames: Pixels, fps: float, crf: int = 12) -> bytes:
    """Encode RGB [T, H, W, 3], with even H and W, as H.264 that browsers play."""
    output = io.BytesIO()
    with av.open(output, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=exact(fps), options={"crf": str(crf)})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _SMPTE170M  # untagged, players would guess the matrix from the size
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            yuv = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG)
            container.mux(stream.encode(yuv))
        container.mux(stream.encode())
    return output.getvalue()
