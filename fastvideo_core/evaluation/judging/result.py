"""From the stored videos to each candidate's scores, and from those to a pass or a fail."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median, stdev
from typing import Any, Self

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load

from fastvideo_core.errors import WorkError
from fastvideo_core.evaluation.judging.measures import Samples, energy_distance, mean_distance
from fastvideo_core.evaluation.judging.plan import (
    GUIDED,
    START,
    STUDENT,
    TEACHER,
    UNGUIDED,
    Candidate,
    Job,
    JudgingPlan,
)
from fastvideo_core.evaluation.judging.settings import JudgingSettings
from fastvideo_core.evaluation.validation_folder import JUDGEMENT
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import WithoutModel
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.schedule import Student

_SHARES = ("detail", "motion", "diversity")


class CandidateScores(BaseModel, frozen=True):
    """One candidate, over all prompts. Detail, motion and diversity are shares of the teacher's."""

    label: str
    energy_distance: float  # to the teacher's latents
    standard_error: float | None  # of that, across prompts
    detail: float
    motion: float
    diversity: float
    steps: int
    passes: float  # of the transformer, over all frames of one video
    seconds: float  # of sampling one, without decoding it
    device: str
    videos: list[list[str]]  # by prompt and seed


class Criterion(BaseModel, frozen=True):
    """One thing that the student must reach."""

    name: str
    passed: bool
    finding: str


class JudgingSummary(BaseModel, frozen=True):
    """What a judgement found, as its judgement.json has it."""

    passed: bool
    criteria: list[Criterion]
    scores: dict[str, CandidateScores]  # of teacher, guided, unguided, any start, and student
    prompts: list[str]
    generated: int
    reused: int
    output_dir: str
    report: str

    def checked(self) -> Self:
        """Return the summary if the student passed, and otherwise raise a `WorkError` that carries it."""
        if failed := [each.finding for each in self.criteria if not each.passed]:
            raise WorkError(f"The student did not pass: {'; '.join(failed)}. See {self.report}.", self.model_dump())
        return self


def finish_judging(plan: JudgingPlan) -> JudgingSummary:
    """Judge the stored videos, and write judgement.json and the report, whether or not the student passes."""
    scores, folder = _scores(plan), plan.settings.output_dir
    criteria = list(_criteria(scores, plan.settings))
    generated = sum(len(job.videos) for job in plan.pending)
    summary = JudgingSummary(
        passed=all(each.passed for each in criteria),
        criteria=criteria,
        scores=scores,
        prompts=[case.caption for case in plan.cases],
        generated=generated,
        reused=len(plan.stored),
        output_dir=folder,
        report=join(folder, "report.html"),
    )
    Storage(folder).write(JUDGEMENT, summary.model_dump_json(indent=2).encode())
    write_report(folder, WithoutModel())
    return summary


def _criteria(scores: Mapping[str, CandidateScores], settings: JudgingSettings) -> Iterator[Criterion]:
    student = scores[STUDENT]
    for name, share in ((UNGUIDED, settings.max_distance), (GUIDED, 1), (START, 1)):
        if rival := scores.get(name):
            limit = f"{share:g} times " * (share != 1) + f"{rival.energy_distance:.3f} ({rival.label})"
            finding = f"energy distance {student.energy_distance:.3f}, which must be under {limit}"
            yield Criterion(name=name, passed=student.energy_distance < share * rival.energy_distance, finding=finding)
    for name in _SHARES:
        found, least = getattr(student, name), getattr(settings, f"min_{name}")
        yield Criterion(
            name=name, passed=found >= least, finding=f"{name} {found:.2f} of the teacher's, at least {least:g}"
        )


def _scores(plan: JudgingPlan) -> dict[str, CandidateScores]:
    results, jobs = plan.results, {(job.candidate, job.prompt): job for job in plan.jobs}

    def latents(job: Job) -> Samples:
        return np.stack(concurrently(lambda key: load(results.read(f"{key}.safetensors"))["latents"], [*job.videos]))

    found: dict[str, dict[str, list[Any]]] = {name: defaultdict(list) for name in plan.candidates}
    for prompt in range(len(plan.cases)):
        teachers = latents(jobs[TEACHER, prompt])
        for name, values in found.items():
            own, keys = latents(jobs[name, prompt]), [*jobs[name, prompt].videos]
            values["distance"].append(energy_distance(own, teachers))
            values["diversity"].append(mean_distance(own, own))
            values["videos"].append([join(results.root, f"{key}.mp4") for key in keys])
            for video in concurrently(lambda key: json.loads(results.read(f"{key}.json")), keys):
                for measure, value in video.items():
                    values[measure].append(value)

    def share(name: str, measure: str) -> float:
        return fmean(found[name][measure]) / whole if (whole := fmean(found[TEACHER][measure])) else 1.0

    cases = defaultdict[str, list[Case]](list)  # a prompt may have its own steps and guidance
    for job in plan.jobs:
        cases[job.candidate] += job.videos.values()
    frames = plan.candidates[STUDENT].model.geometry.latent_shape(plan.cases[0].window.frames, 0, 0)[1]
    return {
        name: CandidateScores(
            label=candidate.label,
            energy_distance=fmean(distances := found[name]["distance"]),
            standard_error=stdev(distances) / len(distances) ** 0.5 if len(distances) > 1 else None,
            **{measure: share(name, measure) for measure in _SHARES},
            steps=round(fmean(case.steps for case in cases[name])),
            passes=fmean(_passes(candidate, case, frames) for case in cases[name]),
            seconds=median(found[name]["seconds"]),  # the first includes loading
            device=found[name]["device"][-1],
            videos=found[name]["videos"],
        )
        for name, candidate in plan.candidates.items()
    }


def _passes(candidate: Candidate, case: Case, latent_frames: int) -> float:
    if student := Student.of(candidate.model):
        return student.passes(latent_frames)
    scale = candidate.guidance_scale if case.options.guidance_scale is None else case.options.guidance_scale
    return case.steps * (2 if scale > 1 else 1)
