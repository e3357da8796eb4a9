"""preprocess -> for a causal student: roll out -> initialise -> distil -> judge."""

import json

from fastvideo_core.errors import FvflowError
from fastvideo_core.files.listing import ListingRecord
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from flows.checks import check_distillation
from flows.distill_settings import DistillSettings
from flows.flow import Summary, flow
from flows.judge import judge
from flows.preprocess import preprocess
from flows.train import train
from flows.up_to_date import distillation_key, remember_distillation
from tasks.download import download_model
from tasks.runtime.cluster import ray_cluster
from tasks.task import task
from tasks.ui.pipeline_page import show_pipeline

_check = task(name="check distillation")(check_distillation)


@task(name="write prompts")
def _write_prompts(settings: DistillSettings) -> None:
    storage = Storage(parent(settings.prompts_file))
    name = name_of(settings.prompts_file)
    listed = json.dumps([{"caption": prompt} for prompt in settings.prompts], indent=0).encode()
    if storage.size(name) is None or storage.read(name) != listed:  # a newer file would be read again
        storage.write(name, listed)


@flow(name="distill", shows_stages=True)
def distill(settings: DistillSettings) -> Summary:
    """From prompts to a few-step student, judged against its teacher. Each stage is reused while it is unchanged."""
    _check(settings, download_model(settings))
    if settings.prompts:
        _write_prompts(settings)
    summary: Summary = {"warnings": []}
    key, seen = distillation_key(settings), ListingRecord(settings.output_dir)
    with ray_cluster(settings):
        try:
            for name, dataset in settings.datasets.items():
                summary[name] = preprocess.with_options(flow_run_name=name)(dataset)
                summary["warnings"] += summary[name]["warnings"]
            for name, run in settings.runs.items():
                summary[name] = train.with_options(flow_run_name=name)(run)
            with seen.recording():
                summary["judge"] = judge(settings.judge)
        except FvflowError as error:
            error.summary = summary = summary | ({"judge": error.summary} if "criteria" in error.summary else {})
            show_pipeline(summary, settings.output_dir)
            raise
    show_pipeline(summary, settings.output_dir)
    remember_distillation(settings, key, seen, summary)
    return summary
