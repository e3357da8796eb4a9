"""Shared fixtures, the isolated environment of the test suite, and the order in which tests run."""

import gc
import json
import logging
import os
import secrets
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tasks.runtime.processes import NO_TELEMETRY, RAY_ON_LOOPBACK
from tests.support.s3 import CREDENTIALS, free_port, s3_server, wait_until
from tests.support.warm_decoders import warm_decoders

# Set before any library is imported, and inherited by every process that a test starts: nothing may leave loopback
# or touch the user's own files.
_SCRATCH = tempfile.TemporaryDirectory(prefix="fvflow-tests-", ignore_cleanup_errors=True)
_S3_PORT = free_port()
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "RAY_", "AWS_"))]:
    del os.environ[_name]
os.environ.update(
    NO_TELEMETRY | RAY_ON_LOOPBACK | CREDENTIALS,
    FVFLOW_CACHE_DIR=f"{_SCRATCH.name}/cache",
    PREFECT_HOME=f"{_SCRATCH.name}/prefect",
    XDG_DATA_HOME=f"{_SCRATCH.name}/data",  # where commands look for the suite's `fvflow serve`
    HF_HOME=f"{_SCRATCH.name}/huggingface",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",  # the models are too small to gain from more
    OMP_WAIT_POLICY="PASSIVE",  # actors choose their own threads, which must not spin while other tests need the cores
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_S3_PORT}",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_DEFAULT_REGION="us-east-1",
    RAY_worker_niceness="0",  # at Ray's 15, an actor gets no core while other tests want one
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(32),
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


_END_TO_END = ("tests/flows/", "tests/tasks/", "tests/deployments/")
_LONG = ("tests/flows/test_demo.py", "tests/core/training/", "tests/core/test_combinations.py", *_END_TO_END)


def _order_and_group(item):
    """Return a test's sort key, and the xdist group that assigns it to one of the two test processes.

    Long work comes first and short work last, so that both end together. The fast tests that need Prefect or Ray are
    one group, so `make test` starts these once. The chaos tests are ungrouped, and run last.
    """
    file = item.nodeid.partition("::")[0]
    if item.get_closest_marker("slow") and file.startswith(_END_TO_END):
        return (len(_LONG) + 2, None) if file.endswith("test_chaos.py") else (len(_LONG) + 1, f"{file}-slow")
    if not item.get_closest_marker("slow") and {"served", "head"} & set(item.fixturenames):
        return -1, "services"
    return next((turn for turn, start in enumerate(_LONG) if file.startswith(start)), len(_LONG)), file


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _order_and_group(item)[0])
    for item in items:
        if group := _order_and_group(item)[1]:
            item.add_marker(pytest.mark.xdist_group(group))
        location = getattr(item, "callspec", None) and item.callspec.params.get("output")
        if "bucket" in item.fixturenames or location == "s3":
            item.add_marker(pytest.mark.s3)


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk the libraries


@pytest.fixture(scope="module", autouse=True)
def _freeze_imported_objects():
    """Exclude newly imported modules from garbage collection.

    diffusers and transformers import lazily, during tests.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _warm_decoders(request):
    """Reuse decoder processes between tests, except in tests/core/media, which tests their life cycle."""
    with nullcontext() if request.node.nodeid.startswith("tests/core/media/") else warm_decoders():
        yield


@pytest.fixture(autouse=True)
def _restore_logging():
    """Undo the logging set-up of any command that ran in this process, so that later tests are unaffected."""
    ours = logging.getLogger("fastvideo_core")
    before = ours.handlers[:], ours.propagate
    yield
    ours.handlers, ours.propagate = before
    os.environ.pop("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", None)


@pytest.fixture(scope="session")
def s3_relay(tmp_path_factory):
    """Start the suite's S3 server, and yield the relay in front of it, which a test can cut."""
    import fsspec

    def make_bucket():
        try:
            fsspec.filesystem("s3", skip_instance_cache=True).mkdir("tests")
        except OSError:
            return False
        return True

    with s3_server(_S3_PORT, tmp_path_factory.mktemp("s3")) as relay:
        wait_until(make_bucket, interval=0.5)
        yield relay


@pytest.fixture
def bucket(s3_relay):
    """An empty prefix on the S3 server."""
    yield f"s3://tests/{secrets.token_hex(6)}"
    s3_relay.cut(0)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def output(request, tmp_path):
    """An output location for a dataset: once on local disk, and once on S3."""
    return f"{request.getfixturevalue('bucket')}/out" if request.param == "s3" else str(tmp_path / "out")


@pytest.fixture(scope="session")
def decoders():
    from fastvideo_core.media.decoder import Decoders

    with Decoders() as decoders:
        yield decoders


@pytest.fixture(scope="session")
def report_sink(tmp_path_factory):
    """Environment variables that send Ray's "usage statistics are off" report to a local server."""
    from tests.support.web import serve

    with serve(tmp_path_factory.mktemp("sink")) as server:
        yield {"RAY_USAGE_STATS_REPORT_URL": server.url}


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """The suite's `fvflow serve`: a Prefect server, a worker and the deployments."""
    from tests.support.deployments import fvflow_serve

    with fvflow_serve(tmp_path_factory.mktemp("serve"), {}) as server:
        yield server


@pytest.fixture(scope="session")
def prefect_url(served):
    return served.url


@pytest.fixture(scope="session")
def node_packages(tmp_path_factory):
    """A folder on the import path of the suite's Ray, into which a test can install a package."""
    return tmp_path_factory.mktemp("packages")


@pytest.fixture(scope="session")
def head(report_sink, node_packages):
    """The head node of the suite's Ray. It declares one GPU, so a stage that did not free it would block the next."""
    from tests.support.processes import ray_node

    path = os.pathsep.join(filter(None, [str(node_packages), os.environ.get("PYTHONPATH")]))
    env = report_sink | {"CUDA_VISIBLE_DEVICES": "-1", "PYTHONPATH": path}
    with ray_node("--num-cpus=2", "--num-gpus=1", env=env, warm=True) as node:
        yield node


@pytest.fixture(scope="session")
def services(prefect_url, head):
    """The environment under which `fvflow` uses the suite's Prefect server and Ray."""
    return {"PREFECT_API_URL": prefect_url, "RAY_ADDRESS": head.address}


@pytest.fixture(scope="session")
def real_clips():
    """The folder with validation.json and the three clips of FastVideo's crush-smol example."""
    if not (folder := os.environ.get("FVFLOW_TEST_CLIPS")):
        pytest.skip("FVFLOW_TEST_CLIPS is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def real_footage():
    """The folder with sintel-30s.mp4 of cosmos-curate and testvideo.mp4 of PySceneDetect."""
    if not (folder := os.environ.get("FVFLOW_TEST_FOOTAGE")):
        pytest.skip("FVFLOW_TEST_FOOTAGE is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def two_experts(tmp_path_factory):
    """The tiny model in Wan2.2's layout, with two different transformers (experts)."""
    from tests.support import reference

    model = reference.altered(reference.T2V, tmp_path_factory.mktemp("experts") / "model", "transformer")
    shutil.copytree(reference.T2V / "transformer", model / "transformer_2")
    index = json.loads((model / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    (model / "model_index.json").write_text(json.dumps(index))
    return model
