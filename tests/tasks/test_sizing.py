"""Tests how host memory limits the number of actors in a pool."""

import re

import pytest

from fastvideo_core.errors import RequestError
from tasks.runtime.sizing import size_pool
from tasks.settings import ClusterSettings

GB = 10**9
# What each worker needs for a model with two experts.
MODEL_HOST_BYTES = 58 * GB


def node(memory, gpus=8):
    """Return the Ray resources of a node with `memory` GB."""
    return {"CPU": 64, "GPU": gpus, "memory": memory * GB}


@pytest.mark.parametrize(
    ("nodes", "actors"),
    [([node(1000)], 8), ([node(256)], 4), ([node(100), node(100)], 2), ([node(50), node(120), node(999, gpus=0)], 2)],
)
def test_default_pool_has_as_many_actors_as_fit_each_nodes_memory(nodes, actors):
    assert size_pool(nodes, ClusterSettings(), 100, MODEL_HOST_BYTES).actors == actors


def test_too_many_workers_are_refused_with_an_advised_count_that_fits():
    with pytest.raises(RequestError, match=r"54\.0 GiB of host memory") as refusal:
        size_pool([node(256)], ClusterSettings(workers=8), 100, MODEL_HOST_BYTES)
    advised = int(re.search(r"Give --workers (\d+)", str(refusal.value))[1])
    assert size_pool([node(256)], ClusterSettings(workers=advised), 100, MODEL_HOST_BYTES).actors == advised == 4


def test_workers_beyond_the_number_of_jobs_need_no_memory():
    assert size_pool([node(256)], ClusterSettings(workers=8), 3, MODEL_HOST_BYTES).actors == 3


def test_model_is_refused_unless_some_node_has_enough_memory():
    with pytest.raises(RequestError, match=r"the largest node has 3\.7 GiB"):
        size_pool([node(3), node(4)], ClusterSettings(), 100, MODEL_HOST_BYTES)
    assert size_pool([node(30), node(60)], ClusterSettings(), 100, MODEL_HOST_BYTES).actors == 1


def test_a_node_without_room_for_the_idle_expert_gets_one_worker():
    home_machine = {"CPU": 8, "GPU": 1, "memory": 20 * 10**9}
    sizing = size_pool([home_machine], ClusterSettings(), jobs=4, host_bytes=33 * 10**9)
    assert sizing.actors == 1
    assert sizing.host_bytes < home_machine["memory"]
