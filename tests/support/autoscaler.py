"""A Ray head with Ray's own autoscaler, whose "cloud" starts nodes on this machine's loopback."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tasks.runtime.cluster import private_home
from tasks.runtime.processes import python_child
from tests.support.processes import Node, mark_environment
from tests.support.s3 import free_port, wait_until

_HEAD_ID = "f" * 51 + "00000"  # as the provider expects it
_COMMANDS = "initialization setup head_setup worker_setup head_start_ray worker_start_ray".split()
_START = "import sys; from ray.scripts.scripts import main; sys.exit(main())"


@contextmanager
def autoscaling_ray(version, worker, most, env):
    """Yield a one-CPU head whose autoscaler (`version` 1 or 2) starts up to `most` nodes with `worker` resources."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        marks = mark_environment()
        address = f"127.0.0.1:{free_port()}"
        config = {f"{each}_commands": [] for each in _COMMANDS} | {
            "cluster_name": "tests",
            "max_workers": most,
            "upscaling_speed": 10,
            "idle_timeout_minutes": 30,
            "provider": {
                "type": "external",  # by its own name, it needs a file that Ray's wheel lacks
                "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
                "gcs_address": address,
                "head_node_id": _HEAD_ID,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
                "worker": {
                    "resources": worker | {"object_store_memory": 10**8},
                    "node_config": {},
                    "min_workers": 0,
                    "max_workers": most,
                },
            },
        }
        (folder / "config.json").write_text(json.dumps(config))
        start = f"start --block --head --port={address.partition(':')[2]} --include-dashboard=false --num-cpus=1"
        start += " --node-ip-address=127.0.0.1 --object-store-memory=100000000 --min-worker-port=0 --max-worker-port=0"
        start += f" --dashboard-agent-listen-port=0 --autoscaling-config={folder}/config.json"
        environment = os.environ | private_home(folder) | marks | env | {"PYTHONUNBUFFERED": "1"}
        environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID}
        if version == 2:
            environment |= {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": _HEAD_ID}
            environment |= {"RAY_NODE_TYPE_NAME": "ray.head.default"}
        with python_child(["-c", _START, *start.split()], environment, folder / "log") as process:
            node = Node(address, marks["TEST_PROCESS_MARK"], process)
            try:
                wait_until(lambda: "runtime started" in (folder / "log").read_text() or process.poll() is not None)
                assert process.poll() is None, (folder / "log").read_text()
                yield node
            finally:
                node.kill()
