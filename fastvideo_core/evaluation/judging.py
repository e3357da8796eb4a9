"""`fvflow judge`: tests whether a few-step student's videos are distributed like its teacher's.

The student must come closer to the full teacher than the teacher does when limited to the student's number of steps. It
must also keep enough of the teacher's detail, motion and diversity, and must not add grain.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean, median, stdev
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.evaluation.command_settings import JudgingSettings
from fastvideo_core.evaluation.output_folders import JUDGEMENT_FILE, JUDGEMENT_STORE, check_result_folder
from fastvideo_core.evaluation.row_cases import judged_cases
from fastvideo_core.evaluation.video_features import MEASURING_WORKER, add_features, model_locations, open_features
from fastvideo_core.executor import Executor
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.prompts.options import PromptOptions
from fastvideo_core.keys import key_of
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.measures.scores import diversity_within_prompts
from fastvideo_core.measures.settings import MeasureSettings
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import at_sparsity
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.metrics import DETAIL, MOTION
from fastvideo_core.sampling.origins import Origins, open_trained
from fastvideo_core.sampling.results import mean_metrics, video_metrics
from fastvideo_core.sampling.row_checks import whole_student_of
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_jobs import make_videos, video_workers
from fastvideo_core.sampling.video_store import VideoRequest, VideoStore, key_of_video
from fastvideo_core.summary import Block, Bullet, DataTable, ReportLink, Summary

log = logging.getLogger(__name__)

# The candidates: the models that are sampled and scored.
TEACHER = "teacher"  # at its full number of steps
GUIDED = "guided"  # the teacher at the student's number of steps
UNGUIDED = "unguided"  # the same without guidance
START = "start"  # the student that this student's training started from
STUDENT = "student"

_MEASURES = {"detail": DETAIL, "motion": MOTION}
_RELATIVE_SCORES = (*_MEASURES, "diversity", "content_diversity")

SeedLatents = NDArray[np.floating]  # [seeds, ...]


class Candidate(NamedTuple):
    label: str  # for people
    model: Model
    steps: int
    guidance_scale: float


@dataclass(frozen=True)
class JudgingPlan:
    """The candidates and their videos, in an order in which a worker seldom changes its model."""

    settings: JudgingSettings
    store: VideoStore
    candidates: dict[str, Candidate]
    requests: dict[str, list[list[VideoRequest]]]  # by candidate, prompt and seed
    features: FeatureStore

    @property
    def all_requests(self) -> list[VideoRequest]:
        return [request for prompts in self.requests.values() for seeds in prompts for request in seeds]


class CandidateScores(BaseModel, frozen=True):
    """One candidate, over all prompts. Detail, motion and both diversities are ratios to the teacher's."""

    label: str
    energy_distance: float  # to the teacher's latents
    standard_error: float | None  # of the energy distance, across prompts
    detail: float
    motion: float
    diversity: float  # the distance between the latents of two seeds
    content_diversity: float | None = None  # the same between what they show, if there is a picture model
    steps: int
    passes: float  # of the transformer, over all frames of one video
    seconds: float  # the median time to sample one video, without decoding
    device: str
    videos: list[list[str]]  # by prompt and seed
    metrics: dict[str, float] = {}  # the mean of each of --metrics


class Criterion(BaseModel, frozen=True):
    """One thing that the student must reach."""

    name: str
    passed: bool
    finding: str


class JudgingSummary(Summary):
    """Whether the student passed, and every candidate's scores. It is stored as judgement.json."""

    panel_name: ClassVar[str] = "judgement"

    passed: bool
    criteria: list[Criterion]
    scores: dict[str, CandidateScores]  # by candidate name, such as "teacher"
    prompts: list[str]
    generated: int
    reused: int
    output_dir: str
    report: str
    not_measured: dict[str, str] = {}  # by score, the reason

    def describe(self) -> Iterator[Block]:
        yield "The student passed." if self.passed else "The student did not pass."
        yield DataTable([_table_row(scores) for scores in self.scores.values()])
        for criterion in self.criteria:
            yield Bullet(f"{'ok' if criterion.passed else 'FAILED'}: {criterion.finding}")
        yield from (f"Not measured: {name}. {reason}" for name, reason in self.not_measured.items())
        yield ReportLink(self.report)

    def checked(self) -> Self:
        """Return the summary if the student passed, and otherwise raise a `WorkError` that carries it."""
        if failed := [criterion.finding for criterion in self.criteria if not criterion.passed]:
            raise WorkError(f"The student did not pass: {'; '.join(failed)}. See {self.report}.", self)
        return self


