"""All that surrounds the transformer in validation: a case's conditions and noise before it, its video after."""

import logging
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.evaluation.cases import Case
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.evaluation.ssim import score
from fastvideo_core.families.wan.encoders import ImageEncoder, TextEncoder
from fastvideo_core.families.wan.vae import Vae
from fastvideo_core.files.fetch import on_this_disk
from fastvideo_core.files.locations import redact
from fastvideo_core.files.rejections import RejectedError
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import seed_of
from fastvideo_core.loading.dataset import open_dataset
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import as_pixels, read_window
from fastvideo_core.media.writer import encode_mp4
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import is_out_of_memory, release_memory
from fastvideo_core.models.settings import resolve_precision
from fastvideo_core.rollout.teacher import Conditions
from fastvideo_core.samples.sample import Clip

log = logging.getLogger(__name__)


def random_for(case: Case, seed: int, purpose: str = "validation noise") -> torch.Generator:
    return torch.Generator().manual_seed(seed_of(seed, case.caption, purpose))


class Studio:
    def __init__(
        self,
        settings: ValidationSettings,
        model: Model,
        device: torch.device,
        make_room: Callable[[], None] | None = None,
    ) -> None:
        """`make_room` lets go of what the caller has on the device. It is called if decoding runs out of memory."""
        self._settings, self._model, self._device, self._make_room = settings, model, device, make_room
        self._storage = Storage(settings.output_dir)

    @cached_property
    def vae(self) -> Vae:
        return Vae(self._model, "fp32", self._device)

    def release(self) -> None:
        vars(self).pop("vae", None)
        release_memory()

    def texts(self, wanted: Iterable[str]) -> dict[str, Tensor]:
        """Uncleaned, as in preprocessing; all at once, so that the encoder is gone before the rest loads."""
        precision = resolve_precision(self._settings.text_encoder_precision, on_cuda=self._device.type == "cuda")
        encoder = TextEncoder(self._model, precision, self._device)
        texts = {text: encoder.encode([text])[0] for text in set(wanted)}
        del encoder
        release_memory()
        return texts

    def conditions(
        self,
        case: Case,
        text: Tensor,
        negative: Tensor | None,
        picture: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Conditions:
        """A first frame, uint8 [1, 3, H, W], and its features are made from the case unless they are given."""
        if not self._model.geometry.takes_first_frame:
            return Conditions(text, negative, None, None)
        if picture is None:
            assert case.first_frame
            picture = self.read(case.first_frame)
        if features is None and self._model.geometry.image_tokens:
            features = ImageEncoder(self._model, "fp32", self._device).encode(picture)[0]
        return Conditions(text, negative, self.vae.encode_condition(picture, case.window.frames)[0], features)

    def noise(self, case: Case) -> Tensor:
        if case.rollout:
            return _trajectory(*case.rollout)[0]
        shape = self._model.geometry.latent_shape(case.window.frames, case.window.height, case.window.width)
        return torch.randn(shape, generator=random_for(case, self._settings.seed))

    def finish(self, name: str, case: Case, latents: Tensor) -> dict[str, Any]:
        """Decode a result, write it as `name`.mp4, and score it if there is a reference."""
        if not torch.isfinite(latents).all():
            raise WorkError(
                f"The model gave NaN or infinity for {case.caption[:60]!r}. Its training may have diverged."
            )
        frames, tiled = self._decoded(latents)
        result: dict[str, Any] = {"caption": case.caption, "video": self._save(f"{name}.mp4", frames, case)}
        result["tiled"] = tiled
        if case.rollout:
            teacher = _trajectory(*case.rollout)[-1]
            result["latent_error"] = float((latents.cpu() - teacher).norm() / teacher.norm())
            reference = self.vae.decode(teacher, tiled=tiled)
        elif case.reference:
            reference = self.read(case.reference)
        else:
            return result
        # I2V is handed its first frame, which proves nothing.
        given = int(self._model.geometry.takes_first_frame and len(frames) > 1)
        scores = score(frames[given:], reference[given:])
        beside = self._save(f"{name}_beside_reference.mp4", torch.cat([frames, reference], dim=3), case)
        return result | {"beside_reference": beside, **scores.summary(), "ssim_by_frame": scores.ssim}

    def read(self, clip: Clip) -> Tensor:
        try:
            with Decoders() as decoders, on_this_disk(clip.file, self._settings.cache) as file:
                return read_window(decoders, file, clip.window, is_image=clip.probe.is_image)
        except RejectedError as error:
            raise RequestError(f"Cannot use the reference {redact(clip.file.url)}. {error.rejection.detail}") from None

    def _decoded(self, latents: Tensor) -> tuple[Tensor, bool]:
        """The frames, and whether they were made in tiles. Those change the pixels a little, so they come last."""
        tiled, make_room = self._settings.vae_tiling, self._make_room
        while True:
            try:
                return self.vae.decode(latents, tiled=tiled), tiled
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

    def _save(self, name: str, frames: Tensor, case: Case) -> str:
        self._storage.write(name, encode_mp4(as_pixels(frames), case.window.fps))
        return f"{self._storage.root}/{name}"


def _trajectory(location: str, row: int) -> Tensor:
    states: Tensor = open_dataset(location)[row]["trajectory_latents"][0]
    return states.float()
