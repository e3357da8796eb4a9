"""The worker of `fvflow demo`. It also computes control scores, which show what the trained model's SSIM is worth."""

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
        """Return the mean SSIM of three controls: a wrong clip, a flat colour, and the VAE's reconstruction.

        `videos` has the trained model's video for each of the requests. All must be of one size.
        """
        settings = requests[0].settings
        model = requests[0].model
        vae = self.sampler(settings, model).encoder.vae
        clips = [request.case.reference for request in requests]
        references = [read_clip(clip, settings.cache) for clip in clips if clip]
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