def _relative_scores(scores: CandidateScores) -> dict[str, float]:
    return scores.model_dump(include=set(_RELATIVE_SCORES), exclude_none=True)


def _table_row(scores: CandidateScores) -> dict[str, str]:
    row = {"model": scores.label, "distance": f"{scores.energy_distance:.3f}"}
    row |= {name: f"{share:.2f}" for name, share in _relative_scores(scores).items()}
    row |= {"passes": f"{scores.passes:.3g}", "seconds": f"{scores.seconds:.3g}"}
    return row | {f"mean {name}": f"{mean:.4g}" for name, mean in scores.metrics.items()}


def judge_model(settings: JudgingSettings, executor: Executor) -> JudgingSummary:
    """Score each candidate and write judgement.json, whether or not the student passes."""
    plan = executor.step("plan judgement", lambda: plan_judging(JudgingSettings.extract_from(settings)))
    pending = plan.store.incomplete(plan.all_requests)
    teacher = plan.candidates[TEACHER].model
    paths = [plan.store.root, *model_locations(plan.features)]
    workers = video_workers(plan.store, pending, teacher, class_name=MEASURING_WORKER, other_paths=paths)
    with executor.pool(workers) as pool:
        generated = make_videos(pool, pending, "judge")
        if plan.features.models:
            add_features(pool, plan.features, plan.all_requests, "judge")
    return executor.step("gate", lambda: _finish_judging(plan, generated))


def plan_judging(settings: JudgingSettings) -> JudgingPlan:
    model = at_sparsity(open_trained(settings.model_path, settings.cache), settings.VSA_sparsity)
    model = model.with_audio(settings.with_audio)
    student = whole_student_of(model)
    if not student:
        raise RequestError(f"{model.name} is no few-step student. For a fine-tune, use `fvflow compare` or validate.")
    check_result_folder(settings.output_dir, "`fvflow judge`", JUDGEMENT_STORE, JUDGEMENT_FILE)
    store = replace(VideoStore.of(settings, join(settings.output_dir, JUDGEMENT_STORE), _MEASURES), needs_latents=True)
    if model.metadata.teacher:  # unless the flags say otherwise, the teacher is guided as it was in training
        unset = {name for name in ("guidance_scale", "negative_prompt") if getattr(settings, name) is None}
        if "guidance_scale" in unset and settings.guidance_scale_2 is None:
            unset.add("guidance_scale_2")
        settings = settings.model_copy(update=model.metadata.teacher.model_dump(include=unset, exclude_none=True))
    teacher = _open_teacher(model, settings)
    few_steps = len(student.timesteps)
    scale = settings.guidance_for(teacher).scale
    candidates = {
        TEACHER: Candidate("teacher", teacher, settings.steps_for(teacher), scale),
        GUIDED: Candidate(f"teacher at {few_steps} steps", teacher, few_steps, scale),
        UNGUIDED: Candidate(f"teacher at {few_steps} steps, unguided", teacher, few_steps, 1),
        **_start_candidate(model, settings),
        STUDENT: Candidate("student", model, few_steps, 1),
    }
    cases = judged_cases(settings, model)
    requests = {name: _requests(name, candidate, teacher, cases, settings) for name, candidate in candidates.items()}
    picture_model = settings.model_dump(include={"picture_model"}, exclude_unset=True)
    features = open_features(store.root, MeasureSettings(**picture_model, text_model=None), teacher, settings.cache)
    return JudgingPlan(settings, store, candidates, requests, features)


