"""The parts that compute a control from footage: the built-in edges, and the interface for a user's depth or pose."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from fastvideo_core.config.extensions import Extensions
from fastvideo_core.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

_CANNY_THRESHOLDS = (100, 200)  # those of Lightricks' trainer


class ControlPart(ABC):
    """Turns footage into a control. Preprocessing and sampling both call it, so a LoRA is given what it learned on."""

    version: int = 1  # raise it when the same frames give another control

    @abstractmethod
    def compute(self, frames: Tensor) -> Tensor:
        """Return uint8 [T, 3, H, W], or grey [T, 1, H, W], for uint8 frames [T, 3, H, W].

        The frames are cropped and resized as the video is. A result of another size is stretched to the control's.
        """


class _Edges(ControlPart):
    """Canny's edges, white on black."""

    def compute(self, frames: Tensor) -> Tensor:
        import cv2
        import torch

        from fastvideo_core.media.pixels import as_pixels

        greys = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in as_pixels(frames))
        return torch.stack([torch.from_numpy(cv2.Canny(grey, *_CANNY_THRESHOLDS)) for grey in greys])[:, None]


EDGES = _Edges()

CONTROL_PARTS: Extensions[ControlPart] = Extensions("control", ControlPart, __name__)  # type: ignore[type-abstract]


def compute_control(name: str, frames: Tensor) -> Tensor:
    """Run a part on frames [T, 3, H, W], and return its control with three channels."""
    import torch

    with torch.no_grad():
        control = CONTROL_PARTS.load(name).compute(frames.clone())  # a copy, which the part may change in place
    has_levels = isinstance(control, torch.Tensor) and control.dtype == torch.uint8 and control.ndim == 4
    if not has_levels or len(control) != len(frames) or control.shape[1] not in (1, 3):
        raise RequestError(f"The control '{name}' must return a uint8 tensor [T, 3 or 1, H, W] for T frames.")
    return control.cpu().expand(-1, 3, -1, -1)
