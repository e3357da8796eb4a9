"""The validation worker: it generates a video with the model's own pipeline and scheduler, and scores it."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import diffusers
import torch
from PIL import Image
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.cases import Case
from fastvideo_core.evaluation.sampling import load_scheduler, sample_causally, sample_with_scheduler
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.evaluation.ssim import read_file, score
from fastvideo_core.evaluation.studio import Studio, random_for
from fastvideo_core.families.wan.denoiser import Denoiser, DenoiserInput
from fastvideo_core.families.wan.experts import Experts
from fastvideo_core.families.wan.velocities import Velocities
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.latents import normalize, pad_text
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import DTYPES, default_device, is_out_of_memory, load_image_processor, load_module
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.settings import resolve_precision
from fastvideo_core.models.tf32 import without_tf32
from fastvideo_core.rollout.schedule import Student
from fastvideo_core.rollout.teacher import Prompted


class Generator:
    def __init__(self, settings: ValidationSettings, model: Model, cases: Sequence[Case], workers: int = 1) -> None:
        self._settings, self._model, self._cases, self._device = settings, model, cases, default_device()
        self._precision = resolve_precision(settings.transformer_precision, on_cuda=self._device.type == "cuda")
        self._studio = Studio(settings, model, self._device, self._unload)
        self._racer = Racer(settings.variants, settings.cache, self._device)
        self._calls = sum(case.steps for case in cases) // workers

    def run(self, case: Case) -> dict[str, Any]:
        student = Student.of(self._model)
        try:
            latents = self._sample_causally(case, student) if student else self._sample(case)
            return self._studio.finish(f"video_{case.number}", case, latents) | {"variants": dict(self._racer.chosen)}
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        raise RequestError(  # which is not tried again
            f"{case.window.frames} frames of {case.window.width}x{case.window.height} do not fit in memory. Lower "
            "--num-frames, --height or --width, or raise --gpus-per-worker if workers share a GPU."
        )

    def controls(self, videos: Sequence[str]) -> dict[str, float]:
        """Scores that put those of `videos`, one for each case, in proportion. The references must be of one size."""
        references, vae = (
            [self._studio.read(case.reference) for case in self._cases if case.reference],
            self._studio.vae,
        )
        wrong, flat, reconstructed = list[float](), list[float](), list[float]()
        with Decoders() as decoders:
            for video, reference in zip(videos, references, strict=True):
                frames = read_file(decoders, video)
                wrong.append(max(fmean(score(frames, other).ssim) for other in references if other is not reference))
                colour = reference.float().mean(dim=(0, 2, 3), keepdim=True).round().byte()
                flat += score(colour.expand_as(reference), reference).ssim
                latents = normalize(vae.encode(reference[None])[0][0], self._model.geometry)
                reconstructed += score(vae.decode(latents), reference).ssim
        return {"ssim_wrong_clip": fmean(wrong), "ssim_flat": fmean(flat), "ssim_reconstruction": fmean(reconstructed)}

    @torch.inference_mode()
    @without_tf32()
    def _sample(self, case: Case) -> Tensor:
        """With the model's own pipeline, unless a variant of its transformer is faster here."""
        texts, model, guidance = self._texts, self._model, self._settings.guidance_for(self._model)
        negative = texts[self._settings.negative_prompt] if guidance.scale > 1 else None
        noise, boundary = self._studio.noise(case).to(self._device), 1000 * (model.index.get("boundary_ratio") or 0)
        if self._velocities.is_stock(noise.shape, branches=1 + (negative is not None)):
            return self._sample_with_pipeline(case)

        def velocities(timestep: float, videos: list[DenoiserInput]) -> list[Tensor]:
            return self._velocities(model.transformers[0 if timestep >= boundary else -1], videos)

        def scale(timestep: float) -> float:
            return guidance.scale if timestep >= boundary else guidance.low_noise_scale

        prompted = Prompted(self._studio.conditions(case, texts[case.caption], negative), model.geometry, self._device)
        return sample_with_scheduler(velocities, load_scheduler(model), noise, prompted, case.steps, scale)

    def _sample_with_pipeline(self, case: Case) -> Tensor:
        texts, settings, window = self._texts, self._settings, case.window
        prompt, negative = (
            pad_text(texts[text])[None].to(self._device) for text in (case.caption, settings.negative_prompt)
        )
        guidance = settings.guidance_for(self._model)
        optional: dict[str, Any] = {}
        if len(self._model.transformers) > 1:
            optional["guidance_scale_2"] = guidance.low_noise_scale
        if case.first_frame:
            optional["image"] = Image.fromarray(self._studio.read(case.first_frame)[0].permute(1, 2, 0).numpy())
        latents: Tensor = self._pipeline(
            **optional,
            prompt_embeds=prompt,
            negative_prompt_embeds=negative,
            height=window.height,
            width=window.width,
            num_frames=window.frames,
            num_inference_steps=case.steps,
            guidance_scale=guidance.scale,
            generator=random_for(case, settings.seed),
            output_type="latent",
        ).frames[0]
        return latents

    def _sample_causally(self, case: Case, student: Student) -> Tensor:
        conditions = self._studio.conditions(case, self._texts[case.caption], None)
        prompted, noise = Prompted(conditions, self._model.geometry, self._device), self._studio.noise(case)
        random = random_for(case, self._settings.seed, "causal noise")
        denoiser = Denoiser(self._student_transformer, student.block_frames)
        with torch.autocast(self._device.type, DTYPES[self._precision], enabled=self._precision != "fp32"):
            return sample_causally(denoiser, student, noise.to(self._device), prompted, random)

    def _unload(self) -> None:
        """The next case loads the transformers again, which unlike moving them off the GPU takes no host memory."""
        for name in ("_pipeline", "_velocities", "_experts", "_student_transformer"):
            vars(self).pop(name, None)

    @cached_property
    def _texts(self) -> dict[str, Tensor]:
        return self._studio.texts([self._settings.negative_prompt, *(case.caption for case in self._cases)])

    @cached_property
    def _student_transformer(self) -> Any:
        return load_module(self._model, "transformer", self._precision, self._device)

    @cached_property
    def _experts(self) -> Experts:
        return Experts(self._model, self._precision, self._device)

    @cached_property
    def _velocities(self) -> Velocities:
        return Velocities(self._model, self._experts, self._racer, self._calls)

    @cached_property
    def _pipeline(self) -> Any:
        model = self._model
        parts = self._experts.by_component | {"scheduler": load_scheduler(model)}
        parts |= {name: model.index[name] for name in ("boundary_ratio", "expand_timesteps") if name in model.index}
        if model.geometry.image_tokens:
            parts["image_encoder"] = load_module(model, "image_encoder", "fp32", self._device)
            parts["image_processor"] = load_image_processor(model)
        kind: Any = diffusers.WanImageToVideoPipeline if model.geometry.takes_first_frame else diffusers.WanPipeline
        pipeline = kind(tokenizer=None, text_encoder=None, vae=self._studio.vae.module, **parts)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline
