"""The videos that a request stands for. Each is named by all that decides it, so none is replaced or made twice."""

import json
import logging
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from fastvideo_core.evaluation.cases import Case
from fastvideo_core.evaluation.prompts import prompt_cases
from fastvideo_core.evaluation.sampled import described, key_of_video
from fastvideo_core.evaluation.trained import open_trained
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.generation.settings import GenerationSettings
from fastvideo_core.models.lora_choice import open_loras
from fastvideo_core.models.model import Model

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


class Wanted(NamedTuple):
    name: str  # of its files, without a suffix
    case: Case
    settings: dict[str, Any]
    is_there: bool


@dataclass(frozen=True)
class GenerationPlan:
    """A request's model with its LoRAs, and its videos."""

    settings: GenerationSettings
    model: Model
    videos: list[Wanted]

    @property
    def pending(self) -> list[Wanted]:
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
    model = replace(model, loras=(*model.loras, *open_loras(settings.lora, settings.cache)))
    for each in model.loras:
        if len(each.components(model.transformers)) > 1:
            log.warning("%s changes both experts. For only one, add :high or :low to it.", each.name)
    there, videos = set(Storage(settings.output_dir).children()), dict[str, Wanted]()
    weights = model.weights_key()
    for prompt in prompt_cases(settings, model):
        for seed in range(settings.seed, settings.seed + settings.num_videos):
            case = replace(prompt, seed=seed)
            words = "-".join(re.findall(r"[^\W_]+", case.caption.lower()))[:_NAME_LETTERS].strip("-") or "video"
            name = f"{words}-{seed}-{key_of_video(settings, model, weights, case)[:8]}"
            is_there = {f"{name}.mp4", f"{name}.json"} <= there
            videos.setdefault(name, Wanted(name, case, described(settings, model, case), is_there))
    return GenerationPlan(settings, model, list(videos.values()))


def write_settings(folder: str, wanted: Wanted, *, tiled: bool) -> None:
    text = json.dumps(wanted.settings | {"vae_tiling": tiled}, indent=2, ensure_ascii=False)
    Storage(folder).write(f"{wanted.name}.json", text.encode(errors="backslashreplace"))
