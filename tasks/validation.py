"""The validate tasks."""

from typing import Any

from prefect.utilities.annotations import quote

from fastvideo_core.evaluation.cases import Case, plan_cases
from fastvideo_core.evaluation.folder import claim, write_scores
from fastvideo_core.evaluation.gate import judge
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.models.model import Model
from fastvideo_core.models.sizes import host_bytes
from fastvideo_core.sources.validation_file import read_validation_file
from tasks.runtime.cluster import Cluster
from tasks.runtime.pool import ActorPool
from tasks.runtime.workers import GENERATOR
from tasks.settings import ClusterSettings
from tasks.submission import run_all
from tasks.task import task
from tasks.ui.run_page import show_validation


@task(name="check validation file")
def check_validation_file(settings: ValidationSettings) -> None:
    if settings.validation_dataset_file:
        read_validation_file(settings.validation_dataset_file, settings.cache)


@task(name="plan validation")
def plan_validation(settings: ValidationSettings, model: Model) -> list[Case]:
    cases = plan_cases(settings, model)
    claim(settings.output_dir)
    return cases


def generators(
    cluster: Cluster, resources: ClusterSettings, settings: ValidationSettings, model: Model, cases: list[Case]
) -> ActorPool:
    clips = [clip.file.url for case in cases if (clip := case.reference or case.first_frame) and not clip.file.archive]
    paths, memory = [settings.output_dir, model.name, *clips], host_bytes(model, settings.transformer_precision)
    pool = ActorPool(cluster, resources, GENERATOR, len(cases), paths, host_bytes=memory)
    pool.arguments = (ValidationSettings.part_of(settings), model, cases, pool.size)
    return pool


@task(name="validate", task_run_name="validate video {number}", retries=1)
def validate_case(number: int, pool: ActorPool, case: Case) -> dict[str, Any]:
    result: dict[str, Any] = pool.call("run", case)
    return result


def run_cases(pool: ActorPool, cases: list[Case]) -> list[dict[str, Any]]:
    return run_all("validate", lambda case: validate_case.submit(case.number, pool, quote(case)), cases, pool.size)


@task(name="score controls")
def score_controls(pool: ActorPool, videos: list[str]) -> dict[str, float]:
    scores: dict[str, float] = pool.call("controls", videos)
    return scores


@task(name="gate")
def gate(settings: ValidationSettings, videos: list[dict[str, Any]]) -> dict[str, Any]:
    summary = judge(videos, settings.min_ssim) | {"output_dir": settings.output_dir}
    write_scores(settings.output_dir, summary)
    show_validation(summary)
    return summary
