"""Making a plan's videos, in this process or on an actor."""

from fastvideo_core.evaluation.generation.plan import GenerationPlan, VideoRequest, write_settings
from fastvideo_core.sampling.sampler import Sampler, within_memory


class VideoMaker:
    """Writes some of a plan's videos, as one of so many `workers`."""

    def __init__(self, plan: GenerationPlan, workers: int = 1) -> None:
        self._folder = plan.settings.output_dir
        self._sampler = Sampler(plan.settings, plan.model, [each.case for each in plan.pending], workers)

    def make(self, request: VideoRequest) -> None:
        with within_memory(request.case):
            latents = self._sampler.latents(request.case)
            result = self._sampler.scorer(self._folder).score(request.name, request.case, latents)
        write_settings(self._folder, request, tiled=result.tiled)
