"""The validate nodes."""

from typing import Any

from prefect.utilities.annotations import quote

from fastvideo_core.evaluation.cases import Case, plan_cases
from fastvideo_core.evaluation.folder import claim, write_scores
from fastvideo_core.evaluation.gate import judge
from fastvideo_core.evaluation.settings import ValidationSettings
from fastvideo_core.models.model import Model
from tasks.cluster import Cluster
from tasks.node import node, run_all
from tasks.pool import ActorPool
from tasks.run_page import show_validation
from tasks.settings import ClusterSettings
from tasks.workers import GENERATOR


@node(name="plan validation")
def plan_validation(settings: ValidationSettings, model: Model) -> list[Case]:
    cases = plan_cases(settings, model)
    claim(settings.output_dir)
    return cases


def generators(
    cluster: Cluster, resources: ClusterSettings, settings: ValidationSettings, model: Model, cases: list[Case]
) -> ActorPool:
    clips = [clip.file.url for case in cases if (clip := case.reference or case.first_frame) and not clip.file.archive]
    pool = ActorPool(cluster, resources, GENERATOR, len(cases), [settings.output_dir, model.name, *clips])
    pool.arguments = (ValidationSettings.part_of(settings), model, cases)
    return pool


@node(name="validate", task_run_name="validate video {number}", retries=1)
def validate_case(number: int, pool: ActorPool, case: Case) -> dict[str, Any]:
    result: dict[str, Any] = pool.call("run", case)
    return result


def run_cases(pool: ActorPool, cases: list[Case]) -> list[dict[str, Any]]:
    return run_all("validate", lambda case: validate_case.submit(case.number, pool, quote(case)), cases, pool.size)


@node(name="score controls")
def score_controls(pool: ActorPool, videos: list[str]) -> dict[str, float]:
    scores: dict[str, float] = pool.call("controls", videos)
    return scores


@node(name="gate")
def gate(settings: ValidationSettings, videos: list[dict[str, Any]]) -> dict[str, Any]:
    summary = judge(videos, settings.min_ssim) | {"output_dir": settings.output_dir}
    write_scores(settings.output_dir, summary)
    show_validation(summary)
    return summary
