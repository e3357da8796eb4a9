"""The validation worker: it generates a video and scores it."""

from collections.abc import Sequence
from statistics import fmean

from fastvideo_core.evaluation.validation_folder import video_digest
from fastvideo_core.files.locations import name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.encoders import normalize
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.inputs import read_clip
from fastvideo_core.sampling.results import VideoResult
from fastvideo_core.sampling.sampler import Sampler, within_memory
from fastvideo_core.sampling.ssim import read_file, score
from fastvideo_core.sampling.video_settings import ValidationSettings


class VideoGenerator:
    """Generates and scores a validation's cases one at a time, as one of so many `workers`."""

    def __init__(self, settings: ValidationSettings, model: Model, cases: Sequence[Case], workers: int = 1) -> None:
        self._settings, self._model, self._cases = settings, model, cases
        self._sampler = Sampler(settings, model, cases, workers)

    def run(self, case: Case) -> VideoResult:
        """Write the case's video, and score it if it has a reference."""
        sampler = self._sampler
        with within_memory(case):
            latents = sampler.latents(case)
            result = sampler.scorer(self._settings.output_dir).score(f"video_{case.number}", case, latents)
        storage = Storage(self._settings.output_dir)
        names = [name_of(video) for video in (result.video, result.beside_reference) if video]
        digests = {name: video_digest(storage, name) for name in names}
        return result.model_copy(update={"sha256": digests, "variants": dict(sampler.racer.chosen)})

    def controls(self, videos: Sequence[str]) -> dict[str, float]:
        """Return scores that put those of `videos`, one for each case, in proportion. All must be of one size."""
        references = [read_clip(case.reference, self._settings.cache) for case in self._cases if case.reference]
        vae, wrong, flat, reconstructed = self._sampler.encoder.vae, list[float](), list[float](), list[float]()
        with Decoders() as decoders:
            for video, reference in zip(videos, references, strict=True):
                frames = read_file(decoders, video)
                wrong.append(max(fmean(score(frames, other).ssim) for other in references if other is not reference))
                colour = reference.float().mean(dim=(0, 2, 3), keepdim=True).round().byte()
                flat += score(colour.expand_as(reference), reference).ssim
                latents = normalize(vae.encode(reference[None])[0][0], self._model.geometry)
                reconstructed += score(vae.decode(latents), reference).ssim
        return {"ssim_wrong_clip": fmean(wrong), "ssim_flat": fmean(flat), "ssim_reconstruction": fmean(reconstructed)}
