"""Times draft videos against diffusers' pipeline, and measures their error beside that of diffusers' step caches."""

import io
import json
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
from diffusers import FirstBlockCacheConfig, MagCacheConfig, TaylorSeerCacheConfig, WanPipeline, WanTransformer3DModel

from benchmarks.race import DEVICE, DTYPE, ON_CUDA, race, record, report
from benchmarks.wan import Scale, without_clip
from fastvideo_core import generate_from_prompts
from fastvideo_core.files.cache import Cache
from fastvideo_core.media.frames import Pixels
from fastvideo_core.models.encoders import pad_text
from fastvideo_core.models.families import open_model
from fastvideo_core.models.tiny.demo import random_scene
from fastvideo_core.sampling.draft import DraftMeasurement, psnr_of
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.sampler import Sampler
from fastvideo_core.sampling.video_settings import PromptSettings

_STEPS = 50
_GUIDANCE = 6.0
_UNSEEN_VIDEOS = 6
_TARGET_PSNR = 25
_SIZE = {"height": 96, "width": 128, "num_frames": 17}


def _captions(count: int, seed: int) -> list[str]:
    random = np.random.default_rng(seed)
    return [random_scene(random).caption for _ in range(count)]


def _folder_of(model_path: str) -> Path:
    model = open_model(model_path, Cache())
    return model.fetch(model.files)


def _settings(folder: Path, size: dict[str, int]) -> dict[str, Any]:
    """Sample as diffusers' pipeline does, with the model's scheduler file."""
    return {
        "model_path": folder,
        "solver": "scheduler",
        "num_inference_steps": _STEPS,
        "guidance_scale": _GUIDANCE,
    } | size


class _Videos:
    """Makes numbered videos from encoded prompts to decoded frames, with fvflow or with diffusers' pipeline."""

    def __init__(self, folder: Path, size: dict[str, int], captions: Sequence[str]) -> None:
        self._folder = folder
        self._size = size
        settings = PromptSettings.parse(_settings(folder, size) | {"prompt": captions})
        model = open_model(settings.model_path, settings.cache)
        self._cases = [replace(case, seed=1000 + case.number) for case in prompt_cases(settings, model)]
        self._sampler = Sampler(settings, model, self._cases)
        self._negative_prompt = settings.negative_prompt_for(model)
        self._texts = self._sampler.encoder.texts([*captions, self._negative_prompt], "auto")

    @cached_property
    def pipeline(self) -> Any:
        transformer = WanTransformer3DModel.from_pretrained(self._folder / "transformer", torch_dtype=DTYPE)
        pipeline = WanPipeline.from_pretrained(self._folder, transformer=transformer, text_encoder=None).to(DEVICE)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def ours(self, number: int, draft_steps: int | None) -> Pixels:
        case = self._cases[number]
        latents = self._sampler.latents(case, draft_steps).float().cpu()
        return self._sampler.renderer().render(case, latents, tiled=False)[0].frames

    def theirs(self, number: int, steps: int = _STEPS) -> Pixels:
        case = self._cases[number]
        texts = (self._texts[text] for text in (case.caption, self._negative_prompt))
        prompt, negative = (pad_text(text, 512)[None].to(DEVICE) for text in texts)
        frames = self.pipeline(
            prompt_embeds=prompt,
            negative_prompt_embeds=negative,
            generator=torch.Generator().manual_seed(case.seed),
            num_inference_steps=steps,
            guidance_scale=_GUIDANCE,
            **self._size,
        ).frames[0]
        return (255 * frames).round().astype(np.uint8)


def _measurement(folder: Path) -> DraftMeasurement:
    """Run `generate --draft` on two prompts, with nothing remembered."""
    with tempfile.TemporaryDirectory() as scratch:
        places = {"output_dir": f"{scratch}/videos", "cache_dir": f"{scratch}/cache"}
        settings = _settings(folder, _SIZE) | places | {"prompt": _captions(2, seed=0), "draft": True}
        return generate_from_prompts(settings).drafts[0]


