"""The validation worker: it generates a video with the model's own pipeline and scheduler, and scores it."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.cases import Case
from fastvideo_core.evaluation.inputs import ConditionEncoder, noise_for, random_for, read_clip
from fastvideo_core.evaluation.results import VideoResult
from fastvideo_core.evaluation.scorer import VideoScorer
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.evaluation.ssim import read_file, score
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.denoiser import Denoiser, VelocityModel
from fastvideo_core.models.latents import normalize
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import DTYPES, default_device, is_out_of_memory, load_module
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.settings import resolve_precision
from fastvideo_core.models.tf32 import without_tf32
from fastvideo_core.rollout.sampling import sample_causally, sample_with_scheduler
from fastvideo_core.rollout.schedule import Student


class VideoGenerator:
    """Generates and scores cases one at a time, as one of so many `workers`. It loads each network on first use."""

    def __init__(self, settings: ValidationSettings, model: Model, cases: Sequence[Case], workers: int = 1) -> None:
        self._settings, self._model, self._cases, self._device = settings, model, cases, default_device()
        self._precision = resolve_precision(settings.transformer_precision, on_cuda=self._device.type == "cuda")
        self._encoder = ConditionEncoder(model, self._device, settings.cache)
        self._racer = Racer(settings.variants, settings.cache, self._device)
        self._calls, self._student = sum(case.steps for case in cases) // workers, Student.of(model)

    def run(self, case: Case) -> VideoResult:
        """Write the case's video, and score it if it has a reference."""
        settings, geometry = self._settings, self._model.geometry
        try:
            noise = noise_for(case, geometry, settings.seed).to(self._device)
            latents = self._sample_causally(case, noise, self._student) if self._student else self._sample(case, noise)
            vae, folder = self._encoder.vae, settings.output_dir
            scorer = VideoScorer(vae, geometry, folder, settings.cache, tiled=settings.vae_tiling)
            result = scorer.score(f"video_{case.number}", case, latents, self._unload)
            return result.model_copy(update={"variants": dict(self._racer.chosen)})
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        raise RequestError(  # which is not tried again
            f"{case.window.frames} frames of {case.window.width}x{case.window.height} do not fit in memory. Lower "
            "--num-frames, --height or --width, or raise --gpus-per-worker if workers share a GPU."
        )

    def controls(self, videos: Sequence[str]) -> dict[str, float]:
        """Return scores that put those of `videos`, one for each case, in proportion. All must be of one size."""
        references = [read_clip(case.reference, self._settings.cache) for case in self._cases if case.reference]
        vae, wrong, flat, reconstructed = self._encoder.vae, list[float](), list[float](), list[float]()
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
    def _sample(self, case: Case, noise: Tensor) -> Tensor:
        """Sample with the model's own pipeline, unless a variant of its transformer is faster here."""
        settings, window, guidance = self._settings, case.window, self._settings.guidance_for(self._model)
        text, negative, is_guided = self._texts[case.caption], self._texts[settings.negative_prompt], guidance.scale > 1
        if not self._velocities.is_stock(noise.shape, branches=1 + is_guided):
            conditions = self._encoder.conditions(case, text, negative if is_guided else None)
            return sample_with_scheduler(self._model, self._velocities, conditions, guidance, noise, case.steps)
        return self._velocities.run_pipeline(
            self._encoder.vae,
            texts=(text, negative),
            picture=read_clip(case.first_frame, settings.cache)[0] if case.first_frame else None,
            size=(window.frames, window.height, window.width),
            steps=case.steps,
            scales=(guidance.scale, guidance.low_noise_scale),
            random=random_for(case, settings.seed),
        )

    def _sample_causally(self, case: Case, noise: Tensor, student: Student) -> Tensor:
        conditions = self._encoder.conditions(case, self._texts[case.caption], None)
        denoiser, random = self._causal_denoiser, random_for(case, self._settings.seed, "causal noise")
        with torch.autocast(self._device.type, DTYPES[self._precision], enabled=self._precision != "fp32"):
            return sample_causally(self._model, denoiser, conditions, student, noise, random)

    def _unload(self) -> None:
        """Drop the transformers. The next case loads them again, which unlike moving them takes no host memory."""
        for name in ("_velocities", "_causal_denoiser"):
            vars(self).pop(name, None)

    @cached_property
    def _texts(self) -> dict[str, Tensor]:
        wanted = [self._settings.negative_prompt, *(case.caption for case in self._cases)]
        return self._encoder.texts(wanted, self._settings.text_encoder_precision)

    @cached_property
    def _causal_denoiser(self) -> Denoiser:
        assert self._student
        transformer = load_module(self._model, "transformer", self._precision, self._device)
        return self._model.family.denoiser(transformer, self._student.block_frames)

    @cached_property
    def _velocities(self) -> VelocityModel:
        return self._model.family.velocity_model(self._model, self._precision, self._racer, self._calls)
