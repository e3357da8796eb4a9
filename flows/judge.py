"""for the teacher and the student, and each prompt: sample and measure -> gate."""

from prefect.utilities.annotations import quote

from flows.flow import Summary, flow
from flows.settings import JudgeSettings
from tasks.judging import gate, measure_videos, plan_judgement
from tasks.runtime.cluster import ray_cluster


@flow(name="judge")
def judge(settings: JudgeSettings) -> Summary:
    """Compare a student's videos with its teacher's as distributions, and gate on that."""
    plan = plan_judgement(settings).unquote()
    with ray_cluster(settings) as cluster:
        measure_videos(cluster, settings, plan)
    return dict(gate(quote(plan)).checked().model_dump())
