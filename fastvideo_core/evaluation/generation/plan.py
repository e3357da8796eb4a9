"""The videos that a request stands for. Each is named by all that decides it, so none is replaced or made twice."""

import json
import logging
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.generation.settings import GenerationSettings
from fastvideo_core.evaluation.validation_folder import refusing_unwritable
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.lora.adding import with_loras
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.row_checks import check_video_count
from fastvideo_core.sampling.trained import open_trained
from fastvideo_core.sampling.video_keys import described, key_of_video

log = logging.getLogger(__name__)

_NAME_LETTERS = 40


class GeneratedVideo(BaseModel, frozen=True):
    """One mp4, and the file with its settings."""

    video: str
    settings: str
    prompt: str
    seed: int
    reused: bool  # whether it was there already


class GenerationSummary(BaseModel, frozen=True):
    """The videos of a request, prompt by prompt and then seed by seed."""

    videos: list[GeneratedVideo]
    output_dir: str


class VideoRequest(NamedTuple):
    name: str  # of its files, without a suffix
    case: Case
    settings: dict[str, Any]
    is_there: bool


@dataclass(frozen=True)
class GenerationPlan:
    """A request's model with its LoRAs, and its videos."""

    settings: GenerationSettings
    model: Model
    videos: list[VideoRequest]

    @property
    def pending(self) -> list[VideoRequest]:
        return [each for each in self.videos if not each.is_there]

    @property
    def prompts(self) -> int:
        """How many of them have videos left to make."""
        return len({each.case.number for each in self.pending})

    def summary(self) -> GenerationSummary:
        folder = self.settings.output_dir
        videos = [
            GeneratedVideo(
                video=join(folder, f"{name}.mp4"),
                settings=join(folder, f"{name}.json"),
                prompt=case.caption,
                seed=settings["seed"],
                reused=is_there,
            )
            for name, case, settings, is_there in self.videos
        ]
        return GenerationSummary(videos=videos, output_dir=folder)


def plan_generation(settings: GenerationSettings) -> GenerationPlan:
    model = open_trained(settings.model_path, settings.cache)
    model = with_loras(model, open_loras(settings.lora, settings.cache), settings.cache)
    for each in model.loras:
        log.info("%s changes %s.", each.name, " and ".join(each.components(model.transformers)))
    prompts = prompt_cases(settings, model)
    check_video_count(len(prompts) * settings.num_videos)
    storage = Storage(settings.output_dir)
    with refusing_unwritable(settings.output_dir):
        present = set(storage.children())
    weights = model.weights_key()
    videos = dict[str, VideoRequest]()
    for prompt in prompts:
        first_seed = settings.seed if prompt.seed is None else prompt.seed
        words = "-".join(re.findall(r"[^\W_]+", prompt.caption.lower()))[:_NAME_LETTERS].strip("-") or "video"
        for seed in range(first_seed, first_seed + settings.num_videos):
            case = replace(prompt, seed=seed)
            name = f"{words}-{seed}-{key_of_video(settings, model, weights, case)[:8]}"
            is_there = f"{name}.mp4" in present
            videos.setdefault(name, VideoRequest(name, case, described(settings, model, case), is_there))
    plan = GenerationPlan(settings, model, list(videos.values()))
    with refusing_unwritable(settings.output_dir):
        _prepare_folder(plan, storage, present)
    return plan


def write_settings(folder: str, request: VideoRequest, *, tiled: bool) -> None:
    text = json.dumps(request.settings | {"vae_tiling": tiled}, indent=2, ensure_ascii=False)
    Storage(folder).write(f"{request.name}.json", text.encode(errors="backslashreplace"))


def _prepare_folder(plan: GenerationPlan, storage: Storage, present: set[str]) -> None:
    """Check that the videos can be written, before any weights load. A video that has lost its .json gets it back."""
    for request in plan.videos:
        has_settings = f"{request.name}.json" in present
        if request.is_there and not has_settings:
            write_settings(storage.root, request, tiled=plan.settings.vae_tiling)
        elif has_settings and not request.is_there:
            _check_settings_are_ours(storage, request)
    if plan.pending:
        probe = f".fvflow-{secrets.token_hex(8)}"
        storage.write(probe, b"?")
        storage.delete(probe)


def _check_settings_are_ours(storage: Storage, request: VideoRequest) -> None:
    """Refuse to replace a .json that is not the one of a video which has been deleted."""
    name = f"{request.name}.json"
    with suppress(ValueError):
        stored = json.loads(storage.read(name))
        if isinstance(stored, dict) and stored.keys() | {"solver"} == {*request.settings, "solver", "vae_tiling"}:
            return
    raise RequestError(
        f"{join(storage.root, name)} was not written by fvflow, and is never overwritten. Move it, or choose another "
        "--output-dir."
    )
