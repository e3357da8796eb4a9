"""Sampling and measuring a judgement's videos, in this process or on an actor."""

import json
import time

from safetensors.torch import save

from fastvideo_core.evaluation.judging import measures
from fastvideo_core.evaluation.judging.plan import TEACHER, Job, JudgingPlan
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.models.devices import device_name
from fastvideo_core.sampling.sampler import Sampler, within_memory


class Measurer:
    """Does some of a plan's jobs, as one of so many `workers`."""

    def __init__(self, plan: JudgingPlan, workers: int = 1) -> None:
        self._plan, cases = plan, [case for job in plan.pending for case in job.videos.values()]
        self._sampler = Sampler(plan.settings, plan.candidates[TEACHER].model, cases, workers)

    def do(self, job: Job) -> None:
        sampler, results, candidate = self._sampler, self._plan.results, self._plan.candidates[job.candidate]
        sampler.change_to(candidate.model, candidate.guidance_scale)
        scorer = sampler.scorer(results.root)
        for key, case in job.videos.items():
            with within_memory(case):
                started = time.perf_counter()
                latents = sampler.latents(case).cpu()
                found = {"seconds": time.perf_counter() - started, "device": device_name(sampler.device)}
                frames, _ = scorer.decoded(case, latents)
            scorer.save(key, frames, case)
            results.write(f"{key}.safetensors", save({"latents": latents.half().contiguous()}))
            pixels = as_pixels(frames)
            found |= {"detail": measures.detail(pixels), "motion": measures.motion(pixels)}
            results.write(f"{key}.json", json.dumps(found).encode())