def _requests(
    name: str, candidate: Candidate, teacher: Model, cases: list[Case], settings: JudgingSettings
) -> list[list[VideoRequest]]:
    """Request one candidate's videos, by prompt and seed."""
    weights_hash = candidate.model.weights_key()
    # Every candidate is sampled with the teacher's encoders and VAE. If its own differ, add the teacher's to the key,
    # or a shared store could return a video that another command made with the candidate's own.
    is_shared = settings.video_store and candidate.model.name != teacher.name
    if is_shared and _encoders_key(candidate.model) != _encoders_key(teacher):
        weights_hash = key_of(weights_hash, _encoders_key(teacher))
    settings = settings.model_copy(update={"guidance_scale": candidate.guidance_scale})
    if candidate.guidance_scale <= 1:
        settings = settings.model_copy(update={"guidance_scale_2": None})
    requests: list[list[VideoRequest]] = [[] for _ in cases]
    for prompt, case in enumerate(cases):
        first_seed = settings.seed + prompt * settings.num_videos if case.seed is None else case.seed
        for seed in range(first_seed, first_seed + settings.num_videos):
            seeded = replace(_case_for(name, candidate, case), seed=seed)
            key = key_of_video(settings, candidate.model, weights_hash, seeded)
            label = f"{name}, prompt {prompt}, seed {seed}"
            requests[prompt].append(VideoRequest(key, label, settings, candidate.model, seeded))
    return requests


def _encoders_key(model: Model) -> str:
    components = chain.from_iterable(model.family.encoder_components.values())
    return model.identity(*(component for component in components if component in model.files))


def _case_for(name: str, candidate: Candidate, case: Case) -> Case:
    """Adapt a case to a candidate. The user's steps and noise levels apply to the full teacher alone."""
    if name == TEACHER:
        return replace(case, steps=case.options.num_inference_steps or candidate.steps)
    options = replace(case.options, sigmas=())
    if name == UNGUIDED:
        options = replace(options, guidance_scale=None, guidance_scale_2=None)
    elif student := Student.of(candidate.model):
        options = PromptOptions(flow_shift=None if options.flow_shift is None else student.flow_shift, sigmas=())
    return replace(case, steps=candidate.steps, options=options)


def _open_teacher(model: Model, settings: JudgingSettings) -> Model:
    if model.metadata.base_model:
        return Origins.of(model, settings.cache).teacher("give --teacher-path", settings.teacher_path)
    if not settings.teacher_path:
        raise RequestError(f"{model.name} does not say which model it was distilled from. Give --teacher-path.")
    return open_model(settings.teacher_path, settings.cache)


def _start_candidate(model: Model, settings: JudgingSettings) -> dict[str, Candidate]:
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


def _finish_judging(plan: JudgingPlan, generated: int) -> JudgingSummary:
    folder = plan.settings.output_dir
    scores = _scores(plan)
    criteria = list(_criteria(scores, plan.settings))
    no_picture_model = plan.features.unavailable.get("picture_model")
    summary = JudgingSummary(
        passed=all(criterion.passed for criterion in criteria),
        criteria=criteria,
        scores=scores,
        prompts=[seeds[0].case.caption for seeds in plan.requests[STUDENT]],
        generated=generated,
        reused=len({request.key for request in plan.all_requests}) - generated,
        output_dir=folder,
        report=join(folder, "report.html"),
        not_measured={"content_diversity": no_picture_model} if no_picture_model else {},
    )
    Storage(folder).write(JUDGEMENT_FILE, summary.model_dump_json(indent=2).encode())
    return summary


def _criteria(scores: Mapping[str, CandidateScores], settings: JudgingSettings) -> Iterator[Criterion]:
    student = scores[STUDENT]
    for name, share in ((UNGUIDED, settings.max_distance), (GUIDED, 1), (START, 1)):
        if rival := scores.get(name):
            factor = "" if share == 1 else f"{share:g} times "
            limit = f"{factor}{rival.energy_distance:.3f} ({rival.label})"
            finding = f"energy distance {student.energy_distance:.3f}, which must be under {limit}"
            yield Criterion(name=name, passed=student.energy_distance < share * rival.energy_distance, finding=finding)
    limits = {
        "detail": (settings.min_detail, settings.max_detail),
        "motion": (settings.min_motion, math.inf),
        "diversity": (settings.min_diversity, math.inf),
        "content_diversity": (settings.min_diversity, math.inf),
    }
    for name, score in _relative_scores(student).items():
        minimum, maximum = limits[name]
        finding = f"{name.replace('_', ' ')} {score:.2f} of the teacher's, at least {minimum:g}"
        if maximum < math.inf:
            finding += f" and at most {maximum:g}"
        yield Criterion(name=name, passed=minimum <= score <= maximum, finding=finding)


