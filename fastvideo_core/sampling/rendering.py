"""From a case's latents to its frames, its reference and its mp4 files."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastvideo_core.errors import WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.media.frames import Pixels
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.models.devices import is_out_of_memory, release_memory
from fastvideo_core.models.encoders import Vae
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.inputs import read_clip, read_trajectory
from fastvideo_core.sampling.metrics import MeasuredVideo

log = logging.getLogger(__name__)


class VideoRenderer:
    """Decodes latents. If that runs out of memory, `make_room` lets go of what else is on the device."""

    def __init__(self, vae: Vae, geometry: Geometry, cache: Cache, make_room: Callable[[], None] | None = None) -> None:
        self._vae = vae
        self._geometry = geometry
        self._cache = cache
        self._make_room = make_room

    def render(self, case: Case, latents: Tensor, *, tiled: bool) -> tuple[MeasuredVideo, bool]:
        """Return the video with any reference, and whether it was decoded in tiles."""
        frames, tiled = self._decode(latents, tiled=tiled)
        reference = None
        reference_latents = None
        if case.rollout:
            reference_latents = read_trajectory(*case.rollout)[-1]
            reference = self._vae.decode(reference_latents, tiled=tiled)
        elif case.reference:
            reference = read_clip(case.reference, self._cache)
        video = MeasuredVideo(
            frames=as_pixels(frames),
            caption=case.caption,
            fps=case.window.fps,
            generated=generated_frames(case, self._geometry),
            reference=None if reference is None else as_pixels(reference),
            latents=latents.float().numpy(),
            reference_latents=None if reference_latents is None else reference_latents.numpy(),
        )
        return video, tiled

    def _decode(self, latents: Tensor, *, tiled: bool) -> tuple[Tensor, bool]:
        """Tiles change the pixels a little, so they are the last resort."""
        make_room = self._make_room
        while True:
            try:
                return self._vae.decode(latents, tiled=tiled), tiled
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (tiled and not make_room):
                    raise
            if make_room:  # outside the handler, whose traceback still holds the activations
                make_room()
                make_room = None
            else:
                log.warning("Decoding ran out of memory, so this video is decoded in tiles.")
                tiled = True
            release_memory()


def check_finite(case: Case, latents: Tensor) -> None:
    if not torch.isfinite(latents).all():
        raise WorkError(f"The model gave NaN or infinity for {case.caption[:60]!r}. Its training may have diverged.")


def generated_frames(case: Case, geometry: Geometry) -> slice:
    """Select the frames that the model was not given."""
    if case.window.frames > 1 and (case.has_pictures or geometry.conditions.required):
        return geometry.conditions.generated_frames
    return slice(None)


def write_mp4(location: str, frames: Pixels, fps: float) -> None:
    Storage(parent(location)).write(name_of(location), encode_mp4(frames, fps))


def write_beside_reference(location: str, video: MeasuredVideo) -> None:
    assert video.reference is not None
    write_mp4(location, np.concatenate([video.frames, video.reference], axis=2), video.fps)
