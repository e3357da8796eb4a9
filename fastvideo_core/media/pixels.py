"""Decodes clips into tensors, and crops, resizes and rescales them exactly as FastVideo does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.files.file import File
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.frames import Pixels
from fastvideo_core.media.probe import READER_VERSION, Measures, Window


def read_window(decoders: Decoders, file: File, window: Window, *, is_image: bool) -> Tensor:
    """Decode a window to uint8 [T, 3, H, W]. Frames are resized as they arrive, so only one is held at full size."""
    # Channels last in memory, as frames arrive, so that storing one is a plain copy.
    frames = torch.empty(window.frames, window.height, window.width, 3, dtype=torch.uint8).permute(0, 3, 1, 2)

    def store_frame(position: int, repeats: int, shape: tuple[int, int, int], data: bytearray) -> None:
        frame = _as_tensor(shape, data)
        frames[position : position + repeats] = crop_and_resize(frame, window.height, window.width, from_top=is_image)

    decoders.decode(file, window, store_frame)
    return frames


def read_sound(decoders: Decoders, file: File, window: Window, rate: int) -> Tensor:
    """Decode a window's sound to float32 [2, N], at `rate` samples a second."""
    return torch.frombuffer(decoders.decode_sound(file, window, rate), dtype=torch.float32).view(2, -1)


def read_all(decoders: Decoders, file: File) -> Tensor:
    """Decode every frame at its own size, to uint8 [T, 3, H, W]."""
    frames: dict[int, Tensor] = {}  # by position, since decoding starts again after a crash

    def store_frame(position: int, repeats: int, shape: tuple[int, int, int], data: bytearray) -> None:
        frames[position] = _as_tensor(shape, data).clone()

    decoders.decode(file, None, store_frame)
    return torch.stack(list(frames.values()))


def _as_tensor(shape: tuple[int, int, int], data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8).view(shape).permute(2, 0, 1)


def crop_and_resize(frame: Tensor, height: int, width: int, *, from_top: bool) -> Tensor:
    """Crop a uint8 [3, H, W] frame to the target's aspect, about its centre or from its top, and resize it."""
    _, full_height, full_width = frame.shape
    aspect = height / width
    is_too_tall = full_height / full_width > aspect
    kept_height = max(1, int(full_width * aspect)) if is_too_tall else full_height
    kept_width = full_width if is_too_tall else max(1, int(full_height / aspect))
    top = 0 if from_top else round((full_height - kept_height) / 2)
    left = round((full_width - kept_width) / 2)
    frame = frame[:, top : top + kept_height, left : left + kept_width]
    return resize_frames(frame[None], height, width)[0]


def resize_frames(frames: Tensor, height: int, width: int) -> Tensor:
    """Stretch uint8 [T, 3, H, W] to another size, without cropping."""
    if frames.shape[2:] == (height, width):
        return frames
    return F.interpolate(frames, (height, width), mode="bilinear", antialias=True, align_corners=True)


def to_signed(frames: Tensor) -> Tensor:
    """Convert uint8 to float32 in [-1, 1]."""
    return frames.to(torch.float32, copy=True).div_(127.5).sub_(1)


def to_bytes(frames: Tensor) -> Tensor:
    """Convert float in [-1, 1] to uint8."""
    return ((frames.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def mask_weights(frames: Tensor, spatial: int, temporal: int) -> Tensor:
    """Average a uint8 mask [T, 3, H, W] over each latent's pixels, to [t, h, w] from 0 to 1.

    The first latent frame covers one frame, and each later one `temporal` frames. The brightest channel counts.
    """
    levels = torch.cat([F.avg_pool2d(frame.amax(0, keepdim=True).float(), spatial) for frame in frames]) / 255
    later = levels[1:].unflatten(0, ((len(levels) - 1) // temporal, temporal))
    return torch.cat([levels[:1], later.mean(1)])


def as_pixels(frames: Tensor) -> Pixels:
    """Convert uint8 [T, 3, H, W] to [T, H, W, 3], as writers take it."""
    return frames.permute(0, 2, 3, 1).contiguous().numpy()


def measure(frames: Tensor) -> Measures:
    """Measure the contrast and motion of uint8 [T, 3, H, W], on a grid of about 64 pixels a side."""
    step = max(1, min(frames.shape[2:]) // 64)
    grid = frames[:, :, ::step, ::step].float()
    contrast = grid.std(dim=(2, 3)).max()
    motion = (grid - grid[0]).abs().mean(dim=(1, 2, 3)).max()
    return Measures(round(contrast.item(), 3), round(motion.item(), 3), READER_VERSION)