def _scores(plan: JudgingPlan) -> dict[str, CandidateScores]:
    """Score every candidate, with its detail, motion and diversity as ratios to the teacher's."""
    distances = defaultdict[str, list[float]](list)
    diversities = defaultdict[str, list[float]](list)
    for prompt in range(len(plan.requests[TEACHER])):
        by_candidate = {  # in float16, as release 0.2.0 stored them, so that old and new videos score alike
            name: np.stack(concurrently(plan.store.latents, prompts[prompt])).astype(np.float16)
            for name, prompts in plan.requests.items()
        }
        for name, latents in by_candidate.items():
            distances[name].append(energy_distance(latents, by_candidate[TEACHER]))
            diversities[name].append(mean_distance(latents, latents))
    scores = {name: _absolute_scores(plan, name, distances[name], diversities[name]) for name in plan.candidates}
    teacher = _relative_scores(scores[TEACHER])
    for name, absolute in scores.items():
        shares = {score: getattr(absolute, score) / whole if whole else 1.0 for score, whole in teacher.items()}
        scores[name] = absolute.model_copy(update=shares)
    return scores


def _absolute_scores(plan: JudgingPlan, name: str, distances: list[float], diversities: list[float]) -> CandidateScores:
    store = plan.store
    requests = [request for seeds in plan.requests[name] for request in seeds]
    records = [record for record in concurrently(store.record, requests) if record]
    values = [store.values(request, record) for request, record in zip(requests, records, strict=True)]
    measures = mean_metrics(video_metrics(video_values, _MEASURES) for video_values in values)
    return CandidateScores(
        label=plan.candidates[name].label,
        energy_distance=fmean(distances),
        standard_error=stdev(distances) / len(distances) ** 0.5 if len(distances) > 1 else None,
        detail=measures["detail"],
        motion=measures["motion"],
        diversity=fmean(diversities),
        content_diversity=_content_diversity(plan.features, plan.requests[name]),
        steps=round(fmean(request.case.steps for request in requests)),  # a prompt may have its own
        passes=fmean(_passes(plan.candidates[name], request.case) for request in requests),
        seconds=median(record.seconds for record in records),  # not the mean: the first video includes loading
        device=records[-1].device,
        videos=[[store.mp4(request) for request in seeds] for seeds in plan.requests[name]],
        metrics=mean_metrics(video_metrics(video_values, store.user_metrics) for video_values in values),
    )


def _content_diversity(features: FeatureStore, requests: list[list[VideoRequest]]) -> float | None:
    """Measure how far apart the picture model puts two seeds. A change of colour or grain moves only their latents."""
    if not features.models:
        return None
    videos = [concurrently(features.read, [request.key for request in seeds]) for seeds in requests]
    diversity = diversity_within_prompts(videos, range(len(videos)))
    assert diversity  # each prompt has at least two seeds
    return math.sqrt(max(diversity.value, 0))  # a cosine distance is a squared length, and the latents' is a length


def _passes(candidate: Candidate, case: Case) -> float:
    if student := Student.of(candidate.model):
        return student.passes(case.latent_shape(candidate.model.geometry)[1])
    scale = candidate.guidance_scale if case.options.guidance_scale is None else case.options.guidance_scale
    return case.steps * (2 if scale > 1 else 1)


def mean_distance(first: SeedLatents, second: SeedLatents) -> float:
    """Return the mean RMS difference over all pairs of different seeds. Samples of one seed are not independent."""
    one, other = (latents.reshape(len(latents), -1).astype(np.float64) for latents in (first, second))
    # The squared distance of every pair, as |a|^2 + |b|^2 - 2ab. The diagonal holds the pairs of equal seeds.
    squares = np.square(one).sum(1)[:, None] + np.square(other).sum(1) - 2 * one @ other.T
    return float(np.sqrt(squares.clip(min=0) / one.shape[1])[~np.eye(len(one), dtype=bool)].mean())


def energy_distance(first: SeedLatents, second: SeedLatents) -> float:
    """Estimate the energy distance without bias: near 0 (either sign) for one distribution, and positive otherwise."""
    return 2 * mean_distance(first, second) - mean_distance(first, first) - mean_distance(second, second)
