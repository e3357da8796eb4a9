"""From a case's generated latents to its video and its scores."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.errors import WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import encode_mp4
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.models.devices import is_out_of_memory, release_memory
from fastvideo_core.models.encoders import Vae
from fastvideo_core.models.geometry import Geometry
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.inputs import read_clip, read_trajectory
from fastvideo_core.sampling.results import VideoResult
from fastvideo_core.sampling.ssim import score

log = logging.getLogger(__name__)


class VideoScorer:
    """Decodes latents, writes the videos to a folder, and scores them against their references."""

    def __init__(
        self,
        vae: Vae,
        geometry: Geometry,
        output_dir: str,
        cache: Cache,
        make_room: Callable[[], None] | None = None,
        *,
        tiled: bool = False,
    ) -> None:
        """If decoding runs out of memory, `make_room` lets go of what else is on the device."""
        self._vae, self._geometry, self._cache, self._tiled = vae, geometry, cache, tiled
        self._make_room = make_room
        self._storage = Storage(output_dir)

    def score(self, name: str, case: Case, latents: Tensor) -> VideoResult:
        """Write `name`.mp4."""
        frames, tiled = self.decoded(case, latents)
        found: dict[str, Any] = {"caption": case.caption, "video": self.save(name, frames, case), "tiled": tiled}
        size = f"{case.window.width}x{case.window.height}x{case.window.frames}"
        found |= {"origin": case.origin, "size": size, "size_origin": case.size_origin}
        options = case.options.given()
        if "num_inference_steps" in options:
            options["num_inference_steps"] = case.steps
        if case.seed is not None:
            options["seed"] = case.seed
        if options:
            found["options"] = options
        if case.rollout:
            teacher = read_trajectory(*case.rollout)[-1]
            found["latent_error"] = float((latents.cpu() - teacher).norm() / teacher.norm())
            reference = self._vae.decode(teacher, tiled=tiled)
        elif case.reference:
            reference = read_clip(case.reference, self._cache)
        else:
            return VideoResult(**found)
        own = slice(None)  # frames that it was handed prove nothing
        if len(frames) > 1 and (case.has_pictures or self._geometry.takes_first_frame):
            own = slice(1, -1 if self._geometry.takes_last_frame else None)
        scores = score(frames[own], reference[own])
        beside = self.save(f"{name}_beside_reference", torch.cat([frames, reference], dim=3), case)
        return VideoResult(**found, **scores.summary(), beside_reference=beside, ssim_by_frame=list(scores.ssim))

    def decoded(self, case: Case, latents: Tensor) -> tuple[Tensor, bool]:
        """Return the frames, and whether they were made in tiles. Those change the pixels a little, so come last."""
        if not torch.isfinite(latents).all():
            raise WorkError(
                f"The model gave NaN or infinity for {case.caption[:60]!r}. Its training may have diverged."
            )
        tiled, make_room = self._tiled, self._make_room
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

    def save(self, name: str, frames: Tensor, case: Case) -> str:
        self._storage.write(f"{name}.mp4", encode_mp4(as_pixels(frames), case.window.fps))
        return f"{self._storage.root}/{name}.mp4"
