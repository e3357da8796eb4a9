"""The control of an in-context LoRA: a second video or picture, such as edges or depth, which the video follows.

A dataset and the weights that were trained on it record one `ControlFormat`. This module needs no torch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, PositiveInt

from fastvideo_core.errors import RequestError
from fastvideo_core.media.control_parts import CONTROL_PARTS, compute_control
from fastvideo_core.media.probe import Window

if TYPE_CHECKING:
    from torch import Tensor

CONTROL_LATENT = "control_latent"  # an extra column of normalised latents: [C, t or 1, h / downscale, w / downscale]

# The entries of a LoRA's header that Lightricks' trainer writes, and that its pipelines and ComfyUI's nodes read.
_DOWNSCALE_ENTRIES = ("reference_downscale_factor", "reference_spatial_scale_factor")
_SLOWDOWN_ENTRY = "reference_temporal_scale_factor"


class ControlFormat(BaseModel, frozen=True):
    """How a control is prepared. Sampling must prepare it as training did."""

    downscale: PositiveInt = 1  # how many times smaller than the video's its height and width are
    computed: str | None = None  # the `ControlPart` that makes it from footage. None if a file is the control itself

    @classmethod
    def in_header(cls, lora: str, header: Mapping[str, str]) -> ControlFormat | None:
        """Read the format that another trainer wrote into a LoRA's header, if any. `lora` names the file."""
        if header.get(_SLOWDOWN_ENTRY, "1") != "1":
            raise RequestError(
                f"The LoRA {lora} takes a control at a lower frame rate ({_SLOWDOWN_ENTRY}), which fvflow does not "
                "implement. Sample it with Lightricks' pipelines."
            )
        factor = next((header[name] for name in _DOWNSCALE_ENTRIES if name in header), None)
        if factor is None:
            return None
        try:
            return cls.model_validate({"downscale": factor})
        except ValueError:
            raise RequestError(
                f"The LoRA {lora} gives its {_DOWNSCALE_ENTRIES[0]} as {factor!r}, which is no positive whole number. "
                "Correct its header."
            ) from None

    @property
    def header(self) -> dict[str, str]:
        """The entries of a LoRA's header from which other programs learn the control's size."""
        return dict.fromkeys(_DOWNSCALE_ENTRIES, str(self.downscale))

    @property
    def key(self) -> list[Any]:
        """What decides a control's pixels, apart from the frames that are read."""
        return [self.downscale, self.computed, self.computed and CONTROL_PARTS.load(self.computed).version]

    def tokens(self, video_tokens: int) -> int:
        """Count the tokens that a control video adds to those of its video."""
        return video_tokens // self.downscale**2

    def window_to_read(self, window: Window) -> Window:
        """Give a window the size at which its file is read. A part computes on the video's full size."""
        if self.computed:
            return window
        return replace(window, height=window.height // self.downscale, width=window.width // self.downscale)

    def pixels(self, frames: Tensor) -> Tensor:
        """Turn the frames of `window_to_read` into the control. Both are uint8 [T, 3, H, W]."""
        from fastvideo_core.media.pixels import resize_frames

        if not self.computed:
            return frames
        height, width = frames.shape[2:]
        return resize_frames(compute_control(self.computed, frames), height // self.downscale, width // self.downscale)


def common_format(formats: Sequence[ControlFormat]) -> ControlFormat | None:
    """Join formats of one size. If they are computed in different ways, none of those ways is the default."""
    if len(set(formats)) > 1:
        return ControlFormat(downscale=formats[0].downscale)
    return next(iter(formats), None)
