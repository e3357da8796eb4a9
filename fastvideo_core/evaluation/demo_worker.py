"""The scores that put the demo's result in proportion."""

from collections.abc import Sequence
from statistics import fmean

from fastvideo_core.media.decoder import Decoders
from fastvideo_core.models.encoders import normalize
from fastvideo_core.sampling.inputs import read_clip
from fastvideo_core.sampling.ssim import mean_ssim, read_video_file
from fastvideo_core.sampling.video_store import VideoRequest
from fastvideo_core.sampling.video_worker import VideoWorker


class DemoWorker(VideoWorker):
    """Makes the untrained model's videos, and scores the controls with its VAE."""

    def controls(self, requests: Sequence[VideoRequest], videos: Sequence[str]) -> dict[str, float]:
        """`videos` has the trained model's video for each of the requests. All must be of one size."""
        settings = requests[0].settings
        model = requests[0].model
        vae = self.sampler(settings, model).encoder.vae
        references = [read_clip(each.case.reference, settings.cache) for each in requests if each.case.reference]
        scores: dict[str, list[float]] = {"ssim_wrong_clip": [], "ssim_flat": [], "ssim_reconstruction": []}
        with Decoders() as decoders:
            for video, reference in zip(videos, references, strict=True):
                frames = read_video_file(decoders, video)
                others = (other for other in references if other is not reference)
                scores["ssim_wrong_clip"].append(max(mean_ssim(frames, other) for other in others))
                colour = reference.float().mean(dim=(0, 2, 3), keepdim=True).round().byte()
                scores["ssim_flat"].append(mean_ssim(colour.expand_as(reference), reference))
                latents = normalize(vae.encode(reference[None])[0][0], model.geometry)
                scores["ssim_reconstruction"].append(mean_ssim(vae.decode(latents), reference))
        return {name: fmean(values) for name, values in scores.items()}
