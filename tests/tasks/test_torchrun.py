"""Tests how a node's torchrun reports its errors, and the death of a rank."""

from types import SimpleNamespace
from unittest import mock

import pytest

from fastvideo_core.errors import RequestError
from fastvideo_core.process.actor import WorkerActor
from tasks.runtime import torchrun
from tests.support.datasets import build
from tests.support.media import sidecar_folder
from tests.support.processes import mark_environment, marked
from tests.support.s3 import wait_until
from tests.support.training import settings_for


@pytest.mark.parametrize(("method", "count"), [("address", 2), ("start", 2), ("start", 1)])
def test_error_on_a_node_is_raised(monkeypatch, method, count):
    monkeypatch.setattr("ray.get", lambda results: results)
    monkeypatch.setattr(torchrun._Node, "address", lambda self: ("127.0.0.1", 1))
    monkeypatch.setattr(torchrun._Node, method, mock.Mock(side_effect=RequestError("no room")))
    actor = WorkerActor(None)
    actor.hold("tasks.runtime.torchrun:_Node")
    node = SimpleNamespace(call=SimpleNamespace(remote=actor.call))
    with pytest.raises(RequestError, match="no room"):
        torchrun._start([node] * count, "{}", 1, None)


@pytest.mark.slow
@pytest.mark.parametrize("by_the_kernel", [True, False])
def test_killed_rank_is_reported_as_out_of_memory_only_if_the_kernel_killed_it(tmp_path, monkeypatch, by_the_kernel):
    build(sidecar_folder(tmp_path / "in", 1), dataset := tmp_path / "data")
    variable, mark = next(iter(mark_environment().items()))
    monkeypatch.setenv(variable, mark)
    run = torchrun.Torchrun()
    output = ""
    status = None
    run.start(settings_for(dataset, tmp_path / "run", max_train_steps=10_000).model_dump_json(), 1)
    try:
        wait_until(lambda: any("LOCAL_RANK" in each.environ() for each in marked(mark)))
        kills = torchrun.out_of_memory_kills()
        monkeypatch.setattr(torchrun, "out_of_memory_kills", lambda: kills + by_the_kernel)
        next(each for each in marked(mark) if "LOCAL_RANK" in each.environ()).kill()
        while status is None:
            status, lines = run.poll()
            output += lines
    finally:
        run.close()
    assert ("[fvflow] failed: The kernel killed a rank" in output) == by_the_kernel
