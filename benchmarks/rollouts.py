"""Times rollouts against diffusers' pipeline, and measures the solvers' errors."""

from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

from benchmarks.race import DEVICE, DTYPE, LONG_JOB, ON_CUDA, largest_difference, race, report, report_races
from benchmarks.wan import Scale, plan_for
from fastvideo_core.models.denoiser import Conditions
from fastvideo_core.models.tiny.demo import PRETRAINING_TEXTURES, random_scene
from fastvideo_core.preflight.calibrate import calibrate
from fastvideo_core.preflight.settings import CalibrationSettings
from fastvideo_core.preprocess.parts.builtin import seeded_noise
from fastvideo_core.preprocess.worker.missing_parts import LoadedModels

_STEPS = 4
_FRAMES = 81


class _EvenEuler(FlowMatchEulerDiscreteScheduler):
    def set_timesteps(self, steps: int, device: Any = None) -> None:
        super().set_timesteps(sigmas=list(np.linspace(1, 0, steps + 1)[:-1]), device=device)


def rollout(root: Path, scale: Scale) -> None:
    """Time a rollout of only a few steps, since every step costs the same."""
    (root / "prompts.txt").write_text("a disc")
    plan = plan_for(
        root,
        root / "prompts.txt",
        scale,
        preprocess_task="ode_trajectory",
        num_frames=_FRAMES,
        num_inference_steps=_STEPS,
    )
    recipe = plan.recipe
    models = LoadedModels(plan.recipe, LONG_JOB)
    sample = plan.jobs[0].samples[0]
    texts = models.text_encoder.encode([sample.caption, recipe.settings.negative_prompt])
    conditions = Conditions(*texts)
    noise = seeded_noise(recipe.latent_shape(sample), recipe.noise_seed(sample))
    transformer = WanTransformer3DModel.from_pretrained(root / "model/transformer", torch_dtype=DTYPE).to(DEVICE)
    pipeline = WanPipeline(None, None, None, transformer=transformer, scheduler=_EvenEuler(shift=5.0))
    pipeline.set_progress_bar_config(disable=True)
    prompt, negative = (F.pad(each, (0, 0, 0, 512 - len(each)))[None].to(DEVICE) for each in texts)
    pipeline_options = {
        "height": scale.height,
        "width": scale.width,
        "num_frames": _FRAMES,
        "guidance_scale": 6.0,
        "output_type": "latent",
    }
    implementations = {
        "ours": lambda _: models.teacher.roll_out(noise, conditions, recipe.schedule, recipe.guidance),
        "diffusers": lambda _: (
            pipeline(
                prompt_embeds=prompt,
                negative_prompt_embeds=negative,
                latents=noise[None],
                num_inference_steps=_STEPS,
                **pipeline_options,
            ).frames
        ),
    }
    race(implementations, 1)
    results = race(implementations, 2 if ON_CUDA else 7)
    states = results["ours"].output
    report(
        f"Euler rollout, {_STEPS} steps, {_FRAMES} frames",
        results,
        largest_difference([states[-1]], [results["diffusers"].output[0]]),
    )
    report_races(models.racer.races)


def solvers(root: Path, _: Scale) -> None:
    """Measure each solver's error on the trained tiny model, since errors with random weights mean nothing."""
    random = np.random.default_rng(0)
    (root / "scenes.txt").write_text("\n".join(random_scene(random, PRETRAINING_TEXTURES).caption for _ in range(4)))
    size = {"max_height": 64, "max_width": 64, "num_frames": 9, "max_samples": 4, "step_counts": "16,24"}
    settings = CalibrationSettings.parse(
        {"model_path": "tiny", "input": root / "scenes.txt", **size, "transformer_precision": "fp32"}
    )
    for trial in calibrate(settings).trials:
        print(f"{trial.solver}, {trial.model_calls} calls: error {trial.error:.4f}, at worst {trial.worst_error:.4f}")
