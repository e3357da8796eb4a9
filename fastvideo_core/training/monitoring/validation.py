"""Validation during training. It draws only from generators of its own, so it cannot change the training."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from fastvideo_core.evaluation.gate import judge
from fastvideo_core.evaluation.sampling import load_scheduler, sample_causally, sample_with_scheduler
from fastvideo_core.evaluation.studio import Studio, random_for
from fastvideo_core.families.wan.denoiser import Denoiser, DenoiserInput
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import release_memory
from fastvideo_core.rollout.teacher import Prompted
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.monitoring.prompts import Prompt, prepare_prompts, validation_settings
from fastvideo_core.training.monitoring.tracking import Tracker
from fastvideo_core.training.network import sharding
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import VALIDATION, RunFolder
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import Trainer


class Validation:
    """Generates and scores the validation videos. All ranks sample; only rank 0 loads encoders and the VAE."""

    def __init__(self, settings: TrainSettings, data: TrainingData, model: Model, world: World) -> None:
        self._settings, self._model, self._world, self._student = settings, model, world, data.objective.student
        self._folder = RunFolder(settings.output_dir)
        wanted = validation_settings(settings, data)
        self._studio, self._guidance = Studio(wanted, model, world.device), wanted.guidance_for(model)
        self._boundary = 1000 * (model.index.get("boundary_ratio") or 0)
        self._prompts = world.once(lambda: prepare_prompts(settings, data, model, world.device))

    def run(self, step: int, trainer: Trainer, tracker: Tracker | None) -> None:
        world, scores = self._world, f"{VALIDATION}/step_{step}.json"
        if world.once(lambda: self._folder.storage.size(scores)):
            return
        with trainer.optimiser.averaged(), sharding.autocast(self._settings, world.device):
            ours = self._sample_share(self._experts(trainer))
        release_memory()
        results = {at: latents for share in world.gather(ours) for at, latents in share.items()}
        world.once(lambda: self._publish(step, scores, results, tracker))

    def _experts(self, trainer: Trainer) -> Callable[[float], Denoiser]:
        """Return which denoiser works at a timestep. The expert that is not trained is loaded only for the while."""
        trained = trainer.denoiser
        if not (expert := self._settings.expert):
            return lambda _: trained
        other = "transformer_2" if expert == "high" else "transformer"
        frozen = sharding.load(self._settings, self._model, other, self._world, trainer.plan, role="frozen")
        return lambda timestep: trained if (timestep >= self._boundary) == (expert == "high") else frozen

    def _sample_share(self, expert_at: Callable[[float], Denoiser]) -> dict[int, Tensor]:
        """Sharded ranks must make equally many passes, so prompts go in rounds of equal steps and length."""
        alike, world, results = defaultdict(list), self._world, {}
        for at, prompt in enumerate(self._prompts):
            alike[prompt.case.steps, prompt.case.window.frames].append(at)
        for group in alike.values():
            for first in range(0, len(group), world.data_size):
                at = group[min(first + world.data_rank, len(group) - 1)]
                results[at] = self._sample(self._prompts[at], expert_at).cpu()
        return results if world.rank % world.sequence_size == 0 else {}

    def _sample(self, prompt: Prompt, expert_at: Callable[[float], Denoiser]) -> Tensor:
        settings, device = self._settings, self._world.device
        prompted, noise = Prompted(prompt.conditions, self._model.geometry, device), prompt.noise.to(device)
        if self._student:
            random = random_for(prompt.case, settings.seed, "causal noise")
            return sample_causally(expert_at(0), self._student, noise, prompted, random)

        def velocities(timestep: float, videos: list[DenoiserInput]) -> list[Tensor]:
            return [expert_at(timestep)([video])[0] for video in videos]

        scheduler = load_scheduler(self._model)
        return sample_with_scheduler(velocities, scheduler, noise, prompted, prompt.case.steps, self._guidance_at)

    def _guidance_at(self, timestep: float) -> float:
        return self._guidance.scale if timestep >= self._boundary else self._guidance.low_noise_scale

    def _publish(self, step: int, scores: str, results: dict[int, Tensor], tracker: Tracker | None) -> None:
        assert tracker
        videos, copies = [], defaultdict[int, list[tuple[Path, str]]](list)
        with tempfile.TemporaryDirectory(prefix="fvflow-") as scratch:
            for at, prompt in enumerate(self._prompts):
                case = prompt.case
                name = f"validation_step_{step}_inference_steps_{case.steps}_video_{case.number}"
                videos.append(self._studio.finish(name, case, results[at]) | {"inference_steps": case.steps})
                copy = Path(scratch, f"{name}.mp4")
                copy.write_bytes(self._folder.storage.read(f"{VALIDATION}/{copy.name}"))
                copies[case.steps].append((copy, case.caption))
            summary = {"step": step, **judge(videos, None)}
            tracker.log_validation(step, copies, summary["ssim_mean"])
        self._studio.release()
        self._folder.write_json(scores, summary)
