"""Scrapes the Prometheus endpoint of an embedded Ray, whose worker succeeds, fails and dies."""

import importlib.util
import json
import os
import secrets
import sys

import pytest

from fastvideo_core.errors import RequestError
from tasks.runtime.cluster import _metrics_port
from tests.support.processes import EMBEDDED, fvflow
from tests.support.s3 import free_port

WORKER = """
import os, time
from fastvideo_core.errors import WorkError

class Encoder:
    samples_done = 0

    def encode(self, samples):
        for _ in range(samples):
            self.samples_done += 1
            time.sleep(1)

    def fail(self):
        raise WorkError("a bad clip")

    def die(self):
        os._exit(1)
"""
DRIVER = """
import json, os, time, urllib.request
from contextlib import suppress
import psutil
from prometheus_client.parser import text_string_to_metric_families
from fastvideo_core.errors import WorkError
from fastvideo_core.executor import WorkerSpec
from tasks.executor import ray_executor
from tasks.settings import ClusterSettings

def scrape():
    url = f"http://127.0.0.1:{os.environ['FVFLOW_RAY_METRICS_PORT']}/metrics"
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as page:
        samples = [each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples]
    return {each.name: each.value for each in samples if each.labels.get("worker") == "Encoder"}

with ray_executor(ClusterSettings()) as executor:
    with executor.start(WorkerSpec("encoder:Encoder", lambda _: ()), 1) as workers:
        workers.next_idle.encode(3)
        workers.next_idle.encode(1)
        for call in (workers.next_idle.fail, workers.next_idle.die):
            with suppress(WorkError):
                call()
    deadline = time.monotonic() + 90
    while scrape().get("ray_fvflow_calls_total") != 4 and time.monotonic() < deadline:
        time.sleep(1)
    sockets = [each for child in psutil.Process().children(recursive=True) for each in child.net_connections()]
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
    print(json.dumps({"counters": scrape(), "addresses": sorted(addresses)}))
"""


@pytest.fixture(scope="module")
def scraped(tmp_path_factory, pytestconfig):
    pytest.importorskip("opencensus", reason="ray[default] is not installed")
    folder = tmp_path_factory.mktemp("counters")
    (folder / "encoder.py").write_text(WORKER)
    path = os.pathsep.join(filter(None, [str(folder), str(pytestconfig.rootpath), os.environ.get("PYTHONPATH")]))
    env = EMBEDDED | {"FVFLOW_RAY_METRICS_PORT": str(free_port()), "PYTHONPATH": path}
    env["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    output = fvflow(program=(sys.executable, "-c", DRIVER), env=env).stdout
    return json.loads(output.splitlines()[-1])  # Ray prints a line on the dead worker


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"), [("samples", 4), ("calls", 4), ("failed_calls", 2), ("replaced_workers", 1)]
)
def test_prometheus_has_the_count_of(scraped, name, count):
    assert scraped["counters"][f"ray_fvflow_{name}_total"] == count


@pytest.mark.slow
def test_prometheus_has_the_time_in_calls(scraped):
    assert scraped["counters"]["ray_fvflow_busy_seconds_total"] >= 4


@pytest.mark.slow
def test_embedded_ray_with_its_exporter_listens_only_on_loopback(scraped):
    assert scraped["addresses"] == ["127.0.0.1"]


@pytest.mark.parametrize(("port", "remedy"), [("http", "must be a port"), ("9464", r"pip install 'ray\[default\]'")])
def test_metrics_port_that_cannot_work_is_refused(monkeypatch, port, remedy):
    monkeypatch.setenv("FVFLOW_RAY_METRICS_PORT", port)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RequestError, match=remedy):
        _metrics_port()


def test_metrics_port_without_a_token_that_prometheus_could_know_is_refused(monkeypatch):
    monkeypatch.setenv("FVFLOW_RAY_METRICS_PORT", "9464")
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    with pytest.raises(RequestError, match="needs RAY_AUTH_TOKEN"):
        _metrics_port()
