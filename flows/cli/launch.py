"""Running a flow from a command, on whichever of Prefect and Ray must be started for it."""

import importlib
import os
from contextlib import ExitStack

from fastvideo_core.config.settings import Settings
from fastvideo_core.files.storage import Storage
from fastvideo_core.process.lifetime import lasting_imports
from fastvideo_core.summary import Summary
from flows.settings import CurateSettings
from tasks.settings import ClusterSettings
from tasks.ui.terminal import console


def run_flow(module: str, name: str, settings: Settings, first: tuple[ClusterSettings, str] | None = None) -> Summary:
    """`first` is the pool that is sure to be needed first, if any. Then Prefect, Ray and an actor start together."""
    from tasks.runtime.cluster import ray_cluster
    from tasks.runtime.prefect_server import prefect_server

    with ExitStack() as services:
        cluster = services.enter_context(ray_cluster(first[0])) if first else None
        if cluster and first and cluster.is_embedded:
            cluster.start()
            services.enter_context(prefect_server(lambda: cluster.start_first_actor(*first)))
        else:
            services.enter_context(prefect_server())
        with lasting_imports():
            flow = getattr(importlib.import_module(f"flows.{module}"), name)
        summary: Summary = flow(settings).summary
    return summary


def up_to_date(settings: Settings) -> Summary | None:
    """Return the summary of a command that needs no worker. With a Prefect server, it is a run there all the same."""
    from flows.up_to_date import result_without_workers

    if os.environ.get("PREFECT_API_URL"):
        return None
    summary = result_without_workers(settings)
    if summary and not isinstance(settings, CurateSettings):  # whose table may just have been rewritten
        console.print("Up to date: nothing has changed since the last run.")
    return summary


def builders(settings: ClusterSettings, output_dir: str) -> tuple[ClusterSettings, str] | None:
    """A dataset that exists may need no work, and then no Ray."""
    from fastvideo_core.preprocess.stage import BUILDER

    return None if Storage(output_dir).children() else (settings, BUILDER)
