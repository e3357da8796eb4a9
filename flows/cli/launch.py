"""Running a flow from a command, on whichever of Prefect and Ray must be started for it."""

import importlib
from contextlib import ExitStack

from fastvideo_core.config.settings import Settings
from fastvideo_core.files.storage import Storage
from fastvideo_core.process.imports import lasting_imports
from flows.cli.summaries import Summary
from tasks.runtime.workers import BUILDER
from tasks.settings import ClusterSettings


def run_flow(module: str, name: str, settings: Settings, first: tuple[ClusterSettings, str] | None = None) -> Summary:
    """`first` is the pool that is sure to be needed first, if any. Then Prefect, Ray and an actor start together."""
    from tasks.runtime.cluster import ray_cluster
    from tasks.runtime.prefect_server import prefect_server

    with ExitStack() as services:
        cluster = services.enter_context(ray_cluster(first[0])) if first else None
        if cluster and first and cluster.is_embedded:
            cluster.start()
            services.enter_context(prefect_server(lambda: cluster.start_spare(*first)))
        else:
            services.enter_context(prefect_server())
        with lasting_imports():
            flow = getattr(importlib.import_module(f"flows.{module}"), name)
        summary: Summary = flow(settings)
    return summary


def builders(settings: ClusterSettings, output_dir: str) -> tuple[ClusterSettings, str] | None:
    """A dataset that exists may need no work, and then no Ray."""
    return None if Storage(output_dir).children() else (settings, BUILDER)
