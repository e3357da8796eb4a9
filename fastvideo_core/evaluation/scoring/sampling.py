"""Plans the videos of the models under evaluation. All models get the same prompts and the same seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.evaluation.scoring.sources import Source
from fastvideo_core.evaluation.scoring.video_sets import VideoSet
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.inputs.prompts.prompt_file import ValidationRow
from fastvideo_core.inputs.samples.sample import Clip
from fastvideo_core.keys import seed_of
from fastvideo_core.models.conditions import FIRST_FRAME
from fastvideo_core.models.lora.adding import with_loras
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import at_sparsity
from fastvideo_core.sampling.case_planner import CasePlanner, planned_like
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.controls import recorded_control
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.row_checks import check_video_count, trigger_word_of
from fastvideo_core.sampling.video_store import VideoRequest, key_of_video

_MAX_DEFAULT_PROMPTS = 16
_MIN_DEFAULT_VIDEOS = 16
_VBENCH_VIDEOS = 5  # for each prompt
_SEED_RANGE = 2**31


def open_source(source: Source, settings: EvaluationSettings) -> Model:
    (location,) = source.locations
    cache = settings.cache
    if source.kind == "lora":
        assert settings.model_path
        model = with_loras(open_trained(settings.model_path, cache), open_loras([location], cache), cache)
    else:
        model = open_trained(location, cache)
    return at_sparsity(model, settings.VSA_sparsity).with_audio(settings.with_audio)


def plan_videos(
    settings: EvaluationSettings, models: dict[str, Model], inputs: Sequence[VideoSet], references: VideoSet | None
) -> dict[str, list[VideoRequest]]:
    """Request each model's videos. The first trained model gives the others of its family their default size."""
    if not models:
        return {}
    lead = next((model for model in models.values() if model.metadata or model.loras), next(iter(models.values())))
    rows = [] if settings.has_prompts else _default_rows(settings, lead, inputs, references)
    cases = {}
    for name, model in models.items():
        trigger_word = trigger_word_of(model) or trigger_word_of(lead)
        cases[name] = _cases(settings, planned_like(model, lead, trigger_word), rows)
    prompts = shared_prompts(settings, next(iter(cases.values())))
    return {name: _requests(name, settings, model, cases[name], prompts) for name, model in models.items()}


def shared_prompts(settings: EvaluationSettings, first_cases: Sequence[Case]) -> dict[int, str]:
    """Return the first model's text of each given prompt, by its number. [trigger] may give the others another."""
    return {case.number: case.caption for case in first_cases if settings.has_prompts}


def _cases(settings: EvaluationSettings, model: Model, rows: Sequence[ValidationRow]) -> list[Case]:
    """Build the cases. Unless the user gives prompts or a control, an in-context LoRA follows its dataset's."""
    is_given = settings.has_prompts or settings.control
    if is_given or not (recorded_control(model) and model.metadata.data_path):
        return prompt_cases(settings, model, rows)
    if settings.images:
        raise RequestError(
            "An in-context LoRA is evaluated on its dataset's clips, which bring their own frames. Give --control too, "
            "or leave out --image, --last-image and --keyframe."
        )
    cases = CasePlanner(settings, model).cases(None, _MAX_DEFAULT_PROMPTS, None)
    return [replace(case, reference=None) for case in cases]


def _requests(
    name: str, settings: EvaluationSettings, model: Model, cases: Sequence[Case], prompts: Mapping[int, str]
) -> list[VideoRequest]:
    default_count = _VBENCH_VIDEOS if settings.vbench else max(2, math.ceil(_MIN_DEFAULT_VIDEOS / len(cases)))
    count = settings.num_videos or default_count
    check_video_count(len(cases) * count)
    weights_hash = model.weights_key()
    by_key = dict[str, VideoRequest]()
    for case in cases:
        # Prompts that shared their noise would not be independent. A seed of the text also survives edits of the list.
        first_seed = seed_of(settings.seed, prompts.get(case.number, case.caption), "evaluation") % _SEED_RANGE
        if case.seed is not None:
            first_seed = case.seed
        for seed in range(first_seed, first_seed + count):
            seeded = replace(case, seed=seed)
            key = key_of_video(settings, model, weights_hash, seeded)
            label = f"{name}, prompt {case.number}, seed {seed}"
            by_key.setdefault(key, VideoRequest(key, label, settings, model, seeded))
    return list(by_key.values())


def _default_rows(
    settings: EvaluationSettings, lead: Model, inputs: Sequence[VideoSet], references: VideoSet | None
) -> list[ValidationRow]:
    """Take the prompts of the videos that the models are compared with, or of the dataset, or of the references."""
    clips: dict[str, Clip | None] = {
        video.caption: video.clip for each in inputs for video in each.videos if video.caption
    }
    if not clips and lead.metadata.data_path:
        cases = CasePlanner(settings, lead).cases(None, _MAX_DEFAULT_PROMPTS, None)
        clips = {case.caption: case.reference for case in cases}
    if not clips and references:
        captioned = {video.caption: video.clip for video in references.videos if video.caption}
        clips = dict(evenly_spaced(list(captioned.items()), _MAX_DEFAULT_PROMPTS))
    if not clips:
        raise RequestError(f"There are no prompts to sample {lead.name} on. Give --prompt or --prompt-file.")
    needs_first_frame = lead.geometry.conditions.requires(FIRST_FRAME) and not settings.image
    rows = []
    for caption, clip in clips.items():
        row = ValidationRow("A caption", caption)
        if needs_first_frame and clip and not clip.window.start_seconds:
            row = replace(row, video_path=Entry(clip.file.url, (), clip.file))
        rows.append(row)
    return rows
