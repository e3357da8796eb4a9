"""How many actors the nodes' memory holds."""

import re

import pytest

from fastvideo_core.errors import RequestError
from tasks.runtime.sizing import size_pool
from tasks.settings import ClusterSettings

GB = 10**9
TWO_EXPERTS = 58 * GB


def node(memory, gpus=8):
    return {"CPU": 64, "GPU": gpus, "memory": memory * GB}


@pytest.mark.parametrize(
    ("nodes", "actors"),
    [([node(1000)], 8), ([node(256)], 4), ([node(100), node(100)], 2), ([node(50), node(120), node(999, gpus=0)], 2)],
)
def test_the_default_pool_is_what_each_nodes_memory_holds(nodes, actors):
    assert size_pool(nodes, ClusterSettings(), 100, TWO_EXPERTS).actors == actors


def test_more_workers_than_the_memory_holds_are_refused_with_a_number_that_fits():
    with pytest.raises(RequestError, match=r"58\.0 GB of host memory") as refusal:
        size_pool([node(256)], ClusterSettings(workers=8), 100, TWO_EXPERTS)
    advised = int(re.search(r"Give --workers (\d+)", str(refusal.value))[1])
    assert size_pool([node(256)], ClusterSettings(workers=advised), 100, TWO_EXPERTS).actors == advised == 4


def test_workers_that_have_no_job_need_no_memory():
    assert size_pool([node(256)], ClusterSettings(workers=8), 3, TWO_EXPERTS).actors == 3


def test_a_model_that_no_node_holds_is_refused_until_one_declares_more():
    with pytest.raises(RequestError, match=r"the largest node has 50\.0 GB"):
        size_pool([node(30), node(50)], ClusterSettings(), 100, TWO_EXPERTS)
    assert size_pool([node(30), node(60)], ClusterSettings(), 100, TWO_EXPERTS).actors == 1
