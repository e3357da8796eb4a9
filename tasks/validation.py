"""The validate tasks."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from prefect.utilities.annotations import quote

from fastvideo_core.evaluation.validation import Generation, begin_validation, finish_validation
from fastvideo_core.files.locations import is_local
from fastvideo_core.models.model import Model, host_bytes
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.results import ValidationSummary, VideoResult
from fastvideo_core.sampling.video_settings import SamplingSettings, ValidationSettings
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import GENERATOR
from tasks.settings import ClusterSettings
from tasks.submission import run_all
from tasks.task import task
from tasks.ui.run_page import show_validation

if TYPE_CHECKING:
    from fastvideo_core.evaluation.generator import VideoGenerator


@task(name="plan validation")
def plan_validation(settings: ValidationSettings, model: Model) -> list[Generation]:
    return begin_validation(settings, model)


def sampling_needs(settings: SamplingSettings, output: str, model: Model, cases: list[Case]) -> tuple[list[str], int]:
    """Return the paths that an actor must see to sample, and the bytes of host memory that it needs."""
    if is_local(output):
        os.makedirs(output, exist_ok=True)
    files = (clip.file for case in cases for clip in (case.reference, case.first_frame, case.last_frame) if clip)
    clips = [file.url for file in files if not file.archive]
    paths = [output, model.name, *(each.name for each in model.loras), *clips]
    return paths, host_bytes(model, settings.transformer_precision)


def generators(
    cluster: Cluster, resources: ClusterSettings, settings: ValidationSettings, model: Model, cases: list[Case]
) -> ActorPool[VideoGenerator]:
    paths, memory = sampling_needs(settings, settings.output_dir, model, cases)
    given = ValidationSettings.part_of(settings), model, cases
    return ActorPool(cluster, resources, GENERATOR, len(cases), paths, memory, lambda size: (*given, size))


@task(name="validate", task_run_name="validate video {number}", retries=1)
def validate_case(number: int, pool: ActorPool[VideoGenerator], case: Case) -> VideoResult:
    return pool.worker.run(case)


def run_cases(pool: ActorPool[VideoGenerator], cases: list[Case], label: str = "validate") -> list[VideoResult]:
    named = validate_case.with_options(task_run_name=f"{label} video {{number}}")
    return run_all(label, lambda case: named.submit(case.number, pool, quote(case)), cases, pool.size)


@task(name="score controls")
def score_controls(pool: ActorPool[VideoGenerator], videos: list[str]) -> dict[str, float]:
    return pool.worker.controls(videos)


@task(name="gate")
def gate(settings: ValidationSettings, scored: list[list[VideoResult]]) -> ValidationSummary:
    summary = finish_validation(settings, *scored)
    show_validation(summary.model_dump())
    return summary