def _time(work: str, videos: _Videos, draft_steps: int, rounds: int) -> list[float]:
    """Time drafts beside the pipeline's full videos, and return each draft's PSNR."""
    videos.ours(0, 2)
    videos.theirs(0, 2)
    drafts = []
    full_videos = []
    ways = {
        "ours": lambda number: drafts.append(videos.ours(number, draft_steps)),
        "diffusers": lambda number: full_videos.append(videos.theirs(number)),
    }
    report(f"{work}, {draft_steps} of {_STEPS} steps, with decoding", race(ways, rounds))
    return list(map(psnr_of, drafts, full_videos))


def _describe(psnrs: Sequence[float]) -> str:
    return f"{median(psnrs):.1f} dB, at worst {min(psnrs):.1f}"


def draft(root: Path, scale: Scale) -> None:
    """Measure on two videos, and then check other prompts and seeds. A GPU also times that draft at the full size."""
    folder = _folder_of(scale.trained_model)
    measurement = _measurement(folder)
    record(f"Measuring drafts of {scale.trained_model}", str(measurement), **measurement.model_dump())
    if not measurement.draft_steps:
        raise SystemExit("No draft stayed within the limit.")
    videos = _Videos(folder, _SIZE, _captions(_UNSEEN_VIDEOS, seed=1))
    psnrs = _time("A draft video", videos, measurement.draft_steps, _UNSEEN_VIDEOS)
    record(f"  {_UNSEEN_VIDEOS} unseen prompts and seeds, against the pipeline's videos", _describe(psnrs), psnr=psnrs)

    with mock.patch("fastvideo_core.sampling.skipping.computed_steps", return_value=[0, 1, _STEPS - 1]):
        planted = _measurement(folder)
    record("  a planted shortcut, which computes only 3 steps", str(planted), **planted.model_dump())

    if ON_CUDA:  # the weights are seeded, so only the time means anything
        size = {"height": scale.height, "width": scale.width, "num_frames": 81}
        _time("A draft of 1.3B, 81 frames", _Videos(without_clip(root), size, ["a disc"]), measurement.draft_steps, 1)
    if planted.draft_steps or min(psnrs) < _TARGET_PSNR:
        raise SystemExit("The measurement let a bad draft pass.")


def step_caches(_: Path, scale: Scale) -> None:
    """Compare ways to run a quarter to a half of the transformer's blocks, by their distance from the full video.

    Each cache is tried at one setting, and all are further from the full video than our draft. Reusing guidance between
    steps also lost: at equal cost, its drafts were 3 to 24 dB worse. fvflow therefore has none of these.
    """
    videos = _Videos(_folder_of(scale.trained_model), _SIZE, _captions(3, seed=1))
    numbers = range(3)
    transformer = videos.pipeline.transformer
    block_calls = []
    for block in transformer.blocks:
        block.ffn.register_forward_hook(lambda *_: block_calls.append(1))
    full_videos = list(map(videos.theirs, numbers))
    full_calls = len(block_calls)

    def compare(name: str, drafts: Sequence[Pixels], share: float) -> None:
        psnrs = list(map(psnr_of, drafts, full_videos))
        record(name, f"{share:.0%} of the work; {_describe(psnrs)}", share=share, psnr=psnrs)

    compare("Our draft", [videos.ours(number, 12) for number in numbers], 12 / _STEPS)
    compare("Fewer steps", [videos.theirs(number, 12) for number in numbers], 12 / _STEPS)
    configs = [
        FirstBlockCacheConfig(threshold=0.2),
        MagCacheConfig(0.3, 5, 0.1, _STEPS, _magnitude_ratios(videos)),
        TaylorSeerCacheConfig(cache_interval=5, taylor_factors_dtype=torch.float32, use_lite_mode=True),
    ]
    for config in configs:
        block_calls.clear()
        transformer.enable_cache(config)
        drafts = list(map(videos.theirs, numbers))
        transformer.disable_cache()
        compare(f"diffusers' {type(config).__name__.removesuffix('Config')}", drafts, len(block_calls) / full_calls)


def _magnitude_ratios(videos: _Videos) -> list[float]:
    """Calibrate MagCache on the first video. diffusers only prints the result, once for each branch of guidance."""
    videos.pipeline.transformer.enable_cache(MagCacheConfig(num_inference_steps=_STEPS, calibrate=True))
    with redirect_stdout(io.StringIO()) as printed:
        videos.theirs(0)
    videos.pipeline.transformer.disable_cache()
    ratios: list[float] = json.loads(next(line for line in printed.getvalue().splitlines() if line.startswith("[1.0")))
    return ratios
