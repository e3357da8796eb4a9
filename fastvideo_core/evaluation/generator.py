"""The validation worker: it generates a video with the model's own pipeline and scheduler, and scores it."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import diffusers
import torch
from PIL import Image
from torch import Tensor

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.evaluation.cases import Case
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.evaluation.ssim import read_file, score
from fastvideo_core.files.fetch import on_this_disk
from fastvideo_core.files.locations import redact
from fastvideo_core.files.objects import Objects
from fastvideo_core.keys import seed_of
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import read_window
from fastvideo_core.media.writer import encode_mp4
from fastvideo_core.models.encoders import TextEncoder, Vae
from fastvideo_core.models.latents import normalize, pad_text
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import default_device, load_image_processor, load_module, release_memory
from fastvideo_core.models.settings import resolve_precision
from fastvideo_core.planning.samples import Clip
from fastvideo_core.rejections import RejectedError


class Generator:
    def __init__(self, settings: ValidationSettings, model: Model, cases: Sequence[Case]) -> None:
        self._settings, self._model, self._cases = settings, model, cases
        self._device, self._objects = default_device(), Objects(settings.output_dir)

    def run(self, case: Case) -> dict[str, Any]:
        reference = self._read(case.reference) if case.reference else None
        frames = self.generate(case)
        result = {"caption": case.caption, "video": self._save(f"video_{case.number}.mp4", frames, case)}
        if reference is None:
            return result
        given = 1 if case.first_frame and len(frames) > 1 else 0  # I2V is handed its first frame, which proves nothing
        scores = score(frames[given:], reference[given:])
        beside = self._save(f"video_{case.number}_beside_reference.mp4", torch.cat([frames, reference], dim=3), case)
        return result | {"beside_reference": beside, **scores.summary(), "ssim_by_frame": scores.ssim}

    def controls(self, videos: Sequence[str]) -> dict[str, float]:
        """Scores that put those of `videos`, one for each case, in proportion. The references must be of one size."""
        references = [self._read(case.reference) for case in self._cases if case.reference]
        wrong, flat, reconstructed = list[float](), list[float](), list[float]()
        with Decoders() as decoders:
            for video, reference in zip(videos, references, strict=True):
                frames = read_file(decoders, video)
                wrong.append(max(fmean(score(frames, other).ssim) for other in references if other is not reference))
                colour = reference.float().mean(dim=(0, 2, 3), keepdim=True).round().byte()
                flat += score(colour.expand_as(reference), reference).ssim
                latents = normalize(self._vae.encode(reference[None])[0][0], self._model.geometry)
                reconstructed += score(self._vae.decode(latents), reference).ssim
        return {"ssim_wrong_clip": fmean(wrong), "ssim_flat": fmean(flat), "ssim_reconstruction": fmean(reconstructed)}

    @torch.inference_mode()
    def generate(self, case: Case) -> Tensor:
        """uint8 [T, 3, H, W]."""
        texts, settings, window = self._texts, self._settings, case.window
        prompt, negative = (
            pad_text(texts[text])[None].to(self._device) for text in (case.caption, settings.negative_prompt)
        )
        image = {}
        if case.first_frame:
            image["image"] = Image.fromarray(self._read(case.first_frame)[0].permute(1, 2, 0).numpy())
        latents = self._pipeline(
            **image,
            prompt_embeds=prompt,
            negative_prompt_embeds=negative,
            height=window.height,
            width=window.width,
            num_frames=window.frames,
            num_inference_steps=case.steps,
            guidance_scale=settings.guidance_scale,
            generator=torch.Generator().manual_seed(seed_of(settings.seed, case.caption, "validation noise")),
            output_type="latent",
        ).frames[0]
        if not torch.isfinite(latents).all():
            raise WorkError(
                f"The model gave NaN or infinity for {case.caption[:60]!r}. Its training may have diverged."
            )
        return self._vae.decode(latents)

    @cached_property
    def _texts(self) -> dict[str, Tensor]:
        """Uncleaned, as in preprocessing; all at once, so that the encoder is gone before the rest loads."""
        precision = resolve_precision(self._settings.text_encoder_precision, on_cuda=self._device.type == "cuda")
        encoder = TextEncoder(self._model, precision, self._device)
        wanted = {self._settings.negative_prompt, *(case.caption for case in self._cases)}
        texts = {text: encoder.encode([text])[0] for text in wanted}
        del encoder
        release_memory()
        return texts

    @cached_property
    def _vae(self) -> Vae:
        return Vae(self._model, "fp32", self._device)

    @cached_property
    def _pipeline(self) -> Any:
        model, device = self._model, self._device
        precision = resolve_precision(self._settings.transformer_precision, on_cuda=device.type == "cuda")
        parts = {name: load_module(model, name, precision, device) for name in model.transformers}
        scheduler_class = getattr(diffusers, model.index["scheduler"][1])
        parts["scheduler"] = scheduler_class.from_pretrained(model.fetch(["scheduler"]) / "scheduler")
        parts |= {name: model.index[name] for name in ("boundary_ratio", "expand_timesteps") if name in model.index}
        if model.geometry.image_tokens:
            parts["image_encoder"] = load_module(model, "image_encoder", "fp32", device)
            parts["image_processor"] = load_image_processor(model)
        kind: Any = diffusers.WanImageToVideoPipeline if model.geometry.takes_first_frame else diffusers.WanPipeline
        pipeline = kind(tokenizer=None, text_encoder=None, vae=self._vae.module, **parts)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def _read(self, clip: Clip) -> Tensor:
        try:
            with Decoders() as decoders, on_this_disk(clip.file, self._settings.cache) as file:
                return read_window(decoders, file, clip.window, is_image=clip.probe.is_image)
        except RejectedError as error:
            raise RequestError(f"Cannot use the reference {redact(clip.file.url)}. {error.rejection.detail}") from None

    def _save(self, name: str, frames: Tensor, case: Case) -> str:
        self._objects.write(name, encode_mp4(frames.permute(0, 2, 3, 1).contiguous().numpy(), case.window.fps))
        return f"{self._objects.root}/{name}"
