"""The models that a judgement sets side by side, and their videos. Each is stored by all that decides it."""

import logging
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastvideo_core.downsample import spaced
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.judging.settings import JudgingSettings
from fastvideo_core.evaluation.validation_folder import JUDGEMENT
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.prompts.options import PromptOptions
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from fastvideo_core.report.judgement import VIDEOS
from fastvideo_core.report.result_folder import check_result_folder
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.origins import Origins
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.trained import open_trained
from fastvideo_core.sampling.video_keys import key_of_video

log = logging.getLogger(__name__)

TEACHER, GUIDED, UNGUIDED, START, STUDENT = "teacher", "guided", "unguided", "start", "student"
SUFFIXES = (".mp4", ".safetensors", ".json")  # of a video's files, in the order in which they are written


class Candidate(NamedTuple):
    """A model, and how it is sampled."""

    label: str  # for people
    model: Model
    steps: int
    guidance_scale: float


class Job(NamedTuple):
    """One candidate's videos of one prompt, by their keys."""

    candidate: str
    prompt: int
    videos: dict[str, Case]


@dataclass(frozen=True)
class JudgingPlan:
    """The candidates, and their jobs in an order in which a worker seldom changes its model."""

    settings: JudgingSettings
    candidates: dict[str, Candidate]
    cases: list[Case]  # one for each prompt
    jobs: list[Job]
    stored: frozenset[str]  # the keys that were there at the start

    @property
    def results(self) -> Storage:
        return Storage(join(self.settings.output_dir, VIDEOS))

    @property
    def pending(self) -> list[Job]:
        known, jobs = set(self.stored), []
        for job in self.jobs:
            if videos := {key: case for key, case in job.videos.items() if key not in known}:
                jobs.append(job._replace(videos=videos))
            known |= videos.keys()
        return jobs


def plan_judging(settings: JudgingSettings) -> JudgingPlan:
    model, folder = open_trained(settings.model_path, settings.cache), settings.output_dir
    if not (student := Student.of(model)):
        raise RequestError(f"{model.name} is no few-step student. For a fine-tune, use `fvflow compare` or `validate`.")
    check_result_folder(folder, VIDEOS, JUDGEMENT)
    taught_by = model.metadata.teacher
    taught = taught_by.model_dump(include={"guidance_scale", "negative_prompt"}, exclude_none=True) if taught_by else {}
    is_open = {name for name, field in JudgingSettings.model_fields.items() if getattr(settings, name) == field.default}
    settings = settings.model_copy(update={name: taught[name] for name in is_open & taught.keys()})
    teacher = _teacher(model, settings)
    few, scale = len(student.timesteps), settings.guidance_for(teacher).scale
    candidates = {
        TEACHER: Candidate("teacher", teacher, settings.steps_for(teacher), scale),
        GUIDED: Candidate(f"teacher at {few} steps", teacher, few, scale),
        UNGUIDED: Candidate(f"teacher at {few} steps, unguided", teacher, few, 1),
        **_start(model, settings),
        STUDENT: Candidate("student", model, few, 1),
    }
    has_prompts = settings.prompt or settings.prompt_file
    with_prompts = settings if has_prompts else settings.model_copy(update=_captions(model, settings))
    cases = prompt_cases(with_prompts, model, with_teacher=True)
    jobs = []
    for name, each in candidates.items():
        weights, own = each.model.weights_key(), settings.model_copy(update={"guidance_scale": each.guidance_scale})
        for at, case in enumerate(cases):
            first = settings.seed + at * settings.num_videos if case.seed is None else case.seed
            seeds = range(first, first + settings.num_videos)
            seeded = [replace(_case_for(name, each, case), seed=seed) for seed in seeds]
            jobs.append(Job(name, at, {key_of_video(own, each.model, weights, one): one for one in seeded}))
    files = set(Storage(join(folder, VIDEOS)).children())
    stored = (key for job in jobs for key in job.videos if all(key + suffix in files for suffix in SUFFIXES))
    return JudgingPlan(settings, candidates, cases, jobs, frozenset(stored))


def _case_for(name: str, candidate: Candidate, case: Case) -> Case:
    """Steps, guidance and noise levels that were given are the teacher's. The others keep what defines them."""
    options = case.options
    steps = candidate.steps
    if name == TEACHER:
        steps = options.num_inference_steps or steps
    elif name == UNGUIDED:
        options = replace(options, guidance_scale=None, guidance_scale_2=None)
    elif student := Student.of(candidate.model):
        options = PromptOptions(flow_shift=None if options.flow_shift is None else student.flow_shift)
    if name != TEACHER:
        options = replace(options, sigmas=())
    return replace(case, steps=steps, options=options)


def _teacher(model: Model, settings: JudgingSettings) -> Model:
    if model.metadata.base_model:
        return Origins.of(model, settings.cache).teacher("give --teacher-path", settings.teacher_path)
    if not settings.teacher_path:
        raise RequestError(f"{model.name} does not say which model it was distilled from. Give --teacher-path.")
    return open_model(settings.teacher_path, settings.cache)


def _start(model: Model, settings: JudgingSettings) -> dict[str, Candidate]:
    """Return the student that this one was distilled from, if any: for Self-Forcing, its ODE initialisation."""
    if not model.metadata.base_model:
        return {}
    origins = Origins.of(model, settings.cache)
    try:
        base = origins.base("repeat its `fvflow train` command with that --model-path")
        start = replace(base, loras=tuple(origins.init_loras()))
    except RequestError as error:
        log.warning("The student is not compared with its start. %s", error)
        return {}
    student = Student.of(start)
    return {START: Candidate("its start", start, len(student.timesteps), 1)} if student else {}


def _captions(model: Model, settings: JudgingSettings) -> dict[str, tuple[str, ...]]:
    from fastvideo_core.dataset.reader import open_dataset  # which imports torch

    if not model.metadata.data_path:
        raise RequestError("The dataset that the student was trained on is not known. Give --prompt or --prompt-file.")
    try:
        with closing(open_dataset(model.metadata.data_path)) as dataset:
            captions = {id: text for id, text in zip(dataset.ids(), dataset.column("caption"), strict=True) if text}
    except RequestError as error:
        raise RequestError(f"The student's prompts cannot be read. Give --prompt or --prompt-file. {error}") from None
    chosen = [captions[id] for id in model.metadata.held_out if id in captions] or captions.values()
    if not chosen:
        raise RequestError("The student's dataset has no captions. Give --prompt or --prompt-file.")
    return {"prompt": tuple(spaced(sorted(set(chosen)), settings.max_prompts))}
