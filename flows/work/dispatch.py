"""Runs a flow by its name: as a Prefect flow run if there is a server to record it, or else as a plain function."""

import pkgutil

from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.summary import Summary
from flows.work.jobs import run_job
from tasks.runtime.prefect_server import configured_server, logged_in
from tasks.settings import JobSettings
from tasks.ui.progress import Bar
from tasks.ui.runs import watched_runs
from tasks.ui.terminal import keep_logs_printable

_WITH_OWN_MODULE = ("demo", "distill", "nightly", "pipeline", "train")  # the others are in `flows.work.stages`


def run_flow(name: str, settings: JobSettings, *, known_result: Summary | None = None) -> Summary:
    """Run a command's flow. With a `known_result`, such as that of an up-to-date dataset, nothing needs to run."""
    if known_result:
        return run_job(name, settings, lambda: known_result)
    url = configured_server()
    if url:
        with logged_in(url):
            return _run_on_prefect(name, settings, run_name=None)
    keep_logs_printable()
    return _run_directly(name, settings, run_name=None)


def run_subflow(
    name: str, settings: JobSettings, run_name: str | None = None, *, known_result: Summary | None = None
) -> Summary:
    """Run a flow within another, as `run_flow` would. `run_name` names it in Prefect and in the table of costs."""
    if known_result:
        return run_job(run_name or name, settings, lambda: known_result)
    return _run_on_prefect(name, settings, run_name) if watched_runs() else _run_directly(name, settings, run_name)


def _run_on_prefect(name: str, settings: JobSettings, run_name: str | None) -> Summary:
    module = "preprocess" if name == "rerun" else name
    with imports_without_gc():
        flow = pkgutil.resolve_name(f"flows.{module}:{name}")
    if run_name:
        flow = flow.with_options(flow_run_name=run_name)
    summary: Summary = flow(settings).summary
    return summary


def _run_directly(name: str, settings: JobSettings, run_name: str | None) -> Summary:
    module = name if name in _WITH_OWN_MODULE else "stages"
    with Bar(name):
        work = pkgutil.resolve_name(f"flows.work.{module}:{name}")
        return run_job(run_name or name, settings, lambda: work(settings))
