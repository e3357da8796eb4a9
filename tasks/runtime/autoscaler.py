"""Asking a Ray cluster's autoscaler for nodes. Ray must be connected."""

import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastvideo_core.errors import RequestError, WorkError

log = logging.getLogger("fastvideo_core.cluster")

_FIRST_REPORT_SECONDS = 15
_ROUNDS_TO_REACT = 6  # an autoscaler that has launched nothing by then has nothing that suits


@dataclass(frozen=True)
class _Report:
    node_types: list[str]
    is_launching: bool


def autoscales() -> bool:
    """Ray has no call for this. Without an autoscaler, it names each node's type after the node's id."""
    import ray

    deadline = time.monotonic() + _FIRST_REPORT_SECONDS
    while not (types := _report().node_types) and time.monotonic() < deadline:
        time.sleep(0.2)
    return bool(set(types) - {""} - {f"node_{node['NodeID']}" for node in ray.nodes()})


def grow(bundles: Sequence[dict[str, float]], strategy: str, what: str, is_enough: Callable[[], bool]) -> None:
    """Returns when the cluster `is_enough`, or its autoscaler adds no more.

    The demand is a placement group, which ends with this process. `request_resources` would outlive a killed command,
    keeping its nodes, and would replace the requests of other jobs.
    """
    import ray

    patience = wait_seconds()
    reaction = _ROUNDS_TO_REACT * float(os.environ.get("AUTOSCALER_UPDATE_INTERVAL_S", 5))
    log.warning("Asking the Ray cluster's autoscaler for %s, and waiting up to %g s.", what, patience)
    group = ray.util.placement_group(list(bundles), strategy)
    try:
        began = last_launch = time.monotonic()
        while not is_enough() and time.monotonic() - last_launch < reaction:
            if _report().is_launching:
                last_launch = time.monotonic()
            if time.monotonic() - began > patience:
                raise WorkError(
                    f"The Ray cluster did not grow to {what} within {patience:g} s. See `ray status`, and run the "
                    "command again, with a larger FVFLOW_RAY_WAIT_SECONDS if its nodes start slowly."
                )
            time.sleep(0.5)
    finally:
        ray.util.remove_placement_group(group)


def wait_seconds() -> float:
    """How long a command waits for nodes to start, or to come free."""
    given = os.environ.get("FVFLOW_RAY_WAIT_SECONDS") or "600"
    if not (given.isdecimal() and len(given) < 10):
        raise RequestError(f"FVFLOW_RAY_WAIT_SECONDS is '{given}'. Give a whole number of seconds, such as 1800.")
    return float(given)


def _report() -> _Report:
    """What `ray status` reads, from either of Ray's two autoscalers."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.experimental.internal_kv import _internal_kv_get

    if is_autoscaler_v2(fetch_from_server=True):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        types = [node.ray_node_type_name for node in (*status.active_nodes, *status.idle_nodes)]
        return _Report(types, bool(status.pending_launches or status.pending_nodes))
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report", {})
    return _Report(
        list(report.get("active_nodes", ())), bool(report.get("pending_launches") or report.get("pending_nodes"))
    )
